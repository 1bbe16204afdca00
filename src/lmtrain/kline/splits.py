"""Training, validation and test candles, cut by time."""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from lmtrain.errors import UserError
from lmtrain.kline import fillers
from lmtrain.kline.calendar import zone_of
from lmtrain.kline.candles import PRICES, Hints, read
from lmtrain.kline.candles.adjusting import FACTOR
from lmtrain.kline.candles.sources import sample_path
from lmtrain.kline.windows import Windows, WindowSpec

MAX_SCORED_WINDOWS = 20_000  # neighbours share all but one candle, so more would cost time and change nothing
_TITLES = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class Period:
    """Candles to score, symbol by symbol and oldest first, among earlier ones that serve only as their history."""

    name: str  # a split's, or `file`
    candles: pd.DataFrame
    is_history: np.ndarray

    @classmethod
    def alone(cls, name: str, candles: pd.DataFrame) -> Self:
        return cls(name, candles, np.zeros(len(candles), bool))

    def without_borrowing(self, history: int) -> "Period":
        """Count each symbol's first candles as history too, until an origin has that much of the period's own."""
        own = pd.Series(~self.is_history).groupby(self.candles["symbol"].to_numpy()).cumsum().to_numpy()
        return replace(self, is_history=own < history)


@dataclass(frozen=True)
class Splits:
    candles: dict[str, pd.DataFrame]
    cuts: dict[str, str | None]  # `val_start` and `test_start`, where the first source was cut
    zone: str | None = None  # that the times were in, if the file or the user said

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, candles in self.candles.items():
            candles = candles.assign(symbol=pd.factorize(candles["symbol"])[0])  # a symbol may be just a file's name
            digest.update(name.encode() + pd.util.hash_pandas_object(candles, index=False).to_numpy().tobytes())
        return digest.hexdigest()[:12]

    def whole(self) -> pd.DataFrame:
        """Return the candles of all splits, each symbol's oldest first."""
        return pd.concat(self.candles.values()).sort_values("timestamps", kind="stable", ignore_index=True)

    def with_history(self, name: str) -> Period:
        """Return a split, with what the splits before it hold of each of its symbols' past."""
        names = list(self.candles)
        parts = [self.candles[name].assign(is_history=False)]
        for earlier in reversed(names[: names.index(name)]):
            candles = self.candles[earlier]
            starts = pd.concat(parts).groupby("symbol")["timestamps"].min()
            is_before = candles["timestamps"].to_numpy() < starts.reindex(candles["symbol"]).to_numpy()
            parts.insert(0, candles[is_before].assign(is_history=True))
        table = pd.concat(parts, ignore_index=True)
        places = pd.Index(self.candles[name]["symbol"].unique()).get_indexer(pd.Index(table["symbol"]))
        table = table.iloc[places.argsort(kind="stable")].reset_index(drop=True)
        return Period(name, table.drop(columns="is_history"), table["is_history"].to_numpy())

    def windows(self, name: str, spec: WindowSpec) -> Windows:
        windows = Windows.over(self.candles[name], spec)
        if not len(windows):
            raise self.too_short_error(name, f"a window needs {spec}", "lower data.lookback")
        return windows if name == "train" else windows.thinned(MAX_SCORED_WINDOWS)

    def too_short_error(self, name: str, need: str, shorter: str) -> UserError:
        remedy = {
            "train": "lower data.val_ratio and data.test_ratio, or move data.val_start later",
            "val": "raise data.val_ratio, move data.val_start earlier, or give a longer data.val_path",
            "test": "raise data.test_ratio or move data.test_start earlier (data.test_ratio=0 goes without a test)",
        }[name]
        return UserError(
            f"The {_TITLES[name]} split has too few candles: {longest_symbol(self.candles[name]):,} of one symbol, "
            f"and {need}.\nUse more data, {shorter}, {remedy}."
        )


def longest_symbol(candles: pd.DataFrame) -> int:
    return max(candles["symbol"].value_counts(), default=0)


def short_symbols(candles: pd.DataFrame, length: int) -> dict[str, int]:
    """Return the symbols that cannot fill a window, with how many candles each has."""
    counts = candles["symbol"].value_counts(sort=False)
    return {str(symbol): count for symbol, count in counts.items() if count < length}


def read_splits(
    path: str | None,
    val_path: str | None = None,
    test_path: str | None = None,
    val_ratio: float = 0.0,
    test_ratio: float = 0.0,
    val_start: str | None = None,
    test_start: str | None = None,
    reading: Hints = Hints(),  # noqa: B008 (it is frozen)
    drop_fillers: bool = False,
) -> Splits:
    """Read the splits. One without a file is cut from the end of `path`, at its date or else by its ratio."""
    rest, zone = _read(path, reading, drop_fillers)
    total = len(rest)
    held_out = {}
    cuts: dict[str, str | None] = {"val_start": None, "test_start": None}
    val_share = 0 if val_path or val_start else val_ratio
    test_share = 0 if test_path or test_start else test_ratio
    if val_share + test_share >= 1:
        raise UserError("data.val_ratio and data.test_ratio leave nothing to train on. Together they must be under 1.")
    for name, file, ratio, start in (
        ("test", test_path, test_ratio, test_start),
        ("val", val_path, val_ratio, val_start),
    ):
        if file and start:
            raise UserError(f"data.{name}_path and data.{name}_start both say what the split is. Give one of them.")
        if file:
            held_out[name], _ = _read(file, reading, drop_fillers)
        elif start or ratio:
            cut = _parse_cut(f"data.{name}_start", start, reading) if start else _cut_for(rest, round(ratio * total))
            later = (rest["timestamps"] >= cut).groupby(rest["symbol"]).cummax()  # a clock may be put back an hour
            held_out[name] = rest[later]
            rest = rest[~later]
            cuts[f"{name}_start"] = str(cut)
    if "val" not in held_out:
        raise UserError("The validation split is empty, and it picks the best model. Set data.val_ratio above 0.")
    if cuts["val_start"] and cuts["test_start"] and val_start and cuts["val_start"] >= cuts["test_start"]:
        raise UserError(
            f"The validation split is empty: it starts at {cuts['val_start']}, and the test split at "
            f"{cuts['test_start']}. Move data.val_start earlier or data.test_start later."
        )
    candles = {"train": rest} | {name: held_out[name] for name in ("val", "test") if name in held_out}
    for name, file in (("val", val_path), ("test", test_path)):
        if file and FACTOR in candles[name]:
            earlier = list(candles)[: list(candles).index(name)]
            candles |= {one: _leading_up_to(candles[name], candles[one]) for one in earlier}
    return Splits(candles, cuts, zone)


def _leading_up_to(later: pd.DataFrame, candles: pd.DataFrame) -> pd.DataFrame:
    """Adjust candles for the splits and dividends of a later file too, or there would be a jump between the two."""
    firsts = later.groupby("symbol")[["timestamps", FACTOR]].first().reindex(candles["symbol"]).set_axis(candles.index)
    is_earlier = candles.groupby("symbol")["timestamps"].transform("max") < firsts["timestamps"]
    factors = firsts[FACTOR].where(is_earlier, 1)
    scaled = {name: candles.get(name, 1) * factors for name in (*PRICES, FACTOR)}
    return candles.assign(**scaled)


def _read(path: str | None, hints: Hints, drop_fillers: bool) -> tuple[pd.DataFrame, str | None]:
    """Return the candles without a time zone, to compare with any cut date, and their zone."""
    # The sample's findings are not logged, as they are not the user's to fix.
    reading = read(sample_path() if path is None else path, hints)
    if path is not None:
        reading.log_and_get_candles()
    candles = reading.with_factors()
    if drop_fillers:
        candles = fillers.drop_fillers(candles)
    return candles.assign(timestamps=candles["timestamps"].dt.tz_localize(None)), zone_of(candles) or hints.timezone


def _cut_for(candles: pd.DataFrame, count: int) -> pd.Timestamp:
    """Return the time at which the last `count` candles, of all symbols together, begin."""
    times = np.sort(candles["timestamps"].to_numpy())
    return pd.Timestamp(times[-min(max(count, 1), len(times))]) if len(times) else pd.Timestamp.min


def _parse_cut(setting: str, text: str, hints: Hints) -> pd.Timestamp:
    cut = pd.to_datetime(text, format="ISO8601", errors="coerce")
    if pd.isna(cut):
        raise UserError(f"{setting}={text} is not an ISO time. Write it as 2024-01-31 or 2024-01-31T09:30.")
    return cut.tz_convert(hints.timezone or "UTC").tz_localize(None) if cut.tz else cut
