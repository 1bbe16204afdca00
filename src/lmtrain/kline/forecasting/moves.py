"""Candles as moves: logarithms of ratios, which say nothing of the price's level.

Every move counts, because the reader has taken out those that there is evidence against.

Shapes: `...` any leading axes, B histories, T time, S steps, C the six channels, and 4 the gap, the body, the upper
wick and the lower one.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from lmtrain.kline.windows import CLOSE, VOLUME

_TYPICAL_OF = 64  # earlier candles give the typical size of one
_CAP = 30  # typical sizes, to which a network's inputs are clipped

_SHOCK = 3  # typical sizes, from which a return is a shock
_RECURRING = 0.97  # a return within this quantile of the recent ones is no shock, as each morning's gap is not
_RECENT = 128  # candles
# The variance that a shock adds, as a share of its square, and how much of that is left a candle later. Both are usual
# values of GARCH.
_REACTION = 0.1
_PERSISTENCE = 0.85


def to_moves(candles_TC: np.ndarray) -> np.ndarray:
    """Return the moves (..., T, 4) of candles. A move to or from a price of 0 or less counts as none."""
    prices = candles_TC[..., :VOLUME]
    open_, high, low, close = np.moveaxis(np.log(np.where(prices > 0, prices, np.nan)), -1, 0)
    gap = open_ - np.concatenate([open_[..., :1], close[..., :-1]], -1)
    wicks = high - np.maximum(open_, close), np.minimum(open_, close) - low
    return np.nan_to_num(np.stack([gap, close - open_, *(wick.clip(min=0) for wick in wicks)], -1))


def clipped(moves_T4: np.ndarray) -> np.ndarray:
    """Clip each move to a multiple of the candles before it, so that no single one swamps what a network learns."""
    sizes = pd.DataFrame(np.atleast_2d(abs(moves_T4).sum(-1)).T)
    typical = sizes.where(sizes > 0).rolling(_TYPICAL_OF, min_periods=8).median().shift()
    cap_T1 = _CAP * typical.to_numpy().T.reshape(*moves_T4.shape[:-1], 1)
    return np.fmax(np.fmin(moves_T4, cap_T1), -cap_T1)


class Shocks(NamedTuple):
    """A history with the shock taken out of its last candle, and the variances that shocks add to each coming return.

    A network has seen few crashes, and may answer a larger one with a narrower band. So it reads the last candle only
    up to a size that it knows, and the rest adds variance by GARCH's rule, which can only grow with the loss.
    """

    calm_BTC: np.ndarray
    last_BS: np.ndarray  # from the last candle
    earlier_BS: np.ndarray  # from those before it, which the network has read whole


def find_shocks(history_BTC: np.ndarray, steps: int, events_BT: np.ndarray | None = None) -> Shocks:
    """A move is measured against the factor of its known event, if it has one."""
    events_BT1 = np.ones((len(history_BTC), 1, 1)) if events_BT is None else events_BT[:, -_RECENT:, None]
    moves_BT4 = to_moves(history_BTC[:, -_RECENT:]) / events_BT1
    returns_BT = abs(moves_BT4[..., :2].sum(-1))
    sizes_BT = abs(moves_BT4[:, :-1]).sum(-1)
    limit_B1 = np.maximum(_SHOCK * sizes_BT.mean(1), np.quantile(returns_BT[:, :-1], _RECURRING, axis=1))[:, None]
    # A price that has stood still has no usual size, and one that may cross 0 has no log returns.
    limit_B1[(limit_B1[:, 0] == 0) | (history_BTC[:, -_RECENT:, CLOSE] <= 0).any(1)] = np.inf
    ages_T = np.arange(returns_BT.shape[1])[::-1]
    added_BT = _REACTION * (returns_BT - limit_B1).clip(min=0) ** 2 * _PERSISTENCE**ages_T
    fading_S = _PERSISTENCE ** np.arange(steps)

    calm_BTC = history_BTC.copy()
    is_shock_B = added_BT[:, -1] > 0
    limit_B1 = limit_B1[is_shock_B]
    gap, body, upper, lower = moves_BT4[is_shock_B, -1].T
    close = np.clip(gap + body, -limit_B1[:, 0], limit_B1[:, 0])
    open_, upper, lower = np.clip([gap, upper, lower], -limit_B1[:, 0], limit_B1[:, 0])
    prices_B4 = np.stack([open_, np.maximum(open_, close) + upper, np.minimum(open_, close) - lower, close], -1)
    prices_B4 *= events_BT1[is_shock_B, -1]
    calm_BTC[is_shock_B, -1, :VOLUME] = history_BTC[is_shock_B, -2, CLOSE, None] * np.exp(prices_B4)
    return Shocks(calm_BTC, added_BT[:, -1:] * fading_S, added_BT[:, :-1].sum(1, keepdims=True) * fading_S)


def symbol_rows(candles: pd.DataFrame) -> dict[str, slice]:
    sizes = candles.groupby("symbol", sort=False).size()
    return {
        str(symbol): slice(end - size, end) for (symbol, size), end in zip(sizes.items(), sizes.cumsum(), strict=True)
    }
