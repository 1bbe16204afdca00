"""Holding the symbols with the best forecasts: the positions, the account that follows from them, and its scores.

Shapes: T times, M symbols.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from lmtrain.core.settings import Count, NonNegative
from lmtrain.errors import UserError
from lmtrain.kline.calendar import to_dates, usual_period
from lmtrain.kline.forecasting import scores
from lmtrain.kline.forecasting.futures import Forecaster

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_YEAR = pd.Timedelta(days=365.25)
_BASIS_POINTS = 10_000  # in a whole


@dataclass(frozen=True)
class Strategy:
    top: Count = 1
    cost_bps: Annotated[NonNegative, Field(le=1000)] = 0.0  # of each trade's value
    short: bool = False
    refit_every: Count | None = None

    @property
    def symbols_needed(self) -> int:
        return 2 * self.top if self.short else self.top


@dataclass(frozen=True)
class Backtest:
    """What `backtest` returns: its `metrics`, the `positions`, the `equity` at each open, and a `figure()`."""

    metrics: dict[str, Any]
    positions: pd.DataFrame
    equity: pd.DataFrame

    @property
    def summary(self) -> str:
        """The result in words, beside that of equal weights."""

        metrics = self.metrics
        return (
            f"From {metrics['start']} to {metrics['end']} the model's choice returned {_describe_account(metrics)}.\n"
            f"Equal weights returned {_describe_account(metrics['equal_weight'])}.\n"
            "That is the past, and promises no profit."
        )

    def figure(self) -> "Figure":
        """Draw the equity beside that of equal weights, as a matplotlib figure."""
        from lmtrain.kline.forecasting import pictures  # matplotlib is slow to import

        return pictures.equity(self.equity)


def forecast_returns(forecaster: Forecaster, candles: pd.DataFrame, origins: np.ndarray, steps: int) -> pd.DataFrame:
    """Return the median return that the model expects from each origin."""
    parts = [
        pd.Series(np.median(batch.futures.closes()[..., -1], axis=1) / batch.last_close_B1[:, 0] - 1, batch.origins)
        for batch in forecaster.forecast(candles, origins, steps)
    ]
    rows = candles.iloc[origins]
    expected = pd.concat(parts)[origins].to_numpy()
    return pd.DataFrame({"symbol": rows["symbol"], "origin": rows["timestamps"], "forecast": expected})


def run_backtest(candles: pd.DataFrame, signals: pd.DataFrame, strategy: Strategy, holding: int) -> Backtest:
    """Trade on `signals`: a `forecast` for each `symbol` and `origin`. The origins are `holding` candles apart."""
    known = _when_known(candles, signals)
    candles = candles[candles["timestamps"] >= signals["origin"].min()]
    prices = _prices(candles[candles["symbol"].isin(signals["symbol"])])
    signals = signals.assign(timestamps=prices.index[prices.index[:-1].searchsorted(known)])
    signals = signals.drop_duplicates(["timestamps", "symbol"], keep="last")  # a holiday can join two dates' trades
    by_date = signals.groupby("timestamps")["forecast"]
    place = by_date.rank(method="first", ascending=False)
    count = by_date.transform("size")
    if count.max() < strategy.symbols_needed:
        raise UserError(
            f"The strategy holds {strategy.symbols_needed} symbols, and no date has more than {count.max()} to choose "
            "from. Lower --top, or give more symbols."
        )
    side = (place <= strategy.top).astype(int)  # 1 is long, and -1 is short
    if strategy.short:
        side[place > count - strategy.top] = -1
    side[count < strategy.symbols_needed] = 0
    positions = signals.assign(weight=side / strategy.top)
    prices = prices.iloc[prices.index.searchsorted(signals["timestamps"].min()) :]

    cost = strategy.cost_bps / _BASIS_POINTS
    curves = {}
    metrics = {}
    for name, held in (("equity", positions), ("equal_weight", signals.assign(weight=1 / count))):
        weights = held.pivot(index="timestamps", columns="symbol", values="weight").reindex(columns=prices.columns)
        curves[name], traded = _account(prices, weights.fillna(0), cost)
        metrics[name] = _score(curves[name], traded, holding)
    positions = positions[positions["weight"] != 0].sort_values(["timestamps", "forecast"], ascending=[True, False])
    about = {"start": str(prices.index[0]), "end": str(candles["timestamps"].max()), "rebalances": by_date.ngroups}
    return Backtest(
        metrics["equity"] | {"equal_weight": metrics["equal_weight"], **about, "horizon": holding, **vars(strategy)},
        positions[["symbol", "timestamps", "origin", "forecast", "weight"]].reset_index(drop=True),
        pd.DataFrame(curves).rename_axis("timestamps").reset_index(),
    )


def _when_known(candles: pd.DataFrame, signals: pd.DataFrame) -> pd.Series:
    """Return the time from which each forecast can be traded on: when the last candle of its date has closed."""
    period = usual_period(candles)
    origins = signals["origin"]
    coming = candles.assign(origin=candles["timestamps"], closed=candles.groupby("symbol")["timestamps"].shift(-1))
    coming = coming[["symbol", "origin", "closed"]].drop_duplicates(["symbol", "origin"], keep="last")
    closed = signals.merge(coming, "left", ["symbol", "origin"])["closed"].set_axis(signals.index)
    if period:  # a holiday of one market does not hold up the others
        closed = closed.clip(upper=origins + pd.Timedelta(period, "us"))
    return closed.groupby(to_dates(origins, period)).transform("max")


def _prices(candles: pd.DataFrame) -> pd.DataFrame:
    """Return the open at which each symbol can next be traded at each time, and then a last row of closes."""
    opens = candles.groupby(["timestamps", "symbol"])["open"].first().unstack()
    closes = candles.groupby("symbol")["close"].last()
    opens.loc[opens.index[-1] + opens.index.to_series().diff().median()] = closes
    wrong = opens.columns[(opens <= 0).any()]
    if len(wrong):
        raise UserError(f"{wrong[0]} has a price of 0 or less, at which nothing can be traded. Remove those rows.")
    return opens.bfill()


def _account(prices: pd.DataFrame, weights: pd.DataFrame, cost: float) -> tuple[pd.Series, float]:
    """Return the equity before any trade at each time, from 1, and the sum of the trades' shares of it.

    Between trades the shares stay as they are. An account that has lost everything stays empty.
    """
    targets = dict(zip(prices.index.get_indexer(weights.index), weights.to_numpy(), strict=True))
    cash = 1.0
    shares_M = np.zeros(prices.shape[1])
    traded = 0.0
    equity_T = np.zeros(len(prices))
    for time, prices_M in enumerate(prices.to_numpy()):
        equity = cash + shares_M @ prices_M
        if equity <= 0:
            break
        equity_T[time] = equity
        if time in targets:
            trades_M = targets[time] * equity - shares_M * prices_M
            shares_M = shares_M + trades_M / prices_M
            cash -= trades_M.sum() + cost * abs(trades_M).sum()
            traded += abs(trades_M).sum() / equity
    return pd.Series(equity_T, prices.index), traded


def _score(equity: pd.Series, traded: float, holding: int) -> dict[str, Any]:
    returns = equity.pct_change().dropna()
    years = (equity.index[-1] - equity.index[0]) / _YEAR
    per_year = (len(equity) - 1) / years

    def sharpe(sums: pd.DataFrame) -> pd.DataFrame:
        mean = sums["sum"] / sums["rows"]
        variance = (sums["squares"] - sums["rows"] * mean**2) / (sums["rows"] - 1)
        return (mean * (per_year / variance) ** 0.5).to_frame("sharpe")

    blocks = np.arange(len(returns)) // max(holding, round(len(returns) ** (1 / 3)))
    terms = pd.DataFrame({"rows": 1.0, "sum": returns, "squares": returns**2})
    values, intervals = scores.bootstrap(terms, blocks, sharpe)
    with np.errstate(over="ignore"):  # a good hour, compounded for a year
        annual = equity.iloc[-1] ** (1 / years) - 1
    return {
        "annual_return": scores.finite_or_none(annual),
        "sharpe": values["sharpe"],
        "sharpe_interval": intervals["sharpe"],
        "max_drawdown": float((1 - equity / equity.cummax()).max()),
        "turnover": float(traded / years),
        "total_return": float(equity.iloc[-1] - 1),
    }


def _describe_account(metrics: dict[str, Any]) -> str:
    returns = "too much to state" if metrics["annual_return"] is None else f"{metrics['annual_return']:.1%}"
    sharpe = "none"
    if metrics["sharpe"]:
        sharpe = f"{metrics['sharpe']:.2f} ({scores.describe_interval(metrics['sharpe_interval'])})"
    return f"{returns} a year, with a Sharpe ratio of {sharpe}"
