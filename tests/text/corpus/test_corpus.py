import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from texts import documents, random_string, sentences, write

from lmtrain import UserError
from lmtrain.text.corpus import prepare as corpus
from lmtrain.text.corpus import token_files
from lmtrain.text.corpus.prepare import Corpus, LineFilter
from lmtrain.text.corpus.token_files import TokenFile


def jsonl(texts):
    return write("a.jsonl", [json.dumps({"text": text}) for text in texts])


def test_the_last_tenth_is_validation_up_to_the_cap():
    path = write("a.txt", "x" * 900 + "y" * 100)
    assert documents(path) == {"train": ["x" * 900], "val": ["y" * 100]}
    assert documents(path, held_out_megabytes=20e-6)["val"] == ["y" * 20]
    assert documents(path, test_ratio=0.05) == {"train": ["x" * 850], "val": ["x" * 50 + "y" * 50], "test": ["y" * 50]}


def test_documents_stay_whole_where_there_are_many():
    texts = sentences(100)
    found = documents(jsonl(texts))
    assert found["train"] + found["val"] == texts
    assert 8 <= len(found["val"]) <= 12


@pytest.mark.parametrize("seed", range(8))
def test_packing_loses_nothing_wherever_the_cuts_fall(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(token_files, "PIECE", 32)
    texts = [random_string(rng, rng.choice([1, 30, 500])) for _ in range(rng.choice([3, 30]))]
    found = documents(jsonl(texts), test_ratio=0.2)
    assert "".join(found["train"] + found["val"] + found["test"]) == "".join(texts)
    assert len(texts) <= sum(map(len, found.values())) <= len(texts) + 2


def test_tokens_do_not_depend_on_the_size_of_the_pieces(text_file, monkeypatch):
    monkeypatch.setattr(token_files, "PIECE", 64)
    prepared = Corpus(text_file, cache_dir="cache").prepare()
    tokens = prepared.splits["train"][slice(1, -1)].tolist()
    assert tokens == prepared.tokenizer.encode(prepared.tokenizer.decode(tokens))


def test_the_tokenizer_learns_from_long_training_documents_alone():
    texts = ["short zebra"] * 50 + ["a long and windy quokka " * 9] * 50
    token_bytes = (
        Corpus(jsonl(texts), write("val.txt", " wombat" * 999), tokenizer_min_chars=100).prepare().tokenizer.token_bytes
    )
    assert (b" quokka" in token_bytes, b" zebra" in token_bytes, b" wombat" in token_bytes) == (True, False, False)


def test_a_capped_tokenizer_still_samples_the_whole_text():
    path = write("a.txt", " early" * 50_000 + " later" * 50_000)
    assert {b" early", b" later"} < set(Corpus(path, tokenizer_megabytes=0.1).prepare().tokenizer.token_bytes)


def test_one_text_becomes_documents_at_blank_lines_or_else_at_lines():
    for text, expected in (("a\nb\n\n\nc\n\nd\n", ["a\nb", "c", "d"]), ("a\nb\nc\n\n", ["a", "b", "c"])):
        found = documents(write("a.txt", text), mode="documents")
        assert found["train"] + found["val"] == expected


def test_a_title_does_not_make_the_rest_one_document():
    found = documents(write("a.txt", ["Title", "", *sentences(100)]), mode="documents")
    assert found["train"] + found["val"] == ["Title", *sentences(100)]


def test_a_cells_lines_lose_their_carriage_returns():
    assert documents(jsonl(["a\r\nb\r\nc"]), mode="lines") == {"train": ["a", "b"], "val": ["c"]}


def test_each_rule_drops_and_counts_its_own_lines(monkeypatch):
    monkeypatch.setattr(token_files, "PIECE", 16)
    dropped = {
        "blank": " ",
        "min_chars": "a b",
        "max_chars": "a b " * 20,
        "min_spaces": "one-long-word here",
        "bad_starts": "HTTP is a thing",
        "max_full_stops": "so... it goes...",
        "unique_prefix": "the first line again",
        "min_tokens": "a b c d",
        "max_tokens": "a line of over thirty bytes in all",
        "max_examples": "one too many lines",
    }
    kept = ["the first line", "a second\u2028line. Yes"]
    rules = LineFilter(5, 50, 2, ["http"], 0.1, 10, 10, 30, 2)
    settings = {"val_path": write("val.txt", ["held out line"] * 2), "mode": "lines", "filter": rules}
    path = write("a.txt", kept + list(dropped.values()))
    assert documents(path, tokenizer="bytes", **settings) == {"train": kept, "val": ["held out line"]}
    counts = Corpus(path, tokenizer="bytes", **settings).prepare().dropped
    assert counts == dict.fromkeys(dropped, 1) | {"unique_prefix": 2}
    assert "1 by max_tokens=30" in rules.report(counts)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "lines", "filter": LineFilter(3, min_spaces=99)}, "(?s)Loosen data.filter.min_spaces.*1,000 by"),
        ({"mode": "lines", "filter": LineFilter(max_tokens=2)}, "by max_tokens=2"),
        ({"val_ratio": 0}, "leaves no validation tokens"),
        ({"val_ratio": 0.5, "test_ratio": 0.5}, "nothing to train on"),
        ({"mode": "documents", "tokenizer_min_chars": 100}, "Lower data.tokenizer_min_chars"),
    ],
)
def test_settings_that_leave_nothing_are_refused_and_leave_no_cache(text_file, settings, message):
    with pytest.raises(UserError, match=message):
        Corpus(text_file, cache_dir="cache", **settings).prepare()
    assert not [path for path in Path("cache").glob("*") if path.is_dir()]


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], Corpus._build
    monkeypatch.setattr(Corpus, "_build", lambda *arguments: calls.append(1) or build(*arguments))
    return calls


def test_the_cache_is_built_once_however_many_want_it(text_file, builds):
    with ThreadPoolExecutor(4) as pool:
        folders = set(
            pool.map(lambda context: Corpus(text_file, context=context, cache_dir="c").prepare().folder, range(4, 8))
        )
    assert (len(builds), [folder.parent for folder in folders]) == (1, [Path("c").absolute()])


def test_a_changed_file_or_tokenizer_is_never_served_from_the_cache():
    assert documents(write("a.txt", "a" * 10))["val"] == ["a"]
    before = Path("a.txt").stat()
    os.utime(write("a.txt", "b" * 10), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert documents("a.txt")["val"] == ["b"]
    for size in (257, 258):
        write("tokenizer.json", Corpus("a.txt", vocab_size=size).prepare().tokenizer.definition)
        assert Corpus("a.txt", tokenizer="tokenizer.json").prepare().tokenizer.size == size


def test_a_file_that_changes_while_it_is_read_is_not_cached(monkeypatch):
    monkeypatch.setattr(corpus, "write_text", lambda *arguments: write("a.txt", "another text"))
    with pytest.raises(UserError, match="changed while"):
        Corpus(write("a.txt", "the first text"), cache_dir="cache").prepare()


def test_a_damaged_or_half_written_cache_is_built_again(text_file, builds):
    first = Corpus(text_file, cache_dir="cache").prepare()
    whole = first.splits["train"].path.read_bytes()
    first.splits["train"].path.write_bytes(whole[:100])
    write(first.folder.with_suffix(".partial") / "test.bin", "left by a crash")
    assert Corpus(text_file, cache_dir="cache").prepare().splits["train"].path.read_bytes() == whole
    assert (len(builds), (first.folder / "test.bin").exists()) == (2, False)


def test_an_unwritable_cache_names_the_setting(text_file):
    with pytest.raises(UserError, match=r"Set another data\.cache_dir"):
        Corpus(text_file, cache_dir=write("a file", "") + "/cache").prepare()


def test_a_wide_vocabulary_gets_a_wide_type():
    definition = json.loads(Corpus(write("a.txt", "xyz" * 9), tokenizer="bytes").prepare().tokenizer.definition)
    definition["model"]["vocab"]["z"] = 70_000
    file = Corpus("a.txt", tokenizer=write("wide.json", json.dumps(definition))).prepare().splits["train"]
    assert file[np.array([3])].tolist() == [70_000]
    assert TokenFile(file.path, 2**16, 0).dtype.itemsize == 2
