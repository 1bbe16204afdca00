"""What is written in any format reads back as it was."""

import csv
import random
import re
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from lmtrain import UserError
from lmtrain.files import records
from lmtrain.files.output import write_rows, write_table
from lmtrain.text.corpus.readers import read_records
from lmtrain.translation.corpus.readers import read_pair_table
from lmtrain.translation.corpus.sides import Sides

SEEDS = 25
SUFFIXES = [".csv", ".tsv", ".csv.gz", ".json", ".jsonl", ".parquet", ".feather", ".xlsx"]
PIECES = [
    *"=+-@'\",;|\t\r\n \\#",
    "-1",
    "007",
    "1.50",
    "NA",
    "null",
    "süß",
    "猫",
    "a few words",
    "\u2028",
    "<r>",
    "</r>",
]
PIECES += ["\r\n", "\r=1+1", "_x000D_", "\x1b", "sep=", "text"]


def random_rows(seed, columns):
    rng = random.Random(seed)
    pieces = rng.sample(PIECES, rng.choice([2, 5, len(PIECES)]))

    def text():
        cell = "".join(rng.choices(pieces, k=rng.randint(1, 4)))
        return cell if cell.strip() else f"{cell}a"  # a blank row is dropped

    return [{name: text() for name in columns} for _ in range(rng.choice([1, 3, 20]))]


def with_line_ends(rows, suffix, end):
    """Delimited text is read as any text is, with one kind of line end."""
    if not suffix.startswith((".csv", ".tsv")):
        return rows
    return [{name: re.sub(r"\r\n|\r", end, cell) for name, cell in row.items()} for row in rows]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("columns", [["text"], ["text", "label"]])
def test_texts_and_labels(suffix, columns):
    path = Path(f"a{suffix}")
    for seed in range(SEEDS):
        rows = random_rows(seed, columns)
        write_rows(rows, path)
        assert [row for _, row in read_records(path, "text", "utf-8")] == with_line_ends(rows, suffix, "\n"), seed


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_pairs(suffix):
    """A sentence is one line, in which all white space is alike."""
    path = Path(f"a{suffix}")
    for seed in range(SEEDS):
        rows = random_rows(seed, ["source", "target"])
        write_rows(rows, path)
        _, pairs = read_pair_table(path, Sides(None, None), "utf-8")
        assert [[*map(str.split, pair)] for pair in pairs] == [[*map(str.split, row.values())] for row in rows], seed


@pytest.mark.parametrize(("suffix", "delimiter"), [(".csv", ","), (".tsv", "\t")])
def test_another_program_finds_the_same_rows_and_no_formula(suffix, delimiter):
    path = Path(f"a{suffix}")
    for seed in range(SEEDS):
        rows = random_rows(seed, ["text", "=label"])
        write_rows(rows, path)
        with path.open(newline="", encoding="utf-8") as file:
            found = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        for cell, text in zip(found, [*rows[0], *(text for row in rows for text in row.values())], strict=True):
            assert cell in (text, f"'{text}")
            assert cell.lstrip()[0] not in "=+-@" or float(cell) == float(text)


def test_a_workbook_has_no_formula_and_no_markup_from_a_text():
    write_rows([{"=1+1": "<r><t>a</t></r>"}], Path("a.xlsx"))
    cells = [(cell.value, cell.data_type) for cell in openpyxl.load_workbook("a.xlsx").active["A"]]
    assert cells == [("=1+1", "s"), ("<r><t>a</t></r>", "s")]


@pytest.mark.parametrize("suffix", [".parquet", ".feather", ".json"])
@pytest.mark.parametrize("cell", ["a" * 101, [{"role": "user", "content": "a" * 60}] * 2], ids=["text", "chat"])
def test_a_cell_has_the_limit_of_a_line(monkeypatch, suffix, cell):
    monkeypatch.setattr(records, "LONGEST_LINE", 100)
    write_table(pd.DataFrame({"text": [cell]}), Path(f"a{suffix}"))
    with pytest.raises(UserError, match=r"Row 1 of .* has over 100 characters"):
        list(read_records(Path(f"a{suffix}"), "text", None))
