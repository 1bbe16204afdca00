"""What `lmtrain inspect --as text` shows and writes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError
from lmtrain.files.splits import SPLITS
from lmtrain.files.text import excerpt, peek
from lmtrain.text.chat.conversations import as_plain_text, read_conversation
from lmtrain.text.corpus.fields import alike_columns
from lmtrain.text.corpus.sources import Source, from_path

_SHOWN = 3


class TextSurvey:
    def __init__(self, path: str, text_column: str = "text", encoding: str = "utf-8") -> None:
        found = from_path(path, text_column, encoding)
        self.column, self.splits = text_column, {split: found[split] for split in SPLITS if split in found}

    @property
    def files(self) -> list[Path]:
        return [file for source in self.splits.values() for file in source.files]

    def describe(self) -> str:
        return "\n\n".join(self._describe(split, source) for split, source in self.splits.items())

    def rows(self) -> Iterator[dict[str, Any]]:
        for source in self.splits.values():
            if self._is_all_chats(source):
                chats = (read_conversation(record, where) for where, record in source.records())
                yield from ({"text": as_plain_text(chat), "messages": chat.messages} for chat in chats if chat.messages)
            else:
                yield from ({"text": text} for text in map("".join, source.documents()) if text)

    def _is_all_chats(self, source: Source) -> bool:
        return source.holds_chats(self.column) and not all(source.chats_and_text())

    def _describe(self, split: str, source: Source) -> str:
        documents, empty, characters, examples = 0, 0, 0, list[str]()
        for document in source.documents():
            start, chunks = peek(document, 1000)
            documents, empty, characters = (
                documents + bool(start),
                empty + (not start),
                characters + sum(map(len, chunks)),
            )
            examples += [f"  {documents}: {excerpt(start)}"] if start and documents <= _SHOWN else []
        if not documents:
            raise UserError(f"There is no text in {source.name}. Name a file that holds some.")
        title = source.name if len(self.splits) == 1 else f"{source.name} ({split})"
        kind = "Conversations" if self._is_all_chats(source) else "Documents"
        counts = f"{kind}: {documents:,}. Characters: {characters:,}. Dropped as empty: {empty:,}."
        return "\n".join([excerpt(title, 1000), *examples, counts, *self._unused(source)])

    def _unused(self, source: Source) -> list[str]:
        _, record = next(source.records(), ("", None))
        if not isinstance(record, Mapping) or not (used := alike_columns(record, self.column)):
            return []
        unused = ", ".join(name for name in record if name and name not in used)
        return [f"Columns that are not used: {excerpt(unused)}."] if unused else []
