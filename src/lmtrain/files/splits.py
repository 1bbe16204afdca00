"""Which of a corpus's files belong to the training, validation and test split."""

import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

from lmtrain.errors import UserError
from lmtrain.files.paths import COMPRESSIONS, absolute, listing

log = logging.getLogger(__name__)

T = TypeVar("T")

_PACKED = [suffix.rstrip("2") for suffix in COMPRESSIONS]  # as they are among a name's words, which have no digits
_MOST_GROWTH = 20
SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLERS = ("data", "dataset", "set", "split")  # `test_set` is `test`


@dataclass(eq=False)
class CorpusLocation:
    """The settings that say where a corpus comes from."""

    path: str | list[str] | None = None
    val_path: str | None = None
    test_path: str | None = None
    hub: str | None = None
    subset: str | None = None
    split: str | None = None
    weights: list[float] | None = field(default=None, kw_only=True)  # each path's share of the training data

    @property
    def paths(self) -> list[str]:
        if isinstance(self.path, str):
            return [self.path]
        return self.path or []

    def repeats(self, sizes: list[int]) -> list[float]:
        """Return how often a pass reads each corpus to give it its weight. The least repeated is read once."""
        rates = [weight / size for weight, size in zip(self.weights or sizes, sizes, strict=True)]
        repeats = [round(rate / min(rates), 6) for rate in rates]
        if sum(size * count for size, count in zip(sizes, repeats, strict=True)) > _MOST_GROWTH * sum(sizes):
            raise UserError(
                f"data.weights would make the training data over {_MOST_GROWTH} times as long. Even them out."
            )
        return repeats

    @property
    def held_out_paths(self) -> dict[str, str]:
        """The validation and test paths that are given, by split."""
        return {split: path for split, path in (("val", self.val_path), ("test", self.test_path)) if path}

    def settings_of(self, corpus_type: Any) -> dict[str, Any]:
        """Return the fields of a subclass as plain data, with absolute paths, to store with a model."""
        settings = {setting.name: getattr(self, setting.name) for setting in fields(corpus_type)}
        settings |= {name: asdict(value) for name, value in settings.items() if is_dataclass(value)}  # type: ignore[arg-type]
        paths = {name: path for name, path in settings.items() if name.endswith(("path", "_dir"))}
        for name, path in paths.items():
            settings[name] = list(map(absolute, path)) if isinstance(path, list) else absolute(path)
        return settings

    def check_hub_settings(self) -> None:
        if self.weights is not None and (
            len(self.weights) != len(self.paths) or not all(0 < one < math.inf for one in self.weights)
        ):
            raise UserError(
                "data.weights needs a positive number for each corpus, as in data.path=[a,b] data.weights=[3,1]."
            )
        if self.path == []:
            raise UserError("data.path is an empty list. Name a corpus, or leave the setting out.")
        if (self.split or self.subset) and not self.hub:
            raise UserError("data.split and data.subset choose from a data.hub, and none is given. Leave them out.")


def not_held_out(files: list[Path], held_out: Collection[Path], path: object) -> list[Path]:
    """Return the files that are not among the held-out ones, and refuse to return none."""
    taken = {file.resolve() for file in held_out}
    rest = [file for file in files if file.resolve() not in taken]
    if not rest:
        raise UserError(
            f"{path} is held out as well, so nothing is left to train on. Name other files for one of them."
        )
    return rest


def by_split(files: list[Path], suffixes: Collection[str]) -> dict[str, list[Path]]:
    """Group files by the split that they are named for.

    Names must differ in the split alone, so that a story about a train is not taken for training data.
    """
    root = os.path.commonpath([file.absolute().parent for file in files])
    found = {file: _label(file.absolute().relative_to(root), suffixes) for file in files}
    labels = {file: label for file, label in found.items() if label}
    families = defaultdict(set)
    for split, family in labels.values():
        families[family].add(split)
    splits = defaultdict(list)
    for file, (split, family) in labels.items():
        if families[family] > {"train"} or (len(labels) == len(files) and families[family] == {"val", "test"}):
            splits[split].append(file)

    if not splits:
        if {split for split, _ in labels.values()} > {"train"}:
            held_out = listing([file for file, (split, _) in labels.items() if split != "train"])
            if len(labels) == len(files) or "" in families:
                raise UserError(
                    f"Some of the files are named as held out ({held_out}), but not as the training files are. Rename "
                    "them to differ only in the split, or name them in data.val_path and data.test_path."
                )
            log.warning(f"These are read as training text: {held_out}. If they are held out, set data.val_path.")
        return {"train": files}
    others = sorted(set(files).difference(*splits.values()))
    if others:
        log.warning(f"Other files are named for the splits, so these are left out: {listing(others)}")
    return dict(splits)


def pick(parts: Mapping[str, T], split: str, path: object) -> T:
    """Return one split of what the path holds, or all of it if it names no splits."""
    if split not in parts and parts.keys() != {"train"}:
        raise UserError(f"{path} has no {split} split, only {', '.join(parts)}. Name the files to use for it.")
    return parts[split] if split in parts else parts["train"]


def _label(path: Path, suffixes: Collection[str]) -> tuple[str, str] | None:
    """Return the first split that the path names, and the words around it, without numbers or suffixes."""
    for depth, part in enumerate(path.parts):
        words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", part)]
        named = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
        if len(named) == 1:
            unsaid = {*SPLIT_NAMES, *_FILLERS, *(suffix.lstrip(".") for suffix in (*suffixes, *_PACKED))}
            rest = [word for word in words if word not in unsaid]
            return named.pop(), "/".join([*path.parts[:depth], *rest])
    return None
