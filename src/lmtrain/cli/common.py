"""What the commands share: the application, their common options, and how they call a model and write output.

`protect` keeps a command's outputs off its inputs and its model.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from lmtrain import load
from lmtrain.errors import UserError
from lmtrain.files.output import (
    check_outputs,
    check_table_name,
    followed,
    has_no_reader,
    is_standard_output,
    open_output,
    write_table,
)
from lmtrain.files.paths import user_path

app = typer.Typer(
    help="Use a trained model. To train one: python -m lmtrain.run experiment=NAME",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, checkpoint, exported folder or hub name.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file, in the format of its suffix.")]


# Flags that several commands share, each with its type and its help. A flag has the name of a method's keyword.
Flags = dict[str, tuple[type, str]]
ENCODING: Flags = {"encoding": (str, "The file's text encoding, such as cp1252.")}
DEVICE: Flags = {
    "device": (str, "cpu, cuda, cuda:1 or mps; by default a CUDA GPU if there is one."),
    "precision": (str, "32-true by default. For models of text also bf16-mixed, 16-mixed or auto."),
    "config_dir": (str, "For a model with code of your own: the folder of that code."),
}
TRUNCATION: Flags = {
    "top_k": (int, "Sample from this many of the likeliest tokens."),
    "top_p": (float, "Sample from the likeliest tokens that hold this much probability."),
}

_OF_EVERY_MODEL = ("evaluate", "export")
_ADVICE_FOR_WRONG_KIND = {
    ("kline_tokenizer", "forecast"): " Train one with experiment=kline_forecaster or experiment=kline_predictor.",
    ("kline_predictor", "encode"): " Its tokenizer is in the run's best_model/tokenizer.",
    ("kline_forecaster", "encode"): " It has no tokens; features gives its numbers for each candle.",
}


def open_model(model: str, options: dict[str, Any], tokenizer: str | None = None) -> Any:
    """Load the model as the `DEVICE` flags say, and take those out of the options."""
    where = {name: options.pop(name) for name in DEVICE if name in options}
    return load(model, tokenizer, **where)


def find_method(model: Any, command: str, method: str | None = None) -> Callable[..., Any]:
    """Return the model's method for a command, or refuse with the commands that this kind of model has."""
    if not hasattr(model, command):
        names = [registered.callback.__name__ for registered in app.registered_commands if registered.callback]
        available = [name for name in names if hasattr(model, name)]
        available.sort(key=lambda name: name in _OF_EVERY_MODEL)  # The model's own commands come first.
        advice = _ADVICE_FOR_WRONG_KIND.get((model.kind, command), "")
        raise UserError(f"A {model.kind} model cannot {command}. It can: {', '.join(available)}.{advice}")
    return getattr(model, method or command)


_ON_BY_DEFAULT = ("adjust",)


def with_flags(flags: Flags) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add flags to a command. Its `**options` gets only those that are given, so that the method's defaults apply."""

    def add(function: Callable[..., None]) -> Callable[..., None]:
        @wraps(function)
        def command(**arguments: Any) -> None:
            function(**{name: value for name, value in arguments.items() if name not in flags or value is not None})

        own = [one for one in inspect.signature(function).parameters.values() if one.kind is not one.VAR_KEYWORD]
        for name, (kind, text) in flags.items():
            flag = f"--{name.replace('_', '-')}"
            if name in _ON_BY_DEFAULT:
                flag += f"/--no-{name}"
            annotation = Annotated[kind | None, typer.Option(flag, help=text)]  # type: ignore[valid-type]
            own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
        command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]  # Typer reads the flags from it
        return command

    return add


def write_pieces(pieces: Iterable[str], output: Path | None) -> None:
    """Write text as it comes, for as long as anyone reads it."""
    with open_output(output) as file:
        for piece in pieces:
            file.write(piece.encode(errors="surrogateescape"))
            file.flush()
            if has_no_reader(file):
                break


def report(text: str, *outputs: Path | None) -> None:
    """Print a command's result, on standard error if an output has taken standard output."""
    is_taken = any(output and is_standard_output(output) for output in outputs)
    print(text, file=sys.stderr if is_taken else sys.stdout)


def save_table(table: Any, output: Path | None) -> None:
    write_table(table, output)
    if not is_standard_output(output):
        print(f"Wrote {len(table):,} rows to {output}", file=sys.stderr)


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
