"""Sorting candles, dropping duplicates and bad ticks, adjusting for splits, and reporting what looks wrong."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.errors import UserError
from lmtrain.kline.candles import adjusting, ticks
from lmtrain.kline.candles.hints import Hints, setting
from lmtrain.kline.candles.names import ADJUSTED, CHANNELS, PRICES, SPLIT

_SHOWN = 5

MOST_CLASHES = 0.05
_MOST_BAD_CLOSES = 0.2  # with more, the closes are not those of these candles, as when they alone are adjusted
_GUESSED = "Adjusted for {} share split(s), each a gap at a round ratio with volume to match"
_JUMPS = f"Counted {{}} jump(s) in price as real. If one is a share split, list it in {setting('splits', 'FILE')}"
_SKIPPED = "Skipped {} listed split(s) that the prices do not show. Either they are adjusted, or the date is wrong"
_REVERSED = "Reversed the ratio of {} listed split(s), as the prices moved the other way. Write 2 for 1 as 2:1"
_UNADJUSTED = "Counted {} jump(s) in price as real, share splits too, because data.adjust or data.repair is off"
_HOUR = 3600 * 10**6
_DAY = 24 * _HOUR


class Findings:
    """Warnings about what the reader dropped or doubted: one line of each kind, however many files and rows."""

    def __init__(self) -> None:
        self.dropped = 0
        self._counts: Counter[str] = Counter()
        self._of_files: set[tuple[str, str]] = set()
        self._places: dict[str, list[tuple[str, Any]]] = defaultdict(list)

    def add(self, finding: str, name: str, rows: Sequence[Any] | Any = None, dropped: bool = False) -> None:
        """Record a finding about rows, or about a whole file.

        Its text has `{}` for the count and `(s)` for a plural.
        """
        if rows is None:  # a file counts once, however many symbols it has
            rows = [] if (finding, name) in self._of_files else [None]
            self._of_files.add((finding, name))
        if len(rows):
            if dropped:
                self.dropped += len(rows)
            self._counts[finding] += len(rows)
            self._places[finding] += [(name, row) for row in rows[: _SHOWN - len(self._places[finding])]]

    def extend(self, other: "Findings") -> None:
        self.dropped += other.dropped
        self._counts += other._counts
        for finding, places in other._places.items():
            self._places[finding] = (self._places[finding] + places)[:_SHOWN]

    def lines(self) -> list[str]:
        return [self._line(finding, count) for finding, count in self._counts.items()]

    def _line(self, finding: str, count: int) -> str:
        by_file: dict[str, list[str]] = defaultdict(list)
        for name, row in self._places[finding]:
            by_file[name] += [] if row is None else [f"row {row}"]
        places = "; ".join(", ".join([name, *rows]) for name, rows in by_file.items())
        more = f", and {count - _SHOWN:,} more" if count > _SHOWN else ""
        text = finding.replace("{}", f"{count:,}").replace("(s)", "s" if count > 1 else "")
        return f"{text}: {places}{more}."


class TooManyClashes(UserError):
    """So many candles share a symbol and a time that a column must have been missed."""


class Cleaner:
    """Cleans the joined candles of all files.

    It works on positions in `candles`, whose index holds the files' row numbers. File `n` starts at `starts[n]`.
    """

    def __init__(self, candles: pd.DataFrame, names: list[str], starts: np.ndarray, findings: Findings) -> None:
        self.candles = candles
        self.names = names
        self.starts = starts
        self.findings = findings
        self.symbols = candles["symbol"].factorize()[0].astype(np.int32)
        self.times = candles["timestamps"].array.asi8
        self.clashes = 0

    def cleaned(self, hints: Hints) -> pd.DataFrame:
        """Return the candles in order. Where prices were adjusted, a column `FACTOR` says by how much."""
        steps = np.diff(self.symbols)
        in_order = ((steps > 0) | ((steps == 0) & (np.diff(self.times) > 0))).all()
        if in_order:
            order = np.arange(len(self.times))
        else:
            order = self._drop_duplicates(np.lexsort((self.times, self.symbols)))
        order = self._drop_halts(order)
        candles = self.candles if in_order and len(order) == len(self.times) else self.candles.iloc[order]
        if hints.repair:
            candles, order = self._drop_bad_closes(candles, order)
            candles = self._mend_stray_prices(candles, order)
        if hints.repair and hints.adjust:
            candles = self._adjust(candles, order, hints)
        else:
            jumps = [adjusting.is_jump(adjusting.gaps_of(candles.iloc[rows])) for rows in self._each_symbol(order)]
            self._report(_UNADJUSTED, order[np.concatenate(jumps)])
        follows = np.diff(self.symbols[order]) == 0
        for finding, rows in _find_anomalies(candles).items():
            self._report(finding, order[rows])
        self._report("Found {} long gap(s), before", order[1:][_long_gaps(self.times[order], follows)])
        return candles.drop(columns=[ADJUSTED, SPLIT], errors="ignore")

    def _each_symbol(self, order: np.ndarray) -> list[slice]:
        edges = [0, *(np.flatnonzero(np.diff(self.symbols[order])) + 1), len(order)]
        return [slice(*pair) for pair in pairwise(edges)]

    def _drop_bad_closes(self, candles: pd.DataFrame, order: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
        for finding, find in (
            ("Dropped {} row(s) with a close far outside of low and high", ticks.closes_outside),
            ("Dropped {} bad tick(s), whose close the next candle undoes", ticks.reverting_closes),
        ):
            is_bad = np.concatenate([find(candles.iloc[rows]) for rows in self._each_symbol(order)])
            if is_bad.mean() > _MOST_BAD_CLOSES and (is_bad.sum() > 1 or is_bad.all()):
                name, row = self._file_and_row(order[is_bad][0])
                raise UserError(
                    f"{name}, row {row}: the close is far outside of low and high, as in {is_bad.mean():.0%} of the "
                    f"rows. Name the right columns, or take closes alone: {setting('columns', 'open=-,high=-,low=-')}."
                )
            if is_bad.any():
                self._report(finding, order[is_bad], dropped=True)
                candles, order = candles[~is_bad], order[~is_bad]
        return candles, order

    def _mend_stray_prices(self, candles: pd.DataFrame, order: np.ndarray) -> pd.DataFrame:
        found = [(rows.start, *ticks.stray_prices(candles.iloc[rows])) for rows in self._each_symbol(order)]
        strays = np.concatenate([start + rows for start, rows, _ in found])
        if not len(strays):
            return candles
        self._report("Took a bad tick out of the open, high or low of {} row(s)", order[strays])
        prices = candles[PRICES].to_numpy(copy=True)
        prices[strays] = np.concatenate([mended for _, _, mended in found])
        return candles.assign(**dict(zip(PRICES, prices.T, strict=True)))

    def _adjust(self, candles: pd.DataFrame, order: np.ndarray, hints: Hints) -> pd.DataFrame:
        symbols = {str(candles["symbol"].iloc[rows.start]): rows for rows in self._each_symbol(order)}
        listed = adjusting.read_listed_splits(hints, list(symbols))
        if listed and listed.keys().isdisjoint(symbols):
            self.findings.add("No symbol of these candles is named in {} file(s) of splits", str(hints.splits))
        prices, shares = np.ones((2, len(candles)))
        for symbol, rows in symbols.items():
            steps = adjusting.find_steps(candles.iloc[rows], listed.get(symbol), hints.timezone)
            prices[rows], shares[rows] = adjusting.factors_of(steps.price), adjusting.factors_of(steps.shares)
            self._report(_GUESSED, order[rows][steps.is_guessed])
            self._report(_JUMPS, order[rows][steps.is_jump])
            self._report(_SKIPPED, order[rows][steps.is_skipped])
            self._report(_REVERSED, order[rows][steps.is_reversed])
        if (prices == 1).all():
            return candles
        adjusted = {name: candles[name] * prices for name in PRICES} | {"volume": candles["volume"] / shares}
        return candles.assign(**adjusted, **{adjusting.FACTOR: prices})

    def _drop_halts(self, order: np.ndarray) -> np.ndarray:
        """Drop the rows that stand for no trading. Some vendors repeat the last close in them."""
        open_, high, low = (self.candles[name].to_numpy() for name in PRICES[:3])
        halted = (open_ == 0) & (high == 0) & (low == 0)
        if not halted.any():
            return order
        halted = (halted & ~np.isin(self.symbols, self.symbols[low < 0]))[order]  # 0 is a price like any for a spread
        if halted.all():
            raise UserError(f"{self.names[0]} holds no candles: all its prices are 0.")
        self._report("Dropped {} row(s) with prices of 0, as in a halt of trading", order[halted], dropped=True)
        return order[~halted]

    def _drop_duplicates(self, order: np.ndarray) -> np.ndarray:
        same = (np.diff(self.symbols[order]) == 0) & (np.diff(self.times[order]) == 0)
        same_time = order[np.append(same, False) | np.insert(same, 0, False)]
        rows = self.candles.iloc[same_time].set_axis(same_time)
        repeats = rows.duplicated()
        self._report("Dropped {} exact repeat(s) of an earlier row", rows.index[repeats].to_numpy(), dropped=True)
        # Past the volume, the other values break a tie, so that the order of the rows never does.
        rows = rows[~repeats].sort_values(["volume", *CHANNELS[::-1]], ascending=False, kind="stable")
        kept_for = rows.assign(position=rows.index).groupby(["symbol", "timestamps"])["position"].transform("first")
        kept_for = kept_for[kept_for != kept_for.index].sort_index()
        self.clashes = len(kept_for)
        if len(kept_for) > MOST_CLASHES * (len(order) - repeats.sum()):
            raise self._too_many_clashes_error(kept_for)
        for dropped, kept_position in kept_for.items():
            (name, row), (other_name, other_row) = self._file_and_row(dropped), self._file_and_row(kept_position)
            other_file = "" if other_name == name else f"{other_name}, "
            kept = f"{row} for {other_file}row {other_row}"
            self.findings.add(
                "Dropped {} candle(s) for one at the same time with no less volume", name, [kept], dropped=True
            )
        return order[~np.isin(order, np.concatenate([repeats.index[repeats], kept_for.index]))]

    def _too_many_clashes_error(self, kept_for: pd.Series) -> TooManyClashes:
        pair = sorted((kept_for.index[0], kept_for.iloc[0]))
        candle = self.candles.iloc[pair[0]]
        rows = " and ".join("{}, row {}".format(*self._file_and_row(one)) for one in pair)
        return TooManyClashes(
            f"{rows} are different candles of {candle['symbol']} at {candle['timestamps']}. {len(kept_for):,} of "
            f"{len(self.times):,} rows clash so, which is over {MOST_CLASHES:.0%}: a column of symbols, or of the "
            f"time of day, may be lost. Add it, or name it, as in {setting('columns', 'symbol=NAME')}."
        )

    def _file_of(self, positions: np.ndarray | int) -> np.ndarray:
        return np.searchsorted(self.starts, positions, side="right") - 1

    def _file_and_row(self, position: int) -> tuple[str, int]:
        return self.names[self._file_of(position)], self.candles.index[position]

    def _report(self, finding: str, positions: np.ndarray, dropped: bool = False) -> None:
        positions = np.sort(positions)
        files, firsts = np.unique(self._file_of(positions), return_index=True)
        for file, some in zip(files, np.split(positions, firsts[1:]), strict=False):
            self.findings.add(finding, self.names[file], self.candles.index[some], dropped)


def period(times: np.ndarray, follows: np.ndarray) -> int | None:
    """Return the usual step between a symbol's candles, in the unit of the times."""
    steps = np.diff(times)[follows]
    return int(np.quantile(steps[:: len(steps) // 100_000 + 1], 0.5, method="lower")) if len(steps) else None


def _find_anomalies(candles: pd.DataFrame) -> dict[str, np.ndarray]:
    open_, high, low, close, volume, amount = (candles[name].to_numpy() for name in CHANNELS)
    outside = (np.maximum(open_, close) > high + abs(high) / 1000) | (np.minimum(open_, close) < low - abs(low) / 1000)
    return {
        "Kept {} row(s) with high below low": high < low,
        "Kept {} row(s) with an open or close outside of low and high": outside & (high >= low),
        "Kept {} row(s) with a price of 0 or less": np.any([candles[name].to_numpy() <= 0 for name in PRICES], axis=0),
        "Kept {} row(s) with a negative volume or amount": (volume < 0) | (amount < 0),
    }


def _long_gaps(times: np.ndarray, follows: np.ndarray) -> np.ndarray:
    """Find gaps of over ten periods and an hour.

    A break of under five days that recurs, or that holds a Saturday, is the market's own and not a gap.
    """
    steps = np.diff(times)
    gaps = np.flatnonzero(follows & (steps > max(10 * (period(times, follows) or 0), _HOUR)))
    starts, ends = times[gaps], times[gaps + 1]
    recurs = pd.Series(ends % _DAY).duplicated(keep=False).to_numpy()
    saturday_noon = 2 * _DAY + 12 * _HOUR  # of the first week of 1970
    weekend = ((ends - saturday_noon) // (7 * _DAY) > (starts - saturday_noon) // (7 * _DAY)) & (steps[gaps] > _DAY)
    return gaps[~((recurs | weekend) & (steps[gaps] < 5 * _DAY))]
