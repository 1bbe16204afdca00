"""A forecast as users get it: a table, its paths, a portfolio's risk and a picture."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lmtrain.errors import UserError, first_few
from lmtrain.kline.calendar import to_dates, usual_period
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.forecasting import portfolio
from lmtrain.kline.forecasting.futures import Batch, Sampling, quantile_columns, quantiles, shortfall, volatility
from lmtrain.kline.windows import CLOSE, make_valid

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

Quantiles = str | float | Sequence[float]

LEVELS = {"close_q05": 0.05, "close_q25": 0.25, "close_q75": 0.75, "close_q95": 0.95}
MOST_PLOTTED = 6  # panels


def read_levels(given: Quantiles | None) -> dict[str, float]:
    """Return the quantiles that a user asks for, by their columns: 0.01 is `close_q01`, and 0.975 `close_q97.5`."""
    if given is None:
        return {}
    items = given.split(",") if isinstance(given, str) else np.ravel(given).tolist()
    levels = pd.to_numeric(pd.Series(items, dtype=object), errors="coerce")
    if not levels.between(0.001, 0.999).all():
        raise UserError(f"quantiles={given} is not allowed. Give levels from 0.001 to 0.999, as in 0.01,0.99.")
    return {f"close_q{portfolio.percent_name(level)}": level for level in levels}


def by_percent(levels: Mapping[str, float]) -> dict[str, float]:
    """Name the levels as a portfolio's columns end."""
    return {name.removeprefix("close_q"): level for name, level in levels.items()}


def _find_stale(candles: pd.DataFrame, origins: np.ndarray) -> np.ndarray:
    """Whether each origin is about a period or more older than the newest candle."""
    behind = candles["timestamps"].max() - candles["timestamps"].iloc[origins]
    return (behind > pd.Timedelta(0.9 * (usual_period(candles) or 0), "us")).to_numpy()


@dataclass(frozen=True)
class Forecast:
    """What `predict` returns: the forecast's `table`, its `paths`, the `portfolio`'s risk, and a `figure()`."""

    candles: pd.DataFrame  # the history of every symbol
    batches: Sequence[Batch]
    sampling: Sampling
    levels: dict[str, float]  # beside the usual ones
    weights: pd.Series | None = None
    held_batches: Iterable[Batch] = ()  # of the symbols in the weights, with enough closes for their tails

    @property
    def table(self) -> pd.DataFrame:
        """For each symbol and step, the median candle, the quantiles of close and its risk."""
        table = self._in_order([self._summary(batch) for batch in self.batches])
        stale = self.candles["symbol"].iloc[self._origins[_find_stale(self.candles, self._origins)]]
        return table.assign(stale=table["symbol"].isin(stale))

    @property
    def paths(self) -> pd.DataFrame:
        """A candle for each symbol, path and step. Rows with the same `path` form one joint scenario."""
        parts = []
        shocks_MNS = None
        if len(self._origins) > 1:
            recent = self._returns[self.candles["symbol"].iloc[self._origins]]
            draws = max(self.sampling.paths, portfolio.LEAST_DRAWS)
            steps = self.batches[0].steps
            shocks_MNS = portfolio.joint_shocks(recent, draws, steps, self.sampling.seed)
        for batch in self.batches:
            shocks_BNS = None if shocks_MNS is None else shocks_MNS[np.searchsorted(self._origins, batch.origins)]
            paths_BPSC = batch.futures.paths(shocks_BNS)
            origins, paths, steps_N = np.indices(paths_BPSC.shape[:3]).reshape(3, -1)
            part = self._labels(batch).iloc[origins * paths_BPSC.shape[2] + steps_N].assign(path=paths)
            parts.append(part.assign(**dict(zip(CHANNELS, paths_BPSC.reshape(len(part), -1).T, strict=True))))
        return self._in_order(parts)

    @cached_property
    def portfolio(self) -> pd.DataFrame:
        """For each step, the return and the risk of the portfolio that `weights` gives."""
        if self.weights is None:
            raise UserError("This forecast has no portfolio. Give predict some weights, as in weights={'AAPL': 1.0}.")
        symbols = self.candles["symbol"]
        stamps = self.candles["timestamps"]
        returns_MQS = portfolio.held_returns(self.held_batches, symbols, self.weights)
        draws = portfolio.SCENARIOS_PER_PATH * self.sampling.paths
        table = portfolio.risk(
            returns_MQS, self.weights, self._returns, draws, self.sampling.seed, by_percent(self.levels)
        )
        # The portfolio takes its times from the symbol in it that has the newest candle.
        times_after = {
            origin: times
            for batch in self.batches
            for origin, times in zip(batch.origins, batch.times, strict=True)
            if symbols.iloc[origin] in self.weights
        }
        row = max(times_after, key=lambda origin: stamps.iloc[origin])
        times = times_after[row]
        return pd.DataFrame({"symbol": "portfolio", "timestamps": times, "origin": stamps.iloc[row]}).join(table)

    def figure(self) -> "Figure":
        """Draw the history, the median and the bands of the portfolio if any, and of the first symbols: six panels."""
        from lmtrain.kline.forecasting import pictures  # matplotlib is slow to import

        symbols = self.candles["symbol"]
        table = Forecast(self.candles, self.batches, self.sampling, pictures.FAN_LEVELS).table
        shown = table["symbol"].unique()[:MOST_PLOTTED] if self.weights is None else self.weights.index[:MOST_PLOTTED]
        panels = [(self.candles[symbols == one], table[table["symbol"] == one]) for one in shown]
        if self.weights is not None:
            panels.insert(0, self._portfolio_panel(self.weights, LEVELS | pictures.FAN_LEVELS))
        return pictures.fan_charts(panels[:MOST_PLOTTED])

    def _portfolio_panel(self, weights: pd.Series, levels: dict[str, float]) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return what today's holdings were worth and may be worth, where the capital is 100 at the last close."""
        table = replace(self, levels=levels).portfolio
        columns = {"close": "return"} | {name: name.replace("close", "return") for name in levels}
        future = table.assign(**{name: 100 * (1 + table[column]) for name, column in columns.items()})
        held = self.candles[self.candles["symbol"].isin(weights.index)]
        dates = to_dates(held["timestamps"], usual_period(held))
        closes = held.groupby([dates, "symbol"])["close"].last().unstack()[weights.index].ffill().dropna()
        worth = 100 * (1 + (closes / closes.iloc[-1] - 1) @ weights)
        title = "The portfolio, as 100 at the last close"
        return pd.DataFrame({"symbol": title, "timestamps": worth.index, "close": worth.to_numpy()}), future

    @cached_property
    def _origins(self) -> np.ndarray:
        return np.sort(np.concatenate([batch.origins for batch in self.batches]))

    @cached_property
    def _returns(self) -> pd.DataFrame:
        return portfolio.returns_by_date(self.candles.groupby("symbol", sort=False).tail(portfolio.RECENT + 1))

    def _summary(self, batch: Batch) -> pd.DataFrame:
        closes_BQS = batch.futures.closes()
        last_B1 = batch.last_close_B1
        medians_BSC = np.median(batch.futures.paths(), axis=1)
        medians_BSC[..., CLOSE] = np.median(closes_BQS, axis=1)
        steps = closes_BQS.shape[2]
        columns = {
            **dict(zip(CHANNELS, np.moveaxis(make_valid(medians_BSC), -1, 0), strict=True)),
            **dict(zip(LEVELS, quantiles(closes_BQS, list(LEVELS.values())), strict=True)),
            "origin": self.candles["timestamps"].array[batch.origins.repeat(steps)],
            "step": np.tile(np.arange(1, steps + 1), len(last_B1)),
            "last_close": last_B1.repeat(steps),
            "volatility": volatility(closes_BQS, last_B1),
            "p_up": (closes_BQS > last_B1[:, None]).mean(1),
            "close_es05": shortfall(closes_BQS, 0.05),
            **quantile_columns(closes_BQS, self.levels),
        }
        return self._labels(batch).assign(**{name: column.ravel() for name, column in columns.items()})

    def _labels(self, batch: Batch) -> pd.DataFrame:
        rows = batch.origins.repeat(batch.steps)
        times = batch.times[0].append(batch.times[1:])
        return pd.DataFrame({"symbol": self.candles["symbol"].array[rows], "timestamps": times}, index=rows)

    @staticmethod
    def _in_order(parts: list[pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(parts).sort_index(kind="stable").reset_index(drop=True)


def last_candles(candles: pd.DataFrame, needed: int) -> np.ndarray:
    """Return the row of each symbol's last candle. Symbols that are too short are left out, and stale ones named."""
    sizes = candles.groupby("symbol", sort=False).size()
    if sizes.max() < needed:
        raise UserError(
            f"The history is too short: {sizes.max():,} candles, and this model needs {needed}. Give more of it."
        )
    if (sizes < needed).any():
        log.warning(f"Too short for a history of {needed}, so left out: {', '.join(sizes.index[sizes < needed])}")
    origins = sizes.cumsum()[sizes >= needed].to_numpy() - 1
    stale = candles.iloc[origins[_find_stale(candles, origins)]]
    if len(stale):
        names = [f"{row.symbol} ({row.timestamps})" for row in stale.itertuples()]
        log.warning(
            f"The last candle of {first_few(names, 8)} is older than the others', at "
            f"{candles['timestamps'].max()}. Such a forecast starts from that old close, and is marked as stale."
        )
    return origins
