"""The schedules that `schedule=` chooses. Lengths are shares of the budget, so each fits any number of steps."""

import math
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from lmtrain.core.settings import Positive, Share, ShareBelowOne, keeps_settings
from lmtrain.errors import UserError

ScheduleFactory = Callable[[Optimizer, int], LRScheduler]  # (optimiser, budget in optimiser steps)


@keeps_settings
def constant() -> ScheduleFactory:
    """Keep the peak rate throughout."""
    return _warm_up_then(0.0, lambda progress: 1.0)


@keeps_settings
def cosine(warmup: ShareBelowOne = 0.05, floor: Share = 0.0) -> ScheduleFactory:
    """Rise to the peak, then follow half a cosine down to `floor` times the peak."""

    def factor(progress: float) -> float:
        return floor + (1 - floor) * (1 + math.cos(math.pi * max(0, progress - warmup) / (1 - warmup))) / 2

    return _warm_up_then(warmup, factor)


@keeps_settings
def hold_decay(warmup: ShareBelowOne = 0.02, decay: Share = 0.7, floor: Share = 0.0) -> ScheduleFactory:
    """Rise to the peak, hold it, then fall in a line over the last `decay` of the budget."""
    if warmup + decay > 1:
        raise UserError(f"schedule.warmup={warmup} and schedule.decay={decay} add up to over 1. Lower one of them.")

    def factor(progress: float) -> float:
        height = min(1, (1 - progress) / decay) if decay else 1
        return floor + (1 - floor) * height

    return _warm_up_then(warmup, factor)


@keeps_settings
def one_cycle(warmup: ShareBelowOne = 0.03, div_factor: Positive = 10.0) -> ScheduleFactory:
    """Follow torch's OneCycleLR, from `1 / div_factor` of the peak. It also cycles Adam's first beta."""

    def build(optimizer: Optimizer, steps: int) -> LRScheduler:
        peaks = [group["lr"] for group in optimizer.param_groups]
        steps = max(steps, 2)  # a single step would be the last, at a rate of nearly 0
        rise = warmup if warmup * steps != 1 else warmup * (1 - 1e-9)  # torch divides by zero at a rise of one step
        return OneCycleLR(optimizer, peaks, total_steps=steps, pct_start=rise, div_factor=div_factor)

    return build


def _warm_up_then(warmup: float, factor: Callable[[float], float]) -> ScheduleFactory:
    def build(optimizer: Optimizer, steps: int) -> LRScheduler:
        rise = max(1, round(warmup * steps))
        return LambdaLR(optimizer, lambda step: (step + 1) / rise if step < rise else factor(min(1, step / steps)))

    return build
