import json
import random
from pathlib import Path

import pandas as pd
import pytest
from texts import sentences, write

from lmtrain import UserError
from lmtrain.text.corpus.prepare import Corpus
from lmtrain.text.corpus.readers import read_documents


def read(path, column="text"):
    return ["".join(document) for document in read_documents(Path(path), column, "utf-8")]


def lines_of(*records):
    return write("a.jsonl", [*map(json.dumps, records)])


SUBTITLES = {
    "a.srt": ("", "{n}\n00:00:{n:02},100 --> 00:00:{n:02},900\n<i>{{\\an8}}{text}</i>\n\n"),
    "tight.txt": ("\ufeff\n", "{n}\r\n0:00:{n:02}.1 --> 0:00:{n:02}.9\r\n{text}\r\n"),
    "a.vtt": (
        "WEBVTT - a film\nKind: captions\n\nSTYLE\n::cue { color: red }\n\n",
        "NOTE check this\n\ncue-{n}\n00:{n:02}.100 --> 00:{n:02}.900 align:start\n<v Ann>{text}\n\n",
    ),
    "a.sbv": ("", "0:00:{n:02}.100,0:00:{n:02}.900\n{text}\n\n"),
    "a.ass": ("[Script Info]\nTitle: a\n\n[Events]\n", "Dialogue: 0,0:00:{n:02}.10,0:01:00.00,Main,,0,0,0,,{text}\n"),
}


@pytest.mark.parametrize("name", SUBTITLES)
def test_subtitles_give_their_spoken_lines(name):
    start, cue = SUBTITLES[name]
    spoken = random.Random(name).sample([*sentences(20), "42", "No.", "No.", "a < b, c & d > e", "At 10:30:15"], 25)
    text = start + "".join(cue.format(n=number, text=line) for number, line in enumerate(spoken, 1))
    assert read(write(name, text)) == ["\n".join(spoken) + "\n"]


def test_rolling_captions_give_each_line_once():
    cues = [" \nwe<00:00:00.500><c> go</c>", "we go\n ", "we go\nup<00:00:02.500><c> &amp; on</c>", "up &amp; on"]
    text = "WEBVTT\n\n" + "".join(f"00:00:0{n}.000 --> 00:00:0{n}.900\n{cue}\n\n" for n, cue in enumerate(cues))
    assert read(write("a.vtt", text)) == ["we go\nup & on\n"]


@pytest.mark.parametrize("seed", range(12))
def test_a_table_without_a_header_gives_its_column_of_sentences(seed):
    rng = random.Random(seed)
    texts = [sentence + rng.choice(["", ", too", ' "here"']) for sentence in sentences(30, seed)]
    columns = [texts, *rng.sample([range(30), ["ham", *rng.choices(["ham", "text"], k=29)]], rng.randrange(3))]
    rng.shuffle(columns)
    rows = [*zip(*columns, strict=True)]
    pd.DataFrame(rows).to_csv("a.csv", header=False, index=False)
    assert (
        read("a.csv") == read("a.csv", str(columns.index(max(columns, key=lambda one: len(str(one[0])))) + 1)) == texts
    )
    texts[3] = '"So," he said'
    assert read(write("a.tsv", [f"{rng.choice('01')}\t{text}" for text in texts])) == texts


def test_a_doubtful_table_names_the_setting():
    pairs = write("a.tsv", [f"{one}\t{one.upper()}" for one in sentences(5)])
    named = write("b.csv", ["id,type,body", "1,text,how do you do", "2,text,very well thanks"])
    for path, message in ((pairs, "no header.*text_column"), (named, "it has 'id', 'type', 'body'.*text_column")):
        with pytest.raises(UserError, match=message):
            read(path)
    assert read(pairs, "2") == [one.upper() for one in sentences(5)]
    assert read(named, "3") == ["how do you do", "very well thanks"]


def test_a_title_with_a_comma_may_stand_above_a_single_column():
    assert read(write("a.csv", ["Export,2024", "text", *sentences(3)])) == sentences(3)


def test_nested_fields():
    assert read(lines_of({"a": {"b": {"Text": "x"}}}, {"a": None}, {"a": {"b": {"text": "y"}}})) == ["x", "", "y"]
    tweet = {"body": "hello", "tags": [{"text": "x"}, {"text": "y"}]}
    twice = {"post": {"text": "x"}, "reply": {"text": "y"}}
    for record, message in ((tweet, "'body', 'tags.text'"), (twice, "'post.text', 'reply.text'")):
        with pytest.raises(UserError, match=message):
            read(lines_of(record))
    assert read(lines_of(twice), "reply.text") == ["y"]
    assert read(lines_of(tweet), "tags.text") == ["x\n\ny"]
    pd.DataFrame([twice]).to_parquet("a.parquet")
    assert read("a.parquet", "post.text") == ["x"]


def test_conversations_and_bare_strings():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]
    for record in (
        {"messages": turns},
        {"conversations": shared},
        {"instruction": "Hi", "output": "Yes?"},
        {"talk": turns},
    ):
        assert read(lines_of(record)) == read(lines_of(turns, turns))[1:] == ["user: Hi\nassistant: Yes?"]
    assert read(write("a.json", '["a", "b"]')) == read(lines_of("a", "b")) == ["a", "b"]


@pytest.mark.parametrize("name", ["train.bin", "tokenizer.json", "index.json"])
def test_a_damaged_cache_is_made_again(name, caplog):
    corpus = Corpus(write("a.txt", sentences(200)), vocab_size=300, cache_dir="cache")
    file = corpus.prepare().folder / name
    whole = file.read_bytes()
    place = whole.index(b'"fingerprint": "') + 17 if name == "index.json" else len(whole) // 2
    file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    corpus.prepare()
    assert file.read_bytes() == whole
    assert "do not match their checksums" in caplog.text


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("names", [[0, 1], [1, 2], ["old", 2024]])
def test_a_column_that_is_named_by_a_number_is_not_taken_by_position(names, index):
    texts = sentences(16)
    pd.DataFrame(dict(zip(names, (texts[:8], texts[8:]), strict=True))).to_csv("a.csv", index=index)
    assert read("a.csv", str(names[1])) == texts[8:]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_named_column_of_chat_records_is_read_or_refused(suffix):
    texts = sentences(8)
    getattr(pd.DataFrame({"prompt": texts[:4], "response": texts[4:]}), f"to_{suffix}")(f"a.{suffix}", index=False)
    assert read(f"a.{suffix}", "2") == read(f"a.{suffix}", "response") == texts[4:]
    with pytest.raises(UserError, match="has no column 'respons'"):
        read(f"a.{suffix}", "respons")
