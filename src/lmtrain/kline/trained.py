"""What all trained models of candles share: their window, and the way that they read candles."""

from collections.abc import Callable, Mapping
from typing import Any

from lmtrain.core.settings import parameters
from lmtrain.core.stored import TrainedModel
from lmtrain.kline.candles import Hints
from lmtrain.kline.splits import Splits, read_splits
from lmtrain.kline.windows import WindowSpec


class CandleModel(TrainedModel):
    """A trained model of candles."""

    def inherited_settings(self) -> dict[str, dict[str, Any]]:
        return {"model": self.network.config.sizes, "data": self._recorded_for(WindowSpec) | self._timezone()}

    @property
    def spec(self) -> WindowSpec:
        """The training window; upstream's usual one for a folder that does not say."""
        return WindowSpec(**self._recorded_for(WindowSpec))

    def _recorded_for(self, target: Callable[..., Any]) -> dict[str, Any]:
        """Return the part of the data's record that the target takes as arguments."""
        return {name: self.data[name] for name in parameters(target) if name in self.data}

    def _timezone(self) -> dict[str, str]:
        return {"timezone": zone} if (zone := self.data.get("hints", {}).get("timezone")) else {}

    def _hints(self, arguments: Mapping[str, Any]) -> Hints:
        """Pick the hints from a verb's arguments. Only the time zone defaults to that of training."""
        given = {name: arguments[name] for name in parameters(Hints) if arguments[name] is not None}
        return Hints(**self._timezone() | given)

    def _held_out(self) -> tuple[str, Splits]:
        """Return the name of the split to evaluate on, and the training data as it was split."""
        recorded, hints = self._recorded_for(read_splits), Hints(**self.data.get("hints", {}))
        splits = self.reread_data(lambda: read_splits(**recorded, reading=hints), Splits.fingerprint)
        return "test" if "test" in splits.candles else "val", splits
