"""The LightningDataModules for candles: what all share, and those of the Kronos models."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from lmtrain.core.batches import evenly_spaced
from lmtrain.core.data import Examples, TaskData
from lmtrain.core.settings import Count, Natural, Positive, ShareBelowOne, Values, build
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import first_few
from lmtrain.files.paths import absolute, cache_folder
from lmtrain.files.writing import atomic_write
from lmtrain.kline import calendar, leakage
from lmtrain.kline.candles import CHANNELS, Hints, Source, read
from lmtrain.kline.candles.names import COVARIATE
from lmtrain.kline.candles.sources import SAMPLE_CREDIT, sample_path
from lmtrain.kline.splits import Splits, read_splits, short_symbols
from lmtrain.kline.trained import CandleModel
from lmtrain.kline.windows import DatedWindows, WindowSpec

_CHECKED_FOR_CLIPPING = 1000  # training windows


def candle_defaults(values: Values, source: CandleModel | None) -> dict[str, Any]:
    """A run takes its window and its time zone from the model that it builds on."""
    if source is None:
        return {}
    return {f"data.{name}": value for name, value in source.data_settings().items()}


class CandleData(TaskData):
    """Candles, split by time. It reads its files when it is built, so a bad one is refused at once."""

    unit = "windows"
    path_settings = (*TaskData.path_settings, "splits")

    @classmethod
    def keep_table(cls, table: Source, settings: Values) -> dict[str, Any]:
        """Write the clean candles to the cache, named by their content, as a run needs a file to resume from."""
        names = settings.get("covariates")
        hints = build(Hints, {**settings, "covariates": [names] if isinstance(names, str) else names})
        candles = read(table, hints).log_and_get_candles()
        candles = candles.rename(columns=lambda name: name.removeprefix(COVARIATE))
        content = candles.loc[:, ~candles.columns.duplicated()].to_parquet(index=False)
        path = cache_folder() / "tables" / f"{hashlib.sha256(content).hexdigest()[:20]}.parquet"
        with atomic_write(path) as file:
            file.write(content)
        return {"path": str(path), "columns": None}

    def record(self) -> dict[str, Any]:
        return self._record

    def reuse_preprocessing(self, source: TrainedModel) -> None:
        self._warn_of_overlap(leakage.trained_periods(source.data))
        self._record |= leakage.merge_seen(self._record, source.data)

    def describe(self) -> list[str]:
        return self._description

    def _begin_record(
        self, splits: Splits, hints: Hints, path: str | None, val_path: str | None, test_path: str | None
    ) -> None:
        """Begin the record and the description, from the splits that a subclass has read from these files."""
        self.source_arguments = [sample_path() if path is None else path, *hints.as_flags()]  # of a command
        self.held_out = {name: candles for name, candles in splits.candles.items() if name != "train"}
        self._record: dict[str, Any] = {
            **splits.cuts,
            "path": absolute(path),
            "val_path": absolute(val_path),
            "test_path": absolute(test_path),
            "hints": asdict(hints),  # to read these files again
            "timezone": hints.timezone,  # to read other candles
            "adjust": hints.adjust or not hints.repair,  # likewise; they are always repaired
            "trained_on": [leakage.period_of(splits.candles["train"])],
            "validated_on": leakage.period_of(splits.candles["val"]),
            "marks": leakage.fingerprint_series(splits.candles[name] for name in ("train", "val")),
            "period": calendar.usual_period(splits.candles["train"]),
            "fingerprint": splits.fingerprint(),
        }
        self._warn_of_overlap(self._record["trained_on"])
        self._description = [f"Data: {SAMPLE_CREDIT if path is None else path}"]

    def _describe_split(
        self, name: str, candles: pd.DataFrame, windows: int, length: int, has_own_history: bool = True
    ) -> None:
        """`has_own_history` says that a window takes no candle from an earlier split."""
        times = candles["timestamps"]
        self._description.append(
            f"  {name:5} {len(candles):9,} candles, {windows:9,} windows of {length}, {times.min()} to {times.max()}"
        )
        short = [f"{symbol} ({count})" for symbol, count in short_symbols(candles, length).items()]
        if short and has_own_history:
            self._description.append(f"        too short for a window, so left out: {first_few(short, 8)}")

    def _warn_of_overlap(self, periods: list[list[str]]) -> None:
        for name, candles in self.held_out.items():
            leakage.warn_of_overlap(f"the {name}", candles["timestamps"], periods)


class KlineData(CandleData):
    """Windows of candles, each scaled as Kronos does.

    Its arguments are the `data.` settings of docs/kronos.md and docs/candles.md.
    """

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
        adjust: bool = False,
        splits: str | None = None,
        repair: bool = False,
        longest_lookback: Count | None = None,
        drop_fillers: bool = False,
    ) -> None:
        self.spec = WindowSpec(lookback, horizon, clip)
        super().__init__(batch_size, self.spec.inference_batch_size, val_limit, workers, seed)
        hints = Hints(
            columns=columns,
            date_order=date_order,
            decimal=decimal,
            encoding=encoding,
            symbol=symbol,
            timezone=timezone,
            adjust=adjust,
            splits=splits and absolute(splits),
            repair=repair,
        )
        by_time = read_splits(
            path, val_path, test_path, val_ratio, test_ratio, val_start, test_start, hints, drop_fillers
        )
        self._begin_record(by_time, hints, path, val_path, test_path)
        self._record["drop_fillers"] = drop_fillers
        self.windows = {name: by_time.windows(name, self.spec) for name in by_time.candles}
        self._labels = {name: candles[["symbol", "timestamps"]].copy() for name, candles in by_time.candles.items()}
        self._record = asdict(self.spec) | self._record
        self.windows["train"] = replace(self.windows["train"], longest_lookback=longest_lookback or 0)
        for name, candles in by_time.candles.items():
            self._describe_split(name, candles, len(self.windows[name]), self.spec.length)

    @property
    def splits(self) -> Mapping[str, Examples]:
        return self.windows

    @property
    def candles(self) -> Splits:
        """The splits as tables, put together again because the windows hold the only copy of the training prices."""
        train = self._labels["train"].assign(**dict(zip(CHANNELS, self.windows["train"].values_NC.T, strict=True)))
        return Splits({"train": train, **self.held_out}, {})

    def describe(self) -> list[str]:
        train = self.windows["train"]
        clipped = (train[evenly_spaced(len(train), _CHECKED_FOR_CLIPPING)].abs() >= self.spec.clip).float().mean()
        return [*self._description, f"  {clipped:.2%} of scaled training values are clipped at ±{self.spec.clip:g}"]


class DatedKlineData(KlineData):
    """The same windows, each with the calendar of its candles."""

    @cached_property
    def splits(self) -> Mapping[str, Examples]:
        return {
            name: DatedWindows.of(windows, self._labels[name]["timestamps"]) for name, windows in self.windows.items()
        }
