"""The files of a model's events and covariates: recorded by training, and found again or replaced by a command."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from lmtrain.errors import UserError, first_few
from lmtrain.files.paths import absolute
from lmtrain.kline.candles import Hints, Source
from lmtrain.kline.candles.sources import candle_files, is_path
from lmtrain.kline.inputs.extra import ExtraInputs

_RECORDED_AS = {"events": "events_path", "covariates_path": "covariates_path"}  # by option
_LEAST_VALUES = 200  # of a covariate. In a crash, 250 understated the risk by 3%, and 60 by a fifth.


def recorded(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of a data record for those of these options that name files."""
    return {name: absolute(str(options[one])) for one, name in _RECORDED_AS.items() if is_path(options.get(one))}


def read_again(
    record: Mapping[str, Any], options: Mapping[str, Any], candles: pd.DataFrame, hints: Hints, zone: str | None
) -> ExtraInputs:
    """Read the inputs of the model with this data record, from the files in the options or else from training's."""
    learnt = record.get("learnt_events", {})
    names = record.get("covariates")
    events = _source("events", record, options, is_taken=bool(learnt))
    table = _source("covariates_path", record, options, is_taken=bool(names))
    inputs = ExtraInputs.read(candles, events, names, table, hints, zone or hints.timezone)
    for name, in_training in record.get("covariate_values", {}).items():
        least = min(in_training, _LEAST_VALUES)
        short = [f"{count} for {one}" for one, count in inputs.count_values(name, candles).items() if count < least]
        if short:
            raise UserError(
                f"The covariate {name} has too few values: {first_few(short, 4)}. Each is measured against those "
                f"before it, so give its history too, with at least {least}."
            )
    return inputs.with_factors(learnt)


def check_apart(sources: Iterable[str | None], candles: Iterable[str | None]) -> None:
    """Refuse a file of events or covariates that would be read as candles too."""
    own, theirs = (
        {file.resolve() for one in paths if one for file in candle_files(one)} for paths in (sources, candles)
    )
    if both := own & theirs:
        raise UserError(
            f"{min(both)} holds events or covariates, and would be read as candles too. Move it out of their folder. "
            "For columns of the candle file itself, give data.covariates=[NAME] alone."
        )


def _source(option: str, record: Mapping[str, Any], options: Mapping[str, Any], is_taken: bool) -> Source | None:
    flag = f"--{option.replace('_', '-')}"
    kind = option.removesuffix("_path")
    if options.get(option) is not None:
        if not is_taken:
            raise UserError(
                f"This model was trained without {kind}, so it has no use for {flag}. Train one with "
                f"experiment=kline_forecaster data.{option}=FILE."
            )
        return options[option]
    stored = record.get(_RECORDED_AS[option])
    try:
        return stored and candle_files(stored)
    except UserError:
        raise UserError(
            f"This model was trained with the {kind} in {stored}, which is gone. Give {flag} FILE."
        ) from None
