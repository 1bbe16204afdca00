"""Where text comes from: files, a `datasets` folder or the hub, each sorted into the splits that it has.

`TextSurvey` shows a source to the user, for `lmtrain inspect --as text`.
"""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError
from lmtrain.files import hub
from lmtrain.files.archives import choose_files, is_zip, open_stored
from lmtrain.files.digests import file_digest
from lmtrain.files.paths import StrPath, find_files, is_note, suffix_of, user_path, without_notes
from lmtrain.files.records import SIDE_FILES, dataset_records, encoded_files, numbered
from lmtrain.files.splits import SPLIT_NAMES, SPLITS, CorpusLocation, by_split, not_held_out, pick
from lmtrain.files.text import excerpt, peek, warn_of_guessed_encodings
from lmtrain.text.chat.conversations import (
    Conversation,
    as_plain_text,
    is_chat,
    is_marked_bad,
    read_conversation,
    read_record,
    wins_over_text,
)
from lmtrain.text.corpus import readers
from lmtrain.text.corpus.readers import Document, alike_columns, find_column

log = logging.getLogger(__name__)

_SHOWN = 3  # documents, by `inspect`
_LONGEST_FILE_NAME = 255  # bytes
_INSTALLED = {"node_modules", "site-packages"}  # the folders of a project that hold other people's code


@dataclass
class Source:
    name: str
    documents: Callable[[], Iterator[Document]]
    digest: Callable[[], str]  # of the content, as a file's size and time can stay the same when it changes
    records: Callable[[], Iterator[tuple[str, Any]]]  # each with all its fields, after the words that locate it
    files: Collection[Path] = ()
    parts: Sequence["Source"] = ()  # the corpora that it mixes, if there are several
    members: Sequence["Source"] = ()  # its files or corpora one by one, if there are several, but for a README
    stored_bytes: Callable[[], int] = int  # of its files or tables, which is quick to find

    def holds_chats(self, column: str | None) -> bool:
        """Whether a file's first record is a conversation. One that has the named column as well counts as text."""
        if self.members:
            return any(member.holds_chats(column) for member in self.members)
        _, record = next(self.records(), ("", None))
        if isinstance(record, Mapping) and column is None:
            return is_chat(record) and (wins_over_text(record) or not alike_columns(record, "text"))
        if isinstance(record, Mapping) and column is not None:
            return is_chat(record) and not alike_columns(record, column)
        return isinstance(record, list) and all(isinstance(message, Mapping) for message in record)

    def chats_and_text(self) -> tuple[list[str], list[str]]:
        """Name the members that hold conversations, and those that hold text and cannot be read as such."""
        chats, text = list[str](), list[str]()
        for member in self.members:
            if member.holds_chats(""):
                chats.append(member.name)
            elif member.is_one_text or next(member.records(), None):
                text.append(member.name)
        return chats, text

    @property
    def is_one_text(self) -> bool:
        return len(self.files) == 1 and not any(map(readers.is_table, self.files))


def from_texts(name: str, texts: Collection[Any]) -> Source:
    return Source(
        name,
        lambda: readers.cell_documents(texts, name),
        lambda: _digest(repr(list(texts))),
        partial(numbered, texts, name),
    )


def from_path(
    path: StrPath,
    column: str,
    encoding: str | None,
    without: Collection[Path] = (),
    keeps_blanks: bool = False,
    shuffles_code: bool = False,
) -> dict[str, Source]:
    """Return the text at a path, by split. Text that names no splits is all `train`.

    With `shuffles_code`, a folder of source files comes in a fixed random order, so that its end is from all over it.
    """
    if hub.is_saved_dataset(user_path(path)):
        return _from_dataset(hub.saved_dataset(user_path(path)), column, _digest_saved)
    files = not_held_out(text_files(path), without, path)
    if _is_folder(path) and any(map(_is_source_file, files)):
        if shuffles_code:
            files.sort(key=lambda file: _digest(ascii(file.relative_to(user_path(path)).as_posix())))
        groups = _code_by_split(files, user_path(path))
    else:
        groups = by_split(files, readers.SUFFIXES)
    warn_of_guessed_encodings(encoded_files(file for group in groups.values() for file in group), encoding)
    return {split: _from_files(group, column, encoding, keeps_blanks) for split, group in groups.items()}


def from_hub(name: str, subset: str | None, split: str | None, column: str) -> dict[str, Source]:
    return _from_dataset(hub.hub_dataset(name, subset, split), column, lambda part: part._fingerprint)


def sources_at(location: CorpusLocation, column: str, encoding: str | None) -> dict[str, Source]:
    """Return the splits that the settings name. Without a path or a hub name, there is no `train`."""
    location.check_hub_settings()
    held_out = {
        split: pick(from_path(path, column, encoding), split, path) for split, path in location.held_out_paths.items()
    }
    if location.hub and not location.path:
        return from_hub(location.hub, location.subset, location.split, column) | held_out
    taken = [file for source in held_out.values() for file in source.files]
    corpora = []
    for path in location.paths:
        parts = from_path(path, column, encoding, without=taken, shuffles_code=True)
        corpora.append(parts | {"train": pick(parts, "train", path)})
    mixed = {split: [parts[split] for parts in corpora if split in parts] for split in SPLITS}
    return {split: _joined(parts) for split, parts in mixed.items() if parts} | held_out


def _joined(parts: list[Source]) -> Source:
    if len(parts) == 1:
        return parts[0]
    return Source(
        name=" + ".join(part.name for part in parts),
        documents=lambda: (document for part in parts for document in part.documents()),
        digest=lambda: _digest(" ".join(part.digest() for part in parts)),
        records=lambda: (record for part in parts for record in part.records()),
        files=[file for part in parts for file in part.files],
        parts=parts,
        stored_bytes=lambda: sum(part.stored_bytes() for part in parts),
        members=[member for part in parts for member in part.members or [part]],
    )


def source_of(
    source: Any, encoding: str | None, column: str, keeps_blanks: bool = False, keeps_records: bool = False
) -> Source:
    """Return what a command is given: a path, a string of several lines, a table, or a list of texts or conversations.

    A table gives its column of text without the missing cells, unless those or its other columns are kept.
    """
    longest_name = max(map(len, os.fsencode(source).split(b"/"))) if isinstance(source, str) else 0
    if isinstance(source, str) and ("\n" in source or longest_name > _LONGEST_FILE_NAME):  # so it cannot be a path
        return from_texts("the string", [source])
    if isinstance(source, str | os.PathLike):
        parts = from_path(source, column, encoding, keeps_blanks=keeps_blanks)
        found = parts.get("test") or parts.get("val") or parts["train"]
        if len(parts) > 1:
            log.info(f"Scoring {found.name}")
        return found
    columns = _column_names(source)
    may_be_chats = columns is not None and is_chat(columns)
    if may_be_chats and (column == "text" or not alike_columns(map(str, columns), column)):
        keeps_records = True
    if columns is not None and keeps_records:
        rows = zip(*(_cells(source[name]) for name in columns), strict=True)
        return from_texts("the table", [dict(zip(map(str, columns), row, strict=True)) for row in rows])
    if columns is not None:
        source = source[find_column(map(str, columns), column, "The table")]
    if hasattr(source, "dropna") and not keeps_blanks:
        source = source.dropna()
    return from_texts("the texts", _cells(source))


def _column_names(table: Any) -> Any:
    """Return the names in a dict, a DataFrame or a Dataset, and None for anything else."""
    if isinstance(table, Mapping):
        return list(table)
    return getattr(table, "columns", getattr(table, "column_names", None))


def _cells(column: Any) -> list[Any]:
    """List a column's cells, with None for those that pandas calls missing."""
    return list(column.astype(object).where(column.notna(), None) if hasattr(column, "notna") else column)


def text_files(path: StrPath) -> list[Path]:
    """Return the files of text that a file, a glob, a folder or a zip stands for."""
    folder = user_path(path)
    suffixes = readers.SUFFIXES
    if not _is_folder(path):
        return [one for file in find_files(path, suffixes) for one in (text_files(file) if is_zip(file) else [file])]
    files, left_out = choose_files(folder, partial(_text_or_code, folder), SIDE_FILES)
    if not files:
        raise UserError(
            f"The folder {folder} holds no {', '.join(suffixes)} file, and no source code. "
            "Name a file or a glob instead."
        )
    if left_out:
        others = Counter(suffix_of(file) or "with no suffix" for file in left_out)
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in sorted(others.items()))
        log.warning(f"Files of {folder} that are left out: {counts}. A glob reads files of any name.")
    return files


def _is_folder(path: StrPath) -> bool:
    return user_path(path).is_dir() or is_zip(user_path(path))


def _is_source_file(file: Path) -> bool:
    return suffix_of(file) in readers.SOURCE_SUFFIXES


def _text_or_code(folder: Path, files: list[Path]) -> list[Path]:
    """Choose a folder's text and tables, or if it has more source code than those, its code and its prose."""
    text = [file for file in files if suffix_of(file) in readers.SUFFIXES]
    own = [file for file in files if _INSTALLED.isdisjoint(file.relative_to(folder).parts)]
    code = list(filter(_is_source_file, own))
    # A lone table or book often comes with the scripts that made it, so the sizes decide.
    if not code or _size(code) <= _size(set(text).intersection(own)):
        return without_notes(text)
    prose = {file for file in text if not readers.is_table(file)}
    return [file for file in own if file in prose or _is_source_file(file)]


def _size(files: Collection[Path]) -> int:
    size = 0
    for path in files:
        with open_stored(path) as file:
            size += file.seek(0, os.SEEK_END)
    return size


def _code_by_split(files: list[Path], folder: Path) -> dict[str, list[Path]]:
    """A project's `train.py` and `test/` are code like the rest. Only subfolders that hold all its code are splits."""
    splits = {file: SPLIT_NAMES.get(file.relative_to(folder).parts[0].lower(), "") for file in files}
    named = {split for file, split in splits.items() if _is_source_file(file)}
    if "" in named or "train" not in named:
        return {"train": files}
    return {split: [file for file in files if splits[file] == split] for split in SPLITS if split in named}


def _from_files(files: list[Path], column: str, encoding: str | None, keeps_blanks: bool = False) -> Source:
    read = partial(readers.read_documents, column=column, encoding=encoding, keeps_blanks=keeps_blanks)
    return Source(
        name=str(files[0]) + (f" and {len(files) - 1:,} more" if len(files) > 1 else ""),
        documents=lambda: (document for file in files for document in read(file)),
        digest=lambda: _digest_files(files),
        records=lambda: (row for file in files for row in readers.read_records(file, column, encoding)),
        files=files,
        stored_bytes=partial(_size, files),
        members=[
            _from_files([file], column, encoding) for file in files if len(files) > 1 and not _is_prose_note(file)
        ],
    )


def _is_prose_note(file: Path) -> bool:
    return is_note(file) and not readers.is_table(file)


def _from_dataset(parts: hub.Parts, column: str, digest: Callable[[Any], str]) -> dict[str, Source]:
    return {
        split: Source(
            name,
            partial(readers.dataset_documents, part, name, column),
            partial(digest, part),
            partial(dataset_records, part, name),
            stored_bytes=partial(getattr, part.data, "nbytes"),
        )
        for split, (name, part) in parts.items()
    }


def _digest_saved(part: Any) -> str:
    return _digest_files([Path(file["filename"]) for file in part.cache_files])


def _digest_files(files: list[Path]) -> str:
    """Digest the files' content, with the suffixes that decide how it is read."""
    suffixes = (suffix_of(path) if readers.is_table(path) else ".txt" for path in files)
    return _digest(" ".join(suffix + file_digest(path) for suffix, path in zip(suffixes, files, strict=True)))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def chat_row(chat: Conversation) -> dict[str, Any]:
    """Return a conversation as a record that reads as the same one again."""
    return {"text": as_plain_text(chat), "messages": chat.messages, "tools": chat.tools}


class TextSurvey:
    """What `lmtrain inspect --as text` shows and writes."""

    def __init__(self, path: str, text_column: str | None = None, encoding: str | None = None) -> None:
        found = from_path(path, text_column or "text", encoding)
        self.column = text_column
        self.splits = {split: found[split] for split in SPLITS if split in found}

    @property
    def files(self) -> list[Path]:
        return [file for source in self.splits.values() for file in source.files]

    def describe(self) -> str:
        return "\n\n".join(self._describe(split, source) for split, source in self.splits.items())

    def rows(self) -> Iterator[dict[str, Any]]:
        for source in self.splits.values():
            if self._is_all_chats(source):
                yield from (chat_row(chat) for chat in self._chats(source) if chat.messages)
            else:
                yield from ({"text": text} for text in map("".join, source.documents()) if text)

    def _chats(self, source: Source) -> Iterator[Conversation]:
        for where, record in source.records():
            yield Conversation([]) if is_marked_bad(record) else read_conversation(record, where)

    def _is_all_chats(self, source: Source) -> bool:
        return source.holds_chats(self.column) and not all(source.chats_and_text())

    def _describe(self, split: str, source: Source) -> str:
        documents = empty = characters = 0
        examples = []
        are_chats = self._is_all_chats(source)
        for document in ([as_plain_text(chat)] for chat in self._chats(source)) if are_chats else source.documents():
            start, chunks = peek(document, 1000)
            if not start:
                empty += 1
                continue
            documents += 1
            characters += sum(map(len, chunks))
            if documents <= _SHOWN:
                examples.append(f"  {documents}: {excerpt(start)}")
        if not documents:
            raise UserError(f"There is no text in {source.name}. Name a file that holds some.")
        title = source.name if len(self.splits) == 1 else f"{source.name} ({split})"
        kind = "Conversations" if are_chats else "Documents"
        cause = "empty or marked as bad" if are_chats else "empty"
        counts = f"{kind}: {documents:,}. Characters: {characters:,}. Dropped as {cause}: {empty:,}."
        return "\n".join([excerpt(title, 1000), *examples, counts, *self._unused(source)])

    def _unused(self, source: Source) -> list[str]:
        where, record = next(source.records(), ("", None))
        names = list(record) if isinstance(record, Mapping) else []
        used = alike_columns(names, self.column or "text")
        if self._is_all_chats(source):
            unused = ", ".join(read_record(record, where)[1])
        else:
            unused = ", ".join(name for name in names if used and name and name not in used)
        return [f"Columns that are not used: {excerpt(unused)}."] if unused else []
