import errno
import os
from pathlib import Path

import pandas as pd
import pytest

from lmtrain import UserError
from lmtrain.files.output import write_table
from lmtrain.files.writing import atomic_folder, atomic_write, write_text


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "results.json"
    write_text(path, "old")
    with pytest.raises(UserError, match="No space"), atomic_write(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("renames", range(3))
def test_a_folder_that_is_cut_short_never_opens_as_a_mix(monkeypatch, renames):
    def fill(text):
        with atomic_folder(Path("model"), "config.json") as temporary:
            for name in ("a", "config.json", "z"):
                (temporary / name).write_text(text)

    def replace(self, target, left=iter(range(renames))):  # noqa: B008
        if next(left, None) is None:
            raise KeyboardInterrupt
        return os.replace(self, target)  # noqa: PTH105

    fill("old")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace)
        fill("new")
    assert sorted(path.name for path in Path("model").iterdir()) == ["a", "z"]
    fill("new")
    assert [path.read_text() for path in Path("model").iterdir()] == ["new"] * 3


@pytest.mark.parametrize("dtype", [object, "string", None])
def test_a_formula_stays_text_in_any_column_of_strings(dtype):
    write_table(pd.DataFrame({"label": pd.Series(["=1+1", None, "a"], dtype=dtype), "n": -1}), Path("a.csv"))
    assert Path("a.csv").read_text().splitlines() == ["label,n", "'=1+1,-1", ",-1", "a,-1"]


def test_apostrophes_that_stay_are_counted(caplog):
    write_table(pd.DataFrame({"symbol": ["@ES"], "text": ["plain"]}), Path("a.csv"))
    assert not caplog.text
    write_table(pd.DataFrame({"source": ["- Hallo!", "@anna danke"], "target": ["- Hi!", "thanks"]}), Path("a.tsv"))
    assert Path("a.tsv").read_text() == "source\ttarget\n'- Hallo!\t'- Hi!\n'@anna danke\tthanks\n"
    (warning,) = caplog.messages
    assert "before 3 text(s)" in warning and ".jsonl or .parquet" in warning
