"""From a person's labelled texts to their three splits. `LabelSurvey` shows them, for `lmtrain inspect --as labels`."""

import hashlib
import logging
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from lmtrain.core.settings import Count, ShareBelowOne
from lmtrain.errors import UserError, brief, first_few
from lmtrain.files import hub
from lmtrain.files.records import numbered
from lmtrain.files.splits import SPLITS, CorpusLocation, pick
from lmtrain.files.text import excerpt
from lmtrain.text.classifier import sample, sources
from lmtrain.text.classifier.labels import REMEDY, Cells, Labelled, Reading, label_key, read_cells
from lmtrain.text.classifier.sources import Table

log = logging.getLogger(__name__)

MOST_LABELS = 5000


def text_key(text: str) -> str:
    """Texts that differ only in case or spacing are one text."""
    return " ".join(label_key(text).split())


def text_digests(texts: Sequence[str]) -> np.ndarray:
    """Return a number for each text, by which a model knows the texts that it trained on."""
    digests = (hashlib.blake2b(text_key(text).encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<i8")


def fingerprint(splits: Mapping[str, Labelled]) -> str:
    digest = hashlib.sha256()
    for split, part in splits.items():
        for text, labels in zip(part.texts, part.labels, strict=True):
            digest.update("\t".join([split, "\n".join(labels), f"{text}\0"]).encode())
    return digest.hexdigest()[:12]


@dataclass(eq=False)
class LabelledCorpus(CorpusLocation):
    """Every setting that decides the texts in each split."""

    text_column: str = "text"
    label_column: str | list[str] | None = None  # a list: a column of 0 and 1 for each class
    encoding: str | None = None
    val_ratio: ShareBelowOne = 0.1
    test_ratio: ShareBelowOne = 0.1
    held_out_texts: Count = 500  # the most that either ratio takes
    _: KW_ONLY
    label_separator: str | None = None  # between the labels in one cell, or `auto`
    no_label: str | None = None  # what stands for a withheld label, or `auto`
    name_classes: bool = False  # whether a dataset's names of its classes replace their numbers

    def read(self) -> dict[str, Labelled]:
        splits = _without_leaks(self.given())
        self._check_labels(splits)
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

    def given(self) -> dict[str, Labelled]:
        """Return the splits that the data has of itself. A held-out one whose labels are withheld is left out."""
        reading = Reading(self.label_separator, self.no_label, self.class_names)
        splits = dict(zip(self._cells, reading.of(self._cells.values()), strict=True))
        for split, part in splits.items():
            if not len(part) and (split == "train" or len(splits) == 1):
                raise no_labels_error(part)
            if not len(part):
                log.warning(f"{part.origin} has no labels, so it cannot be the {split} split, and is left out.")
        return {split: part for split, part in splits.items() if len(part)}

    @property
    def class_names(self) -> Sequence[str]:
        """The names of the classes that the files give as numbers."""
        named = [part.class_names for part in self._cells.values() if part.class_names and self.name_classes]
        if any(names != named[0] for names in named):
            raise UserError("The splits number their classes differently. Save them with one list of class names.")
        return named[0] if named else ()

    @cached_property
    def tables(self) -> dict[str, list[Table]]:
        if self.weights:
            raise UserError("data.weights is for language models and translators. Leave it out.")
        self.check_hub_settings()
        at = partial(sources.from_path, column=self.text_column, encoding=self.encoding)
        held_out = {split: pick(at(path), split, path) for split, path in self.held_out_paths.items()}
        taken = [file for table in held_out.values() for file in table.files]
        corpora = []
        for path in self.paths:
            parts = at(path, without=taken)
            corpora.append(parts | {"train": pick(parts, "train", path)})
        if self.hub and not corpora:
            corpora = [sources.from_dataset(hub.hub_dataset(self.hub, self.subset, self.split))]
        corpora = corpora or [{"train": Table(sample.NAME, partial(numbered, sample.tickets(), sample.NAME))}]
        found = {split: [parts[split] for parts in corpora if split in parts] for split in SPLITS}
        found |= {split: [table] for split, table in held_out.items()}
        return {split: tables for split, tables in found.items() if tables}

    @cached_property
    def _cells(self) -> dict[str, Cells]:
        columns = (self.text_column, self.label_column) if self.path or self.hub else ("text", "label")
        return {split: _joined([read_cells(one, *columns) for one in own]) for split, own in self.tables.items()}

    def _check_labels(self, splits: dict[str, Labelled]) -> None:
        train = splits["train"]
        counts = train.counts()
        if not 2 <= len(counts) <= min(MOST_LABELS, counts.total() / 2):
            raise UserError(
                f"The {len(train):,} training texts of {train.origin} have {len(counts):,} different labels, as in "
                f"{brief(list(counts)[:3])}. A classifier needs 2 to {MOST_LABELS:,}, and several texts of each. "
                f"{REMEDY}"
            )
        for part in splits.values():
            if counts.keys().isdisjoint(part.counts()):
                raise UserError(
                    f"{part.origin} has labels such as {brief(list(part.counts())[:3])}, and training has none of "
                    f"them. {REMEDY}"
                )


def no_labels_error(part: Labelled) -> UserError:
    dropped = "".join(f" Rows that are dropped {cause}: {count:,}." for cause, count in part.dropped.items())
    return UserError(f"There is no labelled text in {part.origin}.{dropped} Give a table with a column of each.")


def _joined(parts: list[Cells]) -> Cells:
    if len({tuple(part.class_names) for part in parts if part.class_names}) > 1:
        raise UserError("The corpora number their classes differently. Save them with one list of class names.")
    return Cells(
        [text for part in parts for text in part.texts],
        [cell for part in parts for cell in part.cells],
        " + ".join(part.origin for part in parts),
        max((part.class_names for part in parts), key=len),
    )


def _without_leaks(splits: dict[str, Labelled]) -> dict[str, Labelled]:
    """Keep each text in the last split that has it, so that the test split stays as it was given."""
    taken: set[str] = set()
    kept = {}
    for split, part in reversed(splits.items()):
        keys = list(map(text_key, part.texts))
        kept[split] = part[(index for index, key in enumerate(keys) if key not in taken)]
        kept[split].dropped["because another split has them"] = len(part) - len(kept[split])
        if not len(kept[split]):
            raise UserError(f"Every text of {part.origin} is in another split too. Hold out other texts.")
        taken.update(keys)
    return kept


def _hold_out(texts: Labelled, size: float) -> tuple[Labelled, Labelled]:
    """Take about `size` texts, with each label in its share. Repeats go together, and each label stays in training.

    A text of several labels counts as one of its rarest.
    """
    counts = texts.counts()
    rarest = [min(own, key=lambda label: (counts[label], label), default="") for own in texts.labels]
    repeats: dict[str, list[int]] = defaultdict(list)
    by_label: dict[str, list[list[int]]] = defaultdict(list)
    for index, text in enumerate(texts.texts):
        repeats[text_key(text)].append(index)
    for key in sorted(repeats, key=lambda key: (zlib.crc32(key.encode()), key)):  # whatever the order of the rows
        by_label[min(rarest[index] for index in repeats[key])].append(repeats[key])
    held: set[int] = set()
    owed = 0.0
    for _, groups in sorted(by_label.items()):
        owed += size * sum(map(len, groups)) / len(texts)
        for group in groups[1:]:
            if len(group) <= owed + 0.5:
                held.update(group)
                owed -= len(group)
        owed = min(owed, 0.5)  # or the next label would make up for one that cannot spare its share
    taken = texts[sorted(held)]
    return texts[(index for index in range(len(texts)) if index not in held)], Labelled(taken.texts, taken.labels)


def describe_labels(train: Labelled, labels: Sequence[str]) -> str:
    counts = train.counts()
    ranked = [f"{excerpt(label, 40)} ({counts[label]:,})" for label in sorted(labels, key=lambda one: -counts[one])]
    listed = first_few(ranked, 8) + (f", down to {ranked[-1]}" if len(ranked) > 8 else "")
    several = f" A text has {counts.total() / len(train):.2f} of them on average." if train.is_multi_label else ""
    return f"Labels: {len(labels):,}: {listed}.{several}"


def describe_dropped(part: Labelled) -> list[str]:
    return [f"{count:,} dropped {cause}" for cause, count in part.dropped.items() if count]


class LabelSurvey:
    """What `lmtrain inspect --as labels` shows and writes."""

    def __init__(self, path: str, **options: Any) -> None:
        as_by_default: dict[str, Any] = {"label_separator": "auto", "no_label": "auto", "name_classes": True}
        corpus = LabelledCorpus(path, **as_by_default | options)
        self.splits = corpus.given()
        self.files: list[Path] = [file for own in corpus.tables.values() for table in own for file in table.files]

    def describe(self) -> str:
        return "\n\n".join(self._describe(split, part) for split, part in self.splits.items())

    def rows(self) -> Iterator[dict[str, Any]]:
        for part in self.splits.values():
            yield from ({"text": text, "labels": list(own)} for text, own in zip(part.texts, part.labels, strict=True))

    def _describe(self, split: str, part: Labelled) -> str:
        title = part.origin if len(self.splits) == 1 else f"{part.origin} ({split})"
        shown = zip(part.texts[:3], part.labels, strict=False)
        examples = [f"  {excerpt(text)}\n    -> {excerpt(' + '.join(own)) or 'no label'}" for text, own in shown]
        counts = ", ".join([f"Texts: {len(part):,}", *describe_dropped(part)])
        return "\n".join([excerpt(title, 1000), *examples, f"{counts}.", describe_labels(part, list(part.counts()))])
