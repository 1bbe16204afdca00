"""Possible futures of a history, sampled from a predictor and decoded by its tokenizer.

Shapes: B histories, P paths of each, N = B * P, T history, S steps, C the six channels. A token row has 7 numbers.
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lmtrain.core.settings import Count, Natural, NonNegative, Positive
from lmtrain.kline.predictor import KlinePredictor
from lmtrain.kline.tokenizer import KlineTokenizer
from lmtrain.kline.windows import WindowSpec, make_valid, unscale
from lmtrain.nn.fork import Fork
from lmtrain.nn.sampling import sample

MIN_HISTORY = 16  # where the model names no lookback
MAX_HORIZON = 1000
MAX_PATHS = 2000


@dataclass(frozen=True)
class Sampling:
    """The options of a forecast. Cutting the tails, as upstream's top-p of 0.9 does, makes bands too narrow."""

    paths: Annotated[Count, Field(le=MAX_PATHS)] = 100
    seed: Natural = 0
    temperature: NonNegative = 1.0
    top_k: Count | None = None
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    lookback: Annotated[Count, Field(ge=2, le=8192)] | None = None  # None: the model's
    context: Annotated[Count, Field(ge=4)] | None = None  # likewise
    unrotated: bool = False  # draw fine tokens as upstream does, not as they were trained

    def luck(self, origins: np.ndarray, steps: int) -> np.ndarray:
        """Uniform numbers (B, P, S, 2) from each origin's time alone, so that no forecast depends on another."""
        seeds = origins.astype("datetime64[us]").view(np.uint64)
        draws = [np.random.default_rng([self.seed, int(seed)]).random((steps, self.paths, 2)) for seed in seeds]
        return np.stack(draws).swapaxes(1, 2)


@dataclass(frozen=True)
class Sampler:
    predictor: KlinePredictor
    tokenizer: KlineTokenizer
    sampling: Sampling
    spec: WindowSpec
    context: int  # the most tokens that either network sees
    stretch: int  # the most steps under one scaling

    def paths(self, history_BTC: np.ndarray, calendar: np.ndarray, luck: np.ndarray) -> np.ndarray:
        """Valid candles (B, P, S, C) that go on from the last close. `calendar` spans the history and the steps."""
        length, (paths, steps) = history_BTC.shape[1], luck.shape[1:3]
        done = self._anchored(history_BTC, calendar, luck[:, :, : self.stretch]).reshape(
            -1, min(steps, self.stretch), 6
        )
        if steps > self.stretch:  # from here on each path has a history of its own, and so its own scaling
            done, calendar = np.concatenate([history_BTC.repeat(paths, 0), done], 1), calendar.repeat(paths, 0)
            for first in range(self.stretch, steps, self.stretch):
                own_luck = luck[:, :, first : first + self.stretch].reshape(len(done), 1, -1, 2)
                more = self._anchored(done[:, -length:], calendar[:, first:], own_luck)
                done = np.concatenate([done, more[:, 0]], 1)
        return done[:, -steps:].reshape(-1, paths, steps, 6)

    def _anchored(self, history_BTC: np.ndarray, calendar: np.ndarray, luck: np.ndarray) -> np.ndarray:
        """Prices move from the real last close as they do from its reconstruction."""
        decoded, last_close = self.raw_paths(history_BTC, calendar, luck), history_BTC[:, None, -1:, 3:4]
        paths_BPSC = decoded[:, :, 1:]
        paths_BPSC[..., :4] += last_close - decoded[:, :, :1, 3:4]
        paths_BPSC[:, :, :1, :1] = last_close
        return make_valid(paths_BPSC)

    @torch.inference_mode()
    def raw_paths(self, history_BTC: np.ndarray, calendar: np.ndarray, luck: np.ndarray) -> np.ndarray:
        """What upstream computes, after the reconstruction of the history's last candle: (B, P, 1 + S, C)."""
        length, (paths, steps) = history_BTC.shape[1], luck.shape[1:3]
        spec, device = replace(self.spec, lookback=length), self.tokenizer.head.weight.device
        known = torch.stack(self.tokenizer.encode(spec.scale(history_BTC).to(device)), -1)
        tokens = torch.zeros(len(known), length + steps, 7, dtype=torch.long, device=device)
        tokens[:, :length, :2], tokens[..., 2:] = known, torch.tensor(calendar[:, : length + steps])
        tokens = tokens.repeat_interleave(paths, 0)
        self._draw(tokens, paths, torch.tensor(luck, dtype=torch.float32, device=device).flatten(0, 1))

        (s1, s2), fork = tokens[:, -self.context :, :2].unbind(-1), Fork()
        shared = s1.size(1) - steps - 1
        self.tokenizer.decode(s1[::paths, :shared], s2[::paths, :shared], fork=fork)
        scaled = self.tokenizer.decode(s1[:, shared:], s2[:, shared:], fork=fork, start=shared).unflatten(
            0, (-1, paths)
        )
        mean, std = spec.statistics(history_BTC)
        return unscale(scaled.cpu().numpy(), mean[:, None], std[:, None])

    def _draw(self, tokens: Tensor, paths: int, luck_NS2: Tensor) -> None:
        """Fill in s1 and s2 of the last S rows."""
        predictor, sampling = self.predictor, self.sampling
        options = (sampling.temperature, sampling.top_k, sampling.top_p)
        for step, row in enumerate(range(tokens.size(1) - luck_NS2.size(1), tokens.size(1))):
            seen = tokens[:, max(0, row - self.context) : row]
            if step == 0 or row > self.context:  # a window that slides changes every key in it
                fork = self._read(seen[:: paths if step == 0 else 1, :-1])
            position = seen.size(1) - 1
            h = predictor.hidden(seen[:, -1:], fork, position)
            tokens[:, row, 0] = sample(predictor.coarse_logits(h)[:, 0], *options, uniform_B=luck_NS2[:, step, 0])
            logits = predictor.fine_logits(h, tokens[:, row, :1], fork, None if sampling.unrotated else position)
            tokens[:, row, 1] = sample(logits[:, 0], *options, uniform_B=luck_NS2[:, step, 1])

    def _read(self, past_BT7: Tensor) -> Fork:
        fork, layer = Fork(), self.predictor.fine_attention
        h_BTD = self.predictor.hidden(past_BT7, fork)
        fork.remember(layer, *layer.keys_and_values(h_BTD, None if self.sampling.unrotated else 0))
        return fork
