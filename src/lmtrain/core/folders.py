"""The files in a folder, and the split that each is named for."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

from lmtrain.core.errors import UserError
from lmtrain.core.stored import RECORD_FILE

log = logging.getLogger(__name__)

T = TypeVar("T")

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_OUR_OWN = {"run.json", RECORD_FILE, "train.bin"}  # these mark a run, an export and a token cache


def files_below(folder: Path) -> list[Path]:
    """In its subfolders too, without hidden files and our own folders."""
    found = []
    for parent, children, names in os.walk(folder):
        ours = bool(_OUR_OWN.intersection(names)) and Path(parent) != folder
        children[:] = [] if ours else [name for name in children if name[0] != "."]
        found += [Path(parent, name) for name in names if name[0] != "." and not ours]
    return sorted(found)


def not_held_out(files: list[Path], held_out: Collection[Path], path: object) -> list[Path]:
    taken = {file.resolve() for file in held_out}
    if not (rest := [file for file in files if file.resolve() not in taken]):
        raise UserError(
            f"{path} is held out as well, so nothing is left to train on. Name other files for one of them."
        )
    return rest


def by_split(files: list[Path], suffixes: Collection[str]) -> dict[str, list[Path]]:
    """Splits are files or folders whose names differ in the split alone, so a story about a train is none."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    labels = {file: label for file in files if (label := _label(file.absolute().relative_to(root), suffixes))}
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
            log.warning(f"These are read as training text: {held_out}. If they are held out, set data.val_path.")
        return {"train": files}
    if others := sorted({*files}.difference(*splits.values())):
        log.warning(f"Other files are named for the splits, so these are left out: {listing(others)}")
    return dict(splits)


def pick(parts: Mapping[str, T], split: str, path: object) -> T:
    """A split of what the path holds, or all of it if it names none."""
    if split not in parts and parts.keys() != {"train"}:
        raise UserError(f"{path} has no {split} split, only {', '.join(parts)}. Name the files to use for it.")
    return parts[split] if split in parts else parts["train"]


def _label(path: Path, suffixes: Collection[str]) -> tuple[str, str] | None:
    """The first split that the path names, and the words around it, without numbers or suffixes."""
    for depth, part in enumerate(path.parts):
        words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", part)]
        if len(named := {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}) == 1:
            rest = [word for word in words if word not in SPLIT_NAMES and f".{word}" not in (*suffixes, ".gz")]
            return named.pop(), "/".join([*path.parts[:depth], *rest])
    return None


def listing(files: list[Path]) -> str:
    return ", ".join(file.name for file in files[:8]) + (f" and {len(files) - 8:,} more" if len(files) > 8 else "")
