"""A form that one reader takes, all four take."""

import bz2
import gzip
import io
import json
import lzma
import random
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from dialects import rounded_candles
from parallel import read as read_pairs
from texts import sentences

from lmtrain import UserError
from lmtrain.files.text import split_at
from lmtrain.kline import read_candles
from lmtrain.text.classifier.corpus import LabelledCorpus
from lmtrain.text.corpus.sources import from_path, text_files


def saved(write):
    write(content := io.BytesIO())
    return content.getvalue()


def csv(table, **options):
    return table.to_csv(index=False, **options).encode()


def lists(table):
    return json.loads(table.to_json(orient="values"))


def workbook(table, file):
    with pd.ExcelWriter(file, engine="openpyxl") as book:
        pd.DataFrame([["Made for a course"]]).to_excel(book, sheet_name="About", index=False, header=False)
        table.to_excel(book, sheet_name="a", index=False, startrow=2)


FORMS = {
    "plain.csv": csv,
    "hint.csv": lambda table: b"sep=;\r\n" + csv(table, sep=";"),
    "bars.csv": lambda table: b"sep=|\n" + csv(table, sep="|"),
    "title.csv": lambda table: b"My own export\n\n" + csv(table),
    "padded.csv": lambda table: b"My own export" + b"," * (table.shape[1] - 1) + b"\n" + csv(table),
    "title.tsv": lambda table: b"Saved on Monday, by me\n" + csv(table, sep="\t"),
    "quoted.tsv": lambda table: csv(table, sep="\t", quoting=1),
    "lines.jsonl": lambda table: table.to_json(orient="records", lines=True).encode(),
    **{
        f"{orient}.json": lambda table, orient=orient: table.to_json(orient=orient, indent=len(orient) % 2).encode()
        for orient in ("records", "columns", "index", "split", "table")
    },
    "by_column.json": lambda table: json.dumps(table.to_dict("list") | {"status": "ok"}).encode(),
    "rows.json": lambda table: json.dumps([list(table), *lists(table)]).encode(),
    "wrapped.json": lambda table: json.dumps({"errors": [], "result": {"data": table.to_dict("records")}}).encode(),
    "jq.json": lambda table: "\n".join(json.dumps(row, indent=2) for row in table.to_dict("records")).encode(),
    "text.xls": lambda table: csv(table, sep="\t", quoting=1),
    "workbook.csv": lambda table: saved(lambda file: workbook(table, file)),
    "a.parquet": lambda table: saved(table.to_parquet),
    "a.feather": lambda table: saved(table.to_feather),
    "a.xlsx": lambda table: saved(lambda file: workbook(table, file)),
}


def zipped(content, name):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"download/{name}", content)
        archive.writestr(f"__MACOSX/download/._{name}", "junk")
    return file.getvalue()


def in_two_frames(compress):
    return lambda content, name: compress(content[:100]) + compress(content[100:])


PACKINGS = {
    "": lambda content, name: content,
    ".gz": in_two_frames(gzip.compress),
    ".bz2": in_two_frames(bz2.compress),
    ".xz": in_two_frames(lzma.compress),
    ".zst": in_two_frames(lambda content: pa.compress(content, "zstd", asbytes=True)),
    ".zip": zipped,
}


def save(table, name, packing):
    Path(name + packing).write_bytes(PACKINGS[packing](FORMS[name](table), name))
    return name + packing


def read_texts(path):
    return ["".join(document) for document in from_path(path, "text", None)["train"].documents()]


def read_labels(path):
    found = LabelledCorpus(str(path)).given()["train"]
    return [(text, label) for text, (label,) in zip(found.texts, found.labels, strict=True)]


def random_sentences(rng):
    ends = ["", ", or not", ' and "so" on', "; süß", " 漢字"]
    return [sentence + rng.choice(ends) for sentence in sentences(25, rng.randrange(99))]


@pytest.mark.parametrize("name", FORMS)
def test_every_reader_takes_every_form(name):
    rng = random.Random(name)
    candles = rounded_candles(25, seed=rng.randrange(99))
    texts, others = random_sentences(rng), random_sentences(rng)
    for packing in ("", rng.choice([*PACKINGS][1:])):
        found = read_candles(save(candles.astype({"timestamps": str}), name, packing))
        pd.testing.assert_frame_equal(found, candles)
        assert read_texts(save(pd.DataFrame({"id": range(25), "text": texts}), name, packing)) == texts
        tickets = pd.DataFrame({"id": range(25), "text": texts, "label": rng.choices(["süß", "new"], k=25)})
        assert read_labels(save(tickets, name, packing)) == list(zip(texts, tickets["label"], strict=True))
        pairs = read_pairs(save(pd.DataFrame({"id": range(25), "de": texts, "en": others}), name, packing))
        assert pairs == {"train": [*zip(texts, others, strict=True)]}


@pytest.mark.parametrize("packing", [*PACKINGS][1:])
def test_a_download_that_was_cut_short_is_refused(packing):
    path = Path(save(pd.DataFrame({"text": sentences(500), "de": "a b", "en": "c d"}), "plain.csv", packing))
    path.write_bytes(path.read_bytes()[:-30])
    for read in (read_candles, read_texts, read_pairs):
        with pytest.raises(UserError, match="Cannot read"):
            read(str(path))


@pytest.mark.parametrize("packing", [*PACKINGS][1:])
def test_a_download_beside_what_was_unpacked_from_it_is_read_once(packing):
    table = pd.DataFrame({"text": sentences(5), "de": "a b", "en": "c d"})
    save(table, "plain.csv", packing)
    assert len(read_texts(".")) == len(read_pairs(".")["train"]) == 5
    save(table, "plain.csv", "")
    assert len(read_texts(".")) == len(read_pairs(".")["train"]) == 5


def test_a_zip_is_a_folder_with_splits_and_sides():
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in ("train.de", "train.en", "test.de", "test.en", "../train.fr"):
            archive.writestr(name, name)
    assert read_pairs("a.zip") == {"train": [("train.de", "train.en")], "test": [("test.de", "test.en")]}


def test_several_tables_in_one_file_are_not_read_as_one():
    Path("a.json").write_text(json.dumps({split: [{"text": "a", "de": "b", "en": "c"}] for split in ("train", "test")}))
    for read in (read_texts, read_pairs):
        with pytest.raises(UserError, match="several tables: 'train', 'test'"):
            read("a.json")


@pytest.mark.parametrize("seed", range(20))
def test_splitting_chunks_is_splitting_the_whole(seed):
    rng = random.Random(seed)
    chunks = ["".join(rng.choices("ab\n", k=rng.randrange(5))) for _ in range(40)]
    for separator in ("\n", "\n\n"):
        parts = "".join(chunks).split(separator)
        assert [*split_at(separator, chunks)] == parts[: None if parts[-1] else -1]


@pytest.mark.parametrize("note", ["README.md", "readme_zh.txt", "LICENSE.txt", "NOTICE.txt", "_about.txt"])
def test_a_note_does_not_hide_the_zip_beside_it(note):
    Path("a").mkdir()
    Path("a", note).write_text("About")
    for member, expected in (("logo.png", f"a/{note}"), ("book.txt", "a/corpus.zip/book.txt")):
        with zipfile.ZipFile("a/corpus.zip", "w") as archive:
            archive.writestr(member, member)
        assert text_files("a") == [Path(expected)]
    Path("a/book.txt").write_text("Unpacked")
    assert text_files("a") == [Path("a/book.txt")]


@pytest.mark.parametrize("name", ["a.zip", "download.csv"])
@pytest.mark.parametrize("member", ["./a.csv", "/a.csv"])
def test_a_zip_is_read_under_any_name_however_it_spells_its_members(name, member):
    table = rounded_candles(5).assign(text=sentences(5), de="a b", en="c d")
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr(member, csv(table))
    assert len(read_candles(name)) == len(read_texts(name)) == len(read_pairs(name)["train"]) == 5


def test_a_table_that_is_named_like_a_note_is_data():
    Path("a").mkdir()
    for name in ("license_plates.csv", "notice.csv"):
        Path("a", name).write_text("de,en\nja,yes\n")
    Path("a/NOTICE.txt").write_text("About")
    assert read_pairs("a") == {"train": [("ja", "yes")] * 2}


def test_a_web_page_that_is_named_as_a_workbook_is_refused():
    Path("a.xls").write_text("<html>\n<p>It is a page of the web</p>\n</html>\n")
    for read in (read_candles, read_texts, read_pairs):
        with pytest.raises(UserError, match=r"Cannot read a\.xls"):
            read("a.xls")
