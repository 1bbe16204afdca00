import json
from collections import Counter
from pathlib import Path

import datasets
import pandas as pd
import pytest
from texts import write

from lmtrain import UserError
from lmtrain.text.classifier.corpus import LabelSurvey
from lmtrain.text.classifier.sources import texts_at

TEXTS = [f"a question about my order, number {number}" for number in range(6)]
ONE = [["billing"], ["repair"]] * 3
SEVERAL = [["billing", "urgent"], ["repair"], ["billing"], ["repair", "urgent"], ["repair"], ["billing"]]


def read(path, split="train", **options):
    part = LabelSurvey(str(path), **options).splits[split]
    return dict(zip(part.texts, map(list, part.labels), strict=True))


def labels_in(cells, **options):
    pd.DataFrame({"text": TEXTS[: len(cells)], "label": cells}).to_csv("a.csv", index=False)
    return list(read("a.csv", **options).values())


def lines(form, labels=ONE):
    return [form.format(text=text, label=own[0]) for text, own in zip(TEXTS, labels, strict=True)]


def class_folders(root="mail", suffix=".txt"):
    for number, (text, (label,)) in enumerate(zip(TEXTS, ONE, strict=True)):
        write(f"{root}/{label}/{number}{suffix}", [text])
    return root


def aligned(texts, labels):
    write(f"set/{texts}", TEXTS)
    write(f"set/{labels}", [*lines("{label}"), ""])
    return "set"


LAYOUTS = {
    "fastText": lambda: write("a.train", lines("__label__{label} {text}")),
    "fastText with the label last": lambda: write("a.txt", lines("{text} __label__{label}")),
    "tabs": lambda: write("a.txt", ["text\tlabel", *lines("{text}\t{label}")]),
    "tabs with no header or suffix": lambda: write("Collection", lines("{label}\t{text}")),
    "semicolons": lambda: write("a.dat", ["Label;Text", *lines("{label};{text}")]),
    "JSON Lines": lambda: write("a.txt", lines('{{"text": "{text}", "label": "{label}"}}')),
    "folders": class_folders,
    "folders of bare numbers": lambda: class_folders(suffix=""),
    "aligned": lambda: aligned("train_text.txt", "train_labels.txt"),
    "aligned as SNIPS": lambda: aligned("seq.in", "label"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_texts_to_train_on_and_to_classify(layout):
    path = LAYOUTS[layout]()
    assert read(path) == dict(zip(TEXTS, ONE, strict=True))
    assert sorted(texts_at(path, "text", None)) == TEXTS


def test_plain_lines_are_no_table():
    assert not texts_at(write("a.txt", TEXTS), "text", None)
    assert not texts_at(write("b.txt", ["Text, please", "Call me", "Write to me"]), "text", None)


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet"])
def test_what_inspect_writes_reads_back(verb, output):
    labels_in(list(map(",".join, SEVERAL)))
    assert not verb("inspect", "a.csv", "--as", "labels", "-o", output)[0]
    assert read(output) == dict(zip(TEXTS, SEVERAL, strict=True))


def test_folders_of_classes_keep_their_splits_and_the_unlabelled_are_no_class():
    class_folders("reviews/train")
    write("reviews/train/unsup/0.txt", "unknown")
    write("reviews/test/repair/0.txt", "broken")
    assert (len(read("reviews")), read("reviews", "test")) == (6, {"broken": ["repair"]})


def test_beside_other_classes_a_folder_named_like_a_split_is_a_class():
    for text, folder in zip(TEXTS, ["invalid", "valid", "training", "test"], strict=False):
        write(f"claims/{folder}/0.txt", text)
    assert read("claims") == {TEXTS[0]: ["invalid"], TEXTS[1]: ["valid"], TEXTS[2]: ["training"]}


def test_aligned_files_of_unequal_length_are_refused():
    write("a.txt", TEXTS)
    write("a.labels", lines("{label}")[1:])
    with pytest.raises(UserError, match="has 6 lines"):
        read("a.txt")


@pytest.mark.parametrize(
    "cell", [",".join, " | ".join, "; ".join, json.dumps, str, lambda own: str(own).replace(",", "")]
)
def test_several_labels_in_a_cell(cell):
    assert labels_in(list(map(cell, SEVERAL))) == SEVERAL


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["Food, Drink", "Travel", "Food, Drink"], [["Food, Drink"], ["Travel"], ["Food, Drink"]]),
        (["a,x", "a,y", "b,x", "b,y"], [["a", "x"], ["a", "y"], ["b", "x"], ["b", "y"]]),
        (["[ 8 20]", "[3]", "[]"], [["8", "20"], ["3"], []]),
        (["[0, 1, 1]", "[1, 0, 0]"], [["1", "2"], ["0"]]),
        ([-1, 0, 1], [["-1"], ["0"], ["1"]]),
        ([-2, -1, 2], [["-2"], ["-1"], ["2"]]),
        ([-1, 0, 1, 2], [["0"], ["1"], ["2"]]),
        ([-1, "spam", "ham"], [["spam"], ["ham"]]),
    ],
)
def test_what_a_cell_means(cells, expected):
    assert labels_in(cells) == expected


def test_a_column_for_each_class():
    table = pd.DataFrame({"key": list("abc"), "text": TEXTS[:3], "rude": [1, 0, 0], "spam": [True, True, False]})
    table.to_csv("a.csv", index=False)
    assert list(read("a.csv").values()) == [["rude", "spam"], ["spam"], []]
    table.assign(team=list("xxy")).to_csv("a.csv", index=False)
    with pytest.raises(UserError, match="does not show which column"):
        read("a.csv")
    assert list(read("a.csv", label_column="rude,spam").values()) == [["rude", "spam"], ["spam"], []]


@pytest.mark.parametrize("test", [{"label": -1}, {"id": [7, 8]}, {"label": None}])
def test_a_split_without_labels_is_left_out(test):
    Path("set").mkdir()
    pd.DataFrame({"text": TEXTS, "label": [0, 1] * 3}).to_csv("set/train.csv", index=False)
    pd.DataFrame({"text": ["one", "two"]} | test).to_csv("set/test.csv", index=False)
    assert {split: part.counts() for split, part in LabelSurvey("set").splits.items()} == {"train": Counter("01" * 3)}


@pytest.mark.parametrize("save", ["save_to_disk", "to_parquet"])
def test_a_datasets_class_names_are_kept(save):
    dataset = datasets.Dataset.from_dict({"text": TEXTS[:3], "label": [1, -1, 0]})
    getattr(dataset.cast_column("label", datasets.ClassLabel(names=["bad", "good"])), save)("a.parquet")
    assert read("a.parquet") == {TEXTS[0]: ["good"], TEXTS[2]: ["bad"]}
