"""`minutes=`: from a time to the FLOPs that size a network, and from a measured pace to a number of steps.

The clock has its say before the first step, and never again. What it has decided is stored with the run, as `Timing`.
"""

import logging
import math
import time
from bisect import bisect_right
from dataclasses import dataclass, replace
from pathlib import Path

from lmtrain.config.identity import command_digest
from lmtrain.config.settings import Request, Section, Settings
from lmtrain.config.trainer import on_this_machine
from lmtrain.config.validation import find_task, validate_settings
from lmtrain.core.data import TaskData
from lmtrain.core.stored import RUN_FILE
from lmtrain.errors import UserError
from lmtrain.training import speed
from lmtrain.training.plan import Plan, Timing, score_limit_for, seconds_so_far, steps_so_far
from lmtrain.training.run_folder import Run

log = logging.getLogger(__name__)

_AIM = 0.98  # of the time, as users would rather have a run end early than late
_LEAST_TRAINING = 0.2  # of the time, however long the preparation took
_SCORING = 0.08  # of the time, at most
_USUAL_OVERHEAD = 20  # seconds of imports, preparation, timing and scoring
_MOST_STEPS = 10**9


@dataclass(frozen=True)
class Pace:
    """The seconds that each part of a run takes."""

    step: float
    validation: float  # with its text samples
    checkpoint: float
    start: float  # from calling the Trainer to its first validation
    ending: float  # all that follows the last step, but for the examples of the final scoring
    scored_example: float

    def seconds(self, steps: int, scored: int, config: Section) -> float:
        """Return the time of a whole run of these steps, whose final scoring takes this many examples."""
        validations = 1 + math.ceil(steps / config["eval_every"])
        # A new best is saved and exported. In a run of many validations, most bring none.
        bests = min(validations, 5 * math.sqrt(validations))
        checkpoints = 2 * bests + math.ceil(steps / config["checkpoint_every"])
        training = steps * self.step + validations * self.validation + checkpoints * self.checkpoint
        return self.start + training + self.ending + scored * self.scored_example

    def steps_in(self, seconds: float, scored: int, config: Section) -> int:
        """Return the most steps that a run of this length can have, which may be none."""
        return bisect_right(range(1, _MOST_STEPS), seconds, key=lambda steps: self.seconds(steps, scored, config))


def with_flops(request: Request) -> Request:
    """Give a new run under `minutes=` the FLOPs that this machine does in that time, for its task to choose sizes by.

    Sizes are part of a default folder's name. So a command that has begun a run gets the same FLOPs again.
    """
    if request.resumes or not request.values.get("minutes") or not find_task(request.values).defaults:
        return request
    values = validate_settings(request)
    flops = None if values["run_dir"] else _earlier_flops(request)
    if flops is None:
        seconds = 60 * values["minutes"]
        rate = speed.training_flops_per_second(on_this_machine(values["trainer"]))
        flops = float(f"{rate * max(seconds / 2, seconds - _USUAL_OVERHEAD):.2g}")
    return replace(request, measured_flops=flops)


def _earlier_flops(request: Request) -> float | None:
    command = command_digest(request)
    for file in sorted(Path("runs", request.experiment).glob(f"*/{RUN_FILE}")):
        try:
            measured = Run(file.parent).stored_plan().get("measured_flops", {})
        except UserError:  # another run's damage is no concern of this one
            continue
        if command in measured:
            return measured[command]
    return None


def fit_to_time(pace: Pace, settings: Settings, plan: Plan, data: TaskData) -> Timing:
    """Decide the steps and the final scoring that fill what is left of `minutes`.

    A run that is being extended keeps the steps that it has, and gets those that fit into its further minutes.
    """
    done, spent = steps_so_far(plan.previous), seconds_so_far(plan.run, plan.previous)
    total, elapsed = 60 * settings["minutes"] - spent, time.monotonic() - settings.request.began
    most = (plan.most_steps or _MOST_STEPS) - done

    limit = score_limit_for(settings, done + min(most, total / pace.step), data)
    if settings["score_limit"] == "auto" and data.count_scored(limit) * pace.scored_example > _SCORING * total:
        affordable = int(_SCORING * total / pace.scored_example / len(data.held_out_sizes))
        limit = min(limit or affordable, max(affordable, data.val_limit))
    scored = data.count_scored(limit)

    least = max(1, int(_LEAST_TRAINING * total / pace.step))
    steps = min(most, max(least, pace.steps_in(_AIM * total - elapsed, scored, plan.config)))
    seconds = elapsed + pace.seconds(steps, scored, plan.config)
    if seconds > 1.1 * total:
        log.warning(
            f"minutes={settings['minutes']:.3g} is too short here. Preparing took {elapsed:.0f} s, and with "
            f"{steps:,} steps and the scoring, the run will take about {in_words(seconds)}."
        )
    is_whole = scored == data.count_scored(None)
    return Timing(settings["minutes"], done + steps, None if is_whole else limit, spent + seconds, done > 0)


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} minutes" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} hours"
