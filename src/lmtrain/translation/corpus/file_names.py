"""Which files a path stands for, and which of them are the sides of one corpus."""

import glob
import logging
import re
from collections import defaultdict
from pathlib import Path

from lmtrain.errors import UserError
from lmtrain.files.archives import choose_files, is_compressed_copy, is_zip, open_unpacked
from lmtrain.files.paths import StrPath, find_files, listing, suffix_of, unpacked_name, user_path
from lmtrain.files.records import SIDE_FILES
from lmtrain.files.splits import SPLIT_NAMES
from lmtrain.translation.corpus.markup import SGML_SUFFIXES
from lmtrain.translation.corpus.readers import TABLES, languages_in_name
from lmtrain.translation.corpus.sides import Sides, language_or_role

log = logging.getLogger(__name__)

_LAST_RESORT = (*SIDE_FILES, *SGML_SUFFIXES, ".tmx")  # beside plain files, markup is their original or a test set


def files_of(path: StrPath, sides: Sides) -> list[Path]:
    """Return the corpus files of a folder, a zip, a glob, a table, a stem, or one of a stem's files."""
    path = user_path(path)
    if path.is_dir() or is_zip(path):
        files, others = choose_files(path, lambda found: _corpus_files(found, sides), _LAST_RESORT)
        if not files:
            raise UserError(
                f"The folder {path} holds no table of pairs, and no two files such as train.de and train.en. "
                f"It has: {listing(others) or 'nothing'}."
            )
        if others:
            log.warning(f"Files of {path} that are left out: {listing(others)}")
        return files
    if path.is_file() and suffix_of(path) == ".txt":
        return [path]
    stem = Path(stem_and_side(path, sides)[0]) if path.is_file() else path
    beside = sorted(stem.parent.glob(f"{glob.escape(stem.name)}[._-]*"))
    beside = [file for file in beside if file == path or not is_compressed_copy(file, beside)]
    files = [*by_stem(beside, sides, only=str(stem))[str(stem)].values()]
    if files and (path in files or not path.is_file()):
        return files
    return [one for file in find_files(path, TABLES) for one in (files_of(file, sides) if is_zip(file) else [file])]


def _corpus_files(found: list[Path], sides: Sides) -> list[Path]:
    stems = [files for files in by_stem(found, sides).values() if len(files) > 1 or any(map(language_or_role, files))]
    tables = {file for file in found if (_is_table(file) or suffix_of(file) == ".txt") and not _is_note(file)}
    return sorted({file for files in stems for file in files.values()} | tables)


def by_stem(files: list[Path], sides: Sides, only: str | None = None) -> dict[str, dict[str, Path]]:
    stems: dict[str, dict[str, Path]] = defaultdict(dict)
    for file in files:
        stem, side = stem_and_side(file, sides)
        if side and only in (None, stem) and stems[stem].setdefault(side, file) != file:
            raise UserError(f"{stems[stem][side]} and {file} are both the {side} side. Move one of them away.")
    return stems


def stem_and_side(file: Path, sides: Sides) -> tuple[str, str]:
    """Split a name such as `corpus.de`, `corpus.de.txt.gz`, `corpus_de.txt` or `a-src.de.sgm`. A table has no side."""
    name = re.sub(r"(?i)\.txt$", "", unpacked_name(file.name))
    name = re.sub(r"(?i)(?:[-_.](?:src|ref))?(\.[a-z]{2,3})\.(?:sgml?|xml)$", r"\1", name)
    stem, dot, side = name.rpartition(".")
    if not dot:
        stem, _, side = name.rpartition("_" if "_" in name else "-")
    is_named = language_or_role(side) or side in (sides.source, sides.target)
    is_suffix = dot and (suffix_of(file) != ".txt" or re.fullmatch("[a-z]{2,3}", side))
    if _is_table(file) or is_zip(file) or side.lower() in SPLIT_NAMES or not (is_suffix or is_named):
        return str(file), ""
    return str(file.parent / stem), side


def _is_table(file: Path) -> bool:
    """A name such as `corpus.en-de` is a table's if the file has tabs, and `corpus.pt-br` is else one side."""
    if suffix_of(file) in TABLES or not languages_in_name(file) or file.is_dir():
        return suffix_of(file) in TABLES
    with open_unpacked(file) as content:
        start = content.read(1 << 16)
    return start.count(b"\t") > start.count(b"\n") / 2


def _is_note(file: Path) -> bool:
    return bool(re.match(r"(?i)_about|readme|licen[cs]e", file.name))
