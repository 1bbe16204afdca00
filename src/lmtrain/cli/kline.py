"""The verbs for candles."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lmtrain import load
from lmtrain.cli.common import Encoding, Model, Output, TopK, TopP, app, find_verb, options_for, refuse_overwrite
from lmtrain.errors import UserError
from lmtrain.files.paths import find_files
from lmtrain.files.writing import atomic_write

if TYPE_CHECKING:
    from pandas import DataFrame

Columns = Annotated[
    str | None, typer.Option(help="For candles: as close=Last,volume=6, or each column's role in order.")
]
DateOrder = Annotated[str | None, typer.Option(help="For candles: dmy, mdy or ymd.")]
Decimal = Annotated[str | None, typer.Option(help="For candles: point or comma.")]
Symbol = Annotated[str | None, typer.Option(help="For candles: the symbol of files that name none.")]
Timezone = Annotated[str | None, typer.Option(help="For candles: the zone for times with an offset, as Asia/Tokyo.")]
Tokenizer = Annotated[str | None, typer.Option(help="For a Kronos predictor whose folder holds no tokenizer.")]
Horizon = Annotated[int | None, typer.Option(help="Candles to forecast, up to 1,000; by default as in training.")]
Paths = Annotated[int | None, typer.Option(help="Paths to sample for a forecast; 100 by default.")]
Seed = Annotated[int | None, typer.Option(help="The seed of a forecast's paths; 0 by default.")]
Lookback = Annotated[int | None, typer.Option(help="Candles of history for a forecast; by default as in training.")]
Context = Annotated[int | None, typer.Option(help="The most tokens that a forecast's networks see.")]
Temperature = Annotated[float | None, typer.Option(help="For a forecast: 1 by default; 0 takes the likeliest token.")]
Unrotated = Annotated[
    bool | None, typer.Option("--unrotated", help="Sample a forecast's fine tokens as upstream does.")
]


@app.command(epilog="Example: lmtrain inspect download.csv -o clean.csv")
def inspect(
    file: str,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the clean table to this file.")] = None,
    columns: Columns = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    symbol: Symbol = None,
    timezone: Timezone = None,
) -> None:
    """Show how a file, folder or glob of candles is read."""
    from lmtrain.kline.candles import Hints, read, report

    protect_candles(file, output)
    reading = read(file, Hints(columns, date_order, decimal, encoding, symbol, timezone))
    print(report.describe(reading))
    if output:
        _write_table(reading.candles, output)


@app.command(epilog="Example: lmtrain encode runs/btc candles.csv -o tokens.csv")
def encode(
    model: Model,
    file: str,
    output: Output = None,
    columns: Columns = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    symbol: Symbol = None,
    timezone: Timezone = None,
) -> None:
    """Turn candles into tokens, with each window's scaling."""
    protect_candles(file, output)
    method = find_verb(load(model), "encode")
    _write_table(method(file, **options_for(method, locals())), output)


@app.command(epilog="Example: lmtrain decode runs/btc tokens.csv -o rebuilt.csv")
def decode(model: Model, file: str, output: Output = None, date_order: DateOrder = None) -> None:
    """Turn the output of encode back into candles."""
    protect_candles(file, output)
    _write_table(find_verb(load(model), "decode")(file, date_order=date_order), output)


@app.command(epilog="Example: lmtrain forecast runs/btc candles.csv --horizon 10 --plot forecast.png")
def forecast(
    model: Model,
    file: str,
    horizon: Horizon = None,
    output: Output = None,
    plot: Annotated[Path | None, typer.Option(help="Draw history, median and bands into this image.")] = None,
    paths_output: Annotated[Path | None, typer.Option(help="Write every path's candles to this file.")] = None,
    times: Annotated[str | None, typer.Option(help="The future times: a file, or a list with commas.")] = None,
    tokenizer: Tokenizer = None,
    paths: Paths = None,
    seed: Seed = None,
    lookback: Lookback = None,
    context: Context = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    unrotated: Unrotated = None,
    columns: Columns = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    symbol: Symbol = None,
    timezone: Timezone = None,
) -> None:
    """Write each symbol's median future candles, with the quantiles of close."""
    for target in (output, paths_output, plot):
        protect_candles(file, target)
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot writes .png, .svg or .pdf. Give {plot} one of those endings.")
    method = find_verb(load(model, tokenizer), "forecast", method="predict")
    result = method(file, **options_for(method, locals()))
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

        return find_files(file, (*SUFFIXES, ".gz", ".zip"))

    refuse_overwrite(output, inputs)


def _write_table(table: "DataFrame", output: Path | None) -> None:
    from lmtrain.kline.candles.writing import write_table

    write_table(table, output)
    if output:
        print(f"Wrote {len(table):,} rows to {output}", file=sys.stderr)
