import csv
import gzip
import json
import random
from pathlib import Path

import datasets
import pandas as pd
import pytest
from parallel import read, reversed_numbers, write_aligned
from texts import write

from lmtrain import UserError
from lmtrain.files import text as text_files
from lmtrain.translation.corpus.sides import Sides
from lmtrain.translation.corpus.sources import from_path
from lmtrain.translation.corpus.splits import Corpus

PAIRS = [('"Hallo, Welt', '"Hello, world'), ("Er sagte; 'ja'.", 'He said "yes".'), ("NA", "null"), ("007", "1.0")]
SWAPPED = [(target, source) for source, target in PAIRS]


def write_csv(path, rows, **dialect):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def records(pairs):
    return [{"de": source, "en": target} for source, target in pairs]


def saved(rows):
    datasets.Dataset.from_list(rows).save_to_disk("saved")
    return "saved"


WRITERS = {
    "stem": lambda pairs: write_aligned("corpus [v2].de-en", pairs),
    "txt": lambda pairs: write_aligned("corpus", pairs, (".de.txt", ".en.txt")),
    "underscore": lambda pairs: write_aligned("corpus", pairs, ("_de.txt", "_en.txt")),
    "hyphen": lambda pairs: write_aligned("corpus", pairs, ("-de.txt", "-en.txt")),
    "roles": lambda pairs: write_aligned("corpus", pairs, (".src", ".tgt")),
    "bare folder": lambda pairs: write_aligned("folder/", pairs, ("de.txt", "en.txt")),
    "glob": lambda pairs: write_aligned("corpus", pairs) + ".*",
    "tsv": lambda pairs: write("a.tsv", ["\t".join(row) for row in pairs]),
    "tsv header": lambda pairs: write("a.tsv", ["\t".join(row) for row in [("German", "English"), *pairs]]),
    "tatoeba": lambda pairs: write("deu.txt", ["\t".join([*row, "CC-BY 2.0 (France)"]) for row in pairs]),
    "csv": lambda pairs: write_csv("a.csv", [("id", "de", "en"), *((i, *row) for i, row in enumerate(pairs))]),
    "title": lambda pairs: write_csv("a.csv", [("sep=", ""), ("My corpus", ""), (), ("de", "en"), *pairs]),
    "semicolons": lambda pairs: write_csv("a.csv", [("Target", "Source"), *(p[::-1] for p in pairs)], delimiter=";"),
    "jsonl": lambda pairs: write("a.jsonl", [json.dumps(row, ensure_ascii=False) for row in records(pairs)]),
    "nested": lambda pairs: write("a.jsonl", [json.dumps({"id": 1, "translation": row}) for row in records(pairs)]),
    "parquet": lambda pairs: pd.DataFrame(records(pairs)).to_parquet("a.parquet") or "a.parquet",
    "dataset": lambda pairs: saved(records(pairs)),
    "feature": lambda pairs: saved([{"translation": row} for row in records(pairs)]),
}


@pytest.mark.parametrize("form", WRITERS)
def test_every_form_gives_the_same_pairs(form):
    assert read(WRITERS[form](PAIRS)) == {"train": PAIRS}


@pytest.mark.parametrize("form", WRITERS)
def test_nothing_but_a_line_feed_ends_a_line_and_a_blank_side_drops_its_pair(form, monkeypatch):
    monkeypatch.setattr(text_files, "CHUNK", 5)
    rng, parts = random.Random(form), [*"\r\u2028\u2029\x85\f\v\x1c \"',;é漢🙂\\", "word"]
    pairs = PAIRS + [tuple("".join(rng.choices(parts, k=rng.randrange(6))) for _ in "st") for _ in range(300)]
    tidied = [(" ".join(source.split()), " ".join(target.split())) for source, target in pairs]
    found = from_path(WRITERS[form](pairs), Sides(), "utf-8")["train"]
    assert list(zip(found.sources, found.targets, strict=True)) == [pair for pair in tidied if all(pair)]
    assert found.blank == sum(not all(pair) for pair in tidied) > 20


def test_line_ends_a_bom_gzip_and_other_encodings_change_nothing():
    pairs = [("Grüße", "greetings"), ("süß", "sweet")]
    Path("a.de.gz").write_bytes(gzip.compress("\ufeffGrüße\r\nsüß".encode()))
    write("a.en", "greetings\nsweet\n")
    assert read("a") == read(write("b.tsv", "Grüße\tgreetings\r\nsüß\tsweet", "utf-16"), encoding="utf-16")
    assert read("a") == read(write("c.tsv", "de;en\rGrüße;greetings\rsüß;sweet\r")) == {"train": pairs}


@pytest.mark.parametrize(
    ("form", "sides"),
    [
        ("stem", ("en", "de")),
        ("stem", ("EN", None)),
        ("tatoeba", ("2", "1")),
        ("tatoeba", (None, "1")),
        ("tsv header", ("english", "german")),
        ("csv", ("3", "2")),
        ("csv", (None, "de")),
        ("feature", ("en", "de")),
    ],
)
def test_the_sides_can_be_chosen(form, sides):
    assert read(WRITERS[form](PAIRS), *sides) == {"train": SWAPPED}


def test_naming_one_of_two_files_makes_it_the_source():
    assert read(write_aligned("corpus", PAIRS) + ".en") == {"train": SWAPPED}


@pytest.mark.parametrize(
    ("name", "neighbour"),
    [
        ("a.tsv", "a.tsv.bak"),
        ("a.v1.txt", "a.v2.txt"),
        ("a.dev", "a.test"),
        ("deu.txt", "fra.txt"),
        ("a.new.txt", "a.old.txt"),
    ],
)
def test_a_table_is_not_taken_for_a_side_of_its_neighbour(name, neighbour):
    write(neighbour, ["\t".join(row) for row in SWAPPED])
    assert read(write(name, ["\t".join(row) for row in PAIRS])) == {"train": PAIRS}


def test_a_models_languages_guide_the_choice_and_give_way_to_new_ones():
    pairs = reversed_numbers(40)
    assert Corpus(write_aligned("a", pairs, (".fr", ".en"))).read(["de", "en"])[1] == ["fr", "en"]
    assert Corpus(WRITERS["tsv"](pairs)).read(["de", "en"])[1] == ["de", "en"]


def test_a_header_of_other_names_is_told_from_a_first_pair():
    sentences = [("wie geht es", "how are you"), ("bis bald", "see you")]
    assert read(write_csv("a.csv", [("question", "answer"), *sentences])) == {"train": sentences}
    for first in (("Geh.", "Go."), ("Baum", "tree")):
        assert read(write_csv("a.csv", [first, ("Haus", "house"), *sentences]))["train"][0] == first


def test_a_folder_gives_its_splits_all_in_one_direction():
    write_aligned("data/train", PAIRS)
    write_aligned("data/dev", PAIRS[:1])
    write_aligned("data/test2016", PAIRS[1:2])
    write("data/train.ids", "1")
    write("data/README.txt", "About this corpus")
    assert read("data") == {"train": PAIRS, "val": PAIRS[:1], "test": PAIRS[1:2]}
    write_csv("val.csv", [("en", "de"), *SWAPPED[2:]])
    assert Corpus("data", val_path="val.csv").read()[0]["val"].sources == ["NA", "007"]


@pytest.mark.parametrize("sides", [{}, {"source_lang": "1", "target_lang": "2"}, {"source_lang": "de"}])
def test_a_held_out_file_follows_the_languages_not_their_spelling_or_order(sides):
    train = write_csv("train.csv", [("German sentences", "English sentences"), *PAIRS])
    val = write_csv("val.csv", [("source", "en", "de"), ("the web", "yes", "ja")])
    splits, _ = Corpus(train, val, test_ratio=0, **sides).read()
    assert (splits["train"].sources[2], splits["val"].sources, splits["val"].targets) == ("NA", ["ja"], ["yes"])


def test_held_out_files_stay_out_of_training_and_apart(caplog):
    write_aligned("data/corpus", PAIRS[:2])
    write_aligned("data/held/val", PAIRS[2:3])
    write_aligned("data/held/test", PAIRS[3:])
    splits, _ = Corpus("data", "data/held", "data/held").read()
    assert [len(splits["train"]), splits["val"].sources, splits["test"].sources] == [2, ["NA"], ["007"]]
    with pytest.raises(UserError, match="no train split, only val, test"):
        Corpus("data/held").read()
    write_aligned("wmt/train", PAIRS)
    read(Path(write_aligned("wmt/newstest2014", PAIRS)).parent)
    assert "not set apart: newstest2014.de" in caplog.text


def test_a_tsv_with_every_cell_in_quotes_keeps_them_and_says_so(caplog):
    assert read(write("a.tsv", '"Geh."\t"Go."')) == {"train": [('"Geh."', '"Go."')]}
    assert "read as text" in caplog.text


def test_a_hub_dataset_is_sliced(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    write("local/train.jsonl", [json.dumps({"translation": row}) for row in records(reversed_numbers(200))])
    splits, languages = Corpus(hub="local", split="train[:50%]", source_lang="en").read()
    assert ([len(pairs) for pairs in splits.values()], languages) == ([90, 5, 5], ["en", "de"])


@pytest.mark.parametrize(
    ("files", "path", "sides", "message"),
    [
        ({"a.de": "1\n2\n3\n", "a.en": "1\n2\n"}, "a", (), "a.de has 3 lines and a.en has 2"),
        ({"a.de": "x\n"}, "a", (), "only one side, a.de"),
        ({"a.de": "x", "a.en": "y"}, "a", ("fr",), "has no 'fr'; it has 'de', 'en'"),
        ({"a.de": "x", "a.en": "y"}, "a", ("de", "1"), "the same side"),
        ({"a.de": "x", "a.en": "y", "a.fr": "z"}, "a", (), "Cannot tell.*'de', 'en', 'fr'"),
        ({"a.de": "", "a.en": ""}, "a", (), "no pairs in a"),
        ({"a.de": "x\n \n", "a.en": "\ny\n"}, "a", (), "all 2 have a blank side"),
        ({"a.tsv": "x\ty\nx\n"}, "a.tsv", (), "Line 2 of a.tsv has 1 column, not 2"),
        ({"a.tsv": "x\ty\nx\tin\tside\n"}, "a.tsv", (), "Line 2 of a.tsv has 3 columns, not 2"),
        ({"a.tsv": "\nMy corpus\nx\ty\n"}, "a.tsv", (), "Line 2 of a.tsv has 1 column.*title"),
        ({"a.tsv": "x\ty\n"}, "a.tsv", ("de", "en"), r"\(no header\) has no 'de'; it has '1', '2'"),
        ({"a.tsv": "x\ty\n"}, "a.tsv", ("0", "1"), "number them from 1"),
        ({"a.tsv": "1\tGo.\tVa !\tGeh.\n3\tHi.\tSalut.\tHallo.\n"}, "a.tsv", (), "Cannot tell"),
        ({"a.csv": 'de,en\n"x,y\nx,y\n'}, "a.csv", (), "row from line 2 of a.csv"),
        ({"a.csv": "de,en\nja, gut,yes\n"}, "a.csv", (), 'Line 2 of a.csv has 3 columns.*"quotes"'),
        ({"a.jsonl": '{"de": "x", "en": "y"}\n{"de": "x"}\n'}, "a.jsonl", (), "Line 2 of a.jsonl has no 'en'"),
        ({"a.jsonl": '{"de": ["x"], "en": "y"}\n'}, "a.jsonl", (), "Line 1 of a.jsonl.*not text"),
        ({"a.jsonl": '{"de": "\\ud83d", "en": "y"}\n'}, "a.jsonl", (), "half a character"),
        ({"a/notes.md": "x"}, "a", (), "holds no table of pairs.*notes.md"),
        ({"a/deu.txt": "Go.\tGeh.", "a/fra.txt": "Go.\tVa !"}, "a", (), "like two tables"),
        ({"a/train.de": "x", "a/train.en": "y", "a/val.de": "z"}, "a", (), "only one side, val.de"),
        ({"a/1.de": "x", "a/1.en": "y", "a/2.en": "y", "a/2.fr": "z"}, "a", (), "fr -> en, and the rest as de -> en"),
        ({"a.csv": "en_id,en,sw,yo\n7,Go.,Nenda.,Lo.\n"}, "a.csv", ("en",), "Cannot tell"),
        ({}, "a", (), "no file a"),
    ],
)
def test_a_bad_corpus_is_refused_with_its_cause(files, path, sides, message):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(UserError, match=message):
        read(path, *sides)
