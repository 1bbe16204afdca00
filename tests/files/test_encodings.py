"""Every reader decodes alike, and says when it guessed."""

import gzip
import random
from pathlib import Path

import pandas as pd
import pytest
from dialects import rounded_candles
from parallel import read as read_pairs
from texts import sentences, write

from lmtrain import UserError
from lmtrain.files import text as text_files
from lmtrain.files.text import encoding_of, read_lines
from lmtrain.kline import read_candles
from lmtrain.text.classifier.corpus import LabelledCorpus
from lmtrain.text.corpus.sources import from_path

ENGLISH = ["My parcel hasn\u2019t come.", "It says \u201cdelivered\u201d.", "I paid twice.", "It cost £20."]
FRENCH = ["Ma commande n\u2019est pas arrivée.", "Le colis a été livré à côté.", "Où sont mes 20 € ?", "Ça gêne."]
GERMAN = ["Die Größe passt nicht.", "Ich möchte kündigen.", "Das Gerät ist beschädigt.", "Viele Grüße aus Köln."]
RUSSIAN = ["Мой заказ не пришёл.", "Деньги списали дважды.", "Лампа пришла разбитой.", "Прошу отменить подписку."]
CHINESE = ["我的包裹还没有到。", "银行卡被扣了两次款。", "无法登录我的账户。", "请取消我的订阅。"]
JAPANESE = ["荷物がまだ届きません。", "二重に請求されました。", "ログインできません。", "商品が壊れていました。"]
GUESSED = [
    ("cp1252", ENGLISH),
    ("cp1252", FRENCH),
    ("cp1252", GERMAN),
    ("gbk", CHINESE),
    ("shift_jis", JAPANESE),
]
DECLARED = [(name, FRENCH + RUSSIAN + CHINESE) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")]


def documents(path, encoding=None):
    return ["".join(document) for document in from_path(path, "text", encoding)["train"].documents()]


def save(table, encoding, rng):
    """Save the table in a random form of text."""
    name = rng.choice(["a.csv", "a.tsv", "a.jsonl"])
    if name == "a.jsonl":
        text = table.to_json(orient="records", lines=True, force_ascii=False)
    else:
        delimiter = "\t" if name == "a.tsv" else rng.choice(",;|")
        text = rng.choice(["", "An export\n"]) + table.to_csv(index=False, sep=delimiter)
    content = text.replace("\n", rng.choice(["\n", "\r\n"])).encode(encoding)
    if rng.random() < 0.3:
        name, content = f"{name}.gz", gzip.compress(content)
    Path(name).write_bytes(content)
    return name


@pytest.mark.parametrize("repeats", [1, 40])
@pytest.mark.parametrize("case", range(len(GUESSED + DECLARED)))
def test_a_table_reads_alike_for_every_reader_in_any_encoding(case, repeats, caplog):
    encoding, lines = (GUESSED + DECLARED)[case]
    rng = random.Random(case + repeats)
    texts = lines * repeats
    others = sentences(len(texts))
    candles = rounded_candles(len(texts), " ".join(lines))

    assert read_candles(save(candles.astype({"timestamps": str}), encoding, rng)).equals(candles)
    tickets = save(pd.DataFrame({"text": texts, "label": texts[::-1]}), encoding, rng)
    assert documents(tickets) == texts
    assert LabelledCorpus(str(tickets)).given()["train"].labels == [(text,) for text in texts[::-1]]
    assert documents(write("a.txt", texts, encoding)) == ["\n".join(texts) + "\n"]
    pairs = {"train": list(zip(texts, others, strict=True))}
    assert read_pairs(save(pd.DataFrame({"source": texts, "target": others}), encoding, rng)) == pairs
    write("b.src", texts, encoding)
    write("b.tgt", others)
    assert read_pairs("b") == pairs
    assert caplog.text.count("which is a guess") == (6 if case < len(GUESSED) else 0)


@pytest.mark.parametrize(("sign", "encoding"), [("£", "cp1252"), ("€", "cp1252")])
def test_one_sign_among_digits_is_no_foreign_letter(sign, encoding):
    candles = rounded_candles(60)
    priced = candles.assign(close=[f"{price}{sign}" for price in candles["close"]])
    assert read_candles(write("a.csv", priced.to_csv(index=False), encoding)).equals(candles)


def test_a_sign_far_into_a_file_is_found():
    lines = [*["A plain line."] * 100_000, "It hasn\u2019t come."]
    assert list(read_lines(Path(write("a.txt", lines, "cp1252")), None)) == lines


def test_a_named_encoding_wins_and_needs_no_warning(caplog):
    assert documents(write("a.txt", "café"), "cp1252") == ["cafÃ©"]
    assert documents(write("a.txt", "café", "cp1252"), "cp1251") == ["cafй"]
    assert not caplog.text
    with pytest.raises(UserError, match="is not utf-8 text"):
        documents("a.txt", "utf-8")
    Path("a.txt").write_bytes("ü\n".encode() * 9000 + b"\xfc\n")
    with pytest.raises(UserError, match=r"a.txt is not utf-8.*line 9,001.*data.encoding"):
        documents("a.txt", "utf-8")


def test_utf8_that_begins_as_ascii_is_utf8_and_needs_no_warning(monkeypatch, caplog):
    monkeypatch.setattr(text_files, "_SAMPLE_BYTES", 100)
    lines = [*["A plain line."] * 100, "café"]
    assert list(read_lines(Path(write("a.txt", lines)), None)) == lines
    assert not caplog.text


@pytest.mark.parametrize("seed", range(20))
def test_utf8_is_utf8_wherever_the_sample_ends(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(text_files, "_SAMPLE_BYTES", rng.randint(16, 60))
    parts = ["plain words "] * 9 + ["\n", "é", "漢", "🙂", "\ufffd", "\x1b$B", "+AGE-", "~{", "\0"]
    assert encoding_of(Path(write("a.txt", "".join(rng.choices(parts, k=30)))), None) == "utf-8"


@pytest.mark.parametrize(
    ("content", "shown"),
    [("\n".join(RUSSIAN).encode("cp1251"), "Ìîé çàêàç"), ("\n".join(GERMAN).encode() + b"\xff.", "Die GrÃ¶ÃŸe")],
)
def test_a_wrong_guess_shows_in_its_warning(content, shown, caplog):
    Path("a.txt").write_bytes(content)
    documents("a.txt")
    assert f'as cp1252, which is a guess. That gives "{shown}' in caplog.text


@pytest.mark.parametrize("kind", ["candles", "text", "pairs"])
def test_inspect_names_the_encoding_that_it_took(verb, kind, caplog):
    table = rounded_candles(4).assign(text=GERMAN, de=GERMAN, en=sentences(4))
    status, _, errors = verb("inspect", write("a.csv", table.to_csv(index=False), "cp1252"), "--as", kind)
    assert not status
    assert "a.csv as cp1252, which is a guess" in errors + caplog.text
