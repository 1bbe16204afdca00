"""A forecast as users get it: a table, its paths and a picture."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.forecast.calibration import quantiles
from lmtrain.kline.forecast.forecaster import PathBatch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEVELS = {"close_q05": 0.05, "close_q25": 0.25, "close_q75": 0.75, "close_q95": 0.95}
MOST_PLOTTED = 6  # symbols


def median_candles(batch: PathBatch) -> dict[str, np.ndarray]:
    """Return the median candle and the quantiles of close, with a row for each origin and step.

    Medians keep the order of the prices, so the candle is valid.
    """
    medians = np.median(batch.paths_BPSC, axis=1).reshape(-1, len(CHANNELS)).T
    bands = quantiles(batch.paths_BPSC[..., 3], tuple(LEVELS.values())).reshape(len(LEVELS), -1)
    return dict(zip([*CHANNELS, *LEVELS], [*medians, *bands], strict=True))


@dataclass(frozen=True)
class Forecast:
    """What `predict` returns: the forecast's `table`, its `paths`, and a `figure()`."""

    candles: pd.DataFrame  # the history of every symbol
    batches: list[PathBatch]

    @property
    def table(self) -> pd.DataFrame:
        """For each symbol and step, the median candle and the quantiles of close."""
        return self._in_order([self._labels(batch).assign(**median_candles(batch)) for batch in self.batches])

    @property
    def paths(self) -> pd.DataFrame:
        """A candle for each symbol, path and step."""
        parts = []
        for batch in self.batches:
            origins, paths, steps = np.indices(batch.paths_BPSC.shape[:3]).reshape(3, -1)
            part = self._labels(batch).iloc[origins * batch.paths_BPSC.shape[2] + steps].assign(path=paths)
            parts.append(part.assign(**dict(zip(CHANNELS, batch.paths_BPSC.reshape(len(part), -1).T, strict=True))))
        return self._in_order(parts)

    def figure(self) -> "Figure":
        """Draw the history, the median and the bands of the first six symbols, as a matplotlib figure."""
        from lmtrain.kline.forecast import pictures  # matplotlib is slow to import

        table, symbols = self.table, self.candles["symbol"]
        shown = table["symbol"].unique()[:MOST_PLOTTED]
        return pictures.forecasts([(self.candles[symbols == one], table[table["symbol"] == one]) for one in shown])

    def _labels(self, batch: PathBatch) -> pd.DataFrame:
        rows = batch.origins.repeat(batch.paths_BPSC.shape[2])
        times = batch.times[0].append(batch.times[1:])
        return pd.DataFrame({"symbol": self.candles["symbol"].array[rows], "timestamps": times}, index=rows)

    @staticmethod
    def _in_order(parts: list[pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(parts).sort_index(kind="stable").reset_index(drop=True)
