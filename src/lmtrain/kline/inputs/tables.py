"""The user's tables of events and of covariates, read as candle files are and put on the market's clock."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from lmtrain.errors import UserError, first_few
from lmtrain.kline.candles import Hints, Source
from lmtrain.kline.candles.header import Header
from lmtrain.kline.candles.hints import setting
from lmtrain.kline.candles.layout import find_named
from lmtrain.kline.candles.names import COVARIATE, name_of, role_of, words_of
from lmtrain.kline.candles.sheets import Sheet
from lmtrain.kline.candles.sources import open_sheets
from lmtrain.kline.candles.table import Table, looks_like_number, read_numbers
from lmtrain.kline.candles.times import looks_like_time, read_times
from lmtrain.kline.inputs.sessions import microseconds

EVERY_SYMBOL = ""
_EVENT_LABELS = ("event", "eventname", "eventtype", "type", "kind", "name", "title", "事件")  # the first wins
_TIMES_IN_WORDS = {  # as calendars of earnings give them, by a time that falls on the right candle of any exchange
    "23:00": r"(?i)amc|(time.)?(after|post).?(the.)?(market.?)?(close|hours|market)",
    "00:01": r"(?i)bmo|(time.)?(before|pre).?(the.)?(market.?)?(open|market)",
    "00:00": r"(?i)dmh|tas|tns|tba|tbd|(time.)?not.supplied|during.market(.hours)?",
}
_EVENTS_FORM = "Give it the header time,event,symbol, above rows such as 2024-01-25 16:30,earnings,AAPL."
_COVARIATES_FORM = "Give it a header such as date,vix, above rows such as 2024-01-25,13.45."


@dataclass(frozen=True)
class _Columns:
    """A sheet whose header and columns of times have been found."""

    sheet: Sheet
    header: Header
    time: int
    clock: int | None
    symbol: int | None

    @property
    def others(self) -> list[int]:
        return [col for col in range(len(self.header.names)) if col not in (self.time, self.clock, self.symbol)]

    def read(self, texts: list[int], numbers: list[int], hints: Hints, zone: str | None) -> tuple[Table, pd.DataFrame]:
        """Return the cells of these columns, and each row's `symbol` and `time`."""
        own = [col for col in (self.time, self.clock, self.symbol) if col is not None]
        table = self.sheet.table(self.header.first_row, self.header.names, [*own, *texts], numbers)
        table = table.filtered(~table.empty_rows())
        if self.clock is not None:  # a row without a time of day stands for its date
            cells = table.cells.copy()
            cells[self.clock] = cells[self.clock].mask(table.blank(self.clock), "00:00")
            for time, words in _TIMES_IN_WORDS.items() if table.is_text(self.clock) else ():
                cells[self.clock] = cells[self.clock].mask(table.text(self.clock).str.fullmatch(words), time)
            table = Table(table.name, table.labels, cells)
        times, _ = read_times(table, self.time, self.clock, hints.date_order, keeps_dates=True)
        is_dates = (times == times.dt.normalize()).all()
        if times.dt.tz is not None and not is_dates:
            if zone is None:
                raise UserError(
                    f"The times in {table.name} have a UTC offset, and the candles' have none. Name the zone that "
                    f"the candles are written in, as in {setting('timezone', 'America/New_York')}."
                )
            times = times.dt.tz_convert(zone)
        elif not is_dates and zone == "UTC" and not hints.timezone:
            raise UserError(
                f"The times in {table.name} have no UTC offset, and the candles' have one. Name the zone that the "
                f"former are written in, as in {setting('timezone', 'America/New_York')} or UTC."
            )
        symbols = EVERY_SYMBOL if self.symbol is None else table.symbols(self.symbol, may_be_blank=True)
        return table, pd.DataFrame({"symbol": symbols, "time": pd.Series(microseconds(times), times.index)})


def read_events(source: Source, hints: Hints, zone: str | None) -> pd.DataFrame:
    """Return the `symbol`, `time` and `name` of each event, in order of time. Names are in lower case."""
    parts = []
    for columns in _find_columns(source, _EVENTS_FORM):
        name = _event_column(columns)
        table, rows = columns.read([] if name is None else [name], [], hints, zone)
        if name is not None:
            table.refuse(table.text(name) == "", name, "is blank. Name the event")
            rows["name"] = table.text(name).str.normalize("NFKC").str.lower().str.rstrip(".")
        parts.append(rows if name is not None else rows.assign(name="event"))
    return pd.concat(parts).drop_duplicates().sort_values("time", kind="stable", ignore_index=True)


def read_covariates(source: Source, names: Sequence[str] | None, hints: Hints, zone: str | None) -> pd.DataFrame:
    """Return `symbol`, `time` and those named columns that the source has. With no names, take all its numbers."""
    parts = []
    for columns in _find_columns(source, _COVARIATES_FORM):
        header = columns.header
        if not any(header.names):
            raise UserError(f"{columns.sheet.name} has no header to name its columns. {_COVARIATES_FORM}")
        numeric = [
            header.names[col] for col in columns.others if header.names[col] and header.mostly(col, looks_like_number)
        ]
        found = find_named(columns.sheet.name, header.names, names or numeric)
        if not found:
            raise UserError(
                f"{columns.sheet.name} has no column {' or '.join(names or ['of numbers'])}. "
                f"Its columns are: {header.listing()}."
            )
        table, rows = columns.read([], list(found.values()), hints, zone)
        # FRED writes a full stop for a day without a value.
        table = Table(table.name, table.labels, table.cells.mask(table.cells.isin(["."])))
        numbers = read_numbers(table, found.values(), None, columns.sheet.separator)
        rows = rows.assign(**{COVARIATE + name: numbers[col] for name, col in found.items()}).drop_duplicates()
        problem = "comes twice, with different values. Keep one row, or add a column named symbol"
        table.refuse(
            rows.duplicated(["symbol", "time"]).reindex(table.cells.index, fill_value=False), columns.time, problem
        )
        parts.append(rows)
    return pd.concat(parts).sort_values("time", kind="stable", ignore_index=True)


def _find_columns(source: Source, form: str) -> Iterator[_Columns]:
    """The candles' encoding and column names say nothing of another file, so it is opened without hints."""
    sheets = [found.sheet for found in open_sheets(source, Hints()) if any(map(any, found.sheet.head))]
    if not sheets:
        raise UserError(f"{source} is empty. {form}")
    for sheet in sheets:
        rows = sheet.head
        first = next((number for number, row in enumerate(rows) if any(map(looks_like_time, row))), None)
        if first is None:
            raise UserError(f"{sheet.name} has no row with a time. {form}")
        above = next((row for row in reversed(rows[:first]) if any(row)), [])
        has_header = len(above) >= len(rows[first]) - 1 and (len(above) > 1 or len(rows[first]) == 1) and any(above)
        labels = above if has_header else [""] * max(map(len, rows[first:]))
        header = Header(first, labels, [row for row in rows[first:] if any(row)])
        cols = range(len(labels))
        times = [col for col in cols if header.mostly(col, looks_like_time)]
        named = [col for col in cols if role_of(labels[col]) == "timestamps"]
        candidates = [col for col in times if col in named] or times[:1]
        if len(candidates) != 1:
            problem = "has several columns of times. Keep one of" if candidates else "has no column of times among"
            raise UserError(f"{sheet.name} {problem}: {header.listing(candidates)}. {form}")
        if any("".join(words_of(label)) in ("timezone", "tz") for label in labels):
            raise UserError(f"{sheet.name} has a column of time zones. Write the offset into each time instead.")
        (time,) = candidates
        symbol = _symbol_column(labels, time)
        clock = next((col for col in named if col != time and words_of(labels[col])[0] in ("time", "hour")), None)
        in_words = (col for col in cols if col != symbol and header.mostly(col, _is_time_in_words))
        yield _Columns(sheet, header, time, next(in_words, None) if clock is None else clock, symbol)


def _is_time_in_words(cell: str) -> bool:
    return any(re.fullmatch(words, cell) for words in _TIMES_IN_WORDS.values())


def _symbol_column(labels: list[str], time: int) -> int | None:
    if not any(labels):
        return 2 if len(labels) == 3 and time == 0 else None
    names = {col: name_of(label) for col, label in enumerate(labels)}
    # The lowest rank is `name`, which here is more likely an event's.
    ranks = {col: name.rank for col, name in names.items() if name and name.role == "symbol" and name.rank < 3}
    return min(ranks, key=ranks.__getitem__, default=None)


def _event_column(columns: _Columns) -> int | None:
    """Find the column that names the events. A table without one lists events of a single kind."""
    header = columns.header
    labels = {"".join(words_of(header.names[col])): col for col in columns.others}
    named = [labels[label] for label in _EVENT_LABELS if label in labels]
    words = [col for col in columns.others if header.mostly(col, lambda cell: not looks_like_number(cell))]
    if len(words) > 1 and not named:
        choices = first_few([header.names[col] or f"column {col + 1}" for col in words], 5)
        raise UserError(f"{columns.sheet.name} does not show which of {choices} names the event. {_EVENTS_FORM}")
    return next(iter(named or words), None)
