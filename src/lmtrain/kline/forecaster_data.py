"""The LightningDataModule for the forecaster."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from lmtrain.core.data import Examples
from lmtrain.core.settings import Count, Natural, ShareBelowOne
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import UserError
from lmtrain.files.paths import absolute
from lmtrain.kline.candles import Hints
from lmtrain.kline.data import CandleData
from lmtrain.kline.forecaster_network import MoveWindows, Spans, check_prices, read_table
from lmtrain.kline.inputs import files
from lmtrain.kline.inputs.extra import ExtraInputs, describe_events
from lmtrain.kline.splits import longest_symbol, read_splits

_LEAST_CONTEXT = 8
_SCORED_WINDOWS = 1000
_SCORING_BATCH_SIZE = 32


class ForecasterData(CandleData):
    """Windows of moves, split by time. A held-out origin takes its history from the splits before it.

    Its arguments are the `data.` settings of docs/forecasts.md and docs/candles.md.
    """

    def __init__(
        self,
        path: str | None = None,
        val_path: str | None = None,
        test_path: str | None = None,
        lookback: Annotated[Count, Field(ge=4, le=8192)] = 1024,
        context: Annotated[Count, Field(ge=4, le=1024)] = 128,
        horizon: Annotated[Count, Field(le=1000)] = 10,
        val_ratio: ShareBelowOne = 0.15,
        test_ratio: ShareBelowOne = 0.15,
        val_start: str | None = None,
        test_start: str | None = None,
        batch_size: Count = 16,
        val_limit: Count = 128,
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
        drop_fillers: bool = False,
        events: str | None = None,
        covariates: list[str] | str | None = None,
        covariates_path: str | None = None,
    ) -> None:
        super().__init__(batch_size, _SCORING_BATCH_SIZE, val_limit, workers, seed)
        names = [covariates] if isinstance(covariates, str) else list(dict.fromkeys(covariates or ()))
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
            covariates=names or None,
        )
        if events or covariates_path:
            files.check_apart((events, covariates_path), (path, val_path, test_path))
        self.candles = read_splits(
            path, val_path, test_path, val_ratio, test_ratio, val_start, test_start, hints, drop_fillers
        )
        self._begin_record(self.candles, hints, path, val_path, test_path)
        self._record["drop_fillers"] = drop_fillers
        tables = self.candles.candles

        # A short file gets a shorter context, which leaves it some windows to learn from.
        fitting = max(_LEAST_CONTEXT, (longest_symbol(tables["train"]) - horizon) // 2)
        spans = Spans(lookback, min(context, lookback, fitting), horizon, self._record["period"])
        self._record |= {"lookback": lookback, "context": spans.context, "horizon": horizon}
        self.extra = self._read_extra(events, covariates_path, hints, spans)
        self.windows = {name: self._windows(name, spans) for name in tables}
        for name, windows in self.windows.items():
            length = spans.context + horizon
            self._describe_split(name, tables[name], len(windows), length, has_own_history=name == "train")

    @property
    def splits(self) -> Mapping[str, Examples]:
        return self.windows

    def record(self) -> dict[str, Any]:
        """It is asked for once `init_from` has had its chance to supply the events' factors."""
        if self.extra.events is not None and not self.extra.factors:
            times = self.candles.candles["train"]["timestamps"]
            raise UserError(
                f"No event falls on the training candles, from {times.min()} to {times.max()}, so there is nothing to "
                "learn from. List past events too."
            )
        return super().record()

    def describe(self) -> list[str]:
        learnt = self._record.get("learnt_events")
        return [*super().describe(), *(describe_events(learnt) if learnt else ())]

    def reuse_preprocessing(self, source: TrainedModel) -> None:
        """Keep the factors that the source has learnt from more events than this file holds."""
        super().reuse_preprocessing(source)
        own = self._record.get("learnt_events", {})
        theirs = source.data.get("learnt_events", {})
        kept = {name: event for name, event in theirs.items() if event["count"] > own.get(name, {"count": 0})["count"]}
        if kept and self.extra.events is not None:
            own |= kept
            self.extra = self.extra.with_factors(own)
            self.windows = {name: self._windows(name, windows.spans) for name, windows in self.windows.items()}

    def _read_extra(self, events: str | None, covariates_path: str | None, hints: Hints, spans: Spans) -> ExtraInputs:
        """Read the events and the covariates, learn the events' factors, and record both."""
        if not (events or covariates_path or hints.covariates):
            return ExtraInputs()
        candles = self.candles.whole()
        extra = ExtraInputs.read(candles, events, hints.covariates, covariates_path, hints, self.candles.zone)
        train = self.candles.candles["train"]
        series = read_table(train, spans, ExtraInputs())
        learnt = extra.learn(train, series.sizes_BT.double().numpy(), series.seasons_BU6.numpy())
        self._record |= files.recorded({"events": events, "covariates_path": covariates_path})
        self._record |= {"learnt_events": learnt, "covariates": list(extra.covariates)}
        counts = {name: min(extra.count_values(name, candles).values()) for name in extra.covariates}
        self._record["covariate_values"] = counts
        return extra.with_factors(learnt)

    def _windows(self, name: str, spans: Spans) -> MoveWindows:
        period = self.candles.with_history(name)
        check_prices(period.candles)
        windows = None
        if longest_symbol(period.candles[~period.is_history]) > spans.horizon:
            windows = MoveWindows.over(period, spans, self.extra, most=None if name == "train" else _SCORED_WINDOWS)
        if not windows:
            need = f"an origin needs {spans.context} of history and {spans.horizon} after it"
            raise self.candles.too_short_error(name, need, "lower data.horizon")
        if not windows.is_origin_N[windows.ends - spans.horizon].any():
            raise UserError(
                f"The prices of the {name} split never move, so there is nothing to forecast. Check the file."
            )
        return windows
