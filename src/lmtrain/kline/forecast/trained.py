"""The verbs of any model that forecasts candles, and the calibration and verdict that end its training."""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from lmtrain.core.batches import evenly_spaced
from lmtrain.core.settings import Count, build, checked
from lmtrain.errors import UserError
from lmtrain.files.paths import StrPath, user_path
from lmtrain.kline import leakage
from lmtrain.kline.calendar import usual_period
from lmtrain.kline.candles import Hints, Source, read
from lmtrain.kline.candles.report import period_in_words
from lmtrain.kline.candles.writing import write_table
from lmtrain.kline.forecast import verdict
from lmtrain.kline.forecast.calibration import Calibration
from lmtrain.kline.forecast.forecaster import Forecaster, PathSampler, Sampling, possible_origins
from lmtrain.kline.forecast.tables import Forecast
from lmtrain.kline.forecast.times import Times, read_times
from lmtrain.kline.splits import longest_symbol
from lmtrain.kline.trained import CandleModel
from lmtrain.kline.windows import warn_of_tiny_prices

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

MAX_HORIZON = 1000
MIN_HISTORY = 16  # where the model names no lookback
MAX_ORIGINS = 512  # unless a stride is given


def _ranges(horizon: Annotated[Count, Field(le=MAX_HORIZON)], stride: Count | None) -> None:
    """The ranges of the verbs' own options, for `checked`."""


class ForecastModel(CandleModel):
    """A model that can sample future candles. A subclass writes `path_sampler`, and gets the verbs."""

    @abstractmethod
    def path_sampler(self, sampling: Sampling) -> PathSampler:
        """Return what samples this model's paths under these options."""

    def forecast(
        self,
        candles: Source,
        horizon: int | None = None,
        times: Times | None = None,
        *,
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
    ) -> pd.DataFrame:
        """Forecast the candles that follow each symbol's history.

        Args:
            candles: The history, as a file, a folder, a glob or a DataFrame.
            horizon: The number of candles to forecast, up to 1,000. By default, as in training.
            times: The future times, as a list or a file. By default they follow the history's own calendar.
            paths: The number of paths to sample, up to 2,000.
            seed: The seed of the paths. A forecast depends on it and on its own history alone.
            temperature: Divides the logits. 0 takes the likeliest token.
            top_k: Sample from this many of the likeliest tokens.
            top_p: Sample from the likeliest tokens that hold this much probability.
            lookback: The candles of history to use. By default, as in training.
            context: The most tokens that the networks see. By default, as in training.
            unrotated: Sample fine tokens as upstream Kronos does, without the rotation that they were trained with.
            columns, date_order, decimal, encoding, symbol, timezone: How to read the candles, as in `read_candles`.

        Returns:
            A row for each symbol and step, with the median candle and `close_q05` to `close_q95`.

        Example:
            >>> model.forecast("candles.csv", horizon=10)
        """
        return self._predict(candles, horizon, times, locals()).table

    def predict(
        self,
        candles: Source,
        horizon: int | None = None,
        times: Times | None = None,
        *,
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
    ) -> Forecast:
        """Forecast as `forecast` does, and keep the paths.

        Args:
            candles, horizon, times: The history and the steps, as in `forecast`.
            paths, seed, temperature, top_k, top_p, lookback, context, unrotated: How to sample, as in `forecast`.
            columns, date_order, decimal, encoding, symbol, timezone: How to read the candles, as in `read_candles`.

        Returns:
            An object with the `table` of `forecast`, a table of all `paths`, and a `figure()`.

        Example:
            >>> model.predict("candles.csv", horizon=10, paths=500).figure().savefig("forecast.png")
        """
        return self._predict(candles, horizon, times, locals())

    def evaluate(
        self,
        source: Source | None = None,
        horizon: int | None = None,
        stride: int | None = None,
        output: StrPath | None = None,
        *,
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
    ) -> dict[str, Any]:
        """Walk forward over candles that training has not seen, and compare the forecasts with a random walk.

        Args:
            source: A file, a folder, a glob or a DataFrame. By default, the test split of training.
            horizon: The number of candles in each forecast. By default, as in training.
            stride: The candles between origins. By default there are at most 512 origins.
            output: A CSV file to write each origin's forecast and outcome to.
            paths, seed, temperature, top_k, top_p, lookback, context, unrotated: How to sample, as in `forecast`.
            columns, date_order, decimal, encoding, symbol, timezone: How to read the candles, as in `read_candles`.

        Returns:
            The `verdict`, and `mae_ratio`, `crps_ratio`, `coverage` and more, with their 95% intervals.

        Example:
            >>> print(model.describe(model.evaluate(horizon=10)))
        """
        options = dict(locals())
        steps, forecaster, hints = self._steps(horizon), self._forecaster_for(options), self._hints(options)
        stride = checked(_ranges, {"stride": stride})["stride"]
        if source is None:
            split, splits = self._held_out()
            candles = splits.candles[split]
        else:
            split, candles = "file", self._read(source, hints)
        table, metrics = self._walk_forward(forecaster, candles, split, steps, stride)
        if output:
            write_table(table, user_path(output))
        return metrics

    def describe(self, metrics: dict[str, Any]) -> str:
        return verdict.describe_verdict(metrics)

    def forecaster(self, sampling: Sampling = Sampling()) -> Forecaster:  # noqa: B008 (it is frozen)
        calibration = self.data.get("calibration")
        return Forecaster(self.path_sampler(sampling), calibration and Calibration(**calibration))

    def calibrate_and_test(
        self, held_out: Mapping[str, pd.DataFrame], most_origins: int, after_batch: Callable[[], None]
    ) -> dict[str, Any]:
        """Fit the calibration on the validation split, and give the verdict on the test split.

        A module calls this from `finish`. It returns the run's notes, whose `calibration` belongs in the data's record.
        """
        log.info("Calibrating the bands on the validation split")
        forecaster, steps = replace(self.forecaster(), after_batch=after_batch), self.spec.horizon + 1
        origins = self._spread_origins(held_out["val"], most_origins)
        forecaster = replace(forecaster, calibration=forecaster.fit_calibration(held_out["val"], origins, steps))
        notes: dict[str, Any] = {"calibration": asdict(forecaster.calibration)}  # type: ignore[arg-type]
        if "test" not in held_out:
            return notes
        log.info("Walking forward over the test split")
        try:
            _, metrics = self._walk_forward(forecaster, held_out["test"], "test", self._steps(None), None, most_origins)
        except UserError as error:
            return notes | {"remark": f"There is no verdict on the test split. {error}"}
        return notes | {"forecasts": metrics, "remark": self.describe(metrics)}

    def past_forecasts_figure(self, candles: pd.DataFrame) -> "Figure":
        """Draw forecasts from four origins in the candles, beside what came."""
        from lmtrain.kline.forecast import pictures  # matplotlib is slow to import

        panels, steps = [], self.spec.horizon + 1
        for row in self._spread_origins(candles, 4):
            forecast = Forecast(candles, list(self.forecaster().sample_paths(candles, row[None], steps)))
            table = forecast.table.assign(outcome=candles["close"].to_numpy()[row + 1 : row + 1 + steps])
            panels.append((candles.iloc[row + 1 - self.spec.lookback : row + 1], table))
        return pictures.forecasts(panels)

    def _spread_origins(self, candles: pd.DataFrame, count: int) -> np.ndarray:
        origins = possible_origins(candles, self.spec.lookback, self.spec.horizon + 1)
        return origins[evenly_spaced(len(origins), count)]

    def _predict(
        self, candles: Source, horizon: int | None, times: Times | None, options: Mapping[str, Any]
    ) -> Forecast:
        steps, forecaster = self._steps(horizon), self._forecaster_for(options)
        table = self._read(candles, self._hints(options))
        given = None if times is None else read_times(times, table["timestamps"].max())
        if given is not None:
            if horizon and horizon > len(given):
                raise UserError(f"The horizon is {horizon}, and {len(given)} times are given. Give one for each step.")
            steps = self._steps(horizon or len(given))
            given = given[:steps]

        sizes = table.groupby("symbol", sort=False).size()
        needed = forecaster.sampler.lookback if options["lookback"] or "lookback" in self.data else MIN_HISTORY
        if sizes.max() < needed:
            raise UserError(
                f"The history is too short: {sizes.max():,} candles, and this model needs {needed}. Give more of it."
            )
        if (sizes < needed).any():
            log.warning(f"Too short for a history of {needed}, so left out: {', '.join(sizes.index[sizes < needed])}")
        origins = sizes.cumsum()[sizes >= needed].to_numpy() - 1
        return Forecast(table, list(forecaster.sample_paths(table, origins, steps, given)))

    def _walk_forward(
        self,
        forecaster: Forecaster,
        candles: pd.DataFrame,
        split: str,
        steps: int,
        stride: int | None,
        most_origins: int = MAX_ORIGINS,
    ) -> tuple[pd.DataFrame, dict[str, Any]]:
        origins = self._unseen_origins(candles, split, forecaster.sampler.lookback, steps)
        stride = stride or math.ceil(len(origins) / most_origins)
        table = verdict.walk_forward(forecaster, candles, origins[::stride], steps)
        return table, verdict.score_forecasts(table, stride) | {"split": split}

    def _steps(self, horizon: int | None) -> int:
        return checked(_ranges, {"horizon": max(1, self.spec.horizon) if horizon is None else horizon})["horizon"]

    def _forecaster_for(self, options: Mapping[str, Any]) -> Forecaster:
        sampling = build(Sampling, options)
        forecaster = self.forecaster(sampling)
        if not forecaster.calibration:
            log.warning("This model's bands are not calibrated. Check their coverage with evaluate.")
        elif replace(sampling, paths=Sampling.paths, seed=Sampling.seed) != Sampling():
            log.warning("The bands were calibrated with the default sampling options, and may not hold with these.")
        return forecaster

    def _read(self, source: Source, hints: Hints) -> pd.DataFrame:
        candles = read(source, hints).log_and_get_candles().reset_index(drop=True)
        warn_of_tiny_prices(candles)
        ours, theirs = self.data.get("period"), usual_period(candles)
        if ours and theirs and not 0.8 < theirs / ours < 1.25:
            log.warning(
                f"These candles are {period_in_words(theirs)} apart, and the model's were {period_in_words(ours)} "
                "apart. Its forecasts and bands may not carry over."
            )
        return candles

    def _unseen_origins(self, candles: pd.DataFrame, split: str, lookback: int, steps: int) -> np.ndarray:
        if not len(possible := possible_origins(candles, lookback, steps)):
            raise UserError(
                f"There are too few candles to evaluate on: {longest_symbol(candles):,} of one symbol, and an origin "
                f"needs {lookback} of history and {steps} after it. Give more, or lower --horizon or --lookback."
            )
        periods = trained = self.data.get("trained_on", [])
        if split == "val":
            log.warning(
                "There is no test split. The validation split chose this model and its bands, and flatters both."
            )
        elif "validated_on" in self.data:
            periods = [*trained, self.data["validated_on"]]
        origins = possible_origins(
            candles, lookback, steps, leakage.was_seen(candles, self.data.get("marks", ""), periods)
        )
        if not len(origins):
            raise UserError(
                "This model, or one that it builds on, was trained or validated on these candles, so no origin is "
                f"left to evaluate on. Give candles from after {max(last for _, last in periods)}."
            )
        if left_out := len(possible) - len(origins):
            log.warning(f"Left out {left_out:,} of {len(possible):,} origins, which training or validation has seen.")
        leakage.warn_of_overlap("the scored", candles["timestamps"].iloc[origins], trained)
        return origins
