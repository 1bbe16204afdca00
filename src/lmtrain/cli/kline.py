"""The commands for candles."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from lmtrain.cli.common import (
    DEVICE,
    ENCODING,
    TRUNCATION,
    Flags,
    Model,
    Output,
    app,
    find_method,
    open_model,
    protect,
    report,
    save_table,
    scored_sources,
    with_flags,
)
from lmtrain.errors import UserError
from lmtrain.files.output import check_picture_name, is_standard_output, write_picture

HINTS: Flags = ENCODING | {
    "columns": (str, "For candles: as close=Last,volume=6, or each column's role in order."),
    "date_order": (str, "For candles: dmy, mdy or ymd."),
    "decimal": (str, "For candles: point or comma."),
    "symbol": (str, "For candles: the symbol of files that name none."),
    "timezone": (str, "For candles: the zone for times with an offset, as Asia/Tokyo."),
    "adjust": (bool, "For candles: take splits and dividends out of earlier prices; on by default."),
    "splits": (str, "For candles: a file of symbol,date,ratio, where no column gives the splits."),
}
FORECASTING: Flags = {
    "horizon": (int, "Candles to forecast, up to 1,000; by default as in training."),
    "paths": (int, "Paths to sample for a forecast; 100 by default."),
    "seed": (int, "The seed of a forecast's paths; 0 by default."),
    "lookback": (int, "Candles of history for a forecast; by default as in training."),
    "context": (int, "The most candles that a forecast's network reads at once."),
    "temperature": (float, "For a forecast: 1 by default, and 0 takes the likeliest."),
    **TRUNCATION,
    "unrotated": (bool, "Sample a forecast's fine tokens as upstream does."),
}
EXTRA_INPUTS: Flags = {
    "events": (str, "For a forecaster: a file of time,event,symbol; by default as in training."),
    "covariates_path": (str, "For a forecaster: a second table with its covariates; by default as in training."),
}
QUANTILES: Flags = {"quantiles": (str, "Further quantiles of close, as 0.01,0.99, with the lower ones' shortfall.")}
_FORECAST_TABLE: Flags = QUANTILES | {
    "calendar": (str, "An exchange whose sessions give the future times, as XNYS."),
}
_STRATEGY: Flags = {
    "top": (int, "How many of the best forecasts to hold; 1 by default."),
    "cost_bps": (float, "The cost of a trade, in basis points of its value; 0 by default."),
    "short": (bool, "Sell short as many of the worst too."),
    "horizon": (int, "Candles to forecast, and to hold until the next trade; by default as in training."),
    "refit_every": (int, "Update the model whenever this many more candles have come."),
    **{name: FORECASTING[name] for name in ("paths", "seed")},
}
WEIGHTS: Flags = {"weights": (str, "A file of symbols and their shares in a portfolio, for its value at risk.")}
Tokenizer = Annotated[str | None, typer.Option(help="For a Kronos predictor whose folder holds no tokenizer.")]


@app.command(epilog="Example: lmtrain encode runs/btc candles.csv -o tokens.csv")
@with_flags(HINTS | DEVICE)
def encode(model: Model, file: str, output: Output = None, **options: Any) -> None:
    """Turn candles into tokens, with each window's scaling."""
    protect([output], [file], [model])
    save_table(find_method(open_model(model, options), "encode")(file, **options), output)


@app.command(epilog="Example: lmtrain decode runs/btc tokens.csv -o rebuilt.csv")
@with_flags({"date_order": HINTS["date_order"]} | DEVICE)
def decode(model: Model, file: str, output: Output = None, **options: Any) -> None:
    """Turn the output of encode back into candles."""
    protect([output], [file], [model])
    save_table(find_method(open_model(model, options), "decode")(file, **options), output)


@app.command(epilog="Example: lmtrain forecast runs/btc candles.csv --horizon 10 --plot forecast.png")
@with_flags(_FORECAST_TABLE | WEIGHTS | FORECASTING | EXTRA_INPUTS | HINTS | DEVICE)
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
    """Write each symbol's median future candles, with the quantiles of close, or a portfolio's risk."""
    loaded = open_model(model, options, tokenizer)
    protect([output, paths_output, plot], [file, times, *further_sources(loaded, options)], [model, tokenizer])
    if paths_output and is_standard_output(paths_output) and is_standard_output(output):
        raise UserError("Both tables would go to standard output. Give -o or --paths-output a file.")
    if plot:
        plot = check_picture_name(plot)
    predict = find_method(loaded, "forecast", method="predict")
    result = predict(file, times=times, **options)
    save_table(result.portfolio if "weights" in options else result.table, output)
    if paths_output:
        save_table(result.paths, paths_output)
    _write_figure(result, plot)


@app.command(epilog="Example: lmtrain update runs/fx newer.csv -o models/fx-june")
@with_flags({"seed": (int, "The seed of the batches; 0 by default.")} | EXTRA_INPUTS | HINTS | DEVICE)
def update(
    model: Model,
    file: str,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder for the updated model.")],
    tokenizer: Tokenizer = None,
    **options: Any,
) -> None:
    """Learn from the newest candles and calibrate again. Print the scores before and after, as JSON."""
    from lmtrain.kline.forecasting.update import describe_update

    if str(output) == "-":
        raise UserError("An updated model is a folder, which standard output cannot take. Give -o a new folder's name.")
    updated = find_method(open_model(model, options, tokenizer), "update")(file, output, **options)
    scores = updated.outcome["update"]
    print(json.dumps(scores))
    print(f"{describe_update(scores)}\nWrote {output}", file=sys.stderr)


@app.command(epilog="Example: lmtrain backtest runs/fx --top 2 --cost-bps 1 --plot equity.png")
@with_flags(_STRATEGY | EXTRA_INPUTS | HINTS | DEVICE)
def backtest(
    model: Model,
    file: Annotated[str | None, typer.Argument()] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write each fill to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the equity into this image.")] = None,
    tokenizer: Tokenizer = None,
    **options: Any,
) -> None:
    """Hold the best forecasts over a file or the test split, and print the result beside equal weights, as JSON."""
    loaded = open_model(model, options, tokenizer)
    if plot:
        plot = check_picture_name(plot)
    protect([output, plot], [*scored_sources(loaded, file), *further_sources(loaded, options)], [model, tokenizer])
    result = find_method(loaded, "backtest")(file, **options)
    report(json.dumps(result.metrics), output)
    print(result.summary, file=sys.stderr)
    if output:
        save_table(result.positions, output)
    _write_figure(result, plot)


@app.command(epilog="Example: lmtrain features runs/fx candles.csv -o features.csv")
@with_flags(HINTS | DEVICE)
def features(model: Model, file: str, output: Output = None, tokenizer: Tokenizer = None, **options: Any) -> None:
    """Describe each candle by numbers that come from it and earlier candles alone."""
    protect([output], [file], [model, tokenizer])
    save_table(find_method(open_model(model, options, tokenizer), "features")(file, **options), output)


def further_sources(model: Any, options: dict[str, Any]) -> list[str | None]:
    """Return the files that a command reads beside its candles."""
    given = [options.get(name) for name in (*WEIGHTS, *EXTRA_INPUTS, "splits")]
    return [*given, model.data.get("events_path"), model.data.get("covariates_path")]


def _write_figure(result: Any, plot: Path | None) -> None:
    if plot:
        write_picture(plot, result.figure())
        print(f"Wrote {plot}", file=sys.stderr)
