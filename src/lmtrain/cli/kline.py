"""The verbs for candles."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lmtrain import load
from lmtrain.cli.common import ENCODING, TRUNCATION, Flags, Model, Output, app, find_verb, refuse_overwrite, with_flags
from lmtrain.errors import UserError
from lmtrain.files.archives import ARCHIVE_SUFFIXES
from lmtrain.files.paths import find_files
from lmtrain.files.writing import atomic_write

if TYPE_CHECKING:
    from pandas import DataFrame

HINTS: Flags = ENCODING | {
    "columns": (str, "For candles: as close=Last,volume=6, or each column's role in order."),
    "date_order": (str, "For candles: dmy, mdy or ymd."),
    "decimal": (str, "For candles: point or comma."),
    "symbol": (str, "For candles: the symbol of files that name none."),
    "timezone": (str, "For candles: the zone for times with an offset, as Asia/Tokyo."),
}
FORECASTING: Flags = {
    "horizon": (int, "Candles to forecast, up to 1,000; by default as in training."),
    "paths": (int, "Paths to sample for a forecast; 100 by default."),
    "seed": (int, "The seed of a forecast's paths; 0 by default."),
    "lookback": (int, "Candles of history for a forecast; by default as in training."),
    "context": (int, "The most tokens that a forecast's networks see."),
    "temperature": (float, "For a forecast: 1 by default, and 0 takes the likeliest token."),
    **TRUNCATION,
    "unrotated": (bool, "Sample a forecast's fine tokens as upstream does."),
}
Tokenizer = Annotated[str | None, typer.Option(help="For a Kronos predictor whose folder holds no tokenizer.")]


@app.command(epilog="Example: lmtrain inspect download.csv -o clean.csv")
@with_flags(HINTS)
def inspect(
    file: str,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the clean table to this file.")] = None,
    **hints: str,
) -> None:
    """Show how a file, folder or glob of candles is read."""
    from lmtrain.kline.candles import Hints, read, report

    protect_candles(file, output)
    reading = read(file, Hints(**hints))
    print(report.describe(reading))
    if output:
        _write_table(reading.candles, output)


@app.command(epilog="Example: lmtrain encode runs/btc candles.csv -o tokens.csv")
@with_flags(HINTS)
def encode(model: Model, file: str, output: Output = None, **hints: str) -> None:
    """Turn candles into tokens, with each window's scaling."""
    protect_candles(file, output)
    _write_table(find_verb(load(model), "encode")(file, **hints), output)


@app.command(epilog="Example: lmtrain decode runs/btc tokens.csv -o rebuilt.csv")
@with_flags({"date_order": HINTS["date_order"]})
def decode(model: Model, file: str, output: Output = None, **hints: str) -> None:
    """Turn the output of encode back into candles."""
    protect_candles(file, output)
    _write_table(find_verb(load(model), "decode")(file, **hints), output)


@app.command(epilog="Example: lmtrain forecast runs/btc candles.csv --horizon 10 --plot forecast.png")
@with_flags(FORECASTING | HINTS)
def forecast(
    model: Model,
    file: str,
    output: Output = None,
    plot: Annotated[Path | None, typer.Option(help="Draw history, median and bands into this image.")] = None,
    paths_output: Annotated[Path | None, typer.Option(help="Write every path's candles to this file.")] = None,
    times: Annotated[str | None, typer.Option(help="The future times: a file, or a list with commas.")] = None,
    tokenizer: Tokenizer = None,
    **options: Any,
) -> None:
    """Write each symbol's median future candles, with the quantiles of close."""
    for target in (output, paths_output, plot):
        protect_candles(file, target)
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot writes .png, .svg or .pdf. Give {plot} one of those endings.")
    result = find_verb(load(model, tokenizer), "forecast", method="predict")(file, times=times, **options)
    _write_table(result.table, output)
    if paths_output:
        _write_table(result.paths, paths_output)
    if plot:
        with atomic_write(plot) as image:
            result.figure().savefig(image, format=plot.suffix[1:].lower())
        print(f"Wrote {plot}", file=sys.stderr)


def protect_candles(file: str, output: Path | None) -> None:
    """Refuse an output that is one of the files of candles."""

    def inputs() -> list[Path]:
        from lmtrain.kline.candles.sources import SUFFIXES

        return find_files(file, (*SUFFIXES, *ARCHIVE_SUFFIXES))

    refuse_overwrite(output, inputs)


def _write_table(table: "DataFrame", output: Path | None) -> None:
    from lmtrain.kline.candles.writing import write_table

    write_table(table, output)
    if output:
        print(f"Wrote {len(table):,} rows to {output}", file=sys.stderr)
