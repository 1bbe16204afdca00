"""Possible futures of a history, sampled from a predictor and decoded by its tokenizer.

Shapes: B histories, P paths of each, N = B * P, T history, S steps, C the six channels. A token row has 7 numbers.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lmtrain.kline.calendar import fields
from lmtrain.kline.forecasting.forecaster import Sampling
from lmtrain.kline.predictor_network import KlinePredictor
from lmtrain.kline.tokenizer_network import KlineTokenizer
from lmtrain.kline.windows import WindowSpec, make_valid, unscale
from lmtrain.nn.cache import Fork
from lmtrain.nn.sampling import sample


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
        length, (paths, steps) = history_BTC.shape[1], noise.shape[1:3]
        done = self._anchored_paths(history_BTC, calendar, noise[:, :, : self.rescale_every])
        done = done.reshape(-1, *done.shape[2:])
        if steps > self.rescale_every:  # from here on each path has a history of its own, and so its own scaling
            done, calendar = np.concatenate([history_BTC.repeat(paths, 0), done], 1), calendar.repeat(paths, 0)
            for first in range(self.rescale_every, steps, self.rescale_every):
                own_noise = noise[:, :, first : first + self.rescale_every].reshape(len(done), 1, -1, 2)
                more = self._anchored_paths(done[:, -length:], calendar[:, first:], own_noise)
                done = np.concatenate([done, more[:, 0]], 1)
        return done[:, -steps:].reshape(-1, paths, steps, 6)

    def _anchored_paths(self, history_BTC: np.ndarray, calendar: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Sample paths, shifted so that they start at the real last close and not at its reconstruction."""
        decoded, last_close = self.raw_paths(history_BTC, calendar, noise), history_BTC[:, None, -1:, 3:4]
        paths_BPSC = decoded[:, :, 1:]
        paths_BPSC[..., :4] += last_close - decoded[:, :, :1, 3:4]
        paths_BPSC[:, :, :1, :1] = last_close
        return make_valid(paths_BPSC)

    @torch.inference_mode()
    def raw_paths(self, history_BTC: np.ndarray, calendar: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Sample as upstream does, giving (B, P, 1 + S, C): the rebuilt last candle, and then the steps."""
        length, (paths, steps) = history_BTC.shape[1], noise.shape[1:3]
        spec, device = replace(self.spec, lookback=length), self.tokenizer.head.weight.device
        known = torch.stack(self.tokenizer.encode(spec.scale(history_BTC).to(device)), -1)
        tokens = torch.zeros(len(known), length + steps, 7, dtype=torch.long, device=device)
        tokens[:, :length, :2], tokens[..., 2:] = known, tokens.new_tensor(calendar[:, : length + steps])
        tokens = tokens.repeat_interleave(paths, 0)
        self._sample_tokens(tokens, paths, torch.tensor(noise, dtype=torch.float32, device=device).flatten(0, 1))

        (s1, s2), fork = tokens[:, -self.context :, :2].unbind(-1), Fork()
        shared = s1.size(1) - steps - 1
        self.tokenizer.decode(s1[::paths, :shared], s2[::paths, :shared], fork=fork)
        scaled = self.tokenizer.decode(s1[:, shared:], s2[:, shared:], fork=fork, start=shared)
        mean, std = spec.statistics(history_BTC)
        return unscale(scaled.unflatten(0, (-1, paths)).cpu().numpy(), mean[:, None], std[:, None])

    def _sample_tokens(self, tokens: Tensor, paths: int, noise_NS2: Tensor) -> None:
        """Fill in s1 and s2 of the last S rows."""
        predictor, sampling = self.predictor, self.sampling
        options = (sampling.temperature, sampling.top_k, sampling.top_p)
        for step, row in enumerate(range(tokens.size(1) - noise_NS2.size(1), tokens.size(1))):
            seen = tokens[:, max(0, row - self.context) : row]
            if step == 0 or row > self.context:  # a window that slides changes every key in it
                fork = self._read_history(seen[:: paths if step == 0 else 1, :-1])
            position = seen.size(1) - 1
            h = predictor.hidden(seen[:, -1:], fork, position)
            tokens[:, row, 0] = sample(predictor.coarse_logits(h)[:, 0], *options, uniform_B=noise_NS2[:, step, 0])
            logits = predictor.fine_logits(h, tokens[:, row, :1], fork, None if sampling.unrotated else position)
            tokens[:, row, 1] = sample(logits[:, 0], *options, uniform_B=noise_NS2[:, step, 1])

    def _read_history(self, past_BT7: Tensor) -> Fork:
        fork, layer = Fork(), self.predictor.fine_attention
        h_BTD = self.predictor.hidden(past_BT7, fork)
        fork.remember(layer, *layer.keys_and_values(h_BTD, None if self.sampling.unrotated else 0))
        return fork
