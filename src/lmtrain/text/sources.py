"""Where text comes from: files, a `datasets` folder or the hub, each sorted into the splits that it has."""

import hashlib
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmtrain.core.errors import UserError, first_line
from lmtrain.core.files import StrPath, user_path
from lmtrain.text import folders, readers
from lmtrain.text.folders import SPLIT_NAMES
from lmtrain.text.readers import Document

log = logging.getLogger(__name__)


@dataclass
class Source:
    name: str
    documents: Callable[[], Iterator[Document]]
    digest: Callable[[], str]  # of the content, as a file's size and time can stay the same when it changes
    files: Collection[Path] = ()

    @property
    def is_one_text(self) -> bool:
        return [readers.format_of(file) for file in self.files] == [".txt"]


def from_texts(name: str, texts: Collection[Any]) -> Source:
    return Source(name, lambda: readers.cell_documents(texts, name), lambda: _digest(repr(list(texts))))


def from_path(path: StrPath, column: str, encoding: str, without: Collection[Path] = ()) -> dict[str, Source]:
    """By split. Text that names no splits is all `train`."""
    folder = user_path(path)
    if any((folder / marker).is_file() for marker in ("dataset_dict.json", "state.json")):
        return _from_saved_dataset(folder, column)
    held_out = {file.resolve() for file in without}
    if not (files := [file for file in folders.text_files(path) if file.resolve() not in held_out]):
        raise UserError(
            f"{path} is held out as well, so nothing is left to train on. Name other files for one of them."
        )
    return {split: _from_files(group, column, encoding) for split, group in folders.by_split(files).items()}


def from_hub(name: str, subset: str | None, split: str | None, column: str) -> dict[str, Source]:
    try:
        dataset = _datasets().load_dataset(name, subset, split=split)
    except Exception as error:  # its own, the system's and its HTTP client's errors share no base
        raise UserError(
            f"Cannot load the dataset {name}: {first_line(error)}\n"
            "Check data.hub, data.subset, data.split and the connection, or download the text and set data.path."
        ) from error
    return _from_dataset(dataset, f"{name} {split or ''}".strip(), column, lambda part: part._fingerprint)


def _from_files(files: list[Path], column: str, encoding: str) -> Source:
    return Source(
        name=str(files[0]) + (f" and {len(files) - 1:,} more" if len(files) > 1 else ""),
        documents=lambda: (document for file in files for document in readers.read_documents(file, column, encoding)),
        digest=lambda: _digest_files(files),
        files=files,
    )


def _from_saved_dataset(folder: Path, column: str) -> dict[str, Source]:
    try:
        dataset = _datasets().load_from_disk(str(folder.absolute()))
    except Exception as error:
        raise UserError(f"Cannot read the dataset in {folder}: {first_line(error)}. Save it again.") from error
    return _from_dataset(
        dataset, str(folder), column, lambda part: _digest_files([Path(file["filename"]) for file in part.cache_files])
    )


def _from_dataset(dataset: Any, name: str, column: str, digest: Callable[[Any], str]) -> dict[str, Source]:
    def source(part: Any, label: str) -> Source:
        return Source(label, lambda: readers.dataset_documents(part, label, column), lambda: digest(part))

    if not isinstance(dataset, dict):
        return {"train": source(dataset, name)}
    if len(dataset) == 1:
        return {"train": source(*dataset.values(), name)}  # type: ignore[call-arg]
    named = {SPLIT_NAMES[split]: split for split in dataset if split in SPLIT_NAMES}
    if "train" not in named:
        raise UserError(
            f"{name} has no train split, only {', '.join(dataset)}. "
            "Name one's own folder in data.path, or with data.hub name it in data.split."
        )
    if others := [split for split in dataset if split not in named.values()]:
        log.warning(f"These splits of {name} are left out: {', '.join(others)}")
    return {ours: source(dataset[theirs], f"{name} {theirs}") for ours, theirs in named.items()}


def _datasets() -> Any:
    import datasets  # slow to import, and plain files need none of it

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    return datasets


def _digest_files(files: list[Path]) -> str:
    digests = []
    for path in files:
        try:
            with path.open("rb") as file:
                digests.append(readers.format_of(path) + hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    return _digest(" ".join(digests))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
