"""Timing a run before it starts: a throwaway copy goes through all of it, with few steps and a short final scoring.

It has the run's own devices, loaders and callbacks, so that what is timed is what will happen. The user's callbacks and
loggers stay out, as they may act on the world.
"""

import copy
import gc
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any

from lightning import Callback, Trainer

from lmtrain.config.settings import BaseModels, Settings
from lmtrain.core.data import TaskData
from lmtrain.training.build import build_module
from lmtrain.training.loop import Loop
from lmtrain.training.plan import Plan
from lmtrain.training.run_folder import Run
from lmtrain.training.timing import Pace

log = logging.getLogger(__name__)

_SHARE, _LEAST_SECONDS, _MOST_SECONDS = 0.03, 1.5, 15  # of a run's time, for which steps are timed
_STEPS = 10**6  # a budget that is never reached, and whose warm-up keeps the rate low
_SCORED = 64  # examples of each held-out split
_STEPS_TO_AGREE = 10


def rehearse(settings: Settings, plan: Plan, models: BaseModels, data: TaskData, signals: list[int]) -> Pace:
    """Return the pace of the first rank. Every rank calls it."""
    seconds = min(max(_SHARE * 60 * (settings["minutes"] or 0), _LEAST_SECONDS), _MOST_SECONDS)
    log.info(
        "Timing a few steps, a validation and the scoring" + (", after compiling" if plan.config["compile"] else "")
    )
    plan = replace(plan, run=Run(plan.run.path / ".rehearsal")).with_steps(_STEPS, _SCORED)
    no_stops = {"early_stopping.patience": None, "early_stopping.target": None, "checkpoint_every": _STEPS}
    config = plan.config.updated(no_stops | {"trainer.profiler": None, "callbacks": {}, "loggers": {}})
    try:
        with _quietly():
            module = build_module(settings, models, copy.copy(data))
            pace = _time(Loop(settings, replace(plan, config=config), module, 0), seconds, signals)
    finally:
        shutil.rmtree(plan.run.path, ignore_errors=True)
    del module
    gc.collect()  # it is in a cycle with its Trainer
    return pace


def _time(loop: Loop, seconds: float, signals: list[int]) -> Pace:
    watch = Stopwatch(loop, seconds)
    loop.trainer.callbacks.insert(0, watch)  # type: ignore[attr-defined]
    loop.checkpoints.signals = signals
    began = time.monotonic()
    loop.train()
    trained = time.monotonic()
    loop.load_best()
    finish_began = time.monotonic()
    with loop.module.as_loaded():
        finish = 0.0 if loop.module.is_sharded else loop.module.time_finish()
    finish_took = time.monotonic() - finish_began
    loop.score()
    loop.module.notes()
    loop.close_loggers()
    ending = time.monotonic() - trained - finish_took + finish - watch.scoring

    scored = loop.data.count_scored(_SCORED)
    pace = Pace(
        step=seconds_a_step(watch.marks),
        # The first validation also imports and warms up.
        validation=median(watch.validations[1:] or watch.validations),
        checkpoint=watch.last_saves / 3,  # the last step is saved as the best, exported, and saved as the last
        start=watch.started - began,
        ending=ending + (0 if scored else watch.scoring),  # a plain data module's splits are scored whole
        scored_example=watch.scoring / scored if scored else 0,
    )
    return loop.trainer.strategy.broadcast(pace)


def seconds_a_step(marks: list[tuple[int, float]]) -> float:
    """Return the pace from the steps' numbers and the times at which they ended.

    The first fifth warms up. The rest is cut in three, and the median of their means counts: a mean has the work that
    comes every few steps, and a median passes over a moment in which another program took the machine.
    """
    marks = marks[(len(marks) - 1) // 5 :]
    edges = [marks[place] for place in sorted({third * (len(marks) - 1) // 3 for third in range(4)})]
    return median((end[1] - start[1]) / (end[0] - start[0]) for start, end in pairwise(edges))


class Stopwatch(Callback):
    """Times the steps apart from the validations and their saving, and ends training after `seconds`."""

    def __init__(self, loop: Loop, seconds: float) -> None:
        self.loop, self.seconds = loop, seconds
        self.started = 0.0
        self.marks: list[tuple[int, float]] = []  # each step, and its end on a clock that stops for validations
        self.validations: list[float] = []
        self.last_saves = 0.0
        self.scoring = 0.0  # in the batches of the final scoring
        self._paused = 0.0
        self._validation: tuple[float, float] | None = None  # the time and the saving time as it began
        self._batch_began = self._deadline = 0.0

    def on_sanity_check_start(self, *_: Any) -> None:
        self.started = time.monotonic()

    def on_validation_start(self, trainer: Trainer, _: Any) -> None:
        if trainer.state.fn == "fit":
            self._validation = time.monotonic(), self.loop.checkpoints.saving_seconds

    def on_train_batch_start(self, *_: Any) -> None:
        if self._validation:
            pause = time.monotonic() - self._validation[0]
            saves = self.loop.checkpoints.saving_seconds - self._validation[1]
            self._paused += pause
            self.validations.append(pause - saves)
            self.last_saves, self._validation = saves, None

    def on_train_end(self, *_: Any) -> None:
        self.on_train_batch_start()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        module = self.loop.module
        if module.finished_step is None:
            return
        self.marks.append((trainer.global_step, time.monotonic() - self._paused))
        if len(self.marks) == 1:  # the first step may compile, so the time counts from its end
            self._deadline = time.monotonic() + self.seconds
            return
        if module.runs_ahead and trainer.world_size > 1 and len(self.marks) % _STEPS_TO_AGREE:
            return  # agreeing would make the device wait
        is_over = time.monotonic() > self._deadline
        trainer.should_stop = trainer.strategy.reduce_boolean_decision(is_over, all=False)

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._batch_began = time.monotonic()

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn != "fit":
            self.scoring += time.monotonic() - self._batch_began

    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end


@contextmanager
def _quietly() -> Iterator[None]:
    """Say nothing, as the run itself will say it all."""
    logger = logging.getLogger("lmtrain")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
