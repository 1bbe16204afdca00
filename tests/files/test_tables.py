import csv
import io
import random
from pathlib import Path

import pytest

from lmtrain import UserError
from lmtrain.files.tables import guess_delimiter, read_rows


@pytest.mark.parametrize("seed", range(30))
def test_any_table_comes_back_under_its_own_delimiter(seed):
    rng = random.Random(seed)
    delimiter, width = rng.choice(",;\t"), rng.randint(2, 5)
    rows = [[f"name{column}" for column in range(width)]]
    rows += [["x" + "".join(rng.choices('ab ,;\t"\n', k=6)) for _ in range(width)] for _ in range(20)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    lines = text.getvalue().splitlines(keepends=True)
    assert guess_delimiter(lines, "\t;,") == delimiter
    assert [row for _, row in read_rows(lines, Path("a.csv"), delimiter)] == rows


def test_a_single_column_is_taken_for_commas():
    assert guess_delimiter(["text\n", "a; b\n"], "\t;,") == ","


def test_broken_quoting_names_the_line_where_its_row_starts():
    with pytest.raises(UserError, match=r"from line 4 of a\.csv"):
        list(read_rows(['"a\n', 'b",c\n', '"d"e,f\n'], Path("a.csv"), ",", first_line=2))
