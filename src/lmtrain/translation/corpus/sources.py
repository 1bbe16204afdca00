"""Where pairs come from: aligned files, tables, a `datasets` folder or the hub, sorted into the splits they have."""

import logging
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError
from lmtrain.files import datasets
from lmtrain.files.json_rows import numbered
from lmtrain.files.paths import StrPath, listing, suffix_of, user_path
from lmtrain.files.records import Records, dataset_records
from lmtrain.files.splits import SPLITS, by_split, not_held_out
from lmtrain.translation.corpus.file_names import by_stem, files_of, stem_and_side
from lmtrain.translation.corpus.pairs import Pairs
from lmtrain.translation.corpus.readers import TABLES, Reading, from_records, read_aligned, read_table
from lmtrain.translation.corpus.sides import Sides, language_or_role

log = logging.getLogger(__name__)

_HELD_OUT = re.compile(r"(?i)(test|tst|dev)\d{4}")  # as WMT and IWSLT name theirs


def from_path(path: StrPath, sides: Sides, encoding: str, without: Collection[Path] = ()) -> dict[str, Pairs]:
    """Read the pairs at a path by split, `train` first. A corpus that names no splits is all `train`."""
    if datasets.is_saved(user_path(path)):
        return from_dataset(datasets.from_disk(user_path(path)), sides)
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


def from_dataset(parts: datasets.Parts, sides: Sides) -> dict[str, Pairs]:
    in_order = {split: parts[split] for split in SPLITS if split in parts}
    return {split: from_rows(dataset_records(rows, name), name, sides) for split, (name, rows) in in_order.items()}


def from_rows(records: Records, name: str, sides: Sides) -> Pairs:
    return _join([(name, from_records(records, sides))])


def from_two_files(source: Any, reference: StrPath, encoding: str) -> Pairs:
    """Read pairs from a file of sources and a file of their references, whatever the two are called."""
    if not isinstance(source, str | os.PathLike):
        raise UserError("A file of references needs a file of sources, as in: evaluate MODEL news.de --ref news.en")
    files = {"source": user_path(source), "reference": user_path(reference)}
    return _join([(f"{source} and {reference}", read_aligned(files, "", Sides(*files), encoding))])


def to_score(source: Any, sides: Sides, encoding: str) -> Pairs:
    """Read pairs from a path, a table or a list. Of several splits, take the test split, or else validation."""
    if isinstance(source, str | os.PathLike):
        return [*from_path(source, sides, encoding).values()][-1]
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


def _from_files(files: list[Path], sides: Sides, encoding: str) -> Pairs:
    readings, tables = [], set(files)
    for stem, by_side in by_stem(files, sides).items():
        if len(by_side) > 1:
            readings.append((stem, read_aligned(by_side, stem, sides, encoding)))
            tables -= {*by_side.values()}
    return _join(readings + [(str(file), read_table(file, sides, encoding)) for file in sorted(tables)])
