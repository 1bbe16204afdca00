"""Tables of the `datasets` library, from the hub or a `save_to_disk` folder, by our names for their splits."""

import logging
import sys
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.splits import SPLIT_NAMES

log = logging.getLogger(__name__)

Parts = dict[str, tuple[str, Any]]  # each split's name for users, and its Dataset


def is_saved(folder: Path) -> bool:
    return any((folder / marker).is_file() for marker in ("dataset_dict.json", "state.json"))


def from_disk(folder: Path) -> Parts:
    with as_user_error(f"Cannot read the dataset in {folder}", "Save it again."):
        dataset = _library().load_from_disk(str(folder.absolute()))
    return _by_split(dataset, str(folder))


def from_hub(name: str, subset: str | None, split: str | None) -> Parts:
    remedy = "Check data.hub, data.subset, data.split and the connection, or download the text and set data.path."
    with as_user_error(f"Cannot load the dataset {name}", remedy):
        dataset = _library().load_dataset(name, subset, split=split)
    return _by_split(dataset, f"{name} {split or ''}".strip())


def _by_split(dataset: Any, name: str) -> Parts:
    if not isinstance(dataset, dict):
        return {"train": (name, dataset)}
    if len(dataset) == 1:
        return {"train": (name, next(iter(dataset.values())))}
    named = {SPLIT_NAMES[split]: split for split in dataset if split in SPLIT_NAMES}
    if "train" not in named:
        raise UserError(
            f"{name} has no train split, only {', '.join(dataset)}. "
            "Name one's own folder in data.path, or with data.hub name it in data.split."
        )
    if others := [split for split in dataset if split not in named.values()]:
        log.warning(f"These splits of {name} are left out: {', '.join(others)}")
    return {ours: (f"{name} {theirs}", dataset[theirs]) for ours, theirs in named.items()}


def _library() -> Any:
    import datasets  # slow to import, and plain files need none of it

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    return datasets
