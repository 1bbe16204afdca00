"""The forecaster's futures: a distribution of each step's close, and paths of candles that follow it.

The network gives a scale and a drift, and a `Calibration` gives the share of that drift to keep and the shape of the
errors. The distribution is computed and not sampled, because with 100 paths the noise costs more than a good model
gains.

A path is drawn from the history's own candles, each scaled from the size that was expected of it to the size that is
expected now (filtered historical simulation). So its gaps, wicks and volumes are those of its own market.

Shapes: B origins, N paths that are drawn, P of them that are kept, Q levels, T history, S steps, H those of them that
are calibrated, K candles to draw from. In the calibration, N are origins and K knots.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from lmtrain.kline.forecaster_network import WARM_UP, Inputs, KlineForecaster, Spans, read_inputs
from lmtrain.kline.forecasting import pauses
from lmtrain.kline.forecasting.futures import (
    LEAST_DRIFT,
    Forecaster,
    FuturesAt,
    Sampling,
    even_levels,
    normal_quantiles,
    ranks,
)
from lmtrain.kline.forecasting.moves import find_shocks
from lmtrain.kline.forecasting.portfolio import LEAST_DRAWS
from lmtrain.kline.inputs.covariates import Correction
from lmtrain.kline.inputs.extra import ExtraInputs
from lmtrain.kline.windows import CLOSE, HIGH, LOW, VOLUME

_LOWER = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25]
KNOTS = np.array([*_LOWER, 0.5, *(1 - level for level in reversed(_LOWER))])  # the levels at which a shape is stored
_TAILS = np.minimum(KNOTS, 1 - KNOTS).round(3)  # the share of outcomes beyond each
_NORMAL_KNOTS = normal_quantiles(KNOTS)

_SIGNIFICANT = 3.0  # standard errors, from which a drift starts to count. The same candles chose the checkpoint.
_BLOCKS = 32
_SKEW_PRIOR = 3000  # the independent outcomes at which a measured skew counts for half, beside none
_TAIL_PRIOR = 10  # the outcomes beyond a knot at which its measured place counts for half, beside Student's t's
_SPREAD_PRIOR = 50  # those at which a measured spread counts for half, if it is narrower than markets' usual one
_USUAL_SPREAD = 1.15  # of a return, in units of the network's scale
_DEGREES_OF_FREEDOM = 4  # of the prior for one step. Each doubling of the steps adds a half.

_LEVELS = even_levels(999)
_CANDLES_READ_AT_ONCE = 2**13
_CANDLES_DRAWN_AT_ONCE = 2**16
_SCORED_HISTORY = 90  # candles, which is the predictor's lookback, so that both meet the same random walk
# A path's variance follows its own candles as in GARCH, so that volatility clusters.
_REACTION = 0.08
_PERSISTENCE = 0.9
_VOLUME_GROWTH = 3


class Errors(NamedTuple):
    """What the network said at some origins, oldest first, and what came. Both are in units of its scale."""

    drifts_NS: np.ndarray
    returns_NS: np.ndarray
    sizes_NS: np.ndarray  # that it expected of each candle
    closed_NS: np.ndarray  # the days before each candle on which the market was closed
    features_NF: np.ndarray  # of the covariates
    excess_NS: np.ndarray  # as in its `Prediction`
    surprises_NS: np.ndarray  # the size that came, over the expected one

    def scaled_by(self, factors_NS: np.ndarray) -> "Errors":
        """Measure the returns against scales whose sizes have these factors."""
        sizes_NS = self.sizes_NS * factors_NS
        shares_NS = np.square(self.sizes_NS).cumsum(1) / np.square(sizes_NS).cumsum(1)
        return self._replace(returns_NS=self.returns_NS * shares_NS**0.5, sizes_NS=sizes_NS)


@dataclass(frozen=True)
class Calibration:
    drifts: list[float]  # the share of the network's drift that is kept, at each step
    shapes: list[list[float]]  # the quantiles of the remaining error at the knots, for each step
    step_deviation: float  # of one candle's return, with no drift taken out; it serves past the last step
    pause_factors: Sequence[float] = pauses.USUAL_FACTORS
    covariate_weights: list[list[float]] | None = None  # of a `Correction`, if covariates were given and help

    @classmethod
    def normal(cls, steps: int) -> Self:
        """Stand in for the calibration of a run that has not ended."""
        return cls([LEAST_DRIFT] * steps, [_NORMAL_KNOTS.tolist()] * steps, 1.0)

    @classmethod
    def fit(cls, seen: Errors, held_out: Errors) -> Self:
        """Fit the drift to held-out origins alone. The shapes take all, as one regime is a poor guide to the next."""
        start = cls.normal(1)
        if seen.features_NF.size:
            weights_SF = Correction.fit(seen.features_NF, seen.excess_NS, seen.surprises_NS).weights_SF
            start = replace(start, covariate_weights=weights_SF.round(4).tolist() if weights_SF.any() else None)
        drifts = _drift_shrinkage(start._corrected(held_out)).round(3).tolist()
        factors = pauses.fit_factors(seen.closed_NS[:, 0], start._corrected(seen).returns_NS[:, 0])
        return replace(start, drifts=drifts, pause_factors=factors).refit(seen)._with_tails_of(held_out)

    def covariate_factors(self, features_NF: np.ndarray, excess_NS: np.ndarray) -> np.ndarray:
        """Return the factors (N, S) by which the covariates change the sizes that the network expects."""
        if not self.covariate_weights or not features_NF.size:
            return np.ones_like(excess_NS)
        return np.exp(Correction(np.array(self.covariate_weights))(features_NF, excess_NS))

    def _corrected(self, errors: Errors) -> Errors:
        return errors.scaled_by(self.covariate_factors(errors.features_NF, errors.excess_NS))

    def _with_tails_of(self, held_out: Errors) -> Self:
        """Widen each tail towards the held-out one, if that is wider. Errors on training candles flatter a network."""
        own_SK, theirs_SK = np.array(self.shapes), np.array(self.refit(held_out).shapes)
        is_wider_SK = (_TAILS < 0.05) & (abs(theirs_SK) > abs(own_SK))
        beyond_SK = _TAILS * len(held_out.returns_NS) / np.arange(1, len(own_SK) + 1)[:, None]
        shapes_SK = own_SK + np.where(is_wider_SK, theirs_SK - own_SK, 0) * beyond_SK / (beyond_SK + _TAIL_PRIOR)
        return replace(self, shapes=np.sort(shapes_SK).round(4).tolist())

    def refit(self, errors: Errors, weight: float = 1.0) -> Self:
        """Move the shapes by `weight` towards those of the errors, and keep everything else."""
        errors = self._corrected(errors).scaled_by(pauses.pause_factors(errors.closed_NS, self.pause_factors))
        steps_S = np.arange(errors.returns_NS.shape[1])  # a fine-tune may have kept those of another horizon
        drifts_S, old_SK = (np.take(one, steps_S, axis=0, mode="clip") for one in (self.drifts, self.shapes))
        shapes_KS = _shapes(errors.returns_NS - drifts_S * errors.drifts_NS, errors.returns_NS.std(0))
        shapes_SK = weight * shapes_KS.T + (1 - weight) * old_SK
        deviation = weight * errors.returns_NS[:, 0].std() + (1 - weight) * self.step_deviation
        shapes = shapes_SK.round(4).tolist()
        return replace(self, drifts=drifts_S.tolist(), shapes=shapes, step_deviation=round(float(deviation), 4))

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Return the error's quantiles (levels, S). Between knots they follow a normal distribution's curve."""
        scores = normal_quantiles(levels)
        return np.stack([np.interp(scores, _NORMAL_KNOTS, shape) for shape in self.shapes], -1)


def _shapes(residuals_NS: np.ndarray, spreads_S: np.ndarray) -> np.ndarray:
    """Return the residuals' quantiles at the knots. What few outcomes cannot show comes from a fat-tailed prior.

    `spreads_S` are those of the returns before any drift was taken out.
    """
    from scipy.special import stdtrit  # slow to import

    steps_S = np.arange(1, residuals_NS.shape[1] + 1)
    outcomes_S = len(residuals_NS) / steps_S
    shapes_KS = np.quantile(residuals_NS, KNOTS, axis=0)
    symmetric_KS = (shapes_KS - shapes_KS[::-1]) / 2
    shapes_KS += (symmetric_KS - shapes_KS) * _SKEW_PRIOR / (outcomes_S + _SKEW_PRIOR)

    freedom_S = _DEGREES_OF_FREEDOM + np.log2(steps_S) / 2
    deviations_S = np.square(residuals_NS).mean(0) ** 0.5  # around 0, because a short past's trend is not forecast
    prior_KS = stdtrit(freedom_S, KNOTS[:, None]) * np.sqrt(1 - 2 / freedom_S) * deviations_S
    beyond_KS = _TAILS[:, None] * outcomes_S
    shapes_KS += (prior_KS - shapes_KS) * _TAIL_PRIOR / (beyond_KS + _TAIL_PRIOR)

    shortfall_S = (max(_USUAL_SPREAD, spreads_S[0]) / spreads_S.clip(min=0.3) - 1).clip(min=0)
    return np.sort(shapes_KS, axis=0) * (1 + shortfall_S * _SPREAD_PRIOR / (outcomes_S + _SPREAD_PRIOR))


def _drift_shrinkage(errors: Errors) -> np.ndarray:
    """Regress the returns on the drifts, and shrink each step's slope by its variance over blocks of time."""
    drifts_NS, returns_NS = errors[:2]
    steps = drifts_NS.shape[1]
    blocks = min(_BLOCKS, len(drifts_NS) // (2 * steps))
    if blocks < 4:
        return np.full(steps, LEAST_DRIFT)
    products, squares = (
        np.stack([block.sum(0) for block in np.array_split(terms_NS, blocks)])
        for terms_NS in (drifts_NS * returns_NS.clip(-8, 8), drifts_NS**2 + 1e-12)
    )
    slopes_S = products.sum(0) / squares.sum(0)
    variances_S = (products - slopes_S * squares).var(0, ddof=1) * blocks / squares.sum(0) ** 2
    shrinkage_S = (1 - _SIGNIFICANT**2 * variances_S / (slopes_S**2 + 1e-12)).clip(min=0)
    return (slopes_S * shrinkage_S).clip(LEAST_DRIFT, 1)


class MoveForecaster(Forecaster):
    """The network and its calibration, under one set of sampling options."""

    samples_closes = False

    def __init__(
        self, network: KlineForecaster, calibration: Calibration, spans: Spans, sampling: Sampling, extra: ExtraInputs
    ) -> None:
        lookback = sampling.lookback or spans.lookback
        super().__init__(sampling, lookback, min(lookback, 2 * WARM_UP), min(lookback, _SCORED_HISTORY))
        self.network = network
        self.calibration = calibration
        self.extra = extra
        self.spans = replace(spans, lookback=lookback, context=min(sampling.context or spans.context, lookback))
        # The percentiles stand in for tokens, so top-k keeps that many around the median.
        kept = min(sampling.top_p, (sampling.top_k or 100) / 100)
        errors_QH = calibration.quantiles(0.5 + (_LEVELS - 0.5) * kept)
        median_H = np.median(errors_QH, axis=0)
        self.errors_QH = median_H + (errors_QH - median_H) * sampling.temperature**0.5
        whole = calibration.quantiles(_LEVELS)[:, -1].std()
        self.step_deviation = calibration.step_deviation * self.errors_QH[:, -1].std() / max(whole, 1e-12)

    def origins_at_once(self, steps: int) -> int:
        draws = max(self.sampling.paths, LEAST_DRAWS)
        return max(1, min(_CANDLES_READ_AT_ONCE // self.spans.context, _CANDLES_DRAWN_AT_ONCE // (steps * draws)))

    def has_signal(self, steps: int) -> bool:
        return self.calibration.drifts[:steps][-1] > LEAST_DRIFT

    def history_lengths(self, known: np.ndarray) -> np.ndarray:
        context = self.spans.context
        whole_contexts = np.where(known < context, known, known // context * context)
        return np.where(known < self.lookback, whole_contexts, self.lookback)

    def futures_in(self, candles: pd.DataFrame) -> FuturesAt:
        symbols_N = candles["symbol"].to_numpy()
        events_N = self.extra.event_factors(candles)
        features_NF = self.extra.features(candles)

        def futures_at(rows: np.ndarray, history_BTC: np.ndarray, times_BT: np.ndarray) -> ScaledFutures:
            length = history_BTC.shape[1]
            past_BT = events_N[rows[:, None] + np.arange(1 - length, 1)]
            ahead_BS = self.extra.event_factors_ahead(symbols_N[rows], times_BT, times_BT.shape[1] - length)
            return self.futures(history_BTC, times_BT, np.hstack([past_BT, ahead_BS]), features_NF[rows])

        return futures_at

    @torch.inference_mode()
    def futures(
        self,
        history_BTC: np.ndarray,
        times_BT: np.ndarray,
        events_BT: np.ndarray | None = None,
        features_BF: np.ndarray | None = None,
    ) -> "ScaledFutures":
        """`events_BT` has the factor of the events at each of the times, and `features_BF` the origins' covariates."""
        length = history_BTC.shape[1]
        device = self.network.seasons.device
        steps = times_BT.shape[1] - length
        first = max(0, length - self.spans.context)
        past_BT, ahead_BS = np.split(np.ones(times_BT.shape) if events_BT is None else events_BT, [length], axis=1)
        shocks = find_shocks(history_BTC, steps, past_BT)
        inputs = Inputs(*(part[:, first:] for part in read_inputs(shocks.calm_BTC, times_BT, self.spans, past_BT)))
        prediction = self.network(inputs.to(device), steps, last=1)
        log_sizes_BS, drifts_BS = (part[:, 0].cpu().double().numpy() for part in prediction[:2])
        trained = self.spans.horizon
        if steps > trained:  # the network's curves are unproven there, so they give way to the usual size
            seasons_BS = self.network.seasonal_factors(inputs.seasons_BU6.to(device)).cpu().numpy()
            usual_B1 = inputs.usual_BT[:, -1:].numpy() / np.exp(seasons_BS[:, :-steps]).mean(1, keepdims=True)
            trust_S = (trained / np.arange(1, steps + 1)).clip(max=1) ** 0.25
            log_sizes_BS += (1 - trust_S) * (np.log(usual_B1 + 1e-30) + seasons_BS[:, -steps:] - log_sizes_BS)
        has_moved_B1 = (inputs.usual_BT[:, -1:] > 0).numpy()
        sizes_BS = np.where(has_moved_B1, np.exp(log_sizes_BS), 0)
        if features_BF is not None:
            excess_BS = prediction.excess_BLS[:, 0].cpu().double().numpy()
            sizes_BS *= self.calibration.covariate_factors(features_BF, np.where(has_moved_B1, excess_BS, 0))
        sizes_BS = np.sqrt(np.maximum(sizes_BS**2, shocks.earlier_BS) + shocks.last_BS) * ahead_BS
        sizes_BS *= pauses.pause_factors(pauses.closed_before_steps(times_BT, steps), self.calibration.pause_factors)
        return ScaledFutures(self, history_BTC[:, first:], times_BT[:, length - 1], inputs, sizes_BS, drifts_BS)


@dataclass(frozen=True)
class ScaledFutures:
    """The `Futures` that follow from the size and the drift that the network expects at each step."""

    forecaster: MoveForecaster
    context_BTC: np.ndarray
    origin_times_B: np.ndarray
    inputs: Inputs
    sizes_BS: np.ndarray
    drifts_BS: np.ndarray

    def closes(self) -> np.ndarray:
        return self.context_BTC[:, -1:, CLOSE, None] * np.exp(self._returns_BQS())

    def _returns_BQS(self) -> np.ndarray:
        """Return the quantiles of the log return. Past the calibrated steps it walks on, with no more drift."""
        forecaster = self.forecaster
        steps = self.sizes_BS.shape[1]
        calibrated_step_S = np.arange(steps).clip(max=forecaster.errors_QH.shape[1] - 1)
        errors_QS = forecaster.errors_QH[:, calibrated_step_S]
        variances_BS = np.square(self.sizes_BS).cumsum(1)
        medians_S = np.median(errors_QS, axis=0)
        scales_BS = variances_BS[:, calibrated_step_S] ** 0.5
        centres_BS = scales_BS * (
            (self.drifts_BS[:, calibrated_step_S] * np.array(forecaster.calibration.drifts)[calibrated_step_S])
            + medians_S
        )
        further_BS = (variances_BS - variances_BS[:, calibrated_step_S]) * forecaster.step_deviation**2
        spreads_BS = np.sqrt(scales_BS**2 + further_BS / errors_QS.var(0).clip(min=1e-12))
        return centres_BS[:, None] + spreads_BS[:, None] * (errors_QS - medians_S)

    def paths(self, shocks_BNS: np.ndarray | None = None) -> np.ndarray:
        sampling = self.forecaster.sampling
        steps = self.sizes_BS.shape[1]
        draws = max(sampling.paths, LEAST_DRAWS)
        noise_BNS2 = replace(sampling, paths=draws).noise(self.origin_times_B, steps, 2)
        levels_BNS = noise_BNS2[..., 0] if shocks_BNS is None else (ranks(shocks_BNS) + noise_BNS2[..., 0]) / draws
        gap, body, upper, lower, volume, amount = np.moveaxis(self._draw_candles(levels_BNS), -1, 0)

        # Each close moves to the quantile that its rank stands for, so the paths agree with the bands.
        drawn_BNS = (gap + body).cumsum(-1)
        calibrated = min(steps, self.forecaster.errors_QH.shape[1])
        places_BNH = (ranks(drawn_BNS[..., :calibrated]) + noise_BNS2[:, :, :1, 1]) * len(_LEVELS) / draws
        wanted_BNH = np.take_along_axis(self._returns_BQS()[..., :calibrated], places_BNH.astype(int), axis=1)
        later_BNS = drawn_BNS[..., calibrated:] - drawn_BNS[..., calibrated - 1, None]
        close = np.concatenate([wanted_BNH, wanted_BNH[..., -1:] + later_BNS], -1)

        open_ = np.concatenate([np.zeros_like(close[..., :1]), close[..., :-1]], -1) + gap
        has_ranges_B11 = (self.context_BTC[..., HIGH] != self.context_BTC[..., LOW]).any(1)[:, None, None]
        open_ = np.where(has_ranges_B11, open_, close)
        prices = np.stack([open_, np.maximum(open_, close) + upper, np.minimum(open_, close) - lower, close], -1)
        prices = self.context_BTC[:, -1, CLOSE, None, None, None] * np.exp(prices)
        amount = amount * np.exp(close)
        return np.concatenate([prices, volume[..., None], amount[..., None]], -1)[:, : sampling.paths]

    def _draw_candles(self, levels_BNS: np.ndarray) -> np.ndarray:
        """Return moves, volumes and amounts (B, N, S, 6). A higher level draws a candle with a higher return.

        A candle after a break, such as a night, is drawn from those that followed one.
        """
        pool_BK6, sizes_BK, surprises_BK, after_break_BK = self._candles_to_draw_from()
        steps = levels_BNS.shape[2]
        origins_B1 = np.arange(len(pool_BK6))[:, None]
        breaks_B1 = after_break_BK.sum(1, keepdims=True)
        others_B1 = pool_BK6.shape[1] - breaks_B1
        is_break_BS = ((self.inputs.seasons_BU6[:, -steps:, -1] > 0).numpy() & (breaks_B1 > 0)) | (others_B1 == 0)
        firsts_BS = np.where(is_break_BS, others_B1, 0)
        counts_BS = np.where(is_break_BS, breaks_B1, others_B1)
        chosen_BNS = firsts_BS[:, None] + (levels_BNS * counts_BS[:, None]).astype(int)

        variances_BNS = np.ones_like(levels_BNS)
        for step in range(1, steps):
            carried_BN = _PERSISTENCE + _REACTION * surprises_BK[origins_B1, chosen_BNS[..., step - 1]]
            variances_BNS[..., step] = 1 - _PERSISTENCE - _REACTION + carried_BN * variances_BNS[..., step - 1]
        chosen = origins_B1[..., None], chosen_BNS
        growth_BNS1 = (self.sizes_BS[:, None] * variances_BNS**0.5 / sizes_BK[chosen])[..., None]
        # Volume follows size only so far: after a flat stretch, one size may be any multiple of another.
        trade_BNS2 = pool_BK6[chosen][..., 4:] * growth_BNS1.clip(1 / _VOLUME_GROWTH, _VOLUME_GROWTH)
        trade_BT2 = self.context_BTC[..., VOLUME:].clip(min=0)
        trade_BNS2 = trade_BNS2.clip(trade_BT2.min(1)[:, None, None], trade_BT2.max(1)[:, None, None])
        return np.concatenate([pool_BK6[chosen][..., :4] * growth_BNS1, trade_BNS2], -1)

    @torch.inference_mode()
    def _candles_to_draw_from(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the context's candles and their mirror images, with their expected sizes, surprises and breaks.

        They are sorted by break and then by return. The mirror images keep the past's trend out of the paths.
        """
        network = self.forecaster.network
        length = self.context_BTC.shape[1]
        first = max(1, min(WARM_UP, length // 4))
        past = Inputs(*(part[:, :length] for part in self.inputs))
        expected_BT = network(past.to(network.seasons.device), 1, last=length - first).log_sizes_BLS[..., 0].exp().cpu()
        expected_BT = expected_BT.maximum(past.sizes_BT[:, first:] / 8).double().numpy()  # as after a flat stretch
        moves_BT4 = past.moves_BT4[:, first:].double().numpy()
        deviations_B11 = np.square(moves_BT4[..., :2].sum(-1) / expected_BT).mean(1)[:, None, None] ** 0.5
        moves_BT4[..., :2] *= self.forecaster.step_deviation / deviations_B11.clip(min=0.1)
        trade_BT2 = self.context_BTC[:, first:, VOLUME:].clip(min=0)
        mirrored_BT4 = moves_BT4[..., [0, 1, 3, 2]] * [-1, -1, 1, 1]
        pool_BK6 = np.concatenate([np.concatenate([moves, trade_BT2], -1) for moves in (moves_BT4, mirrored_BT4)], 1)

        surprises_BK = np.tile(past.sizes_BT[:, first:].numpy() / expected_BT, 2) ** 2
        surprises_BK /= surprises_BK.mean(1, keepdims=True).clip(min=1e-12)
        after_break_BK = np.tile((past.seasons_BU6[:, first:, -1] > 0).numpy(), 2)
        order = np.arange(len(pool_BK6))[:, None], np.lexsort((pool_BK6[..., :2].sum(-1), after_break_BK))
        return pool_BK6[order], np.tile(expected_BT, 2)[order], surprises_BK[order], after_break_BK[order]
