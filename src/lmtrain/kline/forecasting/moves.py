"""Candles as moves: logarithms of ratios, which say nothing of the price's level. Faults in the data are taken out.

Shapes: `...` any leading axes, T time, C the six channels, and 4 the gap, the body, the upper wick and the lower one.
"""

import logging

import numpy as np
import pandas as pd

from lmtrain.errors import first_few
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.candles.cleaning import SPLIT_RATIO, SPLIT_REMEDY
from lmtrain.kline.windows import VOLUME

log = logging.getLogger(__name__)

_TYPICAL_OF = 64  # earlier candles give the typical size of one
_JUMP = 8  # typical sizes. A larger move is a fault, if it is as large as a share split too.
_STRAY_WICK = 25  # typical sizes, or bodies. A longer wick is a bad tick.
_CAP = 30  # typical sizes, to which any other move is clipped
_IS_WICK = np.array([False, False, True, True])
_NAMED = 5  # candles in a warning


def to_moves(candles_TC: np.ndarray) -> np.ndarray:
    """Return the moves (..., T, 4) of candles. Each depends on its own candle and earlier ones alone.

    A gap or a body as large as a share split counts as none, and so does a wick that only a bad tick explains.
    """
    moves_T4, typical_T1 = _measure(candles_TC)
    moves_T4[_find_faults(moves_T4, typical_T1)] = 0
    return np.fmax(np.fmin(moves_T4, _CAP * typical_T1), -_CAP * typical_T1)


def is_jump(candles_TC: np.ndarray) -> np.ndarray:
    """Whether each candle's gap or body (..., T) is one that `to_moves` takes for none."""
    return np.asarray(_find_faults(*_measure(candles_TC))[..., :2].any(-1))


def symbol_rows(candles: pd.DataFrame) -> dict[str, slice]:
    sizes = candles.groupby("symbol", sort=False).size()
    return {
        str(symbol): slice(end - size, end) for (symbol, size), end in zip(sizes.items(), sizes.cumsum(), strict=True)
    }


def warn_of_faults(candles: pd.DataFrame, consequence: str) -> None:
    """Name the bad ticks and the likely splits among the candles."""
    values = candles[CHANNELS].to_numpy(np.float64)
    faults = np.concatenate([_find_faults(*_measure(values[rows])) for rows in symbol_rows(candles).values()])
    is_split = faults[:, 0] & ~np.roll(faults[:, 1], 1)  # after a bad close, the gap is only the way back
    if is_split.any():
        places = _name_candles(candles, is_split)
        log.warning(f"A jump that looks like a share split: {places}. {consequence} If it is one, {SPLIT_REMEDY}.")
    is_bad_tick = np.asarray(faults[:, 1:].any(1))
    if is_bad_tick.any():
        log.warning(f"A price that looks like a bad tick: {_name_candles(candles, is_bad_tick)}. {consequence}")


def _name_candles(candles: pd.DataFrame, is_named: np.ndarray) -> str:
    return first_few([f"{row.symbol!s} at {row.timestamps!s}" for row in candles[is_named].itertuples()], _NAMED)


def _measure(candles_TC: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the raw moves, and the typical size of the candles before each. That is NaN for the first few."""
    prices = candles_TC[..., :VOLUME]
    open_, high, low, close = np.moveaxis(np.log(np.where(prices > 0, prices, np.nan)), -1, 0)
    gap = open_ - np.concatenate([open_[..., :1], close[..., :-1]], -1)
    wicks = high - np.maximum(open_, close), np.minimum(open_, close) - low
    moves_T4 = np.stack([gap, close - open_, *(wick.clip(min=0) for wick in wicks)], -1)
    sizes = pd.DataFrame(np.atleast_2d(abs(moves_T4).sum(-1)).T)
    typical = sizes.where(sizes > 0).rolling(_TYPICAL_OF, min_periods=8).median().shift()
    return moves_T4, typical.to_numpy().T.reshape(*gap.shape, 1)


def _find_faults(moves_T4: np.ndarray, typical_T1: np.ndarray) -> np.ndarray:
    is_large = ~(abs(moves_T4) <= np.fmax(np.log(SPLIT_RATIO), _JUMP * typical_T1))  # NaN is a price of 0 or less
    is_stray = moves_T4 > _STRAY_WICK * np.maximum(typical_T1, abs(moves_T4[..., 1:2]))
    return is_large | (is_stray & _IS_WICK)
