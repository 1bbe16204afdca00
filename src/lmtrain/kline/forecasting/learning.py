"""The few steps of training by which an update learns from new candles.

It needs no Trainer: it takes seconds, is never resumed, and has to start quickly.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lmtrain.core.hardware import seed_generators

MOST_STEPS = 60
_CANDLES_A_STEP = 25  # so that a few new candles are not learnt by heart
_BATCH_SIZE = 16


class Lessons(NamedTuple):
    """A table's training windows, as a kind of model offers them."""

    ends: np.ndarray  # the row of each window's last candle
    loss: Callable[[np.ndarray], Tensor]  # of the windows with these indices
    length: int  # of a window
    rate: float  # AdamW's


def learn(network: nn.Module, lessons: Lessons, is_new: np.ndarray, seed: int) -> int:
    """Train on batches that end half in new candles and half anywhere, lest it forget. Return the steps taken."""
    new, rng = np.flatnonzero(is_new[lessons.ends]), np.random.default_rng(seed)
    steps = min(MOST_STEPS, -(-len(new) // _CANDLES_A_STEP))
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lessons.rate, betas=(0.9, 0.99), weight_decay=0.0)
    with torch.random.fork_rng([]), torch.enable_grad():
        seed_generators(weights[0].device, seed)
        network.train()
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = lessons.rate * min((step + 1) / 5, 1 - step / steps)
            batch = [rng.choice(windows, _BATCH_SIZE // 2) for windows in (new, len(lessons.ends))]
            lessons.loss(np.concatenate(batch)).backward()
            if nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                optimizer.step()
            optimizer.zero_grad()
    network.eval()
    return steps
