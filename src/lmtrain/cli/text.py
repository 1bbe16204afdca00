"""The commands of the language models and the classifier."""

import itertools
import json
import sys
from collections.abc import Iterator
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
    save_table,
    with_flags,
    write_pieces,
)
from lmtrain.errors import UserError, as_user_error
from lmtrain.files.output import names_a_table, write_rows, write_table
from lmtrain.files.paths import user_path
from lmtrain.files.text import read_lines

TEXT_TABLES: Flags = {"text_column": (str, "For a table of text: its column, by name or number from 1.")}
LABELS: Flags = {
    "label_column": (str, "For a classifier: the column of true labels, or those of the classes, as a,b,c.")
}

DEPTH: Flags = {
    "recursions": (int, "For Mixture-of-Recursions: the most that a token takes. Fewer are faster and worse."),
    "threshold": (float, "For Mixture-of-Recursions: the probability over which a token goes deeper; 0.5 by default."),
}

_SAMPLING: Flags = TRUNCATION | {
    "seed": (int, "The same seed gives the same text."),
    "stop": (list[str], "End before this text. It may be given several times."),
    "repetition_penalty": (float, "Above 1, makes the tokens that have come less likely to come again."),
}
MaxTokens = Annotated[int, typer.Option(help="Stop after this many, if the text has not ended.")]
Temperature = Annotated[float, typer.Option(help="Lower is tamer, and 0 takes the likeliest token.")]


def at_depth(model: Any, options: dict[str, Any]) -> Any:
    """Set the model's depth as the `DEPTH` flags say, and take those out of the options."""
    depth = {name: options.pop(name) for name in DEPTH if name in options}
    if depth and not hasattr(model, "at_depth"):
        raise UserError(f"A {model.kind} model takes no --{min(depth)}. Leave it out.")
    return model.at_depth(**depth) if depth else model


@app.command(epilog='Example: lmtrain generate runs/plays "ROMEO:" --seed 1')
@with_flags(_SAMPLING | DEPTH | DEVICE)
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="[PROMPT]", help="- reads standard input.", show_default=False)] = "",
    prompts: Annotated[str | None, typer.Option(help="A file with a prompt on each line, or -.")] = None,
    max_tokens: MaxTokens = 200,
    temperature: Temperature = 0.8,
    output: Output = None,
    **options: Any,
) -> None:
    """Print the prompt, and the model's continuation as it comes. With --prompts, print a line of JSON for each."""
    options |= {"max_tokens": max_tokens, "temperature": temperature}
    protect([output], [prompts], [model])
    if prompts is None:
        prompt = _or_standard_input(prompt)
        loaded = at_depth(open_model(model, options), options)
        pieces = find_method(loaded, "generate", method="stream")(prompt, **options)
        if names_a_table(output):
            write_rows([{"prompt": prompt, "completion": "".join(pieces)}], output)
        else:
            write_pieces(itertools.chain([prompt], pieces, ["\n"]), output)
        return
    if prompt:
        raise UserError("A prompt and --prompts both say what to continue. Give one of them.")
    path = None if prompts == "-" else user_path(prompts)
    lines = _lines_in(path)
    texts = find_method(at_depth(open_model(model, options), options), "generate")(lines, **options)
    rows = ({"prompt": line, "completion": text[len(line) :]} for line, text in zip(lines, texts, strict=True))
    write_rows(rows, output)


@app.command(epilog='Example: lmtrain chat runs/support "Where is my card?"')
@with_flags(_SAMPLING | DEVICE)
def chat(
    model: Model,
    message: Annotated[str | None, typer.Argument(metavar="[MESSAGE]", help="- reads standard input.")] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    tools: Annotated[Path | None, typer.Option(help="A JSON file with a list of the tools that it may call.")] = None,
    max_tokens: MaxTokens = 512,
    temperature: Temperature = 0.2,
    **options: Any,
) -> None:
    """Print the answer to a message. Without one, hold a conversation, with a message on each line of input."""
    if tools:
        with as_user_error(f"{tools} is not JSON", "Give a list of tools.", ValueError, RecursionError):
            options["tools"] = json.loads("\n".join(_lines_in(user_path(tools))))
    loaded = open_model(model, options)
    answer = find_method(loaded, "chat", method="stream_chat")
    loaded.chat_tokenizer  # noqa: B018 (it refuses a model without a template, before the user has typed)
    texts = _typed_lines() if message is None else [_or_standard_input(message)]
    messages = []
    for text in texts:
        messages.append({"role": "user", "content": text})
        shown, kept = itertools.tee(answer(messages, system, max_tokens=max_tokens, temperature=temperature, **options))
        write_pieces(itertools.chain(shown, ["\n"]), None)
        messages.append({"role": "assistant", "content": "".join(kept)})


@app.command(epilog="Example: lmtrain score runs/plays lines.txt -o scores.csv")
@with_flags(ENCODING | TEXT_TABLES | DEPTH | DEVICE)
def score(model: Model, file: str, output: Output = None, **options: Any) -> None:
    """Write the loss and the perplexity of each line of a text file, or of each document or conversation."""
    from lmtrain.text.corpus.sources import text_files

    protect([output], [file], [model], text_files)
    loaded = at_depth(open_model(model, options), options)
    write_table(find_method(loaded, "score")(user_path(file), **options), output)


@app.command(epilog='Example: lmtrain fill runs/plays "to be or <mask> to be"')
@with_flags(DEVICE)
def fill(model: Model, text: str, output: Output = None, **options: Any) -> None:
    """Put the likeliest token in place of each <mask>. The runners-up go to standard error."""
    protect([output], models=[model])
    loaded = open_model(model, options)
    filled = find_method(loaded, "fill")(text)
    if names_a_table(output):
        write_rows([{"text": text, "filled": filled}], output)
    else:
        write_pieces([filled, "\n"], output)
    for number, candidates in enumerate(loaded.candidates(text), 1):
        listed = ", ".join(f"{word!r} {probability:.1%}" for word, probability in candidates)
        print(f"Mask {number}: {listed}", file=sys.stderr)


@app.command(epilog="Example: lmtrain classify runs/tickets new.csv -o labels.csv")
@with_flags(ENCODING | TEXT_TABLES | DEVICE)
def classify(model: Model, file: str, output: Output = None, **options: Any) -> None:
    """Write each text of a table, or each line of a text file, with its label or labels, and how likely they are."""
    from lmtrain.text.corpus.sources import text_files

    protect([output], [file], [model], text_files)
    table = find_method(open_model(model, options), "classify")(user_path(file), **options)
    if "labels" in table:  # lists, which a CSV gets as JSON
        write_rows(table.to_dict("records"), output)
    else:
        save_table(table, output)


@app.command(epilog="Example: lmtrain embed runs/tickets new.csv -o vectors.parquet")
@with_flags(ENCODING | TEXT_TABLES | DEVICE)
def embed(
    model: Model,
    file: str,
    output: Output = None,
    prompt_name: Annotated[str | None, typer.Option(help="One of the encoder's own prompts, such as query.")] = None,
    **options: Any,
) -> None:
    """Write a vector for each text of a table, or each line of a text file. -o may end in .npy."""
    from lmtrain.text.corpus.sources import text_files
    from lmtrain.text.embedding import write_vectors

    protect([output], [file], [model], text_files)
    loaded = open_model(model, options)
    texts = find_method(loaded, "embed", method="texts_in")(user_path(file), **options)
    write_vectors(texts, loaded.embed(texts, prompt_name=prompt_name), output)


def _lines_in(path: Path | None) -> list[str]:
    """Return the lines of a file, or of standard input."""
    return [line.removesuffix("\r") for line in read_lines(path, None)]


def _or_standard_input(text: str) -> str:
    """Read standard input for `-`. Its last line feed is dropped, because `echo` adds one that nobody meant."""
    return "\n".join(_lines_in(None)) if text == "-" else text


def _typed_lines() -> Iterator[str]:
    """Yield each line of standard input that is not blank. A terminal is shown a prompt before each."""
    prompt = "> " if sys.stdin.isatty() else ""
    if prompt:
        print("Ctrl-D ends the conversation.", file=sys.stderr)
    print(prompt, end="", file=sys.stderr, flush=True)
    for line in read_lines(None, None):
        if line.strip():
            yield line.strip()
        print(prompt, end="", file=sys.stderr, flush=True)
