"""Made-up markets whose truth is known."""

from pathlib import Path

import numpy as np
import pandas as pd

AMPLITUDE, NOISE, PERIOD = 5.0, 0.5, 23.7


def planted_cycle(path: Path, rows: int = 6000) -> Path:
    rng = np.random.default_rng(0)
    prices = 100 + AMPLITUDE * np.sin(2 * np.pi * np.arange(rows + 1) / PERIOD) + rng.normal(0, NOISE, rows + 1)
    open_, close = prices[:-1], prices[1:]
    high, low = (
        edge(open_, close) + sign * rng.uniform(0, NOISE, rows) for edge, sign in ((np.maximum, 1), (np.minimum, -1))
    )
    times, volume = pd.date_range("2020-01-01", periods=rows, freq="h"), rng.lognormal(8, 0.4, rows)
    table = {"timestamps": times, "open": open_, "high": high, "low": low, "close": close, "volume": volume}
    pd.DataFrame(table).to_csv(path, index=False)
    return path


def random_walks(path: Path, rows: int, symbols: int = 1, seed: int = 0, period: str = "h") -> Path:
    """Independent walks of constant volatility, with twelve ticks in a candle."""
    rng, times = np.random.default_rng(seed), pd.date_range("2015-01-01", periods=rows, freq=period)
    ticks = 100 * np.exp(rng.normal(0, 0.002, (symbols, 12 * rows)).cumsum(1)).reshape(-1, 12)
    labels = {"symbol": np.repeat([f"S{number}" for number in range(symbols)], rows), "time": np.tile(times, symbols)}
    prices = {"open": ticks[:, 0], "high": ticks.max(1), "low": ticks.min(1), "close": ticks[:, -1]}
    pd.DataFrame(labels | prices | {"volume": rng.lognormal(8, 0.4, len(ticks))}).to_csv(
        path, index=False, float_format="%.4f"
    )
    return path


def with_volatility(sigmas: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Candles of twelve ticks whose log returns have these deviations. They have a column for each symbol."""
    rows, symbols = sigmas.shape
    steps = np.random.default_rng(seed).normal(size=(symbols, rows, 12)) * sigmas.to_numpy().T[..., None] / 12**0.5
    closes = 100 * np.exp(steps.reshape(symbols, -1).cumsum(1))
    opens = np.hstack([np.full((symbols, 1), 100.0), closes[:, 11:-1:12]])
    ticks = np.hstack([opens.reshape(-1, 1), closes.reshape(-1, 12)])
    labels = {"symbol": np.repeat(sigmas.columns, rows), "time": np.tile(sigmas.index, symbols)}
    prices = {"open": ticks[:, 0], "high": ticks.max(1), "low": ticks.min(1), "close": ticks[:, -1]}
    return pd.DataFrame(labels | prices)
