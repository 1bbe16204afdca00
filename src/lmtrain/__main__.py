"""The `lmtrain` command: the verbs that use a trained model."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lmtrain import load
from lmtrain.core.errors import UserError, exit_on_user_error
from lmtrain.core.files import find_files
from lmtrain.core.logs import routed

if TYPE_CHECKING:
    from pandas import DataFrame

app = typer.Typer(
    help="Use a trained model. To train one: python -m lmtrain.run experiment=NAME",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, checkpoint, exported folder or hub name.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file, not to standard output.")]


@app.command(epilog="Example: lmtrain encode runs/btc candles.csv -o tokens.csv")
def encode(model: Model, file: str, output: Output = None) -> None:
    """Turn candles into tokens, with each window's scaling."""
    _protect_input(file, output)
    _write(load(model).encode(file), output)


@app.command(epilog="Example: lmtrain decode runs/btc tokens.csv -o rebuilt.csv")
def decode(model: Model, file: str, output: Output = None) -> None:
    """Turn the output of encode back into candles."""
    _protect_input(file, output)
    _write(load(model).decode(file), output)


@app.command(epilog="Example: lmtrain evaluate runs/btc other.csv")
def evaluate(model: Model, file: Annotated[str | None, typer.Argument()] = None) -> None:
    """Print the metrics on a file, or on the model's own test split, as JSON."""
    loaded = load(model)
    metrics = loaded.evaluate(file)
    print(json.dumps(metrics))
    print(loaded.describe(metrics), file=sys.stderr)


@app.command(epilog="Example: lmtrain export runs/btc my_tokenizer")
def export(
    model: Model,
    folder: Path,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Write into a folder that is not empty.")] = False,
) -> None:
    """Write the model as a folder that other tools load."""
    print(f"Wrote {load(model).export(folder, overwrite)}", file=sys.stderr)


def _protect_input(file: str, output: Path | None) -> None:
    from lmtrain.kline.tables import SUFFIXES

    if output and output.exists() and any(output.samefile(source) for source in find_files(file, SUFFIXES)):
        raise UserError(f"Writing {output} would overwrite the input. Give -o another name.")


def _write(table: "DataFrame", output: Path | None) -> None:
    from lmtrain.kline.tables import write_table

    write_table(table, output)
    if output:
        print(f"Wrote {len(table):,} rows to {output}", file=sys.stderr)


def main() -> None:
    with exit_on_user_error(), routed():
        app(prog_name="lmtrain")


if __name__ == "__main__":
    main()
