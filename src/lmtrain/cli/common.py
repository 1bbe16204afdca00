"""What the verbs share: the application, their common options, and the way that they call a model and write output."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from lmtrain.errors import UserError
from lmtrain.files.writing import write_text

app = typer.Typer(
    help="Use a trained model. To train one: python -m lmtrain.run experiment=NAME",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, checkpoint, exported folder or hub name.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file, not to standard output.")]
Encoding = Annotated[str | None, typer.Option(help="The file's text encoding, such as cp1252.")]
TopK = Annotated[int | None, typer.Option(help="Sample from this many of the likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample from the likeliest tokens that hold this much probability.")]

_ADVICE_FOR_WRONG_KIND = {
    ("kline_tokenizer", "forecast"): " Name a predictor, or train one with experiment=kline_predictor tokenizer=MODEL.",
    ("kline_predictor", "encode"): " Its tokenizer is in the run's best_model/tokenizer.",
}


def find_verb(model: Any, verb: str, method: str | None = None) -> Callable[..., Any]:
    """Return the model's method for a verb, or refuse with the verbs that this kind of model has."""
    if not hasattr(model, verb):
        verbs = [command.callback.__name__ for command in app.registered_commands if command.callback]
        shared_last = sorted((name for name in verbs if hasattr(model, name)), key=("evaluate", "export").__contains__)
        advice = _ADVICE_FOR_WRONG_KIND.get((model.kind, verb), "")
        raise UserError(f"A {model.kind} model cannot {verb}. It can: {', '.join(shared_last)}.{advice}")
    return getattr(model, method or verb)


def options_for(method: Callable[..., Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Pick from a command's `locals()` the flags that are given, and that the method has as options.

    A flag and its option thus share a name, and the option's default is written only in the method.
    """
    options = [name for name, one in inspect.signature(method).parameters.items() if one.default is not one.empty]
    return {name: flags[name] for name in options if flags.get(name) is not None}


def refuse_overwrite(output: Path | None, inputs: Callable[[], Iterable[Path]]) -> None:
    """Refuse an output that is one of the inputs. They are listed only if the output exists."""
    if output and output.exists() and any(file.exists() and output.samefile(file) for file in inputs()):
        raise UserError(f"Writing {output} would overwrite the input. Give -o another name.")


def write_pieces(pieces: Iterable[str], output: Path | None) -> None:
    """Write text to the file, or to standard output as it comes."""
    if output:
        write_text(output, "".join(pieces))
    else:
        for piece in pieces:
            print(piece, end="", flush=True)
