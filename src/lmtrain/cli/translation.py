"""The translator's verb."""

import sys
from typing import Annotated

import typer

from lmtrain import load
from lmtrain.cli.common import Encoding, Model, Output, app, find_verb, options_for, refuse_overwrite, write_pieces
from lmtrain.files.paths import user_path
from lmtrain.files.text import read_lines

Beam = Annotated[int | None, typer.Option(help="Hypotheses kept for each sentence; 5 by default, and 1 is greedy.")]


@app.command(epilog="Example: lmtrain translate runs/de-en news.de -o news.en")
def translate(
    model: Model,
    file: Annotated[str | None, typer.Argument(help="Standard input by default.", show_default=False)] = None,
    beam: Beam = None,
    length_penalty: Annotated[float | None, typer.Option(help="1 by default; more gives longer translations.")] = None,
    encoding: Encoding = None,
    output: Output = None,
) -> None:
    """Write a line of translation for each line read."""
    path = None if file in (None, "-") else user_path(str(file))
    refuse_overwrite(output, lambda: [path] if path else [])
    stream = find_verb(load(model), "translate", method="stream")
    options = options_for(stream, locals())
    if path is None and sys.stdin.isatty():
        print("Type a sentence on each line. Ctrl-D ends.", file=sys.stderr)
        options["at_once"] = 1
    write_pieces((f"{line}\n" for line in stream(read_lines(path, encoding or "utf-8"), **options)), output)
