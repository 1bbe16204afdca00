"""A forecaster's events and covariates together: read from the user's files, checked, and laid beside the candles.

Shapes: N candles, B origins, T history, S steps, F features.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from lmtrain.errors import UserError, first_few
from lmtrain.kline.calendar import DAY
from lmtrain.kline.candles import Hints, Source
from lmtrain.kline.candles.hints import setting
from lmtrain.kline.candles.names import COVARIATE
from lmtrain.kline.inputs import covariates
from lmtrain.kline.inputs.events import LAGS, Events, Factors, fit_factors
from lmtrain.kline.inputs.sessions import Sessions, microseconds
from lmtrain.kline.inputs.tables import EVERY_SYMBOL, read_covariates, read_events

log = logging.getLogger(__name__)

MOST_EVENT_NAMES = 200
_STALE = 5  # times its longest usual gap, after which a covariate is out of date


@dataclass(frozen=True)
class ExtraInputs:
    """With its defaults it holds nothing, and a forecast comes from prices alone."""

    events: pd.DataFrame | None = None
    factors: Factors = field(default_factory=dict)
    covariates: Sequence[str] = ()  # their names. Those that `table` lacks are columns of the candles.
    table: pd.DataFrame | None = None
    sessions: Mapping[str, Sessions] = field(default_factory=dict)  # by symbol

    @classmethod
    def read(
        cls,
        candles: pd.DataFrame,
        events: Source | None,
        names: Sequence[str] | None,
        covariates_path: Source | None,
        hints: Hints,
        zone: str | None,
    ) -> Self:
        """Read the files that go with these candles, whose times are in `zone` if that is known."""
        listed = None if events is None else read_events(events, hints, zone)
        table = None if covariates_path is None else read_covariates(covariates_path, names, hints, zone)
        if table is not None and not names:
            names = [name.removeprefix(COVARIATE) for name in table.columns if name.startswith(COVARIATE)]
        tables = [one for one in (listed, table) if one is not None]
        needs_hours = any((one["time"] % DAY).any() for one in tables)
        by_symbol = _rows_by_symbol(candles) if tables else {}
        sessions = {symbol: Sessions.of(candles.iloc[rows], zone, needs_hours) for symbol, rows in by_symbol.items()}
        _describe_sessions(sessions, has_dated_values=table is not None and not (table["time"] % DAY).all())
        inputs = cls(listed, {}, tuple(names or ()), table, sessions)
        for name in inputs.covariates:
            inputs._check_covariate(name, candles)
        if listed is not None:
            _warn_of_unmatched(listed, candles)
        return inputs

    @property
    def kinds(self) -> list[str]:
        return [kind for kind, given in (("events", self.factors), ("covariates", self.covariates)) if given]

    def without(self, kind: str) -> Self:
        return replace(self, factors={}) if kind == "events" else replace(self, covariates=())

    def with_factors(self, learnt: Mapping[str, Mapping[str, Any]]) -> Self:
        """Take the factors that `learn` gave, and name the events that have none."""
        factors = {name: event["factors"] for name, event in learnt.items()}
        unknown = [] if self.events is None else sorted(set(self.events["name"]) - set(factors))
        if unknown and factors:
            log.warning(
                f"The model has not learnt the events {first_few(unknown, 8)}, so they change nothing. "
                f"It knows {first_few(list(factors), 8)}."
            )
        return replace(self, factors=factors)

    def learn(self, candles: pd.DataFrame, sizes_N: np.ndarray, seasons_N6: np.ndarray) -> dict[str, dict[str, Any]]:
        """Return the `count` and the `factors` of each kind of event that falls on these training candles."""
        if self.events is None:
            return {}
        names = self.events["name"].unique()
        if len(names) > MOST_EVENT_NAMES:
            raise UserError(
                f"The events have {len(names):,} names, and the limit is {MOST_EVENT_NAMES}. The model learns from "
                "repeats, so give all events of a kind one name, such as earnings."
            )
        rows = {name: [np.flatnonzero(at_lag) for at_lag in self._lags(name, candles).T] for name in names}
        rows = {name: of_lags for name, of_lags in rows.items() if len(of_lags[0])}
        times_N = microseconds(candles["timestamps"])
        factors = fit_factors(pd.Series(sizes_N, candles.index), candles["symbol"], times_N, seasons_N6, rows)
        return {name: {"count": len(rows[name][0]), "factors": factors[name]} for name in rows}

    def event_factors(self, candles: pd.DataFrame) -> np.ndarray:
        """Return the factor (N) by which events change the size of each candle."""
        factors_N = np.ones(len(candles))
        if self.factors:
            times_N = microseconds(candles["timestamps"])
            for symbol, rows in _rows_by_symbol(candles).items():
                factors_N[rows] = self._calendar.factors(self.factors, symbol, times_N[rows])
        return factors_N

    def event_factors_ahead(self, symbols_B: np.ndarray, times_BT: np.ndarray, steps: int) -> np.ndarray:
        """Return the factors (B, S) of the steps that end each row of times."""
        times_BT = times_BT[:, -steps - LAGS :].astype("datetime64[us]").view(np.int64)
        factors_BT = np.ones(times_BT.shape)
        for symbol in np.unique(symbols_B) if self.factors else ():
            is_own_B = symbols_B == symbol
            factors_BT[is_own_B] = self._calendar.factors(self.factors, symbol, times_BT[is_own_B])
        return factors_BT[:, -steps:]

    def holds_event(self, candles: pd.DataFrame) -> np.ndarray:
        """Whether each candle holds an event of a kind that the model has learnt."""
        return np.any([self._lags(name, candles)[:, 0] for name in self.factors], axis=0)

    def warn_if_past_events(self, ends: Mapping[str, pd.Timestamp]) -> None:
        """Warn of each symbol whose forecast ends after its last event of a kind, or after the file's last."""
        if self.events is None:
            return
        names = [name for name, factors in self.factors.items() if any(factor != 1 for factor in factors)]
        past = []
        for symbol, end in zip(ends, microseconds(pd.Series(ends)), strict=True):
            lasts = {name: times[-1] for name in names if len(times := self._calendar.times(name, symbol))}
            for name, last in (lasts or {"any event": self.events["time"].max()}).items():
                if end > last:
                    past.append(f"{name} for {symbol} on {pd.Timestamp(last, unit='us').date()}")
        if past:
            log.warning(
                f"The forecast reaches past the last event that is listed: {first_few(past, 4)}. It assumes that none "
                "comes later. Add the coming ones to the file, or give --events."
            )

    def count_values(self, name: str, candles: pd.DataFrame) -> dict[str, int]:
        """Return how many of a covariate's values each symbol has up to its last candle."""
        return {symbol: len(known) for symbol, (known, _) in self._known(name, candles).items()}

    def features(self, candles: pd.DataFrame) -> np.ndarray:
        """Return the scaled covariates (N, F), as they were known at each candle's close."""
        features_NF = np.zeros((len(candles), len(self.covariates), covariates.FEATURES))
        if self.covariates:
            times_N = microseconds(candles["timestamps"])
            by_symbol = _rows_by_symbol(candles)
            for number, name in enumerate(self.covariates):
                for symbol, rows in by_symbol.items():
                    series = self._series(name, symbol, candles, rows, times_N[rows])
                    features_NF[rows, number] = covariates.as_of(*series)
        return features_NF.reshape(len(candles), -1)

    @cached_property
    def _calendar(self) -> Events:
        assert self.events is not None
        return Events(self.events, self.sessions)

    def _lags(self, name: str, candles: pd.DataFrame) -> np.ndarray:
        times_N = microseconds(candles["timestamps"])
        lags_NK = np.zeros((len(candles), LAGS), bool)
        for symbol, rows in _rows_by_symbol(candles).items():
            lags_NK[rows] = self._calendar.lags(name, symbol, times_N[rows])
        return lags_NK

    def _series(
        self, name: str, symbol: str, candles: pd.DataFrame, rows: np.ndarray, times: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return when each value of a symbol's covariate is known, the values, and when its candles close."""
        column = COVARIATE + name
        if self.table is None or column not in self.table:
            values = candles[column].to_numpy()[rows]
            places = np.flatnonzero(~np.isnan(values))
            return places, values[places], np.arange(len(rows)) + 1
        own = self.table[self.table["symbol"].isin([symbol, EVERY_SYMBOL]) & self.table[column].notna()]
        sessions = self.sessions[symbol]
        return covariates.known_from(own["time"].to_numpy(), sessions), own[column].to_numpy(), sessions.closes(times)

    def _known(self, name: str, candles: pd.DataFrame) -> dict[str, tuple[np.ndarray, int]]:
        """Return, by symbol, when each value before its last close became known, and that close."""
        times_N = microseconds(candles["timestamps"])
        found = {}
        for symbol, rows in _rows_by_symbol(candles).items():
            known, _, closes = self._series(name, symbol, candles, rows, times_N[rows])
            found[symbol] = known[known < closes[-1]], closes[-1]
        return found

    def _check_covariate(self, name: str, candles: pd.DataFrame) -> None:
        """Refuse a covariate that is missing, and warn of one that has stopped."""
        if COVARIATE + name not in candles and (self.table is None or COVARIATE + name not in self.table):
            raise UserError(
                f"The covariate {name} is missing: the candles have no such column, and no second table has. Add the "
                f"column, or name a table that has it: {setting('covariates_path', 'FILE')}."
            )
        empty, stale = [], []
        for symbol, (known, close) in self._known(name, candles).items():
            if not len(known):
                empty.append(symbol)
            elif len(known) > 1 and close - known[-1] > _STALE * np.quantile(np.diff(known), 0.9):
                stale.append(symbol)
        if empty:
            raise UserError(
                f"The covariate {name} has no value for {first_few(empty, 8)} up to the last candle. Fill it in, or "
                "check the times and symbols of its table."
            )
        if stale:
            log.warning(
                f"The covariate {name} stops well before the last candle of {first_few(stale, 8)}. Its last value is "
                "carried forward, so bring it up to date."
            )


def describe_events(learnt: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Return a table of the factors, with the strongest first."""
    lines = [f"Events: the factor on the size of the candle that holds one, and of the next {LAGS - 1}"]
    for name, event in sorted(learnt.items(), key=lambda item: -max(item[1]["factors"])):
        factors = "".join(f"{factor:7.2f}" for factor in event["factors"])
        lines.append(f"  {name[:30]:30}{factors}   from {event['count']:,} training candles")
    return lines


def _rows_by_symbol(candles: pd.DataFrame) -> dict[str, np.ndarray]:
    return {str(symbol): np.asarray(rows) for symbol, rows in candles.groupby("symbol", sort=False).indices.items()}


def _describe_sessions(sessions: Mapping[str, Sessions], has_dated_values: bool) -> None:
    for note in dict.fromkeys(one.note for one in sessions.values() if one.note):
        symbols = [symbol for symbol, one in sessions.items() if one.note == note]
        log.info(f"The daily candles of {first_few(symbols, 3)} {note}.")
    early = [symbol for symbol, one in sessions.items() if one.closes_before_america]
    if early and has_dated_values:
        log.info(
            f"The market of {first_few(early, 3)} closes before America's, so a covariate with a date alone counts "
            "from the next day. If it is known by that close, give it a time."
        )


def _warn_of_unmatched(events: pd.DataFrame, candles: pd.DataFrame) -> None:
    """Warn of symbols that only one of the tables has, if both have such, as when one writes BRK.B and one BRK-B."""
    theirs, ours = (set(map(str, table["symbol"].unique())) - {EVERY_SYMBOL} for table in (events, candles))
    if theirs - ours and ours - theirs:
        log.warning(
            f"No event is listed for {first_few(sorted(ours - theirs), 4)}, and those of "
            f"{first_few(sorted(theirs - ours), 4)} have no candles. A symbol must be written alike in both files."
        )
    if events["time"].min() > microseconds(candles["timestamps"]).max():
        log.warning("All the events come after the candles. List past ones too, or their moves count as ordinary.")
