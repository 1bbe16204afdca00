"""Finding the files that a user names."""

import glob
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path

from lmtrain.errors import UserError, first_few

StrPath = str | os.PathLike[str]

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_OUR_OWN = {"run.json", "lmtrain.json", "train.bin"}  # these mark a run, an export and a token cache
_NOTE = re.compile(
    r"(?i:readme.*|(_about|licen[cs]e|copying)([.-].*)?|(notice|changelog|citation)(\.(txt|md|rst))?)"
    r"|LICEN[CS]E.*"  # in lower case, license_plates.csv is data
)


def user_path(path: StrPath) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises on a name such as ~draft)


def cache_folder() -> Path:
    return user_path(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lmtrain")).absolute()


def absolute(path: str | None) -> str | None:
    """Make a path absolute for a stored record, where it must hold from any working folder."""
    return str(user_path(path).absolute()) if path else path


def find_files(pattern: StrPath, suffixes: Collection[str]) -> list[Path]:
    """Return the file itself, a folder's files with one of the suffixes, or a glob's matches."""
    path = user_path(pattern)
    if path.is_dir():
        files = [file for file in path.iterdir() if file.name.lower().endswith(tuple(suffixes)) and file.name[0] != "."]
        if not files:
            raise UserError(f"The folder {path} holds no {' or '.join(suffixes)} file. Name a file or a glob instead.")
    elif path.exists():  # before globbing, as a file's name may hold a bracket
        files = [path]
    else:
        files = [Path(name) for name in glob.glob(str(path), recursive=True) if Path(name).is_file()]  # noqa: PTH207
        if not files:
            raise UserError(f"There is no file {path}. Check the path; a relative one starts from {Path.cwd()}.")
    return sorted(files)


def files_below(folder: Path) -> list[Path]:
    """Return the files in a folder and its subfolders, without hidden files and lmtrain's own folders."""
    found = []
    for parent, children, names in os.walk(folder):
        ours = bool(_OUR_OWN.intersection(names)) and Path(parent) != folder
        children[:] = [] if ours else [name for name in children if name[0] != "."]
        found += [Path(parent, name) for name in names if name[0] != "." and not ours]
    return sorted(found)


def is_note(file: Path) -> bool:
    """Whether the file is a readme, a licence or the like, which comes with a corpus and is about it."""
    return bool(_NOTE.fullmatch(file.name))


def without_notes(files: list[Path]) -> list[Path]:
    """Leave out each note that has data beside or below it. A chapter that is its folder's README stays."""
    with_data = {folder for file in files if not is_note(file) for folder in file.parents}
    return [file for file in files if not (is_note(file) and file.parent in with_data)]


def listing(files: list[Path]) -> str:
    return first_few([file.name for file in files], 8)


def unpacked_name(name: str) -> str:
    """Return a file's name without the suffix of a compression."""
    if not name.lower().endswith(COMPRESSIONS):
        return name
    return name.rpartition(".")[0] or name


def suffix_of(path: Path) -> str:
    """Return the suffix that tells the file's format, in lower case and without that of a compression."""
    return Path(unpacked_name(path.name.lower())).suffix


def make_importable(config_dir: StrPath) -> Path:
    """Let this process, and those that it starts, import the code in a user's folder of configs."""
    folder = user_path(config_dir).absolute()
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}. Give --config-dir one that holds experiment/NAME.yaml.")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))
    return folder
