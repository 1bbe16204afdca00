"""What all trained models of candles share: their window, the way that they read candles, and `features`."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lmtrain.core.settings import parameters
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import refuses_unknown_options
from lmtrain.kline.calendar import usual_period
from lmtrain.kline.candles import Hints, Source, read
from lmtrain.kline.candles.hints import IF_PRESENT
from lmtrain.kline.candles.report import period_in_words
from lmtrain.kline.splits import Splits, read_splits
from lmtrain.kline.windows import WindowSpec, warn_of_tiny_prices

log = logging.getLogger(__name__)


class CandleModel(TrainedModel):
    """A trained model of candles."""

    @refuses_unknown_options
    def features(
        self,
        candles: Source,
        *,
        columns: str | None = None,
        date_order: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        symbol: str | None = None,
        timezone: str | None = None,
        adjust: bool | None = None,
    ) -> pd.DataFrame:
        """Describe each candle by numbers that come from it and earlier candles alone, for a model of your own.

        Args:
            candles: Any source that `read_candles` takes.
            columns, date_order, decimal, encoding, symbol, timezone, adjust: As in `read_candles`.

        Returns:
            A row for each candle, symbol by symbol and oldest first: its tokens or moves, and the hidden state.

        Example:
            >>> model.features("candles.csv").to_parquet("features.parquet")
        """
        table = self._read(candles, self._hints(locals()))
        parts = [pd.DataFrame(self.features_of(one), one.index) for _, one in table.groupby("symbol", sort=False)]
        return table[["symbol", "timestamps"]].join(pd.concat(parts))

    @abstractmethod
    def features_of(self, candles: pd.DataFrame) -> dict[str, np.ndarray]:
        """Return the columns of `features` for the candles of one symbol."""

    def check_candles(self, candles: pd.DataFrame) -> None:
        """Warn of candles that this kind of model cannot do justice to, or refuse them."""
        warn_of_tiny_prices(candles)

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

    def _hints(self, arguments: Mapping[str, Any]) -> Hints:
        """Pick the hints from a verb's arguments. Only the time zone and the adjusting default to those of training."""
        given = {name: arguments[name] for name in parameters(Hints) if arguments.get(name) is not None}
        adjust: dict[str, Any] = {"adjust": IF_PRESENT} if self.data.get("hints", {}).get("adjust") else {}
        return Hints(**self._timezone() | adjust | given)

    def _read(self, source: Source, hints: Hints) -> pd.DataFrame:
        candles = read(source, hints).log_and_get_candles().reset_index(drop=True)
        self.check_candles(candles)
        ours, theirs = self.data.get("period"), usual_period(candles)
        if ours and theirs and not 0.8 < theirs / ours < 1.25:
            log.warning(
                f"These candles are {period_in_words(theirs)} apart, and the model's were {period_in_words(ours)} "
                "apart. What it has learnt may not carry over."
            )
        return candles

    def _held_out(self) -> tuple[str, Splits]:
        """Return the name of the split to evaluate on, and the training data as it was split."""
        recorded, hints = self._recorded_for(read_splits), Hints(**self.data.get("hints", {}))
        splits = self.reread_data(lambda: read_splits(**recorded, reading=hints), Splits.fingerprint)
        return "test" if "test" in splits.candles else "val", splits
