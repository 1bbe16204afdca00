"""The translator's verb."""

import sys
from typing import Annotated, Any

import typer

from lmtrain import load
from lmtrain.cli.common import (
    ENCODING,
    Flags,
    Model,
    Output,
    app,
    find_verb,
    with_flags,
    write_pieces,
)
from lmtrain.cli.guard import protect
from lmtrain.files.paths import user_path
from lmtrain.files.text import read_lines

BEAM: Flags = {"beam": (int, "Hypotheses kept for each sentence; 5 by default, and 1 is greedy.")}
SIDES: Flags = {
    "source_lang": (str, "For pairs: a suffix, column or number from 1."),
    "target_lang": (str, "For pairs: the other side, in the same way."),
}


@app.command(epilog="Example: lmtrain translate runs/de-en news.de -o news.en")
@with_flags(BEAM | ENCODING | {"length_penalty": (float, "1 by default, and more gives longer translations.")})
def translate(
    model: Model,
    file: Annotated[str | None, typer.Argument(help="Standard input by default.", show_default=False)] = None,
    output: Output = None,
    **options: Any,
) -> None:
    """Write a line of translation for each line read."""
    path = None if file in (None, "-") else user_path(str(file))
    protect([output], [file if path else None], [model])
    stream = find_verb(load(model), "translate", method="stream")
    lines = read_lines(path, options.pop("encoding", "utf-8"))
    if path is None and sys.stdin.isatty():
        print("Type a sentence on each line. Ctrl-D ends.", file=sys.stderr)
        options["at_once"] = 1
    write_pieces((f"{line}\n" for line in stream(lines, **options)), output)
