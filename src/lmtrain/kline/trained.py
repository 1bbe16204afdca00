"""What a trained tokenizer and a trained predictor share: their window, and the way that they read candles."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lmtrain.core.settings import parameters
from lmtrain.core.stored import TrainedModel
from lmtrain.kline.candles import Hints
from lmtrain.kline.predictor import KlinePredictor
from lmtrain.kline.splits import Splits, read_splits
from lmtrain.kline.tokenizer import KlineTokenizer
from lmtrain.kline.windows import WindowSpec


class CandleModel(TrainedModel):
    file_options = tuple(parameters(Hints))
    network: KlineTokenizer | KlinePredictor

    def save_network(self, folder: Path) -> None:
        self.network.save_pretrained(folder)

    def network_config(self) -> dict[str, Any]:
        return asdict(self.network.config)

    def inherited_settings(self) -> dict[str, dict[str, Any]]:
        return {"model": self.network.config.sizes, "data": self._recorded_for(WindowSpec) | self._timezone()}

    @property
    def spec(self) -> WindowSpec:
        """The training window; upstream's usual one for a folder that does not say."""
        return WindowSpec(**self._recorded_for(WindowSpec))

    def _recorded_for(self, target: Callable[..., Any]) -> dict[str, Any]:
        """The part of the data's record that the target takes as arguments."""
        return {name: self.data[name] for name in parameters(target) if name in self.data}

    def _timezone(self) -> dict[str, str]:
        return {"timezone": zone} if (zone := self.data.get("hints", {}).get("timezone")) else {}

    def _hints(self, given: dict[str, str | None]) -> Hints:
        """The time zone belongs to the model. The other hints of training belong to its files."""
        return Hints(**self._timezone() | given)

    def _held_out(self) -> tuple[str, Splits]:
        """The name of the split to evaluate on, and the training data as it was split."""
        recorded, hints = self._recorded_for(read_splits), Hints(**self.data.get("hints", {}))
        splits = self.read_again(lambda: read_splits(**recorded, reading=hints), Splits.fingerprint)
        return "test" if "test" in splits.candles else "val", splits
