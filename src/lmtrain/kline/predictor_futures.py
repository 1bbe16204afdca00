"""The predictor's futures: paths that are sampled token by token, decoded by its tokenizer, and then calibrated.

Raw paths drift and spread more than real prices bear out, so a `Calibration` shrinks or widens their moves to what the
validation split supports. A move is a close less the last real close.

Shapes: B histories, P paths of each, N = B * P, T history, S steps, C the six channels. A token row has 7 numbers.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lmtrain.kline.calendar import fields
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.forecasting.futures import (
    LEAST_DRIFT,
    Forecaster,
    Sampling,
    crps,
    in_order_of,
    quantiles,
    ranks,
    walk_deviation,
)
from lmtrain.kline.forecasting.moves import Shocks, find_shocks
from lmtrain.kline.forecasting.pauses import closed_before_steps, pause_factors
from lmtrain.kline.predictor_network import KlinePredictor
from lmtrain.kline.tokenizer_network import KlineTokenizer
from lmtrain.kline.windows import CLOSE, OPEN, VOLUME, WindowSpec, make_valid, unscale
from lmtrain.nn.cache import Fork
from lmtrain.nn.sampling import sample

BAND = (0.05, 0.95)  # the quantiles whose coverage a calibration fits
# The values that a calibration chooses among.
_DRIFTS = np.linspace(LEAST_DRIFT, 1, 20)
_BLENDS = np.linspace(0, 1, 5)
_WALK_SHARES = (0.25, 0.5, 0.75)  # never 0: tokens give few distinct closes, and a tail would be one of them
# Scaled prices are clipped, and few codes lie near the clip. From the first of these many deviations to the second,
# the paths lose their room to go further, and a random walk takes over.
_CRAMPED, _CLIPPED = 3.0, 4.0

_BATCH_NUMBERS = 2**16  # origins times paths times the predictor's width


@dataclass(frozen=True)
class KronosSampler:
    """Samples uncalibrated paths from a Kronos predictor and its tokenizer."""

    predictor: KlinePredictor
    tokenizer: KlineTokenizer
    sampling: Sampling
    spec: WindowSpec
    context: int  # the most tokens that either network sees
    rescale_every: int  # the most steps under one scaling

    def sample(self, history_BTC: np.ndarray, times_BT: np.ndarray) -> np.ndarray:
        """Return valid candles (B, P, S, C) in real prices, which continue each history from its last close."""
        length = history_BTC.shape[1]
        noise = self.sampling.noise(times_BT[:, length - 1], times_BT.shape[1] - length, 2)
        return self._paths(history_BTC, fields(times_BT), noise)

    def _paths(self, history_BTC: np.ndarray, calendar: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Sample all steps, scaling anew after each `rescale_every`. `calendar` spans the history and the steps."""
        length = history_BTC.shape[1]
        _, paths, steps, _ = noise.shape
        done = self._anchored_paths(history_BTC, calendar, noise[:, :, : self.rescale_every])
        done = done.reshape(-1, *done.shape[2:])
        if steps > self.rescale_every:  # from here on each path has a history of its own, and so its own scaling
            done = np.concatenate([history_BTC.repeat(paths, 0), done], 1)
            calendar = calendar.repeat(paths, 0)
            for first in range(self.rescale_every, steps, self.rescale_every):
                own_noise = noise[:, :, first : first + self.rescale_every].reshape(len(done), 1, -1, 2)
                more = self._anchored_paths(done[:, -length:], calendar[:, first:], own_noise)
                done = np.concatenate([done, more[:, 0]], 1)
        return done[:, -steps:].reshape(-1, paths, steps, len(CHANNELS))

    def _anchored_paths(self, history_BTC: np.ndarray, calendar: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Sample paths, shifted so that they start at the real last close and not at its reconstruction."""
        decoded = self.raw_paths(history_BTC, calendar, noise)
        last_close = history_BTC[:, None, -1:, CLOSE, None]
        paths_BPSC = decoded[:, :, 1:]
        paths_BPSC[..., :VOLUME] += last_close - decoded[:, :, :1, CLOSE, None]
        paths_BPSC[:, :, :1, OPEN, None] = last_close
        return make_valid(paths_BPSC)

    @torch.inference_mode()
    def raw_paths(self, history_BTC: np.ndarray, calendar: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Sample as upstream does, giving (B, P, 1 + S, C): the rebuilt last candle, and then the steps."""
        length = history_BTC.shape[1]
        _, paths, steps, _ = noise.shape
        spec = replace(self.spec, lookback=length)
        device = self.tokenizer.head.weight.device
        known = torch.stack(self.tokenizer.encode(spec.scale(history_BTC).to(device)), -1)
        tokens = torch.zeros(len(known), length + steps, 7, dtype=torch.long, device=device)
        tokens[:, :length, :2] = known
        tokens[..., 2:] = tokens.new_tensor(calendar[:, : length + steps])
        tokens = tokens.repeat_interleave(paths, 0)
        self._sample_tokens(tokens, paths, torch.tensor(noise, dtype=torch.float32, device=device).flatten(0, 1))

        # The paths of a history share all but its last candle, so those are decoded once, into the cache.
        s1, s2 = tokens[:, -self.context :, :2].unbind(-1)
        fork = Fork()
        shared = s1.size(1) - steps - 1
        self.tokenizer.decode(s1[::paths, :shared], s2[::paths, :shared], fork=fork)
        scaled = self.tokenizer.decode(s1[:, shared:], s2[:, shared:], fork=fork, start=shared)
        mean, std = spec.statistics(history_BTC)
        return unscale(scaled.unflatten(0, (-1, paths)).cpu().numpy(), mean[:, None], std[:, None])

    def _sample_tokens(self, tokens: Tensor, paths: int, noise_NS2: Tensor) -> None:
        """Fill in s1 and s2 of the last S rows."""
        predictor = self.predictor
        sampling = self.sampling
        options = (sampling.temperature, sampling.top_k, sampling.top_p)
        for step, row in enumerate(range(tokens.size(1) - noise_NS2.size(1), tokens.size(1))):
            seen = tokens[:, max(0, row - self.context) : row]
            if step == 0:  # the paths of a history are still alike, so one of them is read for all
                fork = self._read_history(seen[::paths, :-1])
            elif row > self.context:  # a window that slides changes every key in it
                fork = self._read_history(seen[:, :-1])
            position = seen.size(1) - 1
            h = predictor.hidden(seen[:, -1:], fork, position)
            tokens[:, row, 0] = sample(predictor.coarse_logits(h)[:, 0], *options, uniform_B=noise_NS2[:, step, 0])
            logits = predictor.fine_logits(h, tokens[:, row, :1], fork, None if sampling.unrotated else position)
            tokens[:, row, 1] = sample(logits[:, 0], *options, uniform_B=noise_NS2[:, step, 1])

    def _read_history(self, past_BT7: Tensor) -> Fork:
        fork = Fork()
        layer = self.predictor.fine_attention
        h_BTD = self.predictor.hidden(past_BT7, fork)
        fork.remember(layer, *layer.keys_and_values(h_BTD, None if self.sampling.unrotated else 0))
        return fork


@dataclass(frozen=True)
class Calibration:
    drift: float  # the share of the median move that is kept
    blend: float  # how far the width follows the paths' own (1) and not the recent volatility (0)
    widths: list[float]  # a factor for each step; the last serves for later ones
    walk_share: float = 0.0  # how far each quantile of the spread is that of a random walk

    @classmethod
    def fit(cls, moves_BPS: np.ndarray, outcomes_BS: np.ndarray, walk_BS: np.ndarray) -> "Calibration":
        """Fit the drift for the least MAE, the widths for the band's coverage, and the rest for the least CRPS."""
        # Errors count in units of each origin's volatility, because symbols differ in price.
        least_volatility = np.median(walk_BS[:, 0]) / 100
        weights_B1 = 1 / np.maximum(walk_BS[:, :1], least_volatility or 1)
        medians_BS = np.median(moves_BPS, axis=1)
        drift = min(_DRIFTS, key=lambda drift: (abs(drift * medians_BS - outcomes_BS) * weights_B1).mean())

        def score(calibration: "Calibration") -> float:
            return (crps(calibration.moves(moves_BPS, walk_BS), outcomes_BS) * weights_B1).mean()

        shapes = [cls(float(drift), float(blend), [], share) for blend in _BLENDS for share in _WALK_SHARES]
        return min((shape.refit(moves_BPS, outcomes_BS, walk_BS) for shape in shapes), key=score)

    def refit(self, moves_BPS: np.ndarray, outcomes_BS: np.ndarray, walk_BS: np.ndarray) -> "Calibration":
        """Fit the widths alone."""
        low, high = quantiles(replace(self, drift=0.0, widths=[1.0]).moves(moves_BPS, walk_BS), BAND)
        errors_BS = outcomes_BS - self.drift * np.median(moves_BPS, axis=1)
        reach_BS = np.where(errors_BS > 0, high, -low)
        needed_BS = np.divide(abs(errors_BS), reach_BS, out=np.ones_like(reach_BS), where=reach_BS > 0)
        widths_S = np.quantile(needed_BS, BAND[1] - BAND[0], axis=0, method="weibull")
        return replace(self, drift=round(self.drift, 2), widths=widths_S.round(4).tolist())

    def moves(self, moves_BPS: np.ndarray, walk_BS: np.ndarray) -> np.ndarray:
        """Return the calibrated moves."""
        medians_B1S = np.median(moves_BPS, axis=1, keepdims=True)
        spread_BPS = moves_BPS - medians_B1S
        # Each side by itself: paths that stray do so to one side, and would widen the band on both.
        above_B1S, below_B1S = (2 * side.clip(min=0).mean(1, keepdims=True) for side in (spread_BPS, -spread_BPS))
        own_BPS = np.where(spread_BPS > 0, above_B1S, below_B1S)
        towards_walk_BPS = np.divide(walk_BS[:, None], own_BPS, out=np.ones_like(own_BPS), where=own_BPS > 0)
        widths_S = np.take(self.widths, np.arange(moves_BPS.shape[2]), mode="clip")
        spread_BPS = _mixed_with_walk(spread_BPS * towards_walk_BPS ** (1 - self.blend), walk_BS, self.walk_share)
        return self.drift * medians_B1S + spread_BPS * widths_S

    def apply(self, paths_BPSC: np.ndarray, history_BTC: np.ndarray) -> np.ndarray:
        """Move each candle to its calibrated close."""
        closes_BPS = paths_BPSC[..., CLOSE]
        last = history_BTC[:, -1:, CLOSE, None]
        walk_BS = walk_deviation(history_BTC, closes_BPS.shape[2])
        return with_closes(paths_BPSC, last + self.moves(closes_BPS - last, walk_BS))


def _mixed_with_walk(moves_BPS: np.ndarray, walk_BS: np.ndarray, share: float | np.ndarray) -> np.ndarray:
    """Average each move with that of its rank in a random walk, whose logistic tails are fatter than normal."""
    levels_BPS = (ranks(moves_BPS) + 0.5) / moves_BPS.shape[1]
    of_walk_BPS = walk_BS[:, None] * np.log(levels_BPS / (1 - levels_BPS)) * 3**0.5 / np.pi
    return (1 - share) * moves_BPS + share * of_walk_BPS


def _beyond_the_codes(paths_BPSC: np.ndarray, history_BTC: np.ndarray) -> np.ndarray:
    """Hand over to a random walk after a crash or a spike, whose last close leaves the tokens no room to go on."""
    closes_BT = history_BTC[..., CLOSE]
    last_B11 = closes_BT[:, -1, None, None]
    deviations_B = abs(closes_BT[:, -1] - closes_BT.mean(1)) / np.maximum(closes_BT.std(1), np.finfo(float).tiny)
    share_B11 = np.interp(deviations_B, [_CRAMPED, _CLIPPED], [0, 1])[:, None, None]
    if not share_B11.any():
        return paths_BPSC
    walk_BS = walk_deviation(history_BTC, paths_BPSC.shape[2])
    return with_closes(paths_BPSC, last_B11 + _mixed_with_walk(paths_BPSC[..., CLOSE] - last_B11, walk_BS, share_B11))


def _widened(paths_BPSC: np.ndarray, history_BTC: np.ndarray, shocks: Shocks, pauses_BS: np.ndarray) -> np.ndarray:
    """Move paths from the calm last close to the real one, and add the variance of shocks and of long pauses."""
    calm_B1, last_B1 = shocks.calm_BTC[:, -1:, CLOSE], history_BTC[:, -1:, CLOSE]
    own_B1 = np.square(np.diff(np.log(shocks.calm_BTC[..., CLOSE].clip(min=np.finfo(float).tiny)))).mean(1)[:, None]
    wanted_BS = (np.maximum(own_B1, shocks.earlier_BS) + shocks.last_BS) * pauses_BS**2
    added_BS = (wanted_BS - own_B1).cumsum(1)
    rows = np.flatnonzero((added_BS[:, -1] > 0) & (history_BTC[..., CLOSE] > 0).all(1))
    moved_BPSC = paths_BPSC[rows]
    moved_BPSC[..., :VOLUME] *= (last_B1[rows] / calm_B1[rows])[..., None, None]
    last_B11 = last_B1[rows, None]
    returns_BPS = np.log((moved_BPSC[..., CLOSE] / last_B11).clip(min=0.01))
    of_walk_BPS = _mixed_with_walk(returns_BPS, added_BS[rows] ** 0.5, 1.0)
    medians_B1S = np.median(returns_BPS, axis=1, keepdims=True)
    spread_BPS = np.sign(of_walk_BPS) * np.hypot(returns_BPS - medians_B1S, of_walk_BPS)
    paths_BPSC = paths_BPSC.copy()
    paths_BPSC[rows] = with_closes(moved_BPSC, last_B11 * np.exp(medians_B1S + spread_BPS))
    return paths_BPSC


def with_closes(paths_BPSC: np.ndarray, new_close: np.ndarray) -> np.ndarray:
    """Move each candle to a new close. It keeps its wicks, and its gap from the previous close."""
    open_, high, low, close, volume, amount = np.moveaxis(paths_BPSC, -1, 0)
    new_open = open_.copy()
    new_open[..., 1:] += (new_close - close)[..., :-1]
    high = np.maximum(new_open, new_close) + (high - np.maximum(open_, close))
    low = np.minimum(new_open, new_close) + (low - np.minimum(open_, close))
    return make_valid(np.stack([new_open, high, low, new_close, volume, amount], -1))


@dataclass(frozen=True)
class SampledPaths:
    """The `Futures` of a model that knows no more than the paths that it has drawn."""

    paths_BPSC: np.ndarray
    floor_B111: np.ndarray  # a price that has been positive stays so

    def closes(self) -> np.ndarray:
        return self.paths()[..., CLOSE]

    def paths(self, shocks_BNS: np.ndarray | None = None) -> np.ndarray:
        paths_BPSC = self.paths_BPSC.copy()
        if shocks_BNS is not None:  # tokens have no order to follow a shock by, so each step's closes are dealt anew
            template_BPS = shocks_BNS[:, : paths_BPSC.shape[1]].cumsum(-1)
            paths_BPSC = with_closes(paths_BPSC, in_order_of(template_BPS, paths_BPSC[..., CLOSE]))
        paths_BPSC[..., :VOLUME] = paths_BPSC[..., :VOLUME].clip(min=self.floor_B111)
        return paths_BPSC


class KronosForecaster(Forecaster):
    """The sampler, with its paths calibrated."""

    def __init__(
        self, sampler: KronosSampler, calibration: Calibration | None, lookback: int, least_history: int
    ) -> None:
        super().__init__(sampler.sampling, lookback, least_history, scored_history=lookback)
        self.sampler = sampler
        self.calibration = calibration

    def origins_at_once(self, steps: int) -> int:
        return max(1, _BATCH_NUMBERS // (self.sampling.paths * max(64, self.sampler.predictor.config.width)))

    def has_signal(self, steps: int) -> bool:
        return self.calibration is not None and self.calibration.drift > LEAST_DRIFT

    def futures(self, history_BTC: np.ndarray, times_BT: np.ndarray) -> SampledPaths:
        steps = times_BT.shape[1] - history_BTC.shape[1]
        shocks = find_shocks(history_BTC, steps)
        paths_BPSC = self.sampler.sample(shocks.calm_BTC, times_BT)
        if self.calibration:
            paths_BPSC = self.calibration.apply(paths_BPSC, shocks.calm_BTC)
        paths_BPSC = _beyond_the_codes(paths_BPSC, shocks.calm_BTC)
        paths_BPSC = _widened(paths_BPSC, history_BTC, shocks, pause_factors(closed_before_steps(times_BT, steps)))
        lowest = history_BTC[..., :VOLUME].min((1, 2))[:, None, None, None]
        return SampledPaths(paths_BPSC, np.where(lowest > 0, lowest / 100, -np.inf))

    def calibration_data(self, candles: pd.DataFrame, origins: np.ndarray, steps: int) -> list[np.ndarray]:
        """Return what a calibration is fitted to: the paths' moves, the real ones, and a random walk's deviations."""
        parts = [
            (
                batch.futures.closes() - batch.last_close_B1[:, None],
                batch.outcomes_BS(candles) - batch.last_close_B1,
                walk_deviation(batch.history_BTC, steps),
            )
            for batch in self.forecast(candles, origins, steps)
        ]
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
