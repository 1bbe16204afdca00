"""The forecaster's futures: a distribution of each step's close, and paths of candles that follow it.

The distribution is computed and not sampled, because with 100 paths the noise costs more than a good model gains.
A path is drawn from the history's own candles, each scaled from the size that was expected of it to the size that is
expected now (filtered historical simulation). So its gaps, wicks and volumes are those of its own market.

Shapes: B origins, N paths that are drawn, P of them that are kept, Q levels, T history, S steps, H those of them that
are calibrated, K candles to draw from.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from lmtrain.kline.forecaster_calibration import Calibration
from lmtrain.kline.forecaster_inputs import WARM_UP, Inputs, Spans, read_inputs
from lmtrain.kline.forecaster_network import KlineForecaster
from lmtrain.kline.forecasting.distributions import even_levels, ranks
from lmtrain.kline.forecasting.forecaster import Forecaster, Sampling
from lmtrain.kline.forecasting.joint import LEAST_DRAWS

_LEVELS = even_levels(999)
_SCORED_HISTORY = 90  # candles, which is the predictor's lookback, so that both meet the same random walk
_REACTION, _PERSISTENCE = 0.08, 0.9  # of a path's own variance to its candles, as in GARCH, for volatility clusters


class MoveForecaster(Forecaster):
    ignores_jumps = True

    def __init__(self, network: KlineForecaster, calibration: Calibration, spans: Spans, sampling: Sampling) -> None:
        lookback = sampling.lookback or spans.lookback
        super().__init__(sampling, lookback, min(lookback, 2 * WARM_UP), min(lookback, _SCORED_HISTORY))
        self.network, self.calibration = network, calibration
        self.spans = replace(spans, lookback=lookback, context=min(sampling.context or spans.context, lookback))
        # The percentiles stand in for tokens, so top-k keeps that many around the median.
        kept = min(sampling.top_p, (sampling.top_k or 100) / 100)
        errors_QH = calibration.quantiles(0.5 + (_LEVELS - 0.5) * kept)
        median_H = np.median(errors_QH, axis=0)
        self.errors_QH = median_H + (errors_QH - median_H) * sampling.temperature**0.5
        whole = calibration.quantiles(_LEVELS)[:, -1].std()
        self.step_deviation = calibration.step_deviation * self.errors_QH[:, -1].std() / max(whole, 1e-12)

    def origins_at_once(self, steps: int) -> int:
        return max(1, min(2**13 // self.spans.context, 2**16 // (steps * max(self.sampling.paths, LEAST_DRAWS))))

    def history_lengths(self, known: np.ndarray) -> np.ndarray:
        context = self.spans.context
        whole_contexts = np.where(known < context, known, known // context * context)
        return np.where(known < self.lookback, whole_contexts, self.lookback)

    @torch.inference_mode()
    def futures(self, history_BTC: np.ndarray, times_BT: np.ndarray) -> "ScaledFutures":
        length, device = history_BTC.shape[1], self.network.seasons.device
        steps, first = times_BT.shape[1] - length, max(0, length - self.spans.context)
        inputs = Inputs(*(part[:, first:] for part in read_inputs(history_BTC, times_BT, self.spans)))
        outlook = self.network(inputs.to(device), steps, last=1)
        log_sizes_BS, drifts_BS = (part[:, 0].cpu().double().numpy() for part in outlook[:2])
        trained = self.spans.horizon
        if steps > trained:  # the network's curves are unproven there, so they give way to the usual size
            seasons_BS = self.network.seasonal_factors(inputs.seasons_BU6.to(device)).cpu().numpy()
            usual_B1 = inputs.usual_BT[:, -1:].numpy() / np.exp(seasons_BS[:, :-steps]).mean(1, keepdims=True)
            trust_S = (trained / np.arange(1, steps + 1)).clip(max=1) ** 0.25
            log_sizes_BS += (1 - trust_S) * (np.log(usual_B1 + 1e-30) + seasons_BS[:, -steps:] - log_sizes_BS)
        sizes_BS = np.exp(log_sizes_BS) * (inputs.usual_BT[:, -1:] > 0).numpy()
        return ScaledFutures(self, history_BTC[:, first:], times_BT[:, length - 1], inputs, sizes_BS, drifts_BS)


@dataclass(frozen=True)
class ScaledFutures:
    forecaster: MoveForecaster
    context_BTC: np.ndarray
    origin_times_B: np.ndarray
    inputs: Inputs
    sizes_BS: np.ndarray
    drifts_BS: np.ndarray

    def closes(self) -> np.ndarray:
        return self.context_BTC[:, -1:, 3:4] * np.exp(self._returns_BQS())

    def _returns_BQS(self) -> np.ndarray:
        """Return the quantiles of the log return. Past the calibrated steps it walks on, with no more drift."""
        forecaster, steps = self.forecaster, self.sizes_BS.shape[1]
        held_S = np.arange(steps).clip(max=forecaster.errors_QH.shape[1] - 1)
        errors_QS, variances_BS = forecaster.errors_QH[:, held_S], np.square(self.sizes_BS).cumsum(1)
        medians_S, scales_BS = np.median(errors_QS, axis=0), variances_BS[:, held_S] ** 0.5
        centres_BS = scales_BS * (
            (self.drifts_BS[:, held_S] * np.array(forecaster.calibration.drifts)[held_S]) + medians_S
        )
        further_BS = (variances_BS - variances_BS[:, held_S]) * forecaster.step_deviation**2
        spreads_BS = np.sqrt(scales_BS**2 + further_BS / errors_QS.var(0).clip(min=1e-12))
        return centres_BS[:, None] + spreads_BS[:, None] * (errors_QS - medians_S)

    def paths(self, shocks_BNS: np.ndarray | None = None) -> np.ndarray:
        sampling, steps = self.forecaster.sampling, self.sizes_BS.shape[1]
        draws = max(sampling.paths, LEAST_DRAWS)
        noise_BNS2 = replace(sampling, paths=draws).noise(self.origin_times_B, steps, 2)
        levels_BNS = noise_BNS2[..., 0] if shocks_BNS is None else (ranks(shocks_BNS) + noise_BNS2[..., 0]) / draws
        gap, body, upper, lower, volume, amount = np.moveaxis(self._draw_candles(levels_BNS), -1, 0)

        # Each close moves to the quantile that its rank stands for, so the paths agree with the bands.
        drawn_BNS, calibrated = (gap + body).cumsum(-1), min(steps, self.forecaster.errors_QH.shape[1])
        places_BNH = (ranks(drawn_BNS[..., :calibrated]) + noise_BNS2[:, :, :1, 1]) * len(_LEVELS) / draws
        wanted_BNH = np.take_along_axis(self._returns_BQS()[..., :calibrated], places_BNH.astype(int), axis=1)
        later_BNS = drawn_BNS[..., calibrated:] - drawn_BNS[..., calibrated - 1, None]
        close = np.concatenate([wanted_BNH, wanted_BNH[..., -1:] + later_BNS], -1)

        open_ = np.concatenate([np.zeros_like(close[..., :1]), close[..., :-1]], -1) + gap
        has_ranges_B11 = (self.context_BTC[..., 1] != self.context_BTC[..., 2]).any(1)[:, None, None]
        open_ = np.where(has_ranges_B11, open_, close)
        prices = np.stack([open_, np.maximum(open_, close) + upper, np.minimum(open_, close) - lower, close], -1)
        prices = self.context_BTC[:, -1, 3, None, None, None] * np.exp(prices)
        amount = amount * np.exp(close)
        return np.concatenate([prices, volume[..., None], amount[..., None]], -1)[:, : sampling.paths]

    def _draw_candles(self, levels_BNS: np.ndarray) -> np.ndarray:
        """Return moves, volumes and amounts (B, N, S, 6). A higher level draws a candle with a higher return.

        A candle after a break, such as a night, is drawn from those that followed one.
        """
        pool_BK6, surprises_BK, after_break_BK = self._candles_to_draw_from()
        steps, origins_B1 = levels_BNS.shape[2], np.arange(len(pool_BK6))[:, None]
        breaks_B1 = after_break_BK.sum(1, keepdims=True)
        others_B1 = pool_BK6.shape[1] - breaks_B1
        is_break_BS = ((self.inputs.seasons_BU6[:, -steps:, -1] > 0).numpy() & (breaks_B1 > 0)) | (others_B1 == 0)
        firsts_BS, counts_BS = is_break_BS * others_B1, np.where(is_break_BS, breaks_B1, others_B1)
        chosen_BNS = firsts_BS[:, None] + (levels_BNS * counts_BS[:, None]).astype(int)

        variances_BNS = np.ones_like(levels_BNS)
        for step in range(1, steps):
            carried_BN = _PERSISTENCE + _REACTION * surprises_BK[origins_B1, chosen_BNS[..., step - 1]]
            variances_BNS[..., step] = 1 - _PERSISTENCE - _REACTION + carried_BN * variances_BNS[..., step - 1]
        return pool_BK6[origins_B1[..., None], chosen_BNS] * (self.sizes_BS[:, None] * variances_BNS**0.5)[..., None]

    @torch.inference_mode()
    def _candles_to_draw_from(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the context's candles for a size of 1 and their mirror images, their squared sizes, and their breaks.

        They are sorted by break and then by return. The mirror images keep the past's trend out of the paths.
        """
        network, length = self.forecaster.network, self.context_BTC.shape[1]
        first = max(1, min(WARM_UP, length // 4))
        past = Inputs(*(part[:, :length] for part in self.inputs))
        expected_BT = network(past.to(network.seasons.device), 1, last=length - first).log_sizes_BLS[..., 0].exp().cpu()
        expected_BT = expected_BT.maximum(past.sizes_BT[:, first:] / 8).double().numpy()  # as after a flat stretch
        moves_BT4 = past.moves_BT4[:, first:].numpy() / expected_BT[..., None]
        deviations_B11 = np.square(moves_BT4[..., :2].sum(-1)).mean(1)[:, None, None] ** 0.5
        moves_BT4[..., :2] *= self.forecaster.step_deviation / deviations_B11.clip(min=0.1)
        trade_BT2 = self.context_BTC[:, first:, 4:].clip(min=0) / expected_BT[..., None]
        mirrored_BT4 = moves_BT4[..., [0, 1, 3, 2]] * [-1, -1, 1, 1]
        pool_BK6 = np.concatenate([np.concatenate([moves, trade_BT2], -1) for moves in (moves_BT4, mirrored_BT4)], 1)

        surprises_BK = np.tile(past.sizes_BT[:, first:].numpy() / expected_BT, 2) ** 2
        surprises_BK /= surprises_BK.mean(1, keepdims=True).clip(min=1e-12)
        after_break_BK = np.tile((past.seasons_BU6[:, first:, -1] > 0).numpy(), 2)
        order = np.arange(len(pool_BK6))[:, None], np.lexsort((pool_BK6[..., :2].sum(-1), after_break_BK))
        return pool_BK6[order], surprises_BK[order], after_break_BK[order]
