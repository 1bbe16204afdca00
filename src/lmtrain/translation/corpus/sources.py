"""Where pairs come from: aligned files, tables, a `datasets` folder or the hub, sorted into the splits they have.

The names of the files tell which are the sides of one corpus. `PairSurvey` shows a corpus to the user.
"""

import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError
from lmtrain.files import hub
from lmtrain.files.archives import choose_files, is_compressed_copy, is_zip, open_unpacked
from lmtrain.files.paths import StrPath, find_files, is_note, listing, suffix_of, unpacked_name, user_path
from lmtrain.files.records import SIDE_FILES, Records, dataset_records, encoded_files, numbered
from lmtrain.files.splits import SPLIT_NAMES, SPLITS, by_split, not_held_out
from lmtrain.files.text import excerpt, warn_of_guessed_encodings
from lmtrain.translation.corpus.memories import MEMORY_SUFFIXES
from lmtrain.translation.corpus.pairs import Pairs
from lmtrain.translation.corpus.readers import (
    SGML_SUFFIXES,
    TABLES,
    Reading,
    from_records,
    languages_in_name,
    read_aligned,
    read_pair_table,
)
from lmtrain.translation.corpus.sides import Sides, language_or_role

log = logging.getLogger(__name__)


_HELD_OUT = re.compile(r"(?i)(test|tst|dev)\d{4}")  # as WMT and IWSLT name theirs

_LAST_RESORT = (
    *SIDE_FILES,
    *SGML_SUFFIXES,
    *MEMORY_SUFFIXES,
)  # beside plain files, markup is their original or a test set

_SHOWN = 3  # pairs, by `inspect`


def from_path(path: StrPath, sides: Sides, encoding: str | None, without: Collection[Path] = ()) -> dict[str, Pairs]:
    """Read the pairs at a path by split, `train` first. A corpus that names no splits is all `train`."""
    if hub.is_saved_dataset(user_path(path)):
        return from_dataset(hub.saved_dataset(user_path(path)), sides)
    files = not_held_out(files_of(path, sides), without, path)
    if user_path(path) in files and len(files) > 1 and not (sides.source or sides.target or sides.known_names):
        sides.source = stem_and_side(user_path(path), sides)[1]
    for stem, by_side in by_stem(files, sides).items():
        (side, file), *others = by_side.items()
        if not others and language_or_role(side) and suffix_of(file) != ".txt":
            raise UserError(f"{stem} has only one side, {file.name}. Put the other language's file beside it.")
    groups = by_split(files, (*TABLES, ".txt"))
    doubtful = [file for file in groups.get("train", []) if _HELD_OUT.search(file.name)]
    if 0 < len(doubtful) < len(files):
        log.warning(f"These are not set apart: {listing(doubtful)}. Name held-out ones in data.val_path.")
    return {split: _from_files(groups[split], sides, encoding) for split in SPLITS if split in groups}


def from_dataset(parts: hub.Parts, sides: Sides) -> dict[str, Pairs]:
    in_order = {split: parts[split] for split in SPLITS if split in parts}
    return {split: from_rows(dataset_records(rows, name), name, sides) for split, (name, rows) in in_order.items()}


def from_rows(records: Records, name: str, sides: Sides) -> Pairs:
    return _join([(name, from_records(records, sides))])


def from_two_files(source: Any, reference: StrPath, encoding: str | None) -> Pairs:
    """Read pairs from a file of sources and a file of their references, whatever the two are called."""
    if not isinstance(source, str | os.PathLike):
        raise UserError("A file of references needs a file of sources, as in: evaluate MODEL news.de --ref news.en")
    files = {"source": user_path(source), "reference": user_path(reference)}
    warn_of_guessed_encodings(files.values(), encoding)
    return _join([(f"{source} and {reference}", read_aligned(files, "", Sides(*files), encoding))])


def to_score(source: Any, sides: Sides, encoding: str | None) -> Pairs:
    """Read pairs from a path, a table or a list. Of several splits, take the test split, or else validation."""
    if isinstance(source, str | os.PathLike):
        return list(from_path(source, sides, encoding).values())[-1]
    if isinstance(source, Mapping) and all(hasattr(part, "column_names") for part in source.values()):
        raise UserError(f"The dataset has the splits {', '.join(source)}. Give one of them.")
    if isinstance(source, Mapping) or hasattr(source, "columns"):
        import pandas as pd  # slow to import

        table = pd.DataFrame(source).astype(object)
        names = [name if isinstance(name, str) else str(index) for index, name in enumerate(table, 1)]
        source = table.where(table.notna(), None).set_axis(names, axis=1).to_dict("records")
    return from_rows(numbered(map(_record, source), "the given pairs"), "the given pairs", sides)


def _record(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    if isinstance(row, str) or len(row) != 2:
        raise UserError(f"{str(row)[:60]!r} is not a pair. Give a list of (source, reference) pairs.")
    return {"source": row[0], "target": row[1]}


def _join(readings: list[tuple[str, Reading]]) -> Pairs:
    (name, (direction, _)), *others = readings
    pairs = Pairs(name + (f" and {listing([Path(other) for other, _ in others])}" if others else ""), direction)
    for _, (_, rows) in readings:
        pairs.extend(rows)
    if not len(pairs):
        cause = f": all {pairs.blank:,} have a blank side" if pairs.blank else ""
        raise UserError(f"There are no pairs in {pairs.origin}{cause}. Name a corpus that holds some.")
    return pairs


def _from_files(files: list[Path], sides: Sides, encoding: str | None) -> Pairs:
    warn_of_guessed_encodings(encoded_files(one for one in files if suffix_of(one) not in MEMORY_SUFFIXES), encoding)
    readings = []
    tables = set(files)
    for stem, by_side in by_stem(files, sides).items():
        if len(by_side) > 1:
            readings.append((stem, read_aligned(by_side, stem, sides, encoding)))
            tables -= set(by_side.values())
    return _join(readings + [(str(file), read_pair_table(file, sides, encoding)) for file in sorted(tables)])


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
    files = list(by_stem(beside, sides, only=str(stem))[str(stem)].values())
    if files and (path in files or not path.is_file()):
        return files
    return [one for file in find_files(path, TABLES) for one in (files_of(file, sides) if is_zip(file) else [file])]


def _corpus_files(found: list[Path], sides: Sides) -> list[Path]:
    stems = [files for files in by_stem(found, sides).values() if len(files) > 1 or any(map(language_or_role, files))]
    tables = {file for file in found if (_is_table(file) or suffix_of(file) == ".txt") and not is_note(file)}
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
    if suffix_of(file) in TABLES:
        return True
    if not languages_in_name(file) or file.is_dir():
        return False
    with open_unpacked(file) as content:
        start = content.read(1 << 16)
    return start.count(b"\t") > start.count(b"\n") / 2


class PairSurvey:
    """What `lmtrain inspect --as pairs` shows and writes."""

    def __init__(
        self,
        path: str,
        source_lang: str | None = None,
        target_lang: str | None = None,
        encoding: str | None = None,
        ref: str | None = None,
    ) -> None:
        if ref and (source_lang or target_lang):
            raise UserError("With --ref, the two files are the sides. Leave out --source-lang and --target-lang.")
        if ref:
            self.splits = {"test": from_two_files(path, ref, encoding)}
            self.files = [user_path(path), user_path(ref)]
        else:
            self.splits = from_path(path, Sides(source_lang, target_lang), encoding)
            is_dataset = hub.is_saved_dataset(user_path(path))
            self.files = [] if is_dataset else files_of(path, Sides(source_lang, target_lang))

    def describe(self) -> str:
        return "\n\n".join(self._describe(split, pairs) for split, pairs in self.splits.items())

    def rows(self) -> Iterator[dict[str, str]]:
        for pairs in self.splits.values():
            for source, target in zip(pairs.sources, pairs.targets, strict=True):
                yield {"source": source, "target": target}

    def _describe(self, split: str, pairs: Pairs) -> str:
        title = pairs.origin if len(self.splits) == 1 else f"{pairs.origin} ({split})"
        lines = [excerpt(f"{title}: {pairs.direction}", 1000)]
        for number, (source, target) in enumerate(zip(pairs.sources[:_SHOWN], pairs.targets, strict=False), 1):
            lines += [f"  {number}: {excerpt(source)}", f"     {excerpt(target)}"]
        return "\n".join([*lines, f"Pairs: {len(pairs):,}. Dropped for a blank side: {pairs.blank:,}."])
