"""The LightningDataModule for candles."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from lmtrain.core.batches import evenly_spaced
from lmtrain.core.data import Examples, TaskData
from lmtrain.core.settings import Count, Natural, Positive, ShareBelowOne
from lmtrain.core.stored import TrainedModel
from lmtrain.files.paths import absolute
from lmtrain.kline import calendar, leakage
from lmtrain.kline.candles import Hints
from lmtrain.kline.candles.sample import SAMPLE_CREDIT, sample_path
from lmtrain.kline.splits import read_splits, short_symbols
from lmtrain.kline.windows import Windows, WindowSpec, warn_of_tiny_prices


class KlineData(TaskData):
    """Windows of candles, split by time. It reads its files when it is built, so a bad one is refused at once.

    Its arguments are the `data.` settings of docs/kline-tokenizer.md and docs/candles.md.
    """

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
        self.windows = {name: splits.windows(name, self.spec) for name in splits.candles}
        self._times = {name: candles["timestamps"] for name, candles in splits.candles.items()}
        self.held_out = {name: candles for name, candles in splits.candles.items() if name != "train"}
        paths = {"path": path, "val_path": val_path, "test_path": test_path}
        self._record = {
            **asdict(self.spec),
            **splits.cuts,
            **{name: absolute(path) for name, path in paths.items()},
            "hints": asdict(hints),
            "trained_on": [leakage.period_of(splits.candles["train"])],
            "validated_on": leakage.period_of(splits.candles["val"]),
            "marks": leakage.fingerprint_series(splits.candles[name] for name in ("train", "val")),
            "period": calendar.usual_period(splits.candles["train"]),
            "fingerprint": splits.fingerprint(),
        }
        warn_of_tiny_prices(splits.candles["train"])
        self._warn_of_overlap(self._record["trained_on"])
        self._description = [f"Data: {SAMPLE_CREDIT if path is None else path}"]
        for name, candles in splits.candles.items():
            self._description += _describe_split(name, candles, self.windows[name])

    @property
    def splits(self) -> Mapping[str, Examples]:
        return self.windows

    def record(self) -> dict[str, Any]:
        return self._record

    def reuse_preprocessing(self, source: TrainedModel) -> None:
        self._warn_of_overlap(source.data.get("trained_on", []))
        self._record |= leakage.merge_seen(self._record, source.data)

    def describe(self) -> list[str]:
        train = self.windows["train"]
        clipped = (train[evenly_spaced(len(train), 1000)].abs() >= self.spec.clip).float().mean()
        return [*self._description, f"  {clipped:.2%} of scaled training values are clipped at ±{self.spec.clip:g}"]

    def _warn_of_overlap(self, periods: list[list[str]]) -> None:
        for name, candles in self.held_out.items():
            leakage.warn_of_overlap(f"the {name}", candles["timestamps"], periods)


@dataclass(frozen=True)
class DatedWindows:
    windows: Windows
    calendar_N5: np.ndarray

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        return self.windows[indices], torch.from_numpy(self.calendar_N5[self.windows.rows(indices)])


class DatedKlineData(KlineData):
    """The same windows, each with the calendar of its candles."""

    @cached_property
    def splits(self) -> Mapping[str, Examples]:
        calendars = {name: calendar.fields(calendar.on_the_clock(times)) for name, times in self._times.items()}
        return {name: DatedWindows(windows, calendars[name]) for name, windows in self.windows.items()}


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
