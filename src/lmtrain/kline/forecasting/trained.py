"""The verbs of any model that forecasts candles."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import Field

from lmtrain.core.settings import Count, Natural, build, checked, parameters
from lmtrain.core.stored import check_export_folder
from lmtrain.errors import UserError, refuses_unknown_options
from lmtrain.files.output import check_picture_name, write_picture, write_table
from lmtrain.files.paths import StrPath, user_path
from lmtrain.kline.calendar import usual_period
from lmtrain.kline.candles import Hints, Source
from lmtrain.kline.forecasting import origins as choosing
from lmtrain.kline.forecasting import portfolio, scores, updating, verdict, walk
from lmtrain.kline.forecasting.backtest import Backtest, Strategy, forecast_returns, run_backtest
from lmtrain.kline.forecasting.forecaster import Forecaster, NextTimes, Sampling
from lmtrain.kline.forecasting.learning import Lessons
from lmtrain.kline.forecasting.moves import warn_of_faults
from lmtrain.kline.forecasting.rivals import RIVALS
from lmtrain.kline.forecasting.sessions import next_sessions
from lmtrain.kline.forecasting.tables import Forecast, Quantiles, find_stale, read_levels
from lmtrain.kline.forecasting.times import Times, next_times, read_times
from lmtrain.kline.forecasting.weights import Weights, read_weights
from lmtrain.kline.splits import Period, Splits
from lmtrain.kline.trained import CandleModel

log = logging.getLogger(__name__)

MAX_HORIZON = 1000
# In a data record. Without it, a run keeps the origins that gave its scores: by row, and with no borrowed history.


_with_upstream_names = partial(refuses_unknown_options, aliases={"T": "temperature", "sample_count": "paths"})


def _ranges(horizon: Annotated[Count, Field(le=MAX_HORIZON)], stride: Count | None, seed: Natural) -> None:
    """The ranges of the verbs' own options, for `checked`."""


class ForecastModel(CandleModel):
    """A model of future candles. A subclass writes the abstract methods, and gets the verbs."""

    most_origins = 512  # of a walk forward, unless a stride is given
    fault_handling = "It can throw this model's forecast far off."  # what a bad tick or a split does to it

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
    def lessons(self, candles: pd.DataFrame) -> Lessons:
        """Return the training windows of a table, for an update."""

    @abstractmethod
    def calibration_origins(self, period: Period) -> np.ndarray:
        """Return the period's origins that a calibration can use."""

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
        paths: int = 100,
        seed: int = 0,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        lookback: int | None = None,
        context: int | None = None,
        unrotated: bool = False,
        columns: str | None = None,
        date_order: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        symbol: str | None = None,
        timezone: str | None = None,
        adjust: bool | None = None,
    ) -> pd.DataFrame:
        """Forecast the candles that follow each symbol's history.

        Args:
            candles: The history, as any source that `read_candles` takes.
            horizon: The number of candles to forecast, up to 1,000. By default, as in training.
            times: The future times, as a list or a file. By default they follow the history's own calendar.
            quantiles: Further quantiles of close, such as `[0.01, 0.99]` for `close_q01` and `close_q99`.
            weights: A portfolio, as a file or a mapping from symbol to share. Its risk is then returned instead.
            calendar: An exchange's code, such as `XNYS`, whose sessions give the future times.
            paths: The number of paths to sample, up to 2,000. Upstream's `sample_count` is another name for it.
            seed: The seed of the paths. A forecast depends on it and on its own history alone.
            temperature: Below 1 narrows the forecast, and 0 takes the likeliest. Upstream's `T` is another name.
            top_k: Sample from this many of the likeliest tokens, or the forecaster's percentiles. 0 is no limit.
            top_p: Sample from the likeliest tokens that hold this much probability.
            lookback: The candles of history to use. By default, as in training.
            context: The most candles that the network reads at once. By default, as in training.
            unrotated: Sample fine tokens as upstream Kronos does, without the rotation that they were trained with.
            columns, date_order, decimal, encoding, symbol, timezone, adjust: As in `read_candles`.

        Returns:
            A row for each symbol and step, with the median candle, `close_q05` to `close_q95`, `volatility` and more.

        Example:
            >>> model.forecast("candles.csv", horizon=10)
        """
        result = self._predict(candles, horizon, times, locals())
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
        paths: int = 100,
        seed: int = 0,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        lookback: int | None = None,
        context: int | None = None,
        unrotated: bool = False,
        columns: str | None = None,
        date_order: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        symbol: str | None = None,
        timezone: str | None = None,
        adjust: bool | None = None,
    ) -> Forecast:
        """Forecast as `forecast` does, and keep the paths.

        Args:
            candles, horizon, times, quantiles, weights, calendar: What to forecast, as in `forecast`.
            paths, seed, temperature, top_k, top_p, lookback, context, unrotated: How to sample, as in `forecast`.
            columns, date_order, decimal, encoding, symbol, timezone, adjust: As in `read_candles`.

        Returns:
            An object with the `table` of `forecast`, a table of all `paths`, the `portfolio`'s risk and a `figure()`.

        Example:
            >>> model.predict("candles.csv", horizon=10, paths=500).figure().savefig("forecast.png")
        """
        return self._predict(candles, horizon, times, locals())

    @_with_upstream_names
    def evaluate(
        self,
        source: Source | None = None,
        horizon: int | None = None,
        stride: int | None = None,
        output: StrPath | None = None,
        *,
        weights: Weights | None = None,
        plot: StrPath | None = None,
        paths: int = 100,
        seed: int = 0,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        lookback: int | None = None,
        context: int | None = None,
        unrotated: bool = False,
        columns: str | None = None,
        date_order: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        symbol: str | None = None,
        timezone: str | None = None,
        adjust: bool | None = None,
    ) -> dict[str, Any]:
        """Walk forward over candles that training has not seen, beside a random walk, GARCH and seasonal HAR.

        Args:
            source: Any that `read_candles` takes. By default, the test split of training.
            horizon: The number of candles in each forecast. By default, as in training.
            stride: The candles between origins. By default, enough for 2,048 origins, or 512 of a predictor.
            output: A CSV file to write each origin's forecast and outcome to.
            weights: A portfolio, as in `forecast`, whose breaches of its value at risk are counted too.
            plot: An image to draw coverage by quantile into, and forecast against realised volatility.
            paths, seed, temperature, top_k, top_p, lookback, context, unrotated: How to sample, as in `forecast`.
            columns, date_order, decimal, encoding, symbol, timezone, adjust: As in `read_candles`.

        Returns:
            `direction_verdict`, `risk_verdict`, the scores with their 95% intervals, `rivals`, `by_symbol` and more.

        Example:
            >>> print(model.describe(model.evaluate(horizon=10)))
        """
        options = dict(locals())
        steps, forecaster = self._steps(horizon), self._forecaster_for(options)
        stride, picture = checked(_ranges, {"stride": stride})["stride"], _picture_path(plot)
        period = self._period(source, options)
        shares = None if weights is None else read_weights(weights, period.candles["symbol"].unique())
        table, metrics = self.walk_forward(forecaster, period, steps, stride, weights=shares)
        warn_of_faults(period.candles[~period.is_history], "It counts as an outcome, and can outweigh all the others.")
        if output:
            write_table(table, user_path(output))
        if picture:
            from lmtrain.kline.forecasting import pictures  # matplotlib is slow to import

            write_picture(picture, pictures.risk(table))
        return metrics

    @refuses_unknown_options
    def update(
        self,
        candles: Source,
        output: StrPath | None = None,
        *,
        seed: int = 0,
        columns: str | None = None,
        date_order: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        symbol: str | None = None,
        timezone: str | None = None,
        adjust: bool | None = None,
    ) -> Self:
        """Learn from the candles that this model has not trained on, and calibrate again. This model stays as it is.

        Args:
            candles: The newest candles, best with all of their history, as any source that `read_candles` takes.
            output: A new folder to export the updated model to.
            seed: The seed of the batches.
            columns, date_order, decimal, encoding, symbol, timezone, adjust: As in `read_candles`.

        Returns:
            The updated model. Its `outcome["update"]` has the scores `before` and `after`.

        Example:
            >>> model = model.update("newer.csv", "models/june")
        """
        hints, seed = self._hints(locals()), checked(_ranges, {"seed": seed})["seed"]
        if output:
            check_export_folder(user_path(output), remedy="Name a new folder.")
        table = self._read(candles, hints)
        warn_of_faults(table, self.fault_handling)
        model = updating.update_and_report(self, table, seed)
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
        paths: int = 100,
        seed: int = 0,
        columns: str | None = None,
        date_order: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        symbol: str | None = None,
        timezone: str | None = None,
        adjust: bool | None = None,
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
            columns, date_order, decimal, encoding, symbol, timezone, adjust: As in `read_candles`.

        Returns:
            An object with the `metrics` beside those of equal weights, `positions`, `equity`, `summary` and `figure()`.

        Example:
            >>> model.backtest("candles.csv", top=2, cost_bps=5).metrics["sharpe"]
        """
        options = dict(locals())
        steps, forecaster, strategy = self._steps(horizon), self._forecaster_for(options), build(Strategy, options)
        period = self._period(source, options)
        candles, times = period.candles, period.candles["timestamps"]
        origins = choosing.unseen_origins(period, self.data, forecaster.scored_history, 1)
        origins = choosing.after_all_seen(period, self.data, origins)
        origins, _ = choosing.by_date(candles, origins, steps, len(origins))
        warn_of_faults(candles[times >= times.iloc[origins].min()], "The backtest counts it as a gain or a loss.")

        date_numbers = choosing.number_dates(candles, origins)
        stretches = date_numbers * steps // strategy.refit_every if strategy.refit_every else 0 * date_numbers
        model, signals = self, []
        for stretch in np.unique(stretches):
            rows = origins[stretches == stretch]
            if stretch:
                known = candles[times <= times.iloc[rows].min()].reset_index(drop=True)
                with suppress(UserError):  # too few candles have come to learn from
                    model, _ = updating.updated(model, known, forecaster.sampling.seed)
            signals.append(forecast_returns(model.forecaster(forecaster.sampling), candles, rows, steps))
        return run_backtest(candles, pd.concat(signals), strategy, steps)

    def describe(self, metrics: dict[str, Any]) -> str:
        return verdict.describe_verdict(metrics)

    def walk_forward(
        self,
        forecaster: Forecaster,
        period: Period,
        steps: int | None = None,
        stride: int | None = None,
        most_origins: int | None = None,
        rivals: Collection[str] = RIVALS,
        weights: pd.Series | None = None,
    ) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Return the forecasts from the period's unseen origins beside what came, and their scores and verdicts."""
        steps, candles, history = self._steps(steps), period.candles, forecaster.scored_history
        origins = choosing.unseen_origins(period, self.data, history, steps)
        origins, stride = choosing.by_date(candles, origins, stride, most_origins or self.most_origins)
        table = walk.walk_forward(forecaster, candles, origins, steps, rivals)
        metrics = scores.score_forecasts(table, stride, usual_period(candles))
        metrics = verdict.with_verdicts(metrics) | {"split": period.name}
        if weights is not None:
            metrics["portfolio"] = portfolio.score_portfolio(forecaster, candles, origins, steps, stride, weights)
        return table, metrics

    def _predict(
        self, candles: Source, horizon: int | None, times: Times | None, options: Mapping[str, Any]
    ) -> Forecast:
        steps, forecaster = self._steps(horizon), self._forecaster_for(options)
        levels = read_levels(options["quantiles"])
        if times is not None and options["calendar"]:
            raise UserError("The times and the calendar both say when the future candles are. Give one of them.")
        table = self._read(candles, self._hints(options))
        times_after: NextTimes = partial(next_sessions, options["calendar"]) if options["calendar"] else next_times
        if times is not None:
            given = read_times(times, table["timestamps"].max())
            if horizon and horizon > len(given):
                raise UserError(f"The horizon is {horizon}, and {len(given)} times are given. Give one for each step.")
            steps, times_after = self._steps(horizon or len(given)), lambda _, count: given[:count]

        origins = _last_candles(table, forecaster.least_history)
        warn_of_faults(table.groupby("symbol", sort=False).tail(forecaster.lookback), self.fault_handling)
        weights = options["weights"]
        shares = None if weights is None else read_weights(weights, table["symbol"].iloc[origins])
        batches = list(forecaster.forecast(table, origins, steps, times_after))
        return Forecast(table, batches, forecaster.sampling, levels, shares)

    def _period(self, source: Source | None, options: Mapping[str, Any]) -> Period:
        hints = self._hints(options)
        if source is not None:
            return Period.alone("file", self._read(source, hints))
        if ignored := [name for name in parameters(Hints) if options.get(name) is not None]:
            log.warning(f"Without a file the data is read as in training, whatever {' and '.join(ignored)} may say.")
        split, splits = self._held_out()
        return splits.with_history(split)

    def _steps(self, horizon: int | None) -> int:
        return checked(_ranges, {"horizon": max(1, self.spec.horizon) if horizon is None else horizon})["horizon"]

    def _forecaster_for(self, options: Mapping[str, Any]) -> Forecaster:
        sampling = build(Sampling, options)
        if not self.data.get("calibration"):
            log.warning("This model's bands are not calibrated. Check their coverage with evaluate.")
        elif replace(sampling, paths=Sampling.paths, seed=Sampling.seed) != Sampling():
            log.warning("The bands were calibrated with the default sampling options, and may not hold with these.")
        return self.forecaster(sampling)


def _picture_path(plot: StrPath | None) -> Path | None:
    return check_picture_name(user_path(plot)) if plot else None


def _last_candles(candles: pd.DataFrame, needed: int) -> np.ndarray:
    """Return the row of each symbol's last candle. Symbols that are too short are left out, and stale ones named."""
    sizes = candles.groupby("symbol", sort=False).size()
    if sizes.max() < needed:
        raise UserError(
            f"The history is too short: {sizes.max():,} candles, and this model needs {needed}. Give more of it."
        )
    if (sizes < needed).any():
        log.warning(f"Too short for a history of {needed}, so left out: {', '.join(sizes.index[sizes < needed])}")
    origins = sizes.cumsum()[sizes >= needed].to_numpy() - 1
    if len(stale := candles.iloc[origins[find_stale(candles, origins)]]):
        names = ", ".join(f"{row.symbol} ({row.timestamps})" for row in stale.head(8).itertuples())
        more = f" and {len(stale) - 8:,} more" if len(stale) > 8 else ""
        log.warning(
            f"The last candle of {names}{more} is older than the others', at {candles['timestamps'].max()}. "
            "Such a forecast starts from that old close, and is marked as stale."
        )
    return origins
