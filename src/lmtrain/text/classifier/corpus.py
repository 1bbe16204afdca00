"""From a person's table of texts and labels to its three splits."""

import hashlib
import logging
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from lmtrain.core.settings import Count, ShareBelowOne
from lmtrain.errors import UserError, brief
from lmtrain.files.splits import SPLITS, CorpusLocation
from lmtrain.files.text import check_characters
from lmtrain.text.classifier import sample
from lmtrain.text.corpus import sources
from lmtrain.text.corpus.readers import alike_columns, texts_of
from lmtrain.text.corpus.sources import Source

log = logging.getLogger(__name__)

MOST_LABELS = 5000
_LABEL_NAMES = ("label", "labels", "category", "class", "intent", "sentiment", "topic", "target")
_REMEDY = "Name the one with the labels in data.label_column= (--label-column to evaluate)."


@dataclass
class Labelled:
    texts: list[str]
    labels: list[str]
    origin: str = ""
    blank: int = 0  # rows that were dropped for a blank text or label
    leaked: int = 0  # rows that were dropped because a held-out split has their text

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, indices: Iterable[int]) -> Self:
        indices = list(indices)
        return type(self)([self.texts[i] for i in indices], [self.labels[i] for i in indices], self.origin, self.blank)


def read_labelled(source: Source, text_column: str, label_column: str | None) -> Labelled:
    found = Labelled([], [], source.name)
    column = label_column
    for (where, record), text in zip(source.records(), texts_of(source.records(), text_column), strict=True):
        if not isinstance(record, Mapping):
            raise UserError(f"{where} has no label. Give a table with a column of texts and one of labels.")
        if column not in record:
            column = _find_label_column(record, text_column, column, where)
        label = _label(record[column], where)
        if label and text.strip():
            found.texts.append(text)
            found.labels.append(label)
        else:
            found.blank += 1
    if not len(found):
        raise UserError(f"There is no labelled text in {source.name}. Give a table with a column of each.")
    return found


def _find_label_column(record: Mapping[str, Any], text_column: str, column: str | None, where: str) -> str:
    others = [name for name in record if name and name not in alike_columns(record, text_column)]
    if column is None:
        found = [name for usual in _LABEL_NAMES for name in alike_columns(others, usual)] or others
    else:
        found = alike_columns(others, column) or alike_columns(others, f"column {column}")
        if not found and column.isdecimal() and 1 <= int(column) <= len(record):
            found = [list(record)[int(column) - 1]]
    if len(found) != 1:
        problem = f"has no column {column!r}" if column else "does not show which column holds the labels"
        raise UserError(f"{where} {problem}; it has {', '.join(map(brief, list(record)[:12]))}. {_REMEDY}")
    return found[0]


def _label(cell: Any, where: str) -> str:
    if isinstance(cell, list | dict):
        raise UserError(f"{where} has the label {brief(cell)}. Give each text one label, as a word or a number.")
    if cell is None or cell != cell:  # only NaN differs from itself
        return ""
    label = check_characters(" ".join(str(cell).split()), where)
    return label.removesuffix(".0") if label.removesuffix(".0").lstrip("-").isdecimal() else label  # as pandas saves 1


def label_key(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold()


def text_key(text: str) -> str:
    """Texts that differ only in case or spacing are one text."""
    return " ".join(label_key(text).split())


def fingerprint(splits: Mapping[str, Labelled]) -> str:
    digest = hashlib.sha256()
    for split, part in splits.items():
        for text, label in zip(part.texts, part.labels, strict=True):
            digest.update(f"{split}\t{label}\t{text}\0".encode())
    return digest.hexdigest()[:12]


@dataclass(eq=False)
class LabelledCorpus(CorpusLocation):
    """Every setting that decides the texts in each split."""

    text_column: str = "text"
    label_column: str | None = None
    encoding: str | None = None
    val_ratio: ShareBelowOne = 0.1
    test_ratio: ShareBelowOne = 0.1
    held_out_texts: Count = 500  # the most that either ratio takes

    def read(self) -> dict[str, Labelled]:
        if self.weights:
            raise UserError("data.weights is for language models and translators. Leave it out.")
        found = sources.sources_at(self, self.text_column, self.encoding)
        found = {"train": sources.from_texts(sample.NAME, sample.tickets())} | found
        columns = (self.text_column, self.label_column) if self.path or self.hub else ("text", "label")
        splits = {split: read_labelled(found[split], *columns) for split in SPLITS if split in found}
        _spell_labels_alike(splits.values())
        splits = _without_leaks(splits)
        self._check_labels(splits["train"])
        for split, ratio in (("test", self.test_ratio), ("val", self.val_ratio)):
            if split not in splits and (ratio or split == "val"):
                size = min(ratio * len(splits["train"]), self.held_out_texts)
                splits["train"], splits[split] = _hold_out(splits["train"], size)
                if not len(splits[split]):
                    raise UserError(
                        f"data.{split}_ratio={ratio:g} of {len(splits['train']):,} texts leaves none for the {split} "
                        f"split. Give more texts of each label, another ratio, or data.{split}_path."
                    )
        return {split: splits[split] for split in SPLITS if split in splits}

    def _check_labels(self, train: Labelled) -> None:
        labels = list(dict.fromkeys(train.labels))
        if not 2 <= len(labels) <= min(MOST_LABELS, len(train) / 2):
            raise UserError(
                f"The {len(train):,} training texts of {train.origin} have {len(labels):,} different labels, as in "
                f"{brief(labels[:3])}. A classifier needs 2 to {MOST_LABELS:,}, and several texts of each. {_REMEDY}"
            )


def _spell_labels_alike(parts: Collection[Labelled]) -> None:
    counts = Counter(label for part in parts for label in part.labels)
    spellings: dict[str, str] = {}
    for label, _ in counts.most_common():
        usual = spellings.setdefault(label_key(label), label)
        if usual != label:
            log.warning(f"The label {label!r} is read as {usual!r}.")
    for part in parts:
        part.labels = [spellings[label_key(label)] for label in part.labels]


def _without_leaks(splits: dict[str, Labelled]) -> dict[str, Labelled]:
    """Keep each text in the last split that has it, so that the test split stays as it was given."""
    taken: set[str] = set()
    kept = {}
    for split, part in reversed(splits.items()):
        keys = list(map(text_key, part.texts))
        kept[split] = part[(index for index, key in enumerate(keys) if key not in taken)]
        kept[split].leaked = len(part) - len(kept[split])
        if not len(kept[split]):
            raise UserError(f"Every text of {part.origin} is in another split too. Hold out other texts.")
        taken.update(keys)
    return kept


def _hold_out(texts: Labelled, size: float) -> tuple[Labelled, Labelled]:
    """Take about `size` texts, with each label in its share. Repeats go together, and each label stays in training."""
    repeats: dict[str, list[int]] = defaultdict(list)
    by_label: dict[str, list[list[int]]] = defaultdict(list)
    for index, text in enumerate(texts.texts):
        repeats[text_key(text)].append(index)
    for key in sorted(repeats, key=lambda key: (zlib.crc32(key.encode()), key)):  # whatever the order of the rows
        by_label[min(texts.labels[index] for index in repeats[key])].append(repeats[key])
    held: set[int] = set()
    owed = 0.0
    for _, groups in sorted(by_label.items()):
        owed += size * sum(map(len, groups)) / len(texts)
        for group in groups[1:]:
            if len(group) <= owed + 0.5:
                held.update(group)
                owed -= len(group)
        owed = min(owed, 0.5)  # or the next label would make up for one that cannot spare its share
    rest, taken = texts[(index for index in range(len(texts)) if index not in held)], texts[sorted(held)]
    rest.leaked = texts.leaked
    taken.origin = ""
    taken.blank = 0
    return rest, taken
