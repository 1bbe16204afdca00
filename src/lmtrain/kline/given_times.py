"""The future times that a user gives for a forecast."""

import io
from collections.abc import Iterable
from typing import Any

import pandas as pd

from lmtrain.core.errors import UserError, first_line
from lmtrain.core.files import StrPath, user_path
from lmtrain.core.text_files import read_lines
from lmtrain.kline.candles.names import role_of

Times = StrPath | Iterable[Any]


def read_times(given: Times, last: pd.Timestamp) -> pd.DatetimeIndex:
    """On the clock of the history, whose last time they must follow."""
    cells = pd.Series(list(_cells(given)), dtype=object).astype(str).str.strip()
    offsets = cells.str.contains(r"\d:\d\d[:.\d]* ?(?:Z|[+-]\d\d:?\d*)$")
    times = pd.DatetimeIndex(pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True)).as_unit("us")
    if times.hasnans or not len(times):
        wrong = next(iter(cells[times.isna()]), "")
        raise UserError(f"{wrong[:80]!r} is neither a file nor an ISO time. Write the times as 2024-01-31 09:30.")
    if offsets.any() and (not offsets.all() or last.tz is None):
        raise UserError(
            "Some times have a UTC offset, and the history or other times have none. Leave the offsets out."
        )
    times = times.tz_convert(last.tz) if offsets.any() else times.tz_localize(None).tz_localize(last.tz, "NaT", "NaT")
    if not (times > times.insert(0, last)[:-1]).all():
        raise UserError(f"The times must rise, and come after the history's last candle, at {last}.")
    return times


def _cells(given: Times) -> Iterable[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return given
    if isinstance(given, str) and ("," in given[:40] or given[:1].isdigit()) and not _is_file(given):
        return given.split(",")
    lines = [line for line in read_lines(user_path(given), "utf-8") if line.strip()]
    if not lines or lines[0].strip(" \"'")[:1].isdigit():
        return [line.strip(" \"'\r") for line in lines]
    try:
        table = pd.read_csv(io.StringIO("\n".join(lines)), dtype=str, keep_default_na=False)
    except ValueError as error:
        raise UserError(f"Cannot read {given}: {first_line(error)}. Give a time on each line.") from error
    columns = [name for name in table if role_of(str(name)) == "timestamps"]
    if len(columns) != 1:
        raise UserError(f"{given} needs one column of times. Name it timestamps, or give a time on each line.")
    return table[columns[0]].drop_duplicates()  # a table of several symbols has each time once for each


def _is_file(text: str) -> bool:
    return len(text) < 256 and user_path(text).exists()
