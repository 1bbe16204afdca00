"""The `lmtrain` command: the verbs that use a trained model."""

import itertools
import json
import sys
from collections.abc import Callable, Iterable
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lmtrain import load
from lmtrain.core.errors import UserError, exit_on_user_error
from lmtrain.core.files import atomic_write, find_files, user_path, write_text
from lmtrain.core.logs import print_in_utf8, routed

if TYPE_CHECKING:
    from pandas import DataFrame

app = typer.Typer(
    help="Use a trained model. To train one: python -m lmtrain.run experiment=NAME",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_INSTEAD = {
    ("kline_tokenizer", "forecast"): " Name a predictor, or train one with experiment=kline_predictor tokenizer=MODEL.",
    ("kline_predictor", "encode"): " Its tokenizer is in the run's best_model/tokenizer.",
}

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, checkpoint, exported folder or hub name.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file, not to standard output.")]
Encoding = Annotated[str | None, typer.Option(help="The file's text encoding, such as cp1252.")]
Columns = Annotated[
    str | None, typer.Option(help="For candles: as close=Last,volume=6, or each column's role in order.")
]
DateOrder = Annotated[str | None, typer.Option(help="For candles: dmy, mdy or ymd.")]
Decimal = Annotated[str | None, typer.Option(help="For candles: point or comma.")]
Symbol = Annotated[str | None, typer.Option(help="For candles: the symbol of files that name none.")]
Timezone = Annotated[str | None, typer.Option(help="For candles: where times with an offset go, as Asia/Tokyo.")]
TopK = Annotated[int | None, typer.Option(help="Draw from this many of the likeliest tokens.")]
TopP = Annotated[float, typer.Option(help="Draw from the likeliest that hold this much probability.")]
Tokenizer = Annotated[str | None, typer.Option(help="For a Kronos predictor whose folder holds no tokenizer.")]
Horizon = Annotated[int | None, typer.Option(help="Candles to forecast, up to 1,000; by default as in training.")]
Paths = Annotated[int | None, typer.Option(help="Paths to sample for a forecast: 100.")]
Seed = Annotated[int | None, typer.Option(help="Of the paths: 0.")]
Lookback = Annotated[int | None, typer.Option(help="Candles of history for a forecast; by default as in training.")]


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

    _protect_input(file, output)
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
    _protect_input(file, output)
    hints = _given(
        columns=columns, date_order=date_order, decimal=decimal, encoding=encoding, symbol=symbol, timezone=timezone
    )
    _write_table(_verb(load(model), "encode")(file, **hints), output)


@app.command(epilog="Example: lmtrain decode runs/btc tokens.csv -o rebuilt.csv")
def decode(model: Model, file: str, output: Output = None, date_order: DateOrder = None) -> None:
    """Turn the output of encode back into candles."""
    _protect_input(file, output)
    _write_table(_verb(load(model), "decode")(file, date_order=date_order), output)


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
    context: Annotated[int | None, typer.Option(help="The most tokens that the networks see.")] = None,
    temperature: Annotated[float | None, typer.Option(help="1, and 0 takes the likeliest token.")] = None,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    unrotated: Annotated[bool, typer.Option("--unrotated", help="Draw fine tokens as upstream does.")] = False,
    columns: Columns = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    symbol: Symbol = None,
    timezone: Timezone = None,
) -> None:
    """Write each symbol's median candles to come, with the quantiles of close."""
    for target in (output, paths_output, plot):
        _protect_input(file, target)
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot writes .png, .svg or .pdf. Give {plot} one of those endings.")
    options = _given(paths=paths, seed=seed, lookback=lookback, context=context, temperature=temperature)
    options |= _given(top_k=top_k, top_p=top_p, unrotated=unrotated, columns=columns, date_order=date_order)
    options |= _given(decimal=decimal, encoding=encoding, symbol=symbol, timezone=timezone)
    result = _verb(load(model, tokenizer), "forecast", method="predict")(file, horizon, times, **options)
    _write_table(result.table, output)
    if paths_output:
        _write_table(result.paths, paths_output)
    if plot:
        with atomic_write(plot) as image:
            result.figure().savefig(image, format=plot.suffix[1:].lower())
        print(f"Wrote {plot}", file=sys.stderr)


@app.command(epilog='Example: lmtrain generate runs/plays "ROMEO:" --seed 1')
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="[PROMPT]", show_default=False)] = "",
    max_tokens: Annotated[int, typer.Option(help="Stop after this many, if the text has not ended.")] = 200,
    temperature: Annotated[float, typer.Option(help="Lower is tamer, and 0 takes the likeliest token.")] = 0.8,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text.")] = None,
    output: Output = None,
) -> None:
    """Print the prompt, and the model's continuation as it comes."""
    stream = _verb(load(model), "generate", method="stream")
    pieces = stream(prompt, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    _write_text(itertools.chain([prompt], pieces, ["\n"]), output)


@app.command(epilog='Example: lmtrain fill runs/plays "to be or <mask> to be"')
def fill(model: Model, text: str, output: Output = None) -> None:
    """Put the likeliest token in place of each <mask>. The runners-up go to standard error."""
    loaded = load(model)
    _write_text([_verb(loaded, "fill")(text), "\n"], output)
    for number, candidates in enumerate(loaded.candidates(text), 1):
        print(f"Mask {number}:", ", ".join(f"{word!r} {chance:.1%}" for word, chance in candidates), file=sys.stderr)


@app.command(epilog="Example: lmtrain translate runs/de-en news.de -o news.en")
def translate(
    model: Model,
    file: Annotated[str | None, typer.Argument(help="Standard input by default.", show_default=False)] = None,
    beam: Annotated[int | None, typer.Option(help="Hypotheses kept for a sentence: 5, or 1 for greedy.")] = None,
    length_penalty: Annotated[float | None, typer.Option(help="1, or more for longer translations.")] = None,
    encoding: Encoding = None,
    output: Output = None,
) -> None:
    """Write a line of translation for each line read."""
    from lmtrain.core.text_files import read_lines

    path = None if file in (None, "-") else user_path(str(file))
    if path and output and output.exists() and path.exists() and output.samefile(path):
        raise _overwrites_input(output)
    stream = _verb(load(model), "translate", method="stream")
    options = _given(beam=beam, length_penalty=length_penalty)
    if path is None and sys.stdin.isatty():
        print("Type a sentence on each line. Ctrl-D ends.", file=sys.stderr)
        options["at_once"] = 1
    _write_text((f"{line}\n" for line in stream(read_lines(path, encoding or "utf-8"), **options)), output)


@app.command(epilog="Example: lmtrain evaluate runs/btc other.csv")
def evaluate(
    model: Model,
    file: Annotated[str | None, typer.Argument()] = None,
    encoding: Encoding = None,
    text_column: Annotated[str | None, typer.Option(help="For a table of text, if not the one of training.")] = None,
    source_lang: Annotated[str | None, typer.Option(help="For pairs: a suffix, column or number from 1.")] = None,
    target_lang: Annotated[str | None, typer.Option(help="Likewise.")] = None,
    beam: Annotated[int | None, typer.Option(help="For pairs, as in translate.")] = None,
    horizon: Horizon = None,
    stride: Annotated[int | None, typer.Option(help="Candles between origins; by default enough for 512.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="For each forecast and outcome.")] = None,
    tokenizer: Tokenizer = None,
    paths: Paths = None,
    seed: Seed = None,
    lookback: Lookback = None,
    columns: Columns = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    symbol: Symbol = None,
    timezone: Timezone = None,
) -> None:
    """Print the metrics on a file, or on the model's own held-out split, as JSON."""
    loaded = load(model, tokenizer)
    for source in [file] if file else [loaded.data.get(name) for name in ("path", "val_path", "test_path")]:
        if source:
            _protect_input(source, output)
    options = _given(
        encoding=encoding, text_column=text_column, source_lang=source_lang, target_lang=target_lang, beam=beam
    )
    options |= _given(columns=columns, date_order=date_order, decimal=decimal, symbol=symbol, timezone=timezone)
    options |= _given(horizon=horizon, stride=stride, output=output, paths=paths, seed=seed, lookback=lookback)
    if strays := options.keys() - {*signature(loaded.evaluate).parameters, *loaded.file_options}:
        raise UserError(f"A {loaded.kind} model takes no --{min(strays).replace('_', '-')}. Leave it out.")
    metrics = loaded.evaluate(file, **options)
    print(json.dumps(metrics))
    print(loaded.describe(metrics), file=sys.stderr)


@app.command(epilog="Example: lmtrain export runs/btc my_tokenizer")
def export(
    model: Model,
    folder: Path,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Write into a folder that is not empty.")] = False,
    tokenizer: Tokenizer = None,
) -> None:
    """Write the model as a folder that other tools load."""
    print(f"Wrote {load(model, tokenizer).export(folder, overwrite)}", file=sys.stderr)


@app.command(epilog="Example: lmtrain kronos config.yaml trainer.devices=2")
def kronos(
    config: Path,
    overrides: Annotated[list[str] | None, typer.Argument(help="Our own settings, for both stages.")] = None,
) -> None:
    """Train a tokenizer and a predictor from upstream Kronos's fine-tuning YAML."""
    from lmtrain.kronos import train_from_yaml

    train_from_yaml(user_path(config), overrides or [])


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _verb(model: Any, verb: str, method: str | None = None) -> Callable[..., Any]:
    if not hasattr(model, verb):
        verbs = [command.callback.__name__ for command in app.registered_commands if command.callback]
        can = ", ".join(name for name in verbs if hasattr(model, name))
        remedy = _INSTEAD.get((model.kind, verb), "")
        raise UserError(f"A {model.kind} model cannot {verb}. It can: {can}.{remedy}")
    return getattr(model, method or verb)


def _write_text(pieces: Iterable[str], output: Path | None) -> None:
    if output:
        write_text(output, "".join(pieces))
    else:
        for piece in pieces:
            print(piece, end="", flush=True)


def _protect_input(file: str, output: Path | None) -> None:
    from lmtrain.kline.candles.sources import SUFFIXES

    if output and output.exists() and any(output.samefile(source) for source in find_files(file, SUFFIXES)):
        raise _overwrites_input(output)


def _overwrites_input(output: Path) -> UserError:
    return UserError(f"Writing {output} would overwrite the input. Give -o another name.")


def _write_table(table: "DataFrame", output: Path | None) -> None:
    from lmtrain.kline.candles.writing import write_table

    write_table(table, output)
    if output:
        print(f"Wrote {len(table):,} rows to {output}", file=sys.stderr)


def main() -> None:
    print_in_utf8()
    with exit_on_user_error(), routed():
        app(prog_name="lmtrain")


if __name__ == "__main__":
    main()
