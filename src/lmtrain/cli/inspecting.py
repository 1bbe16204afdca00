"""`lmtrain inspect`: how a file is read, before anything is trained on it."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from lmtrain.cli.common import ENCODING, Flags, app, open_model, protect, report, save_table, with_flags
from lmtrain.cli.kline import HINTS
from lmtrain.cli.text import LABELS, TEXT_TABLES
from lmtrain.cli.translation import SIDES
from lmtrain.errors import UserError
from lmtrain.files.output import write_rows

log = logging.getLogger(__name__)


class Kind(StrEnum):
    candles = "candles"
    text = "text"
    labels = "labels"
    pairs = "pairs"


_CHATS: Flags = {
    "model": (str, "For conversations: show what a fine-tune of this model would learn."),
    "chat_template": (str, "With --model: a Jinja file, a model's folder or chatml, as in data.chat_template."),
    "context": (int, "With --model: the tokens of a sample, as in data.context."),
}
_FLAGS = {
    Kind.candles: HINTS,
    Kind.text: ENCODING | TEXT_TABLES | _CHATS,
    Kind.labels: ENCODING | TEXT_TABLES | LABELS,
    Kind.pairs: ENCODING | SIDES,
}


@app.command(epilog="Example: lmtrain inspect download.csv -o clean.csv")
@with_flags(HINTS | TEXT_TABLES | _CHATS | LABELS | SIDES)
def inspect(
    file: str,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write what was read to this file.")] = None,
    kind: Annotated[Kind, typer.Option("--as", help="What the file holds.")] = Kind.candles,
    **options: Any,
) -> None:
    """Show how a file, folder or glob of candles, text, labelled texts or sentence pairs is read."""
    foreign = options.keys() - _FLAGS[kind].keys()
    if foreign:
        name = min(foreign)
        other = next(other for other, flags in _FLAGS.items() if name in flags)
        raise UserError(f"--{name.replace('_', '-')} is not for {kind}. Leave it out, or give --as {other}.")
    if kind is Kind.candles:
        from lmtrain.kline.candles import Hints, read
        from lmtrain.kline.candles.reader import describe

        protect([output], [file])
        reading = read(file, Hints(**options))
        report(describe(reading), output)
        if output:
            save_table(reading.candles, output)
        return
    from lmtrain.text.classifier.corpus import LabelSurvey
    from lmtrain.translation.corpus.sources import PairSurvey

    surveys: dict[Kind, Any] = {Kind.text: _text_survey, Kind.labels: LabelSurvey, Kind.pairs: PairSurvey}
    survey = surveys[kind](file, **options)
    protect([output], [file], [options.get("model")], find=lambda _: survey.files)
    report(survey.describe(), output)
    if output:
        if len(survey.splits) > 1:
            log.warning(f"{output} gets all of {', '.join(survey.splits)}. To keep them apart, inspect each by itself.")
        write_rows(survey.rows(), output)


def _text_survey(file: str, model: str | None = None, **options: Any) -> Any:
    if model:
        from lmtrain.text.chat.survey import ChatSurvey

        return ChatSurvey(file, open_model(model, {"device": "cpu"}), **options)
    from lmtrain.text.corpus.sources import TextSurvey

    if options.keys() & _CHATS.keys():
        raise UserError("--chat-template and --context are for a model's conversations. Name one with --model.")
    return TextSurvey(file, **options)
