"""The verbs that every kind of model has."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from lmtrain import load
from lmtrain.cli.common import Encoding, Model, TopK, TopP, app, options_for
from lmtrain.cli.kline import (
    Columns,
    Context,
    DateOrder,
    Decimal,
    Horizon,
    Lookback,
    Paths,
    Seed,
    Symbol,
    Temperature,
    Timezone,
    Tokenizer,
    Unrotated,
    protect_candles,
)
from lmtrain.cli.translation import Beam
from lmtrain.errors import UserError

ConfigDir = Annotated[str | None, typer.Option(help="For a network of your own: its folder of experiments and code.")]


@app.command(epilog="Example: lmtrain evaluate runs/btc other.csv")
def evaluate(
    model: Model,
    file: Annotated[str | None, typer.Argument()] = None,
    text_column: Annotated[str | None, typer.Option(help="For a table of text, if not the one of training.")] = None,
    source_lang: Annotated[str | None, typer.Option(help="For pairs: a suffix, column or number from 1.")] = None,
    target_lang: Annotated[str | None, typer.Option(help="For pairs: the other side, in the same way.")] = None,
    beam: Beam = None,
    horizon: Horizon = None,
    stride: Annotated[int | None, typer.Option(help="Candles between origins; by default enough for 512.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write each forecast and outcome here.")] = None,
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
    tokenizer: Tokenizer = None,
    config_dir: ConfigDir = None,
) -> None:
    """Print the metrics on a file, or on the model's own held-out split, as JSON."""
    given = {name: value for name, value in locals().items() if value is not None}
    loaded = load(model, tokenizer, config_dir=config_dir)
    options = options_for(loaded.evaluate, given)
    if unused := given.keys() - options.keys() - {"model", "file", "tokenizer", "config_dir"}:
        raise UserError(f"A {loaded.kind} model takes no --{min(unused).replace('_', '-')}. Leave it out.")
    for source in filter(None, [file] if file else map(loaded.data.get, ("path", "val_path", "test_path"))):
        protect_candles(source, output)
    metrics = loaded.evaluate(file, **options)
    print(json.dumps(metrics))
    print(loaded.describe(metrics), file=sys.stderr)


@app.command(epilog="Example: lmtrain export runs/btc my_tokenizer")
def export(
    model: Model,
    folder: Path,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Write into a folder that is not empty.")] = False,
    tokenizer: Tokenizer = None,
    config_dir: ConfigDir = None,
) -> None:
    """Write the model as a folder that other tools load."""
    print(f"Wrote {load(model, tokenizer, config_dir=config_dir).export(folder, overwrite)}", file=sys.stderr)
