"""Holding the symbols with the best forecasts: how they are ranked, what is ordered, and the scores of the account.

Shapes: B origins, Q equally likely closes.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from lmtrain.core.settings import Count, NonNegative
from lmtrain.errors import UserError
from lmtrain.kline.calendar import to_dates, usual_period
from lmtrain.kline.fillers import has_no_trades
from lmtrain.kline.forecasting import scores
from lmtrain.kline.forecasting.account import Account, Market, closing_times, run_account
from lmtrain.kline.forecasting.futures import Forecaster

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_YEAR = pd.Timedelta(days=365.25)
_BASIS_POINTS = 10_000  # in a whole
_QUARTILES_APART = 1.349  # standard deviations of a normal distribution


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
    """What `backtest` returns: its `metrics`, the filled `positions`, the `equity` at each open, and a `figure()`."""

    metrics: dict[str, Any]
    positions: pd.DataFrame
    equity: pd.DataFrame

    @property
    def summary(self) -> str:
        """The result in words, beside that of equal weights."""
        metrics = self.metrics
        costs = f"a cost of {metrics['cost_bps']:g} basis points a trade" if metrics["cost_bps"] else "no trading costs"
        lines = [
            f"From {metrics['start']} to {metrics['end']} the model's choice returned {_describe_account(metrics)}.",
            f"Equal weights returned {_describe_account(metrics['equal_weight'])}.",
            f"Both assume {costs} (--cost-bps), and no slippage, borrowing cost or interest.",
        ]
        if metrics["halts"] or metrics["delistings"]:
            lines.append(
                f"The symbols had {metrics['halts']} halt(s) and {metrics['delistings']} delisting(s). The model held "
                f"through {metrics['halts_held']} and {metrics['delistings_held']} of them, frozen at the last close."
            )
        if not metrics["has_signal"]:
            lines.append("Validation found no signal in the model's drift, so take its choice for a random one.")
        return "\n".join([*lines, "That is the past, and promises no profit."])

    def figure(self) -> "Figure":
        """Draw the equity beside that of equal weights, as a matplotlib figure."""
        from lmtrain.kline.forecasting import pictures  # matplotlib is slow to import

        return pictures.equity(self.equity)


def forecast_returns(forecaster: Forecaster, candles: pd.DataFrame, origins: np.ndarray, steps: int) -> pd.DataFrame:
    """Return the median return from each origin as `forecast`, and that return over its own spread as `drift`.

    Most of a median is one number that all symbols share, times the symbol's volatility. The ratio takes the volatility
    out, so that symbols differ by what the model expects of each.
    """
    parts = []
    for batch in forecaster.forecast(candles, origins, steps):
        ratios_BQ = batch.futures.closes()[..., -1] / batch.last_close_B1
        low, median, high = np.quantile(np.log(ratios_BQ.clip(min=1e-9)), [0.25, 0.5, 0.75], axis=1)
        spread = np.where(high > low, (high - low) / _QUARTILES_APART, 1)
        drift = (median / spread).round(9)  # or rounding errors would choose among equal drifts, and trade for nothing
        parts.append(pd.DataFrame({"forecast": np.expm1(median), "drift": drift}, batch.origins))
    rows = candles.iloc[origins]
    expected = pd.concat(parts).loc[origins].set_axis(rows.index)
    return pd.DataFrame({"symbol": rows["symbol"], "origin": rows["timestamps"]}).join(expected)


def run_backtest(
    candles: pd.DataFrame, signals: pd.DataFrame, strategy: Strategy, holding: int, has_signal: bool = True
) -> Backtest:
    """Trade on `signals`: a `drift` for each `symbol` and `origin`. The origins are `holding` candles apart."""
    candles = _since(candles.assign(is_traded=~has_no_trades(candles)), signals["origin"].min())
    # A symbol that did not trade in its origin's candle is halted, and cannot be chosen.
    traded = candles.loc[candles["is_traded"], ["symbol", "timestamps"]].drop_duplicates()
    signals = signals.merge(traded.rename(columns={"timestamps": "origin"}))
    if signals.empty:
        raise UserError("No symbol has a trade at any origin: the candles are flat and have no volume. Give others.")
    market = Market.of(candles)
    times = market.opens.index
    rows = times[:-1].searchsorted(_when_known(candles, signals))
    signals = signals.assign(ordered=times[rows])[rows < len(times) - 1]
    if signals.empty:
        raise UserError("There are too few candles: none comes after the first forecast, to trade in. Give more.")
    signals = signals.drop_duplicates(["ordered", "symbol"], keep="last")  # a holiday can join two dates' trades
    count = signals.groupby("ordered")["symbol"].transform("size")
    start = signals["ordered"].min()

    accounts = {}
    metrics = {}
    for name, weight in (("equity", _choose(signals, count, strategy)), ("equal_weight", 1 / count)):
        weights = signals.assign(weight=weight).pivot(index="ordered", columns="symbol", values="weight")
        accounts[name] = run_account(market, weights, strategy.cost_bps / _BASIS_POINTS)
        metrics[name] = _score(accounts[name].equity[start:], accounts[name].traded, holding)
    about = {"start": str(start), "end": str(times[-2]), "rebalances": signals["ordered"].nunique(), "horizon": holding}
    about |= _count_stops(market, accounts["equity"]) | {"has_signal": has_signal}
    equity = pd.DataFrame({name: account.equity[start:] for name, account in accounts.items()})
    return Backtest(
        metrics["equity"] | {"equal_weight": metrics["equal_weight"], **about, **vars(strategy)},
        _positions(accounts["equity"].fills, signals),
        equity.rename_axis("timestamps").reset_index(),
    )


def _since(candles: pd.DataFrame, start: pd.Timestamp) -> pd.DataFrame:
    """Keep the candles from `start` on, and each of their symbols' last trade before it, which may begin a halt."""
    is_later = candles["timestamps"] >= start
    earlier = candles[~is_later & candles["is_traded"] & candles["symbol"].isin(candles["symbol"][is_later])]
    return candles[is_later | candles.index.isin(earlier.groupby("symbol").tail(1).index)]


def _choose(signals: pd.DataFrame, count: pd.Series, strategy: Strategy) -> pd.Series:
    """Return each signal's weight. `count` is the number of signals on its date."""
    if count.max() < strategy.symbols_needed:
        raise UserError(
            f"The strategy holds {strategy.symbols_needed} symbols, and no date has more than {count.max()} to choose "
            "from. Lower --top, or give more symbols."
        )
    place = signals.groupby("ordered")["drift"].rank(method="first", ascending=False)
    if strategy.short:
        held = (count // 2).clip(upper=strategy.top)  # the two sides stay equal when too few symbols trade
        return ((place <= held).astype(int) - (place > count - held).astype(int)) / strategy.top
    return (place <= strategy.top).astype(int) / strategy.top


def _positions(fills: pd.DataFrame, signals: pd.DataFrame) -> pd.DataFrame:
    """Put each fill beside the forecast that led to it. A sale of a halted symbol has only the date's origin."""
    table = fills.merge(signals, "left", ["ordered", "symbol"])
    table["origin"] = table["origin"].fillna(table["ordered"].map(signals.groupby("ordered")["origin"].max()))
    table = table.sort_values(["timestamps", "drift"], ascending=[True, False], ignore_index=True)
    return table[["symbol", "timestamps", "origin", "forecast", "weight", "price", "drift"]]


def _count_stops(market: Market, account: Account) -> dict[str, int]:
    stops = market.stops
    times = market.opens.index.get_indexer(pd.Index(stops["last"]))
    was_held = account.is_held_TM[times, market.opens.columns.get_indexer(pd.Index(stops["symbol"]))]
    counts: dict[str, int] = {}
    for name, is_kind in (("halts", ~stops["is_delisted"]), ("delistings", stops["is_delisted"])):
        counts |= {name: int(is_kind.sum()), f"{name}_held": int((is_kind & was_held).sum())}
    return counts


def _when_known(candles: pd.DataFrame, signals: pd.DataFrame) -> pd.Series:
    """Return the time from which each forecast can be traded on: when the last candle of its date has closed."""
    ends = candles.assign(origin=candles["timestamps"], closed=closing_times(candles))[["symbol", "origin", "closed"]]
    closed = signals.merge(ends.drop_duplicates(["symbol", "origin"], keep="last"), "left")["closed"]
    return closed.groupby(to_dates(signals["origin"], usual_period(candles))).transform("max")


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
