"""Which files a path stands for, and which of them are the sides of one corpus."""

import glob
import logging
import re
from collections import defaultdict
from pathlib import Path

from lmtrain.errors import UserError
from lmtrain.files.paths import StrPath, files_below, find_files, listing, suffix_of, user_path
from lmtrain.files.splits import SPLIT_NAMES
from lmtrain.translation.corpus.readers import TABLES
from lmtrain.translation.corpus.sides import Sides, language_or_role

log = logging.getLogger(__name__)


def files_of(path: StrPath, sides: Sides) -> list[Path]:
    """Return the corpus files of a folder, a glob, a table, a stem, or one of a stem's files."""
    path = user_path(path)
    if path.is_dir():
        found = files_below(path)
        stems = [
            files for files in by_stem(found, sides).values() if len(files) > 1 or any(map(language_or_role, files))
        ]
        aligned = {file for files in stems for file in files.values()}
        tables = {file for file in found if suffix_of(file) in (*TABLES, ".txt") and not _is_note(file)}
        if not (files := sorted(aligned | tables)):
            raise UserError(
                f"The folder {path} holds no table of pairs, and no two files such as train.de and train.en. "
                f"It has: {listing(found) or 'nothing'}."
            )
        if others := sorted({*found} - {*files}):
            log.warning(f"Files of {path} that are left out: {listing(others)}")
        return files
    if path.is_file() and suffix_of(path) == ".txt":
        return [path]
    stem = Path(stem_and_side(path, sides)[0]) if path.is_file() else path
    siblings = by_stem(sorted(stem.parent.glob(f"{glob.escape(stem.name)}[._-]*")), sides, only=str(stem))
    files = [*siblings[str(stem)].values()]
    return files if files and (path in files or not path.is_file()) else find_files(path, TABLES)


def by_stem(files: list[Path], sides: Sides, only: str | None = None) -> dict[str, dict[str, Path]]:
    stems: dict[str, dict[str, Path]] = defaultdict(dict)
    for file in files:
        stem, side = stem_and_side(file, sides)
        if side and only in (None, stem) and stems[stem].setdefault(side, file) != file:
            raise UserError(f"{stems[stem][side]} and {file} are both the {side} side. Move one of them away.")
    return stems


def stem_and_side(file: Path, sides: Sides) -> tuple[str, str]:
    """Split a name such as `corpus.de`, `corpus.de.txt.gz`, `corpus_de.txt` or `de.txt`. A table has no side."""
    name = re.sub(r"(?i)(\.txt)?(\.gz)?$", "", file.name, count=1)
    stem, dot, side = name.rpartition(".")
    if not dot:
        stem, _, side = name.rpartition("_" if "_" in name else "-")
    is_named = language_or_role(side) or side in (sides.source, sides.target)
    is_suffix = dot and (suffix_of(file) != ".txt" or re.fullmatch("[a-z]{2,3}", side))
    if suffix_of(file) in TABLES or side.lower() in SPLIT_NAMES or not (is_suffix or is_named):
        return str(file), ""
    return str(file.parent / stem), side


def _is_note(file: Path) -> bool:
    return bool(re.match(r"(?i)_about|readme|licen[cs]e", file.name))
