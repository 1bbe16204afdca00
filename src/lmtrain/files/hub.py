"""Models and datasets from the Hugging Face hub, and the folders that `datasets` saves.

A dataset comes by our names for its splits. A refusal of the hub is put into words, because its libraries hide the
useful part below a first line such as "401".
"""

import itertools
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError, as_user_error
from lmtrain.files.digests import digest
from lmtrain.files.paths import cache_folder
from lmtrain.files.splits import SPLIT_NAMES
from lmtrain.files.writing import atomic_write

log = logging.getLogger(__name__)


_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_CAUSES = {
    "GatedRepoError": f"It is gated. Accept its terms on its page, and then {_LOG_IN}.",
    "RevisionNotFoundError": "It has no such revision. Check what follows the @.",
    "RepositoryNotFoundError": f"The hub shows nothing of that name. Check the spelling. If it is private, {_LOG_IN}.",
}

# The hub gives out no more names without an owner, so any other single word is a mistyped path.
_OWNERS = {
    "openai-community": ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "openai-gpt"),
    "distilbert": ("distilgpt2",),
}
_SETTINGS = ["*.json", "*.jinja"]

_SLICE = re.compile(r"[\w.]+\[[-\d_%]*:[-\d_%]+\]")
_ROWS_AT_ONCE = 50

Parts = dict[str, tuple[str, Any]]  # each split's name for users, and its Dataset


@contextmanager
def explain_hub_errors(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        kinds = {kind.__name__ for one in (error, error.__cause__) for kind in type(one).__mro__}
        for kind, cause in _CAUSES.items():
            if kind in kinds:
                raise UserError(f"{problem}. {cause}") from error
        whole = " ".join(str(error).partition("Example of usage")[0].split())[:1500] or type(error).__name__
        raise UserError(f"{problem}: {whole.rstrip('.')}. {remedy}") from error


def is_hub_name(name: str) -> bool:
    """Whether it has the form `owner/model` or `gpt2`, perhaps with `@revision`."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", _with_owner(name), re.ASCII))


def download(name: str, check: Callable[[Path], None]) -> Path:
    """Return the model's folder. `check` sees it before the weights come, so that a refusal is quick."""
    from huggingface_hub import snapshot_download  # slow to import, and seldom needed

    repository, _, revision = _with_owner(name).partition("@")
    options: dict[str, Any] = {"revision": revision} if revision else {}
    remedy = "Check the name and the connection, or download the model and name its folder."

    def fetch(patterns: list[str]) -> Path:
        with explain_hub_errors(f"{name} is not a folder here, and the Hugging Face hub did not give it", remedy):
            return Path(snapshot_download(repository, allow_patterns=patterns, **options))

    check(fetch(_SETTINGS))
    return fetch([*_SETTINGS, "*model*.safetensors"])


def pinned_name(name: str, folder: Path) -> str:
    """Name the very commit that was downloaded to the folder, which is named after it."""
    return f"{_with_owner(name).partition('@')[0]}@{folder.name}"


def _with_owner(name: str) -> str:
    owner = next((owner for owner, names in _OWNERS.items() if name.partition("@")[0] in names), None)
    return f"{owner}/{name}" if owner else name


def is_saved_dataset(folder: Path) -> bool:
    return any((folder / marker).is_file() for marker in ("dataset_dict.json", "state.json"))


def saved_dataset(folder: Path) -> Parts:
    with as_user_error(f"Cannot read the dataset in {folder}", "Save it again."):
        dataset = _library().load_from_disk(str(folder.absolute()))
    return _by_split(dataset, str(folder))


def hub_dataset(name: str, subset: str | None, split: str | None) -> Parts:
    remedy = "Check data.hub, data.subset, data.split and the connection, or download the text and set data.path."
    with explain_hub_errors(f"Cannot load the dataset {name}", remedy):
        dataset = _streamed_slice(name, subset, split) if split and _SLICE.fullmatch(split) else None
        if dataset is None:
            dataset = _library().load_dataset(name, subset, split=split)
    return _by_split(dataset, f"{name} {split or ''}".strip())


def _streamed_slice(name: str, subset: str | None, split: str) -> Any:
    """Fetch no more than a slice such as `train[:1%]` needs, and keep it. Return None if the whole has to be read."""
    import pyarrow as pa  # slow to import

    library = _library()
    file = cache_folder() / "datasets" / f"{digest([name, subset, split])}.arrow"
    if Path(name).exists():  # its files may have changed since
        file = file.with_stem(digest([library.load_dataset_builder(name, subset).cache_dir, split]))
    if not file.exists():
        builder = library.load_dataset_builder(name, subset)
        whole, _, bounds_as_given = split.partition("[")
        if Path(builder.cache_dir, "dataset_info.json").exists():  # all of it is here already
            return None
        size = getattr((builder.info.splits or {}).get(whole), "num_examples", None)
        if not size and re.search("[%-]", bounds_as_given):
            log.warning(
                f"{name} does not say how many rows it has, so all are fetched. Count rows, as in {whole}[:5000]."
            )
            return None
        (bounds,) = library.ReadInstruction.from_spec(split).to_absolute({whole: size or sys.maxsize})
        batches = _between(builder.as_streaming_dataset(whole), bounds.from_, bounds.to)
        first = next(batches, None)
        if first is None:
            raise UserError(f"{name} has no rows in {split}. Name a larger slice in data.split.")
        with atomic_write(file) as output, pa.ipc.new_stream(output, first.schema) as writer:
            for batch in itertools.chain([first], batches):
                writer.write_table(batch.cast(first.schema))
    return library.Dataset.from_file(str(file))


def _between(stream: Any, start: int, stop: int) -> Iterator[Any]:
    """Yield these rows as Arrow tables. The library's own `take` reads ahead, into files that are not needed."""
    batches = stream.with_format("arrow").iter(_ROWS_AT_ONCE)
    for first, batch in zip(range(0, stop, _ROWS_AT_ONCE), batches, strict=False):
        wanted = batch[max(start - first, 0) : stop - first]
        if len(wanted):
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
    others = [split for split in dataset if split not in named.values()]
    if others:
        log.warning(f"These splits of {name} are left out: {', '.join(others)}")
    return {ours: (f"{name} {theirs}", dataset[theirs]) for ours, theirs in named.items()}


def _library() -> Any:
    import datasets  # slow to import, and plain files need none of it

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    return datasets
