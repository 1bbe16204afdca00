"""The translator's command."""

import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from lmtrain.cli.common import (
    DEVICE,
    ENCODING,
    Flags,
    Model,
    Output,
    app,
    find_method,
    open_model,
    protect,
    with_flags,
    write_pieces,
)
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
_LENGTH_PENALTY: Flags = {"length_penalty": (float, "1 by default, and more gives longer translations.")}


@app.command(epilog="Example: lmtrain translate runs/de-en news.de -o news.en")
@with_flags(BEAM | SPLIT | ENCODING | _LENGTH_PENALTY | DEVICE)
def translate(
    model: Model,
    file: Annotated[str | None, typer.Argument(help="Standard input by default.", show_default=False)] = None,
    output: Output = None,
    n_best: Annotated[int | None, typer.Option(help="Write a table of so many translations, with scores.")] = None,
    **options: Any,
) -> None:
    """Write a line of translation for each line read."""
    path = None if file is None or file == "-" else user_path(file)
    encoding = options.pop("encoding", None)
    protect([output], [file if path else None], [model])
    loaded = open_model(model, options)
    stream = find_method(loaded, "translate", method="stream")
    stream([], **options)  # This refuses a bad option before anyone types.
    if path is None and sys.stdin.isatty():
        print("Type a sentence on each line. Ctrl-D ends.", file=sys.stderr)

    # From standard input, a block is the lines that are waiting, so that a typed line is answered at once.
    blocks = [read_lines(path, encoding)] if path else read_waiting_lines(encoding)
    if n_best is not None:
        write_rows(_ranked_rows(loaded, blocks, n_best, options), output)
    elif names_a_table(output):
        write_rows(_translated_rows(loaded, blocks, options), output)
    else:
        write_pieces((f"{line}\n" for block in blocks for line in stream(block, **options)), output)


def _translated_rows(model: Any, blocks: Iterable[Iterable[str]], options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for block in blocks:
        sources = list(block)
        for source, translation in zip(sources, model.stream(sources, **options), strict=True):
            yield {"source": source.strip(), "translation": translation}


def _ranked_rows(
    model: Any, blocks: Iterable[Iterable[str]], count: int, options: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    line = 0
    for block in blocks:
        sources = list(block)
        for source, ranked in zip(sources, model.n_best(sources, count, **options), strict=True):
            line += 1
            for rank, (text, score) in enumerate(ranked, 1):
                yield {
                    "line": line,
                    "rank": rank,
                    "score": round(score, 4),
                    "translation": text,
                    "source": source.strip(),
                }
