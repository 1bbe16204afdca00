"""What all trained models of candles share: their window, the way that they read candles, and `features`."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
import pandas as pd

from lmtrain.core.settings import parameters
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import refuses_unknown_options
from lmtrain.files.paths import StrPath
from lmtrain.kline.calendar import usual_period
from lmtrain.kline.candles import Hints, Source, read
from lmtrain.kline.candles.reader import period_in_words
from lmtrain.kline.splits import Splits, read_splits
from lmtrain.kline.windows import WindowSpec

log = logging.getLogger(__name__)


_PERIOD_TOLERANCE = 1.25  # candles whose period is within this factor of the model's get no warning


class TableOptions(TypedDict, total=False):
    """The keywords that say how to read a table. `read_candles` explains them."""

    columns: str | None
    date_order: str | None
    decimal: str | None
    encoding: str | None
    symbol: str | None
    timezone: str | None


class ReadingOptions(TableOptions, total=False):
    """The keywords of every method that reads candles."""

    adjust: bool
    splits: StrPath | None


class CandleModel(TrainedModel):
    """A trained model of candles."""

    @refuses_unknown_options
    def features(
        self,
        candles: Source,
        **options: Unpack[ReadingOptions],
    ) -> pd.DataFrame:
        """Describe each candle by numbers that come from it and earlier candles alone, for a model of your own.

        Args:
            candles: Any source that `read_candles` takes.
            columns, date_order, decimal, encoding, symbol, timezone, adjust, splits: As in `read_candles`.

        Returns:
            A row for each candle, symbol by symbol and oldest first: its tokens or moves, and the hidden state.

        Example:
            >>> model.features("candles.csv").to_parquet("features.parquet")
        """
        table = self._read(candles, self._hints(options))
        parts = [pd.DataFrame(self.features_of(one), one.index) for _, one in table.groupby("symbol", sort=False)]
        return table[["symbol", "timestamps"]].join(pd.concat(parts))

    @abstractmethod
    def features_of(self, candles: pd.DataFrame) -> dict[str, np.ndarray]:
        """Return the columns of `features` for the candles of one symbol."""

    def check_candles(self, candles: pd.DataFrame) -> None:
        """Warn of candles that this kind of model cannot do justice to, or refuse them."""

    def data_settings(self) -> dict[str, Any]:
        """Return the `data.` settings that a run takes from this model, if it builds on it."""
        return self._recorded_for(WindowSpec) | self._timezone()

    @property
    def spec(self) -> WindowSpec:
        """The training window; upstream's usual one for a folder that does not say."""
        return WindowSpec(**self._recorded_for(WindowSpec))

    def _recorded_for(self, target: Callable[..., Any]) -> dict[str, Any]:
        """Return the part of the data's record that the target takes as arguments."""
        return {name: self.data[name] for name in parameters(target) if name in self.data}

    def _timezone(self) -> dict[str, Any]:
        return {"timezone": self.data["timezone"]} if self.data.get("timezone") else {}

    def _hints(self, options: Mapping[str, Any]) -> Hints:
        """Pick the hints from a method's options. Only `timezone`, `adjust` and `splits` default to training's."""
        given = {name: options[name] for name in parameters(Hints) if name in options}
        defaults = self._timezone()
        defaults["adjust"] = bool(given.get("splits")) or self.data.get("adjust", True)
        listed = self.data.get("hints", {}).get("splits")
        if listed and given.get("adjust", True) and Path(listed).exists():
            defaults["splits"] = listed
        return Hints(**(defaults | given))

    def _read(self, source: Source, hints: Hints) -> pd.DataFrame:
        reading = read(source, hints)
        reading.log_and_get_candles()
        candles = reading.with_factors()
        self.check_candles(candles)
        ours = self.data.get("period")
        theirs = usual_period(candles)
        if ours and theirs and not 1 / _PERIOD_TOLERANCE < theirs / ours < _PERIOD_TOLERANCE:
            log.warning(
                f"These candles are {period_in_words(theirs)} apart, and the model's were {period_in_words(ours)} "
                "apart. What it has learnt may not carry over."
            )
        return candles

    def _held_out(self) -> tuple[str, Splits]:
        """Return the name of the split to evaluate on, and the training data as it was split."""
        recorded = self._recorded_for(read_splits)
        hints = Hints(**self.data.get("hints", {}))
        splits = self.reread_data(lambda: read_splits(**recorded, reading=hints), Splits.fingerprint)
        name = "test" if "test" in splits.candles else "val"
        return name, splits
