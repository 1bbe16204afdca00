"""An account that follows target weights, at the prices and times at which each symbol really traded.

Nothing at a time depends on a later candle. So a symbol that stops trading stays in the account at its last close,
because nobody then knows whether it will trade again.

Shapes: T times, M symbols.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from lmtrain.errors import UserError
from lmtrain.kline.calendar import usual_period

_NEARLY_ALL = 0.9  # of an order, whose rest is not worth another trade


@dataclass(frozen=True)
class Market:
    """A column for each symbol, a row for each candle's time, and then a last row of closes."""

    opens: pd.DataFrame  # NaN where the symbol cannot be traded
    values: pd.DataFrame  # the latest price that is known at each time
    stops: pd.DataFrame  # each `symbol` that stopped trading, its `last` candle before, and whether it `is_delisted`

    @classmethod
    def of(cls, candles: pd.DataFrame) -> Self:
        """The candles need a column `is_traded`."""
        period = pd.Timedelta(usual_period(candles) or 0, "us")
        candles = candles.drop_duplicates(["symbol", "timestamps"], ignore_index=True)
        traded = candles[candles["is_traded"]]
        wrong = traded["symbol"][(traded["open"] <= 0) | (traded["close"] <= 0)]
        if len(wrong):
            raise UserError(
                f"{wrong.iloc[0]} has a price of 0 or less, at which nothing can be traded. Remove those rows."
            )
        times = pd.DatetimeIndex(candles["timestamps"].unique()).sort_values()
        stops = _find_stops(candles, times, 0.9 * period)
        times = times.insert(len(times), times[-1] + period)
        opens = traded.pivot(index="timestamps", columns="symbol", values="open").reindex(times)
        ends = times[times[:-1].searchsorted(closing_times(candles)[traded.index])]
        closes = traded["close"].groupby([ends, traded["symbol"]]).last().unstack().reindex(times)
        return cls(opens, opens.fillna(closes).ffill().fillna(0), stops)


def closing_times(candles: pd.DataFrame) -> pd.Series:
    """Return when each candle ends: after a period, or at its symbol's next one if a change of clocks is between."""
    ends = candles["timestamps"] + pd.Timedelta(usual_period(candles) or 1, "us")
    following = candles.groupby("symbol")["timestamps"].shift(-1)
    return ends.mask(following < ends, following)


def _find_stops(candles: pd.DataFrame, times: pd.DatetimeIndex, period: pd.Timedelta) -> pd.DataFrame:
    """Find where a symbol went a whole candle of the file without a trade. With no row after that, it is delisted."""
    is_last_row = ~candles["symbol"].duplicated(keep="last")
    traded = candles[candles["is_traded"]]
    resumed = traded.groupby("symbol")["timestamps"].shift(-1).fillna(times[-1] + period)
    is_stop = times.searchsorted(traded["timestamps"] + period) < times.searchsorted(resumed - period, "right")
    stops = pd.DataFrame(
        {"symbol": traded["symbol"], "last": traded["timestamps"], "is_delisted": is_last_row[traded.index]}
    )
    return stops[is_stop]


class Account(NamedTuple):
    equity: pd.Series  # before any trade at each time, from 1
    fills: pd.DataFrame  # the `symbol`, `timestamps` and `price` of each, and when it was `ordered`
    traded: float  # the sum of the trades' shares of the equity
    is_held_TM: np.ndarray  # after each time's trades


def run_account(market: Market, weights: pd.DataFrame, cost: float) -> Account:
    """Order each row of `weights` at its time. An order is filled at its symbol's next open, unless it is replaced.

    Between trades the shares stay as they are. An account that has lost everything stays empty.
    """
    times = market.opens.index
    symbols = market.opens.columns
    targets_TM = weights.reindex(columns=symbols).fillna(0).to_numpy()
    targets = dict(zip(times.get_indexer(weights.index).tolist(), targets_TM, strict=True))
    can_trade_TM = market.opens.notna().to_numpy()
    cash = 1.0
    traded = 0.0
    ordered = 0
    shares_M = np.zeros(len(symbols))
    target_M = np.zeros(len(symbols))
    is_due_M = np.zeros(len(symbols), bool)
    is_cut_M = np.zeros(len(symbols), bool)  # filled in part, since a position that waits to be sold holds the capital
    equity_T = np.zeros(len(times))
    is_held_TM = np.zeros(can_trade_TM.shape, bool)
    fills = []
    for time, prices_M in enumerate(market.values.to_numpy()):
        equity = cash + shares_M @ prices_M
        if equity <= 0:
            break
        equity_T[time] = equity
        if time in targets:
            ordered, target_M = time, targets[time]
            is_due_M = (target_M != 0) | (shares_M != 0)
            is_cut_M[:] = False
        now_M = is_due_M & can_trade_TM[time]
        if (now_M & ~is_cut_M).any():
            is_due_M |= is_cut_M
            now_M = is_due_M & can_trade_TM[time]
        if now_M.any():
            held_M = shares_M * prices_M / equity
            wanted_M = _within_capital(target_M, held_M, now_M)
            is_due_M &= ~now_M
            is_cut_M = np.where(now_M, abs(wanted_M) < _NEARLY_ALL * abs(target_M), is_cut_M)
            filled = np.flatnonzero(now_M & ((wanted_M != 0) | (held_M != 0)))
            trades = (wanted_M - held_M)[filled] * equity
            shares_M[filled] = wanted_M[filled] * equity / prices_M[filled]
            cash -= trades.sum() + cost * abs(trades).sum()
            traded += abs(trades).sum() / equity
            fills += [(time, ordered, symbol, wanted_M[symbol], prices_M[symbol]) for symbol in filled]
        is_held_TM[time] = shares_M != 0

    table = pd.DataFrame(fills, columns=["timestamps", "ordered", "symbol", "weight", "price"])
    for name, labels in (("timestamps", times), ("ordered", times), ("symbol", symbols)):
        table[name] = labels[table[name].to_numpy(int)]
    return Account(pd.Series(equity_T, times), table, traded, is_held_TM)


def _within_capital(target_M: np.ndarray, held_M: np.ndarray, now_M: np.ndarray) -> np.ndarray:
    """Shrink the targets that can be traded now, so that neither side comes to more than the equity."""
    wanted_M = target_M.copy()
    for side in (1, -1):
        is_bought_M = now_M & (side * target_M > 0)
        asked = abs(target_M[is_bought_M]).sum()
        room = round(1 - (side * held_M[~now_M]).clip(min=0).sum(), 9)
        if asked > max(room, 0) + 1e-6:
            wanted_M[is_bought_M] *= max(room, 0) / asked
    return wanted_M
