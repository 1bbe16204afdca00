"""Where labelled texts come from. Each layout is turned into records, as a table has them.

The layouts are a table under any suffix, fastText's lines, a folder for each class, aligned files of texts and labels,
and a `datasets` dataset.
"""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError
from lmtrain.files import hub
from lmtrain.files.archives import choose_files, is_pipe, is_zip, open_unpacked
from lmtrain.files.paths import StrPath, is_note, listing, suffix_of, unpacked_name, user_path
from lmtrain.files.records import SIDE_FILES, Records, dataset_records, encoded_files, format_of, json_tables
from lmtrain.files.splits import SPLIT_NAMES, SPLITS, by_split, not_held_out
from lmtrain.files.tables import aligned_lines
from lmtrain.files.text import read_chunks, warn_of_guessed_encodings
from lmtrain.text.corpus import readers
from lmtrain.text.corpus.sources import text_files

log = logging.getLogger(__name__)

_FASTTEXT = re.compile(r"(?<!\S)__label__(\S+?)(?:,| ,)?(?:\s+|$)")  # its own scripts put a comma after the label
_LABEL_WORDS = {"label", "labels"}  # in a file's name
_TEXT_WORDS = {"text", "texts", "sentence", "sentences", "data", "seq", "in", "txt"}
_UNLABELLED_FOLDERS = {"unsup", "unlabeled", "unlabelled", "test"}  # a test split with labels has subfolders
_SUFFIXES = (*readers.SUFFIXES, ".eml", ".dat", ".data", ".tab", ".ft", ".in", ".train", ".valid", ".dev", ".test")
_MAPPING = "mapping.txt"
_LOOK_AHEAD = 20  # lines

ClassNames = dict[str, list[str]]  # by column, the names that its numbers stand for


@dataclass
class Table:
    name: str
    records: Callable[[], Records]
    files: Collection[Path] = ()
    class_names: ClassNames = field(default_factory=dict)


def from_path(path: StrPath, column: str, encoding: str | None, without: Collection[Path] = ()) -> dict[str, Table]:
    """Return the labelled texts at a path, by split. Those that name no splits are all `train`."""
    root = user_path(path)
    if hub.is_saved_dataset(root):
        return from_dataset(hub.saved_dataset(root))
    is_folder = root.is_dir() or is_zip(root)
    files, others = choose_files(root, _data_files, SIDE_FILES) if is_folder else ([], [])
    files = not_held_out(files or text_files(path), without, path)
    partners = _aligned(files, list(root.parent.iterdir()) if root.is_file() and not is_folder else files)
    classes = _class_folders(files, root, column, encoding) if is_folder and not partners else {}
    if classes:
        groups, read = classes, _class_record
    elif partners:
        groups, read = by_split(list(partners), _SUFFIXES), partial(_aligned_records, partners)
    else:
        groups, read = by_split(_tables_among(files, column, encoding), readers.SUFFIXES), file_records
    used = {*chain.from_iterable(groups.values()), *partners.values()}
    left_out = [file for file in (*files, *others) if file not in used and not is_note(file) and file.name != _MAPPING]
    if left_out:
        log.warning(f"These files of {path} are left out: {listing(left_out)}.")
    warn_of_guessed_encodings(encoded_files(file for group in groups.values() for file in group), encoding)

    def table(group: list[Path]) -> Table:
        name = str(group[0]) + (f" and {len(group) - 1:,} more" if len(group) > 1 else "")
        own = [*group, *(partners[file] for file in group if file in partners)]
        names = _mapping_beside(group[0], encoding) if partners else _parquet_class_names(group[0])
        return Table(name, lambda: (row for file in group for row in read(file, column, encoding)), own, names)

    return {split: table(groups[split]) for split in SPLITS if split in groups}


def from_dataset(parts: hub.Parts) -> dict[str, Table]:
    return {
        split: Table(name, partial(dataset_records, part, name), class_names=class_names_of(part))
        for split, (name, part) in parts.items()
    }


def class_names_of(dataset: Any) -> ClassNames:
    """Return the names that a `datasets.Dataset` has for its classes. Any other table has none."""
    is_dataset = hasattr(type(dataset), "features")  # a DataFrame may have a column of that name
    return _class_names(dataset.features.to_dict()) if is_dataset else {}


def to_score(path: StrPath, column: str, encoding: str | None) -> Table:
    """Return the held-out split at a path, or all that it has."""
    parts = from_path(path, column, encoding)
    found = parts.get("test") or parts.get("val") or parts["train"]
    if len(parts) > 1:
        log.info(f"Reading {found.name}")
    return found


def texts_at(path: StrPath, column: str, encoding: str | None) -> list[str]:
    """Return the texts of a layout that the reader of plain text would misread, and for any other, none."""
    root = user_path(path)
    if hub.is_saved_dataset(root):
        return []
    if root.is_dir() or is_zip(root):
        files = choose_files(root, _data_files, SIDE_FILES)[0]
        is_labelled = bool(_aligned(files, files) or _class_folders(files, root, column, encoding))
    else:
        files, is_labelled = [root], False
    if not is_labelled and not (
        files and all(has_rows(file, column, encoding) for file in _tables_among(files, column, encoding))
    ):
        return []
    return list(readers.texts_of(to_score(path, column, encoding).records(), column))


def file_records(path: Path, column: str, encoding: str | None) -> Records:
    """Yield a file's rows. Without the suffix of a table, its first lines tell the format."""
    start = [] if readers.is_table(path) else _first_lines(path, encoding)
    if _is_fasttext(start):
        return _fasttext_records(path, column, encoding)
    if _is_json(start):
        return json_tables(path, encoding, lambda names: True)[""]
    return readers.table_records(path, column, encoding, keeps_blanks=True)


def has_rows(path: Path, column: str, encoding: str | None) -> bool:
    """Whether a file that is not named as a table holds one all the same, and not just a text on each line."""
    if readers.is_table(path) or is_pipe(path):
        return False
    start = _first_lines(path, encoding)
    if _is_fasttext(start) or _is_json(start):
        return True
    tabs = {line.strip().count("\t") for line in start}
    if len(start) > 1 and len(tabs) == 1 and 0 not in tabs:
        return True
    marks = [mark for mark in "\t,;|" if 2 * sum(mark in line for line in start) > len(start)]
    headers = [[cell.strip('" \r') for cell in start[0].split(mark)] for mark in marks]
    return any(readers.alike_columns(header, column) for header in headers)


def _first_lines(path: Path, encoding: str | None) -> list[str]:
    if is_pipe(path) or format_of(path) != "text":
        return []
    return list(islice(filter(str.strip, aligned_lines(path, encoding)), _LOOK_AHEAD))


def _is_fasttext(lines: list[str]) -> bool:
    return any(map(_FASTTEXT.search, lines))


def _is_json(lines: list[str]) -> bool:
    return bool(lines) and all(line.startswith('{"') and line.rstrip().endswith("}") for line in lines)


def _fasttext_records(path: Path, column: str, encoding: str | None) -> Records:
    for number, line in enumerate(aligned_lines(path, encoding), 1):
        if line.strip():
            record = {column: _FASTTEXT.sub("", line).strip(), "labels": _FASTTEXT.findall(line) or None}
            yield f"Line {number:,} of {path}", record


def _data_files(files: list[Path]) -> list[Path]:
    """Choose a folder's tables and texts. Many classic corpora give theirs no suffix, or a number."""
    return [
        file for file in files if suffix_of(file) in _SUFFIXES or re.fullmatch(r"(\.\d+|\.labels?)?", suffix_of(file))
    ]


def _tables_among(files: list[Path], column: str, encoding: str | None) -> list[Path]:
    """Beside a table, a file of plain lines is a note, such as the list of its classes."""
    tables = [file for file in files if readers.is_table(file) or has_rows(file, column, encoding)]
    return [file for file in tables if not is_note(file)] or [file for file in files if not is_note(file)] or files


def _name_words(file: Path) -> list[str]:
    return re.findall(r"[^\W_]+", unpacked_name(file.name).lower())


def _aligned(files: list[Path], beside: list[Path]) -> dict[Path, Path]:
    """Match each file of texts with its file of labels, as `train_text.txt` with `train_labels.txt`."""

    def stem(file: Path) -> tuple[object, ...]:
        return file.parent, *(word for word in _name_words(file) if word not in _TEXT_WORDS | _LABEL_WORDS)

    label_files = {
        stem(file): file for file in beside if _LABEL_WORDS & {*_name_words(file)} and not readers.is_table(file)
    }
    texts = [file for file in files if not readers.is_table(file) and _LABEL_WORDS.isdisjoint(_name_words(file))]
    return {file: label_files[stem(file)] for file in texts if stem(file) in label_files}


def _aligned_records(partners: dict[Path, Path], path: Path, column: str, encoding: str | None) -> Records:
    texts, labels = ([line.strip() for line in aligned_lines(file, encoding)] for file in (path, partners[path]))
    shorter, longer = sorted((texts, labels), key=len)
    if not any(longer[len(shorter) :]):  # blank lines at the end of one file
        del longer[len(shorter) :]
    if len(texts) != len(labels):
        raise UserError(
            f"{path} has {len(texts):,} lines, and {partners[path]} has {len(labels):,}. Give each text a line in both."
        )
    for number, (text, label) in enumerate(zip(texts, labels, strict=True), 1):
        yield f"Line {number:,} of {partners[path]}", {column: text, "label": label}


def _mapping_beside(file: Path, encoding: str | None) -> ClassNames:
    """Read the `mapping.txt` that names the numbers of aligned labels, as TweetEval's does."""
    mapping = file.with_name(_MAPPING)
    lines = [line.strip().split("\t") for line in aligned_lines(mapping, encoding)] if mapping.is_file() else []
    names = [cells[1] for number, cells in enumerate(lines) if cells[0] == str(number) and len(cells) > 1]
    return {"label": names} if names else {}


def _class_folders(files: list[Path], root: Path, column: str, encoding: str | None) -> dict[str, list[Path]]:
    """Return by split the files that lie in a folder for each class, or nothing if that is not the layout."""
    texts = [file for file in files if len(file.relative_to(root).parts) > 1]
    texts = [file for file in texts if not readers.is_table(file) and not is_note(file)]
    texts = [file for file in texts if file.parent.name.lower() not in _UNLABELLED_FOLDERS]
    # Beside other classes, `valid` or `training` is a class too.
    with_classes = {file.parent.parent for file in texts if file.parent.name.lower() not in SPLIT_NAMES}
    groups: dict[str, list[Path]] = {}
    for file in texts:
        if file.parent.parent in with_classes:
            above = re.findall("[a-z]+", " ".join(file.relative_to(root).parts[:-2]).lower())
            split = next((SPLIT_NAMES[word] for word in above if word in SPLIT_NAMES), "train")
            groups.setdefault(split, []).append(file)
    chosen = [file for group in groups.values() for file in group]
    is_most = len(chosen) > sum(map(readers.is_table, files))
    if len({file.parent.name for file in chosen}) < 2 or not is_most:
        return {}
    if all(has_rows(file, column, encoding) for file in chosen[:_LOOK_AHEAD]):
        return {}
    return groups


def _class_record(path: Path, column: str, encoding: str | None) -> Records:
    yield str(path), {column: "".join(read_chunks(path, encoding)).strip(), "label": [path.parent.name]}


def _parquet_class_names(path: Path) -> ClassNames:
    """`datasets` keeps its features in the schema of a Parquet file."""
    if is_pipe(path) or format_of(path) != "Parquet":
        return {}
    import pyarrow.parquet  # slow to import

    try:
        with open_unpacked(path, whole=True) as file:
            about = pyarrow.parquet.read_schema(file).metadata[b"huggingface"]
        return _class_names(json.loads(about)["info"]["features"])
    except (LookupError, TypeError, ValueError, AttributeError, OSError):  # another tool's, or refused when it is read
        return {}


def _class_names(features: Mapping[str, Any]) -> ClassNames:
    def names(feature: Any) -> Iterator[str]:
        if isinstance(feature, list) and feature:
            yield from names(feature[0])
        elif isinstance(feature, Mapping) and feature.get("_type") == "ClassLabel":
            yield from map(str, feature["names"])
        elif isinstance(feature, Mapping):
            yield from names(feature.get("feature"))

    found = {column: list(names(feature)) for column, feature in features.items()}
    return {column: own for column, own in found.items() if own}
