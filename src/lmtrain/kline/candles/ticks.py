"""Prices at which nothing traded: a close outside its own candle, and a tick that reverts at once.

Each function takes the candles of one symbol, oldest first. Heavy volume shows that a price was real, however far off.
"""

import numpy as np
import pandas as pd

from lmtrain.kline.candles.names import PRICES

_EARLIER = 64  # candles, which give the typical size of a move and the usual volume
_LEAST_TICK = 0.05  # as a log return
_STRAY = 25  # typical moves
_HEAVY = 3  # times the usual volume
_ABSURD = np.log(5)  # there and back within a candle, which no volume vouches for


def closes_outside(candles: pd.DataFrame) -> np.ndarray:
    """Whether each close lies far outside its candle. A settlement price may lie a little outside."""
    open_, high, low, close = (candles[name].to_numpy() for name in PRICES)
    top, bottom = np.maximum(high, low), np.minimum(high, low)
    distance = np.maximum(close - top, bottom - close)
    is_far = distance > np.maximum(top - bottom, 0.02 * abs(open_))
    is_outside = distance > 0.001 * abs(open_)
    if is_outside[:-1].sum() < 0.01 * len(close):  # a download that is cut in mid-number loses only the last digits
        is_far[-1] = is_outside[-1]
    return is_far & (bottom != 0)


def reverting_closes(candles: pd.DataFrame) -> np.ndarray:
    """Whether each close is far from the one before, where the next candle carries on as if it had never been."""
    open_, _, _, close = _log_prices(candles)
    away = abs(close[1:-1] - close[:-2])
    back = np.maximum(abs(open_[2:] - close[:-2]), abs(close[2:] - close[:-2]))
    is_tick = np.zeros(len(close), bool)
    for row in (1 + np.flatnonzero((away > _LEAST_TICK) & (back < away / 5))).tolist():
        is_way_back = is_tick[row - 1]
        returns = np.diff(close[max(0, row - _EARLIER) : row])
        is_tick[row] = not is_way_back and _is_stray(candles, row, away[row - 1], abs(returns))
    return is_tick


def stray_prices(candles: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows with an open, a high or a low that is far from all else, and their prices without it."""
    logs = open_, high, low, close = _log_prices(candles)
    outside = np.maximum(open_ - high, low - open_)
    is_bad_open = (high >= low) & (outside > np.maximum(high - low, _LEAST_TICK))
    if is_bad_open.sum() > max(1, 0.05 * len(candles)):  # so many are the vendor's way, and no ticks
        is_bad_open[:] = False
    open_ = np.where(is_bad_open, close, open_)
    wicks = np.stack([high - np.maximum(open_, close), np.minimum(open_, close) - low])
    is_bad_wick = wicks > np.maximum(_LEAST_TICK, _STRAY * abs(close - open_))
    is_bad_wick |= wicks > _ABSURD
    for side, row in np.argwhere(is_bad_wick):
        earlier = logs[:, max(0, row - _EARLIER) : row]
        is_bad_wick[side, row] = _is_stray(candles, row, wicks[side, row], earlier[1] - earlier[2])
    if not np.isnan(close).any():  # where no close reaches 0, a price of 0 stands for a missing one
        is_bad_open |= candles["open"].to_numpy() == 0
        is_bad_wick |= np.stack([candles[name].to_numpy() == 0 for name in ("high", "low")])

    rows = np.flatnonzero(is_bad_open | is_bad_wick.any(0))
    open_, high, low, close = (candles[name].to_numpy()[rows] for name in PRICES)
    open_ = np.where(is_bad_open[rows], close, open_)
    high = np.where(is_bad_wick[0, rows], np.maximum(open_, close), high)
    low = np.where(is_bad_wick[1, rows], np.minimum(open_, close), low)
    return rows, np.column_stack([open_, high, low, close])


def _log_prices(candles: pd.DataFrame) -> np.ndarray:
    prices = np.stack([candles[name].to_numpy() for name in PRICES])
    prices[prices <= 0] = np.nan
    return np.log(prices, out=prices)


def _is_stray(candles: pd.DataFrame, row: int, size: float, earlier_sizes: np.ndarray) -> bool:
    moves = earlier_sizes[earlier_sizes > 0]
    if len(moves) < 8 or size < _STRAY * np.median(moves):
        return False
    volume = candles["volume"].to_numpy()
    return bool(size > _ABSURD or volume[row] <= _HEAVY * np.median(volume[max(0, row - _EARLIER) : row]))
