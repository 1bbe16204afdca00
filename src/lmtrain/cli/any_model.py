"""The commands that every kind of model has."""

import inspect
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from lmtrain.cli.common import DEVICE, Flags, Model, app, open_model, protect, report, scored_sources, with_flags
from lmtrain.cli.kline import EXTRA_INPUTS, FORECASTING, HINTS, QUANTILES, WEIGHTS, Tokenizer, further_sources
from lmtrain.cli.text import DEPTH, LABELS, TEXT_TABLES, at_depth
from lmtrain.cli.translation import BEAM, SIDES, SPLIT
from lmtrain.errors import UserError

_WALKING_FORWARD: Flags = (
    WEIGHTS
    | QUANTILES
    | EXTRA_INPUTS
    | {
        "stride": (int, "Candles between the origins of forecasts; by default enough for 512 to 2,048."),
        "plot": (Path, "For forecasts: draw the value at risk and its breaches, the coverage and the volatility."),
    }
)


@app.command(epilog="Example: lmtrain evaluate runs/btc other.csv")
@with_flags(TEXT_TABLES | DEPTH | LABELS | SIDES | BEAM | SPLIT | FORECASTING | _WALKING_FORWARD | HINTS | DEVICE)
def evaluate(
    model: Model,
    file: Annotated[str | None, typer.Argument()] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write each forecast and outcome here.")] = None,
    tokenizer: Tokenizer = None,
    **options: Any,
) -> None:
    """Print the metrics on a file, or on the model's own held-out split, as JSON."""
    loaded = at_depth(open_model(model, options, tokenizer), options)
    if output:
        options["output"] = output
    _refuse_unused(loaded, "evaluate", options)
    inputs = [*scored_sources(loaded, file), *further_sources(loaded, options), options.get("ref")]
    protect([output, options.get("plot")], inputs, [model, tokenizer])
    metrics = loaded.evaluate(file, **options)
    report(json.dumps(metrics), output)
    print(loaded.describe(metrics), file=sys.stderr)


@app.command(epilog="Example: lmtrain export runs/btc my_tokenizer")
@with_flags({"dtype": (str, "For a .gguf file: f32, f16 (the default) or q8_0."), "config_dir": DEVICE["config_dir"]})
def export(
    model: Model,
    folder: Annotated[Path, typer.Argument(help="A folder, or for llama.cpp a file that ends in .gguf.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Write into a folder that is not empty.")] = False,
    tokenizer: Tokenizer = None,
    **options: Any,
) -> None:
    """Write the model in a form that other tools load."""
    loaded = open_model(model, {"device": "cpu", "config_dir": options.pop("config_dir", None)}, tokenizer)
    _refuse_unused(loaded, "export", options)
    if str(folder) == "-":
        raise UserError("A model cannot be written to standard output. Name a folder.")
    print(f"Wrote {loaded.export(folder, overwrite, **options)}", file=sys.stderr)


def _refuse_unused(model: Any, method: str, options: dict[str, Any]) -> None:
    unused = options.keys() - inspect.signature(getattr(model, method)).parameters.keys()
    if unused:
        raise UserError(f"A {model.kind} model takes no --{min(unused).replace('_', '-')}. Leave it out.")
