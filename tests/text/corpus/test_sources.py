import gzip
import json
import random
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest
from texts import documents, random_string, sentences, write

from lmtrain import UserError
from lmtrain.files import text as text_files
from lmtrain.text.corpus import readers
from lmtrain.text.corpus.sample import python_documentation

TEXTS = [*sentences(36), "NA", "007", 'a "quote", a comma; and\na second line', "é\u2028漢\x0c<|endoftext|>"]


def save_as(name, texts):
    table = pd.DataFrame({"id": range(len(texts)), "text": texts})
    if ".jsonl" in name:
        table.to_json(name, orient="records", lines=True, force_ascii=False)
    elif ".parquet" in name:
        table.to_parquet(name)
    elif "sv" in name:
        table.to_csv(name, index=False, sep="\t" if ".tsv" in name else ";" if "semi" in name else ",")
    else:
        datasets.Dataset.from_pandas(table).save_to_disk(name)
    return name


def read(path, **settings):
    return ["".join(document) for document in readers.read_documents(Path(path), "text", settings.get("encoding"))]


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.jsonl.gz", "a[1].csv", "a.csv.gz", "semi.csv", "a.tsv", "a.parquet", "saved"]
)
def test_every_format_gives_the_same_documents(name):
    found = documents(save_as(name, [None, "", *TEXTS]))
    assert found["train"] + found["val"] == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.tsv", "a.parquet"])
def test_random_documents_survive_any_chunking(name, monkeypatch):
    rng = random.Random(0)
    texts = [random_string(rng, rng.randrange(1, 40)).replace("\r", "r") for _ in range(200)]
    texts = [text.replace("\t", "t") if name == "a.tsv" else text for text in texts]
    assert read(save_as(name, [*texts, "long " * 40_000])) == [*texts, "long " * 40_000]
    monkeypatch.setattr(text_files, "CHUNK", 7)
    assert read(save_as(name, texts)) == texts


@pytest.mark.parametrize(
    ("saved_as", "named", "newline"),
    [
        ("utf-8-sig", "utf-8", "\n"),
        ("utf-8-sig", "UTF8", "\r\n"),
        ("utf-16", "utf-16", "\r\n"),
        ("cp1252", "cp1252", "\r"),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(saved_as, named, newline):
    for name, text, expected in [
        ("a.txt", "café\nau lait\n", ["café\nau lait\n"]),
        ("a.csv", '\n Text ,id\n"café\nau lait",1\n\n,\nthé,2,,\n', ["café\nau lait", "thé"]),
        ("b.csv", 'id, text\n1, "café, noir"\n  \n2, thé\n', ["café, noir", "thé"]),
        ("a.jsonl", '{"text": "café"}\n\n{"Text": "thé"}', ["café", "thé"]),
    ]:
        assert read(write(name, text.replace("\n", newline), saved_as), encoding=named) == expected
        assert read(name) == expected


def test_each_file_of_a_folder_or_glob_is_a_document():
    for number, text in enumerate(TEXTS[:20]):
        write(f"books/part {number // 10}/{number:02} the train.txt", text)
    write("books/.git/HEAD.txt", "hidden")
    write("books/cover.png", "picture")
    for path in ("books", "books/**/*.txt"):
        found = documents(path)
        assert found["train"] + found["val"] == TEXTS[:20]


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "val.txt", "test.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("train.txt", "dev-data.txt", "test_set.txt"),
        ("train/a.txt", "dev/b.txt", "test/c.txt"),
        ("trainingData.txt", "evalData.txt", "testData.md"),
        ("train-0-of-2.txt", "validation-0-of-1.txt", "test-0-of-1.txt"),
    ],
)
def test_a_folder_of_splits_is_used_as_split(names, caplog):
    for name, text in zip((*names, "README.md"), "abcd", strict=True):
        write(f"data/{name}", text)
    assert documents("data") == documents("data/**/*") == {"train": ["a"], "val": ["b"], "test": ["c"]}
    assert "left out: README.md" in caplog.text


def test_a_readme_beside_the_data_is_left_out(caplog):
    for name in ("README.md", "LICENSE.txt", "a.txt", "chapter/README.md"):
        write(f"data/{name}", name)
    val = write("val.txt", "v")
    assert documents("data", val_path=val)["train"] == ["a.txt", "chapter/README.md"]
    assert "left out: 1 .md, 1 .txt" in caplog.text
    assert documents("data/*.md", val_path=val)["train"] == ["README.md"]


def test_stories_are_not_taken_for_splits(caplog):
    for name in ("night_train", "the_test", "emma"):
        write(f"books/{name}.txt", name)
    assert documents("books", val_path=write("val.txt", "v"))["train"] == ["emma", "night_train", "the_test"]
    assert "read as training text: the_test.txt" in caplog.text


def test_a_held_out_file_with_an_unlike_name_is_refused():
    write("data/train.txt", "a")
    write("data/final_test.txt", "b")
    with pytest.raises(UserError, match=r"named as held out \(final_test.txt\)"):
        documents("data")
    assert documents("data", val_path="data/final_test.txt") == {"train": ["a"], "val": ["b"]}


def test_a_folder_of_source_files_is_a_corpus_with_validation_from_all_over_it():
    names = [f"{package}/{number}.py" for package in ("a", "test", "z") for number in range(40)]
    names += ["train.py", "test.py", "README.md"]
    for name in [*names, "package.json", "node_modules/other.js"]:
        write(f"project/{name}", name)
    found = documents("project", val_ratio=0.2)
    assert sorted(found["train"] + found["val"]) == sorted(names)
    assert {name.split("/")[0] for name in found["val"]} >= {"a", "test", "z"}
    assert documents(shutil.make_archive("packed", "zip", "project"), val_ratio=0.2) == found


def test_code_may_come_in_splits_and_a_script_beside_a_book_is_no_corpus():
    for name in ("code/train/a.py", "code/val/b.py", "book/get.py", "book/cut.py"):
        write(name, name[-4])
    write("book/input.txt", "0123456789")
    assert documents("code") == {"train": ["a"], "val": ["b"]}
    assert documents("book") == {"train": ["012345678"], "val": ["9"]}


def test_a_folder_reports_what_it_leaves_out_and_skips_our_own(caplog):
    for name in ("a.json", "b.png", "c.tar.gz", "runs/1/run.json", "runs/1/history.csv"):
        write(name, '{"text": "0123456789"}')
    for _ in range(2):
        assert documents(".", cache_dir="cache") == {"train": ["012345678"], "val": ["9"]}
    assert "left out: 1 .png, 1 .tar" in caplog.text


def test_training_text_never_stands_in_for_a_held_out_split():
    write("data/train.txt", "a")
    write("data/test.txt", "b")
    for settings, message in [
        ({"val_path": "data"}, "data has no val split, only"),
        ({"val_path": write("copy.txt", "a")}, "copy.txt is the training text over again"),
        ({"split": "train[:5%]"}, "choose from a data.hub"),
    ]:
        with pytest.raises(UserError, match=message):
            documents("data", **settings)


def test_a_saved_dataset_keeps_its_splits():
    parts = {name: datasets.Dataset.from_dict({"body": [name]}) for name in ("train", "validation", "test")}
    datasets.DatasetDict(parts).save_to_disk("saved")
    assert documents("saved", text_column="body") == {"train": ["train"], "val": ["validation"], "test": ["test"]}


def test_a_held_out_file_is_never_trained_on():
    write("data/a.txt", "a")
    assert documents("data", val_path=write("data/b.txt", "b")) == {"train": ["a"], "val": ["b"]}
    with pytest.raises(UserError, match="nothing is left to train on"):
        documents("data/b.txt", val_path="data/b.txt")


def test_a_folder_of_held_out_files_alone_keeps_them_apart():
    write("held/val.txt", "to validate")
    write("held/test.txt", "to test")
    found = documents(write("a.txt", "to train"), val_path="held", test_path="held")
    assert found == {"train": ["to train"], "val": ["to validate"], "test": ["to test"]}
    with pytest.raises(UserError, match="held has no train split"):
        documents("held")


def test_a_hub_dataset_is_sliced(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    write("local/train.jsonl", [json.dumps({"text": text}) for text in TEXTS])
    for share in (25, 50):
        found = documents(hub="local", split=f"train[:{share}%]")
        assert found["train"] + found["val"] == TEXTS[: 40 * share // 100]


def test_an_unreachable_hub_is_named_with_a_way_on(monkeypatch):
    def load_dataset(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with pytest.raises(UserError, match=r"(?s)dataset owner/name: no route.*data.path"):
        documents(hub="owner/name")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "no text in a.txt"),
        ("a.csv", b"text\n", "no text in a.csv"),
        ("a.txt", random.Random(0).randbytes(3000), "data.encoding=utf-16.*binary file"),
        ("a.txt.gz", gzip.compress(b"tea" * 99, mtime=0)[:-9], "Cannot read a.txt.gz"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "Line 3 of a.jsonl is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "Line 2 of a.jsonl has no column 'text'; it has 'body'"),
        ("a.jsonl", b'{"text": 5}', "holds 5, which is not text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "half a character"),
        ("a.json", b'[{"text": "a"}', "Line 1 of a.json is not JSON"),
        ("a.json", b"5", "holds 5, which is not text"),
        ("a.txt", "a cup of tea".encode("utf-16-le"), "full of NULs"),
        ("a.tsv", b'id\ttext\n1\t"so\n2\tb\n3\tend"', "line 2 of a.tsv: a quote at the start"),
        ("a.csv", b"id,body\n1,a", "it has 'id', 'body'.*data.text_column="),
        ("a.csv", b'id,text\n1,"a\nb"\n2,one, two', "Line 4 of a.csv has 3 columns, not 2"),
        ("a.csv", b"text,id\nbroken\nline,1", "Line 2 of a.csv has 1 column, not 2"),
        ("a.csv", b'id,text\n1,"open\n2,b\n', "row from line 2 of a.csv"),
        ("a.parquet", b"PAR1", "Cannot read a.parquet as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        documents(name)


def test_an_unknown_encoding_is_refused():
    with pytest.raises(UserError, match="no text encoding utf-9"):
        documents(write("a.txt", "text"), encoding="utf-9")


def test_the_sample_is_large_and_repeats_no_paragraph():
    paragraphs = [paragraph for document in python_documentation() for paragraph in document.split("\n\n")]
    assert sum(map(len, paragraphs)) > 1e6
    assert len(paragraphs) == len(set(paragraphs))
