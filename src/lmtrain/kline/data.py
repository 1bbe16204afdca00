"""The LightningDataModule for candles."""

from dataclasses import asdict
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from lmtrain.core.batches import scoring_batches
from lmtrain.core.data import TaskData
from lmtrain.core.files import absolute
from lmtrain.core.settings import Count, Natural, Positive, ShareBelowOne
from lmtrain.core.stored import TrainedModel
from lmtrain.kline.candles import Hints
from lmtrain.kline.splits import SAMPLE_CREDIT, read_splits, sample_path, short_symbols, warn_of_overlap
from lmtrain.kline.windows import Windows, WindowSpec, warn_of_tiny_prices


class KlineData(TaskData):
    """Reads its files when it is built, so that a bad one is refused before anything else happens."""

    unit = "windows"

    def __init__(
        self,
        path: str | None = None,
        val_path: str | None = None,
        test_path: str | None = None,
        lookback: Annotated[int, Field(ge=2)] = 90,
        horizon: Natural = 10,
        clip: Positive = 5.0,
        val_ratio: ShareBelowOne = 0.15,
        test_ratio: ShareBelowOne = 0.15,
        val_start: str | None = None,
        test_start: str | None = None,
        batch_size: Count = 8,
        val_limit: Count = 512,
        workers: Natural = 0,
        seed: int = 0,
        columns: str | None = None,
        date_order: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        symbol: str | None = None,
        timezone: str | None = None,
    ) -> None:
        self.source = sample_path() if path is None else path
        self.spec = WindowSpec(lookback, horizon, clip)
        super().__init__(batch_size, self.spec.inference_batch_size, val_limit, workers, seed)
        hints = Hints(columns, date_order, decimal, encoding, symbol, timezone)
        splits = read_splits(path, val_path, test_path, val_ratio, test_ratio, val_start, test_start, hints)
        self._windows = {name: splits.windows(name, self.spec) for name in splits.candles}
        self._times = {name: candles["timestamps"] for name, candles in splits.candles.items()}
        paths = {"path": path, "val_path": val_path, "test_path": test_path}
        self._record = {
            **asdict(self.spec),
            **splits.cuts,
            **{name: absolute(path) for name, path in paths.items()},
            "hints": asdict(hints),
            "trained_on": [[str(self._times["train"].min()), str(self._times["train"].max())]],
            "fingerprint": splits.fingerprint(),
        }
        warn_of_tiny_prices(splits.candles["train"])
        self._warn_of_overlap(self._record["trained_on"])
        self._description = [f"Data: {SAMPLE_CREDIT if path is None else path}"]
        for name, candles in splits.candles.items():
            self._description += _describe_split(name, candles, self._windows[name])

    @property
    def splits(self) -> dict[str, Windows]:
        return self._windows

    def record(self) -> dict[str, Any]:
        return self._record

    def follow(self, source: TrainedModel) -> None:
        periods = source.data.get("trained_on", [])
        self._warn_of_overlap(periods)
        self._record["trained_on"] += periods

    def describe(self) -> list[str]:
        train = self._windows["train"]
        (sample,) = scoring_batches(len(train), batch_size=1000, limit=1000)
        clipped = (train[sample].abs() >= self.spec.clip).float().mean()
        return [*self._description, f"  {clipped:.2%} of scaled training values are clipped at ±{self.spec.clip:g}"]

    def _warn_of_overlap(self, periods: list[list[str]]) -> None:
        for name, times in self._times.items():
            if name != "train":
                warn_of_overlap(f"the {name}", times, periods)


def _describe_split(name: str, candles: pd.DataFrame, windows: Windows) -> list[str]:
    times = candles["timestamps"]
    lines = [
        f"  {name:5} {len(candles):9,} candles, {len(windows):9,} windows of {windows.spec.length}, "
        f"{times.min()} to {times.max()}"
    ]
    if short := [f"{symbol} ({count})" for symbol, count in short_symbols(candles, windows.spec).items()]:
        more = f" and {len(short) - 8:,} more" if len(short) > 8 else ""
        lines.append(f"        too short for a window, so left out: {', '.join(short[:8])}{more}")
    return lines
