"""The translator's verb."""

import sys
from typing import Annotated, Any

import typer

from lmtrain.cli.common import (
    DEVICE,
    ENCODING,
    Flags,
    Model,
    Output,
    app,
    find_verb,
    open_model,
    with_flags,
    write_pieces,
)
from lmtrain.cli.guard import protect
from lmtrain.files.output import names_a_table, write_rows
from lmtrain.files.paths import user_path
from lmtrain.files.text import read_lines, read_waiting_lines

BEAM: Flags = {"beam": (int, "Hypotheses kept for each sentence; 5 by default, and 1 is greedy.")}
SPLIT: Flags = {"split": (str, "Translate a line's sentences apart, or whole lines: auto, sentences or lines.")}
SIDES: Flags = {
    "source_lang": (str, "For pairs: a suffix, column or number from 1."),
    "target_lang": (str, "For pairs: the other side, in the same way."),
    "ref": (str, "For a file of sources: the file of their references."),
}


@app.command(epilog="Example: lmtrain translate runs/de-en news.de -o news.en")
@with_flags(
    BEAM | SPLIT | ENCODING | {"length_penalty": (float, "1 by default, and more gives longer translations.")} | DEVICE
)
def translate(
    model: Model,
    file: Annotated[str | None, typer.Argument(help="Standard input by default.", show_default=False)] = None,
    output: Output = None,
    n_best: Annotated[int | None, typer.Option(help="Write a table of so many translations, with scores.")] = None,
    **options: Any,
) -> None:
    """Write a line of translation for each line read."""
    path, encoding = None if file in (None, "-") else user_path(str(file)), options.pop("encoding", "utf-8")
    protect([output], [file if path else None], [model])
    stream = find_verb(loaded := open_model(model, options), "translate", method="stream")
    [*stream([], **options)]  # a bad option is refused before anyone types
    if path is None and sys.stdin.isatty():
        print("Type a sentence on each line. Ctrl-D ends.", file=sys.stderr)
    blocks = [read_lines(path, encoding)] if path else read_waiting_lines(encoding)
    if n_best is None and names_a_table(output):
        pairs = (pair for block in map(list, blocks) for pair in zip(block, stream(block, **options), strict=True))
        write_rows(({"source": source.strip(), "translation": text} for source, text in pairs), output)
        return
    if n_best is None:
        write_pieces((f"{line}\n" for block in blocks for line in stream(block, **options)), output)
        return
    ranked = (
        pair for block in map(list, blocks) for pair in zip(block, loaded.n_best(block, n_best, **options), strict=True)
    )
    rows = (
        {"line": number, "rank": rank, "score": round(score, 4), "translation": text, "source": source.strip()}
        for number, (source, found) in enumerate(ranked, 1)
        for rank, (text, score) in enumerate(found, 1)
    )
    write_rows(rows, output)
