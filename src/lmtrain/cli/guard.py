"""Keeping a command's outputs off its inputs and its model."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmtrain.errors import UserError
from lmtrain.files.output import check_outputs, check_table_name, followed
from lmtrain.files.paths import user_path

# The names of the files that a run or an export stores.
_STORED = (
    r".*\.(ckpt|safetensors|jinja)"
    r"|(.*config|.*tokenizer|lmtrain|run|results|.*\.index)\.(json|yaml)"
    r"|history\.csv"
)


def _candle_files(source: str) -> list[Path]:
    from lmtrain.kline.candles.sources import candle_files  # slow to import

    return candle_files(source)


def protect(
    outputs: Iterable[Path | None],
    sources: Iterable[str | None] = (),
    models: Iterable[str | None] = (),
    find: Callable[[str], list[Path]] = _candle_files,
) -> None:
    """Refuse outputs that would overwrite each other, a file of `models`, or one that `find` gives for `sources`."""
    named = [output for output in outputs if output]
    for output in named:
        check_table_name(output)

    def inputs() -> Iterator[Path]:
        names = {followed(output).name for output in named}
        for source in filter(None, sources):
            with suppress(UserError, OSError):  # a wrong source is refused by its reader, and a list of times is none
                yield from filter(Path.is_file, [user_path(source)])
                yield from (file for file in find(source) if not (file.name in names and _is_own_table(file)))
        for model in filter(None, models):
            yield from _files_of_model(user_path(model))

    check_outputs(named, inputs)


def _is_own_table(path: Path) -> bool:
    """Whether it is a forecast of an earlier day, which a folder's readers skip and a command may replace."""
    from lmtrain.kline.candles import Hints
    from lmtrain.kline.candles.sources import open_sheets

    with suppress(UserError):
        return any(found.is_own_output for found in open_sheets(path, Hints()))
    return False


def _files_of_model(path: Path) -> list[Path]:
    """List what a run or an export stores. A user's own tables and pictures in its folder may be written again."""
    if path.is_file() and path.parent.name == "checkpoints":
        path = path.parent.parent
    files = list(path.rglob("*")) if path.is_dir() else [path]
    return [file for file in files if file == path or re.fullmatch(_STORED, file.name)]


def scored_sources(model: Any, file: str | None) -> list[str | None]:
    """Return what a command reads that takes the model's training data unless it is given a file."""
    named = [file] if file else [model.data.get(name) for name in ("path", "val_path", "test_path")]
    return [path for paths in named for path in (paths if isinstance(paths, list) else [paths])]
