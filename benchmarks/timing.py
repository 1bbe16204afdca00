"""Our steps as Lightning takes them, timed in turn with a peer's so that the machine's noise falls on both alike.

As a script, it runs an experiment for some steps in a fresh process: python benchmarks/timing.py STEPS NAME
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import torch
from lightning import Callback

import lmtrain
from lmtrain.training import loop

US = "lmtrain"
Times = dict[str, list[float]]


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(job: Callable[[], object]) -> float:
    began = now()
    job()
    return now() - began


def in_turn(jobs: dict[str, Callable], rounds: int) -> Times:
    """After a round that warms up."""
    measured = [[timed(job) for job in jobs.values()] for _ in range(rounds + 1)][1:]
    return dict(zip(jobs, zip(*measured, strict=True), strict=True))


def compare(name: str, theirs: list[float], ours: list[float]) -> None:
    """Prints how many times as fast we are: the median of the rounds, and their middle half."""
    low, ratio, high = np.quantile(np.divide(theirs, ours), [0.25, 0.5, 0.75])
    seconds = f"{statistics.median(theirs):.3g} s / {statistics.median(ours):.3g} s"
    print(f"{name:62} {seconds:22} {ratio:5.2f}x ({low:.2f} to {high:.2f})", flush=True)


class _Enough(BaseException):
    pass


class Stopwatch(Callback):
    """A step's time is all that passes between two batches' ends, less validation and the peers' turns."""

    def __init__(self, steps: int, peers: Callable[..., dict[str, Callable]] | None) -> None:
        self.steps, self.make_peers, self.times = steps, peers, {US: []}

    def on_train_start(self, trainer, module) -> None:
        self.module, self.peers = module, self.make_peers(module) if self.make_peers else {}
        self.began = now()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx) -> None:
        self.times[US].append(now() - self.began)
        for name, step in self.peers.items():
            self.times.setdefault(name, []).append(timed(lambda step=step: step(batch)))
        if len(self.times[US]) == self.steps:
            raise _Enough
        self.began = now()

    def on_validation_end(self, trainer, module) -> None:
        self.began = now()


def watch(experiment: str, *overrides: str, steps: int, peers: Callable | None = None) -> Stopwatch:
    """Trains for `steps` of the run's own budget. `peers` gives their steps, from our module."""
    stopwatch, build = Stopwatch(steps, peers), loop.build_trainer

    def with_stopwatch(settings, data, callbacks, loggers):
        return build(settings, data, [*callbacks, stopwatch], loggers)

    patch = mock.patch.object(loop, "build_trainer", with_stopwatch)
    with (
        TemporaryDirectory() as folder,
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()),
        patch,
        suppress(_Enough),
    ):
        lmtrain.train(experiment, f"run_dir={folder}", *overrides)
    return stopwatch


def steps_beside(peers: Callable, steps: int, experiment: str, *overrides: str) -> Times:
    """Without the first three, which warm up and compile."""
    times = watch(experiment, "data.val_limit=8", *overrides, steps=steps + 3, peers=peers).times
    return {name: seconds[3:] for name, seconds in times.items()}


def steps_a_second(steps: int, experiment: str, environment: dict[str, str]) -> float:
    """In a fresh process, from the twentieth step on."""
    return float(subprocess.check_output([sys.executable, __file__, str(steps), experiment], env=environment))


def matmul_limit(dtype: torch.dtype) -> float:
    """In FLOP a second."""
    x = torch.randn(2048, 2048).to(dtype)
    return 2 * 2048**3 / min(timed(lambda: x @ x) for _ in range(10))


if __name__ == "__main__":
    print(1 / statistics.mean(watch(sys.argv[2], "data.val_limit=8", steps=int(sys.argv[1])).times[US][20:]))
