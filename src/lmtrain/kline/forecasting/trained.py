"""The methods of any trained model that forecasts candles: `forecast`, `predict`, `evaluate`, `update`, `backtest`.

Each checks its options, reads the candles and calls the other modules of this package, which know no model.
"""

import copy
import logging
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Self, Unpack

import numpy as np
import pandas as pd
from pydantic import Field

from lmtrain.core.settings import Count, Natural, build, checked, parameters
from lmtrain.core.stored import check_export_folder
from lmtrain.errors import UserError, refuses_unknown_options
from lmtrain.files.output import check_picture_name, write_picture, write_table
from lmtrain.files.paths import StrPath, user_path
from lmtrain.kline.calendar import usual_period, zone_of
from lmtrain.kline.candles import Hints, Source
from lmtrain.kline.fillers import drop_fillers, without_halts
from lmtrain.kline.forecasting import evaluation, portfolio, scores, update, value_at_risk, walk
from lmtrain.kline.forecasting.backtest import Backtest, Strategy, forecast_returns, run_backtest
from lmtrain.kline.forecasting.futures import Forecaster, NextTimes, PathOptions, Sampling, SamplingOptions
from lmtrain.kline.forecasting.given_times import Times, given_times, next_sessions, read_times
from lmtrain.kline.forecasting.portfolio import Weights, read_weights
from lmtrain.kline.forecasting.rivals import RIVALS
from lmtrain.kline.forecasting.tables import Forecast, Quantiles, last_candles, read_levels
from lmtrain.kline.forecasting.times import name_exchanges, next_times
from lmtrain.kline.forecasting.update import UpdateWindows
from lmtrain.kline.inputs import files
from lmtrain.kline.inputs.extra import ExtraInputs
from lmtrain.kline.splits import Period, Splits
from lmtrain.kline.trained import CandleModel, ReadingOptions

log = logging.getLogger(__name__)

MAX_HORIZON = 1000

_with_upstream_names = partial(refuses_unknown_options, aliases={"T": "temperature", "sample_count": "paths"})


class InputOptions(ReadingOptions, total=False):
    """The keywords that say what a model reads, which are those of `update`."""

    events: Source | None
    covariates_path: Source | None


class ForecastOptions(SamplingOptions, InputOptions):
    """The keywords that `forecast`, `predict` and `evaluate` share."""


class BacktestOptions(PathOptions, InputOptions):
    """Those of them that `backtest` takes."""


def _ranges(horizon: Annotated[Count, Field(le=MAX_HORIZON)], stride: Count | None, seed: Natural) -> None:
    """The ranges of the methods' own options, for `checked`."""


class ForecastModel(CandleModel):
    """A model of future candles. A subclass writes the abstract methods, and gets the methods."""

    most_origins = 512  # of a walk forward, unless a stride is given
    extra = ExtraInputs()  # each method reads them beside its candles, into a copy of the model

    @abstractmethod
    def forecaster(self, sampling: Sampling = Sampling()) -> Forecaster:  # noqa: B008 (it is frozen)
        """Return this model under these options, with the `calibration` of its data record if there is one."""

    @abstractmethod
    def fit_calibration(self, splits: Splits, most_origins: int, after_batch: Callable[[], None]) -> dict[str, Any]:
        """Return a new `calibration` for the data record. It must not look at the test split."""

    @abstractmethod
    def refit_calibration(self, period: Period, weight: float) -> dict[str, Any]:
        """Return the calibration, moved by `weight` towards the spread of candles that the model has just learnt."""

    @abstractmethod
    def update_windows(self, candles: pd.DataFrame) -> UpdateWindows:
        """Return the training windows of a table, for an update."""

    @abstractmethod
    def calibration_origins(self, period: Period) -> np.ndarray:
        """Return the period's origins that a calibration can use."""

    @property
    def calibrated_steps(self) -> int:
        """The outcomes that each of those origins needs."""
        return self.spec.horizon

    def with_inputs(self, extra: ExtraInputs) -> Self:
        model = copy.copy(self)
        model.extra = extra
        return model

    def without(self, kind: str) -> Self:
        """Return this model without its `events` or its `covariates`, and with the calibration that it has for that."""
        model = self.with_inputs(self.extra.without(kind))
        calibration = self.data.get("calibration") or {}
        model.data = self.data | {"calibration": calibration.get("without", {}).get(kind, calibration)}
        return model

    @_with_upstream_names
    def forecast(
        self,
        candles: Source,
        horizon: int | None = None,
        times: Times | None = None,
        *,
        quantiles: Quantiles | None = None,
        weights: Weights | None = None,
        calendar: str | None = None,
        **options: Unpack[ForecastOptions],
    ) -> pd.DataFrame:
        """Forecast the candles that follow each symbol's history.

        Args:
            candles: The history, as any source that `read_candles` takes.
            horizon: The number of candles to forecast, up to 1,000. By default, as in training.
            times: The future times, as a list or a file. By default they follow the history's own calendar.
            quantiles: Further quantiles of close, such as `[0.01, 0.99]` for `close_q01`, `close_es01` and `close_q99`.
            weights: A portfolio, as a file or a mapping from symbol to share. Its risk is then returned instead.
            calendar: An exchange's code, such as `XNYS`, whose sessions give the future times.
            paths: The paths to sample: 100 by default, and up to 2,000. Upstream's `sample_count` is another name.
            seed: The seed of the paths, 0 by default. A forecast depends on it and on its own history alone.
            temperature: 1 by default. Less narrows the forecast, and 0 takes the likeliest. Upstream calls it `T`.
            top_k: Sample from this many of the likeliest tokens, or the forecaster's percentiles. 0 is no limit.
            top_p: Sample from the likeliest tokens that hold this much probability; 1 by default.
            lookback: The candles of history to use. By default, as in training.
            context: The most candles that the network reads at once. By default, as in training.
            unrotated: Sample fine tokens as upstream Kronos does, without the rotation that they were trained with.
            events: A file or a table of `time`, `event` and `symbol`, with the coming ones. By default, training's.
            covariates_path: A file or a table with the model's covariates. By default, training's.
            columns, date_order, decimal, encoding, symbol, timezone, adjust, splits: As in `read_candles`.

        Returns:
            A row for each symbol and step, with the median candle, `close_q05` to `close_q95`, `volatility` and more.

        Example:
            >>> model.forecast("candles.csv", horizon=10)
        """
        result = self.predict(
            candles, horizon, times, quantiles=quantiles, weights=weights, calendar=calendar, **options
        )
        return result.table if weights is None else result.portfolio

    @_with_upstream_names
    def predict(
        self,
        candles: Source,
        horizon: int | None = None,
        times: Times | None = None,
        *,
        quantiles: Quantiles | None = None,
        weights: Weights | None = None,
        calendar: str | None = None,
        **options: Unpack[ForecastOptions],
    ) -> Forecast:
        """Forecast as `forecast` does, and keep the paths.

        Args:
            candles, horizon, times, quantiles, weights, calendar: What to forecast, as in `forecast`.
            paths, seed, temperature, top_k, top_p, lookback, context, unrotated: How to sample, as in `forecast`.
            events, covariates_path: As in `forecast`.
            columns, date_order, decimal, encoding, symbol, timezone, adjust, splits: As in `read_candles`.

        Returns:
            An object with the `table` of `forecast`, a table of all `paths`, the `portfolio`'s risk and a `figure()`.

        Example:
            >>> model.predict("candles.csv", horizon=10, paths=500).figure().savefig("forecast.png")
        """
        steps = self._steps(horizon)
        sampling = self._sampling(options)
        levels = read_levels(quantiles)
        if times is not None and calendar:
            raise UserError("The times and the calendar both say when the future candles are. Give one of them.")
        table = without_halts(self._candles(candles, options))
        model = self._told(table, options)
        forecaster = model.forecaster(sampling)

        times_after: NextTimes = next_times
        if calendar:
            times_after = partial(next_sessions, calendar)
        elif times is not None:
            given = read_times(times, table["timestamps"].max())
            if horizon and horizon > len(given):
                raise UserError(f"The horizon is {horizon}, and {len(given)} times are given. Give one for each step.")
            steps = self._steps(horizon or len(given))
            times_after = partial(given_times, given)
        else:
            name_exchanges(table)

        origins = last_candles(table, forecaster.least_history)
        shares = None if weights is None else read_weights(weights, table["symbol"].iloc[origins])
        batches = list(forecaster.forecast(table, origins, steps, times_after))
        ends = {row: times[-1] for batch in batches for row, times in zip(batch.origins, batch.times, strict=True)}
        model.extra.warn_if_past_events({table["symbol"].iloc[row]: end for row, end in ends.items()})
        held = portfolio.forecast_held(model.forecaster, sampling, table, origins, steps, times_after, shares)
        return Forecast(table, batches, sampling, levels, shares, held)

    @_with_upstream_names
    def evaluate(
        self,
        source: Source | None = None,
        horizon: int | None = None,
        stride: int | None = None,
        output: StrPath | None = None,
        *,
        quantiles: Quantiles | None = None,
        weights: Weights | None = None,
        plot: StrPath | None = None,
        **options: Unpack[ForecastOptions],
    ) -> dict[str, Any]:
        """Walk forward over candles that training has not seen, beside a random walk, GARCH and seasonal HAR.

        Args:
            source: Any that `read_candles` takes. By default, the test split of training.
            horizon: The number of candles in each forecast. By default, as in training.
            stride: The candles between origins. By default, enough for 2,048 origins, or 512 of a predictor.
            output: A CSV file to write each origin's forecast and outcome to.
            quantiles: Further quantiles for that file, with the expected shortfall at each lower one.
            weights: A portfolio, as in `forecast`, whose value at risk is tested too.
            plot: An image to draw the value at risk and its breaches into, with the coverage and the volatility.
            paths, seed, temperature, top_k, top_p, lookback, context, unrotated: How to sample, as in `forecast`.
            events, covariates_path: As in `forecast`.
            columns, date_order, decimal, encoding, symbol, timezone, adjust, splits: As in `read_candles`.

        Returns:
            `direction_verdict`, `risk_verdict`, the scores with their 95% intervals, `value_at_risk` and more.

        Example:
            >>> print(model.describe(model.evaluate(horizon=10)))
        """
        steps = self._steps(horizon)
        sampling = self._sampling(options)
        stride = checked(_ranges, {"stride": stride})["stride"]
        levels = read_levels(quantiles)
        picture = check_picture_name(user_path(plot)) if plot else None
        model, period = self._period(source, options)
        shares = None if weights is None else read_weights(weights, period.candles["symbol"].unique())
        found = evaluation.evaluate(model, sampling, period, steps, stride, levels, shares)
        if output:
            write_table(found.rows, user_path(output))
        if picture:
            from lmtrain.kline.forecasting import pictures  # matplotlib is slow to import

            write_picture(picture, pictures.risk(found.walk, found.tail))
        return found.metrics

    @refuses_unknown_options
    def update(
        self,
        candles: Source,
        output: StrPath | None = None,
        *,
        seed: int = 0,
        **options: Unpack[InputOptions],
    ) -> Self:
        """Learn from the candles that this model has not trained on, and calibrate again. This model stays as it is.

        Args:
            candles: The newest candles, best with all of their history, as any source that `read_candles` takes.
            output: A new folder to export the updated model to.
            seed: The seed of the batches.
            events, covariates_path: As in `forecast`.
            columns, date_order, decimal, encoding, symbol, timezone, adjust, splits: As in `read_candles`.

        Returns:
            The updated model. Its `outcome["update"]` has the scores `before` and `after`.

        Example:
            >>> model = model.update("newer.csv", "models/june")
        """
        seed = checked(_ranges, {"seed": seed})["seed"]
        if output:
            check_export_folder(user_path(output), remedy="Name a new folder.")
        table = self._candles(candles, options)
        told = self._told(table, options)
        model, report = update.updated(told, table, seed)
        model.outcome = {"update": report | update.rehearse(told, table, self._steps(None), seed)}
        model.data |= files.recorded(options)  # the updated model looks for the newer files
        if output:
            model.export(output)
        return model

    @refuses_unknown_options
    def backtest(
        self,
        source: Source | None = None,
        top: int = 1,
        cost_bps: float = 0.0,
        *,
        short: bool = False,
        horizon: int | None = None,
        refit_every: int | None = None,
        **options: Unpack[BacktestOptions],
    ) -> Backtest:
        """Hold the symbols with the best forecasts, over candles that training has not seen. It promises no profit.

        Args:
            source: Any that `read_candles` takes. By default, the test split of training.
            top: The number of symbols to hold, in equal parts. They are traded at the open after each forecast.
            cost_bps: The cost of a trade, in basis points of its value.
            short: Whether to sell short as many of the worst too.
            horizon: The candles that are forecast, and held until the next trade. By default, as in training.
            refit_every: Update the model with all that has come, whenever this many more candles have.
            paths, seed: How to sample, as in `forecast`.
            events, covariates_path: As in `forecast`.
            columns, date_order, decimal, encoding, symbol, timezone, adjust, splits: As in `read_candles`.

        Returns:
            An object with the `metrics` beside those of equal weights, `positions`, `equity`, `summary` and `figure()`.

        Example:
            >>> model.backtest("candles.csv", top=2, cost_bps=5).metrics["sharpe"]
        """
        steps = self._steps(horizon)
        sampling = self._sampling(options)
        strategy = build(Strategy, {"top": top, "cost_bps": cost_bps, "short": short, "refit_every": refit_every})
        told, period = self._period(source, options)
        forecaster = told.forecaster(sampling)
        candles = period.candles
        times = period.candles["timestamps"]
        origins = walk.unseen_origins(period, self.data, forecaster.scored_history, 0)  # a last candle counts too
        origins = walk.after_all_seen(period, self.data, origins)
        origins, _ = walk.thin_by_date(candles, origins, steps, len(origins))

        updates_due = np.zeros(len(origins), int)  # by the time of each origin
        if strategy.refit_every:
            updates_due = walk.number_dates(candles, origins) * steps // strategy.refit_every
        model = told
        signals = []
        for count in np.unique(updates_due):
            rows = origins[updates_due == count]
            if count > 0:
                known = candles[times <= times.iloc[rows].min()].reset_index(drop=True)
                with suppress(UserError):  # too few candles have come to learn from
                    model, _ = update.updated(model, known, sampling.seed)
            signals.append(forecast_returns(model.forecaster(sampling), candles, rows, steps))
        return run_backtest(candles, pd.concat(signals), strategy, steps, forecaster.has_signal(steps))

    def describe(self, metrics: dict[str, Any]) -> str:
        tests = metrics.get("value_at_risk")
        return "\n".join([scores.describe_verdict(metrics), *(value_at_risk.describe(tests) if tests else ())])

    def walk_forward(
        self,
        forecaster: Forecaster,
        period: Period,
        steps: int | None = None,
        stride: int | None = None,
        most_origins: int | None = None,
        rivals: Collection[str] = RIVALS,
        levels: Mapping[str, float] = {},
    ) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Return the forecasts from the period's unseen origins beside what came, and their scores and verdicts."""
        steps = self._steps(steps)
        candles = period.candles
        history = forecaster.scored_history
        unseen = walk.unseen_origins(period, self.data, history, steps)
        origins, stride = walk.thin_by_date(candles, unseen, stride, most_origins or self.most_origins)
        table = walk.walk_forward(forecaster, candles, origins, steps, rivals, levels)
        metrics = scores.score_forecasts(table, stride, usual_period(candles))
        metrics = scores.with_verdicts(metrics) | {"split": period.name}
        return table, metrics

    def _candles(self, source: Source, options: Mapping[str, Any]) -> pd.DataFrame:
        hints = replace(self._hints(options), covariates=self.data.get("covariates"))
        return drop_fillers(self._read(source, hints))

    def _told(self, candles: pd.DataFrame, options: Mapping[str, Any], zone: str | None = None) -> Self:
        """Return this model with the events and covariates that go with the candles: those given, or training's."""
        hints = self._hints(options)
        return self.with_inputs(files.read_again(self.data, options, candles, hints, zone or zone_of(candles)))

    def _period(self, source: Source | None, options: Mapping[str, Any]) -> tuple[Self, Period]:
        """Return the candles to score, and this model with the events and covariates that go with them."""
        if source is not None:
            candles = self._candles(source, options)
            return self._told(candles, options), Period.alone("file", candles)
        self._hints(options)  # to refuse a wrong one
        ignored = [name for name in parameters(Hints) if name in options]
        if ignored:
            log.warning(f"Without a file the data is read as in training, whatever {' and '.join(ignored)} may say.")
        split, splits = self._held_out()
        period = splits.with_history(split)
        return self._told(period.candles, options, splits.zone), period

    def _steps(self, horizon: int | None) -> int:
        if horizon is None:
            horizon = max(1, self.spec.horizon)
        return checked(_ranges, {"horizon": horizon})["horizon"]

    def _sampling(self, options: Mapping[str, Any]) -> Sampling:
        sampling = build(Sampling, options)
        if not self.data.get("calibration"):
            log.warning("This model's bands are not calibrated. Check their coverage with evaluate.")
        elif replace(sampling, paths=Sampling.paths, seed=Sampling.seed) != Sampling():
            log.warning("The bands were calibrated with the default sampling options, and may not hold with these.")
        return sampling
