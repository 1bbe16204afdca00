"""Which of a sheet's columns of times stamps its candles."""

import pandas as pd

from lmtrain.errors import UserError
from lmtrain.kline.candles.findings import Findings
from lmtrain.kline.candles.hints import Hints, setting
from lmtrain.kline.candles.layout import Layout
from lmtrain.kline.candles.names import is_end, is_start
from lmtrain.kline.candles.table import Table
from lmtrain.kline.candles.times import AmbiguousDates, read_times


def read_time_columns(
    table: Table, layout: Layout, hints: Hints, findings: Findings
) -> tuple[pd.Series, list[int], str | None]:
    """Read the times. Of several columns that give them, take the opening time, and then the most detailed."""
    read, errors = {}, {}
    for col in dict.fromkeys([*layout.times, *layout.starts]):
        try:
            read[col] = read_times(table, col, layout.clock, hints.date_order, keeps_dates=not hints.timezone)
        except UserError as error:
            errors[col] = error
    errors = {col: error for col, error in errors.items() if col in layout.times}
    if read.keys().isdisjoint(layout.times):
        raise errors[layout.times[0]]
    if len(read) > 1:
        read = {col: read[col] for col in _opening_columns({col: one for col, (one, _) in read.items()}, layout)}

    def detail(col: int) -> tuple[int, bool, bool]:
        times = read[col][0]
        return times.nunique(), bool((times != times.dt.normalize()).any()), times.dt.tz is not None

    details = {col: detail(col) if len(read) > 1 else () for col in read}
    best = max(read, key=details.__getitem__)
    times, order = read[best]
    for col in read.keys() - {best}:
        apart = (read[col][0].dt.tz_localize(None) - times.dt.tz_localize(None)).abs()
        differs = apart > pd.Timedelta(days=0 if details[col] == details[best] else 2)
        remedy = setting("columns", f"time={best + 1}")
        table.refuse(differs, col, f"differs from {table.label(best)}, and either could be the time. Choose: {remedy}")
    if failed := [error for error in errors.values() if not isinstance(error, AmbiguousDates)]:
        if times.is_unique or layout.symbols:
            findings.add("Skipped a column of times that cannot be read, in {} file(s)", str(failed[0]).rstrip("."))
        else:
            raise failed[0]
    return times, [best] if layout.clock is None else [best, layout.clock], order


def _opening_columns(times: dict[int, pd.Series], layout: Layout) -> list[int]:
    """Leave out each column that trails another one, as the time of the close or of the first trade does."""
    labels = layout.header.labels

    def trails(col: int, leader: int) -> bool:
        if col == leader or times[leader].nunique() < 0.9 * times[col].nunique():  # a date, beside the time of day
            return False
        delay = times[col].dt.tz_localize(None) - times[leader].dt.tz_localize(None)
        is_one_zone = (times[col].dt.tz is None) == (times[leader].dt.tz is None)
        is_later = (delay >= pd.Timedelta(0)).all() and (delay > pd.Timedelta(0)).any()
        is_named = is_start(labels[leader])
        offset = pd.Timedelta(hours=0 if is_one_zone else 14)
        is_far = delay.abs().median() > _steps(times[col]).max() + offset  # further than a candle lasts
        if leader not in layout.times and (is_far or not (is_named or is_later)):
            return False
        if _share_on_the_clock(times[leader]) > _share_on_the_clock(times[col]) + 0.5:  # 00:00 beside 23:59:59
            return bool((delay.abs() < pd.Timedelta(days=32)).all())
        is_evident = is_named or is_end(labels[col])
        return bool(is_evident and is_later and (is_one_zone or (delay.dt.seconds % 900 > 0).any()))

    leaders = {col: [leader for leader in times if trails(col, leader)] for col in times}
    wanted = {*layout.times, *(leader for col in layout.times for leader in leaders.get(col, []))}
    return [col for col in times if col in wanted and not leaders[col]] or [col for col in times if col in layout.times]


def _steps(times: pd.Series) -> pd.Series:
    return times.drop_duplicates().sort_values().diff()


def _share_on_the_clock(times: pd.Series) -> float:
    """Add the shares of the times that are whole minutes and whole seconds."""
    return float(sum((times == times.dt.floor(unit)).mean() for unit in ("min", "s")))
