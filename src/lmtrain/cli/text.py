"""The verbs of the language models."""

import itertools
import sys
from typing import Annotated, Any

import typer

from lmtrain import load
from lmtrain.cli.common import TRUNCATION, Flags, Model, Output, app, find_verb, with_flags, write_pieces

TEXT_TABLES: Flags = {"text_column": (str, "For a table of text: its column, if not the one of training.")}


@app.command(epilog='Example: lmtrain generate runs/plays "ROMEO:" --seed 1')
@with_flags(TRUNCATION)
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="[PROMPT]", show_default=False)] = "",
    max_tokens: Annotated[int, typer.Option(help="Stop after this many, if the text has not ended.")] = 200,
    temperature: Annotated[float, typer.Option(help="Lower is tamer, and 0 takes the likeliest token.")] = 0.8,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same text.")] = None,
    output: Output = None,
    **truncation: Any,
) -> None:
    """Print the prompt, and the model's continuation as it comes."""
    stream = find_verb(load(model), "generate", method="stream")
    pieces = stream(prompt, max_tokens=max_tokens, temperature=temperature, seed=seed, **truncation)
    write_pieces(itertools.chain([prompt], pieces, ["\n"]), output)


@app.command(epilog='Example: lmtrain fill runs/plays "to be or <mask> to be"')
def fill(model: Model, text: str, output: Output = None) -> None:
    """Put the likeliest token in place of each <mask>. The runners-up go to standard error."""
    loaded = load(model)
    write_pieces([find_verb(loaded, "fill")(text), "\n"], output)
    for number, candidates in enumerate(loaded.candidates(text), 1):
        print(
            f"Mask {number}:",
            ", ".join(f"{word!r} {probability:.1%}" for word, probability in candidates),
            file=sys.stderr,
        )
