"""Tables of the `datasets` library, from the hub or a `save_to_disk` folder, by our names for their splits."""

import itertools
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.digests import digest
from lmtrain.files.hub import explain_hub_errors
from lmtrain.files.paths import cache_folder
from lmtrain.files.splits import SPLIT_NAMES
from lmtrain.files.writing import atomic_write

log = logging.getLogger(__name__)

_SLICE = re.compile(r"[\w.]+\[[-\d_%]*:[-\d_%]+\]")
_ROWS_AT_ONCE = 50

Parts = dict[str, tuple[str, Any]]  # each split's name for users, and its Dataset


def is_saved(folder: Path) -> bool:
    return any((folder / marker).is_file() for marker in ("dataset_dict.json", "state.json"))


def from_disk(folder: Path) -> Parts:
    with as_user_error(f"Cannot read the dataset in {folder}", "Save it again."):
        dataset = _library().load_from_disk(str(folder.absolute()))
    return _by_split(dataset, str(folder))


def from_hub(name: str, subset: str | None, split: str | None) -> Parts:
    remedy = "Check data.hub, data.subset, data.split and the connection, or download the text and set data.path."
    with explain_hub_errors(f"Cannot load the dataset {name}", remedy):
        dataset = _streamed_slice(name, subset, split) if split and _SLICE.fullmatch(split) else None
        dataset = _library().load_dataset(name, subset, split=split) if dataset is None else dataset
    return _by_split(dataset, f"{name} {split or ''}".strip())


def _streamed_slice(name: str, subset: str | None, split: str) -> Any:
    """Fetch no more than a slice such as `train[:1%]` needs, and keep it. Return None if the whole has to be read."""
    import pyarrow as pa  # slow to import

    library, file = _library(), cache_folder() / "datasets" / f"{digest([name, subset, split])}.arrow"
    if Path(name).exists():  # its files may have changed since
        file = file.with_stem(digest([library.load_dataset_builder(name, subset).cache_dir, split]))
    if not file.exists():
        builder, whole = library.load_dataset_builder(name, subset), split.partition("[")[0]
        if Path(builder.cache_dir, "dataset_info.json").exists():  # all of it is here already
            return None
        size = getattr((builder.info.splits or {}).get(whole), "num_examples", None)
        if not size and re.search("[%-]", split.partition("[")[2]):
            log.warning(
                f"{name} does not say how many rows it has, so all are fetched. Count rows, as in {whole}[:5000]."
            )
            return None
        (bounds,) = library.ReadInstruction.from_spec(split).to_absolute({whole: size or sys.maxsize})
        batches = _between(builder.as_streaming_dataset(whole), bounds.from_, bounds.to)
        if (first := next(batches, None)) is None:
            raise UserError(f"{name} has no rows in {split}. Name a larger slice in data.split.")
        with atomic_write(file) as output, pa.ipc.new_stream(output, first.schema) as writer:
            for batch in itertools.chain([first], batches):
                writer.write_table(batch.cast(first.schema))
    return library.Dataset.from_file(str(file))


def _between(stream: Any, start: int, stop: int) -> Iterator[Any]:
    """Yield these rows as Arrow tables. The library's own `take` reads ahead, into files that are not needed."""
    batches = stream.with_format("arrow").iter(_ROWS_AT_ONCE)
    for first, batch in zip(range(0, stop, _ROWS_AT_ONCE), batches, strict=False):
        if len(wanted := batch[max(start - first, 0) : stop - first]):
            yield wanted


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
