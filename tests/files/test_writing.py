import errno
import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch

import lmtrain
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


ENDED_WHILE_WRITING = """
import os, sys
from pathlib import Path
from lmtrain.files.writing import atomic_folder, sole_writer, write_text
with sole_writer(Path("model")), atomic_folder(Path("model"), "config.json") as temporary:
    write_text(temporary / "config.json", "half")
    os.kill(os.getpid(), int(sys.argv[1]))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_nothing_that_blocks_an_export(trained, number):
    Path("model").mkdir()
    assert subprocess.run([sys.executable, "-c", ENDED_WHILE_WRITING, str(int(number))]).returncode == -number
    assert any(Path("model").iterdir()) == (number == signal.SIGKILL)
    lmtrain.load(trained).export("model")
    assert lmtrain.load("model").kind == "kline_tokenizer"
    assert not list(Path().rglob(".*"))


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_exports_to_one_folder_one_is_refused(trained, monkeypatch, exists):
    first, second = lmtrain.load(trained), lmtrain.load(trained)
    save_network = first.save_network

    def meanwhile(folder):
        with pytest.raises(UserError, match="Another process is writing"):
            second.export(Path("model").absolute(), overwrite=True)
        save_network(folder)

    if exists:
        Path("model").mkdir()
    monkeypatch.setattr(first, "save_network", meanwhile)
    first.export("model")
    with pytest.raises(UserError, match="not empty"):
        second.export("model")


def test_as_on_windows_no_open_file_is_replaced(trained, monkeypatch):
    opened, open_file, save_file = [], Path.open, safetensors.torch.save_file

    def unless_open(weights, name, *arguments):
        if any(str(file.name) == str(name) and not file.closed for file in opened):
            raise PermissionError(13, "Access is denied")
        save_file(weights, name, *arguments)

    model = lmtrain.load(trained)
    monkeypatch.setattr(Path, "open", lambda *given, **named: opened.append(open_file(*given, **named)) or opened[-1])
    monkeypatch.setattr(safetensors.torch, "save_file", unless_open)
    folder = model.export("model")
    assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode


@pytest.mark.parametrize("rows", [1, 2000])  # the disk fills as the workbook is closed, or as its rows are written
def test_a_full_temporary_disk_is_named(monkeypatch, rows):
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "scratch")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        with pytest.raises(UserError, match=r"temporary files.*TMPDIR"):
            write_table(pd.DataFrame({"n": range(rows)}), Path("a.xlsx"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(Path().rglob("*")) == [Path("scratch")]


@pytest.mark.parametrize("dtype", [object, "string", "category", None])
def test_a_formula_stays_text_and_a_number_stays_as_it_is(dtype):
    write_table(pd.DataFrame({"@label": pd.Series(["=1+1", None, "-1", "-1+1"], dtype=dtype), "n": -1}), Path("a.csv"))
    assert Path("a.csv").read_text().splitlines() == ["'@label,n", "'=1+1,-1", ",-1", "-1,-1", "'-1+1,-1"]
