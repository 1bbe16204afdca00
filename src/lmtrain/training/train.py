"""A run from start to end. `train` shows the whole sequence, and the other files of this folder are its steps."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from lmtrain.config.resolve import resolve_settings
from lmtrain.config.settings import Request, Settings
from lmtrain.config.validation import validate_settings
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import Interrupted, Killed, OutOfMemory, UserError
from lmtrain.loading import load_part
from lmtrain.training import logs
from lmtrain.training.build import prepare_data
from lmtrain.training.fit import fit
from lmtrain.training.plan import Plan, make_plan
from lmtrain.training.ranks import Ranks, with_ranks
from lmtrain.training.run_folder import Run
from lmtrain.training.summary import summarise

log = logging.getLogger(__name__)


def launch(request: Request, should_stop: Callable[[], bool] = lambda: False) -> Run:
    """Meet the other ranks if a launcher started any, resolve the settings once, and train."""
    trainer = validate_settings(request)["trainer"]
    return with_ranks(partial(_resolve_and_train, request), trainer, request.swept is not None, should_stop)


def _resolve_and_train(request: Request, ranks: Ranks) -> Run:
    return train(ranks.on_first(resolve_settings, request), ranks)


def train(settings: Settings, ranks: Ranks) -> Run:
    """Train one experiment to its end, or resume it, and return its run folder.

    One device, ranks that we start, and ranks that torchrun or SLURM started all go through this sequence.
    `settings.task` is the model's entry in `lmtrain.tasks`, and nothing here knows more about the model than that.
    """
    data = ranks.on_first(prepare_data, settings)  # refuses bad input before anything is written
    plan = ranks.on_first(make_plan, settings, data)  # resolves each `auto`; the settings stay as they were given
    with ranks.enter_on_first(plan.claim_run_folder()) as first_step:
        if first_step is not None:  # or the run is complete already
            ranks.check_access(plan.run, data)
            # The frozen models that the task builds on: those that the user named, and those to train first.
            parts = {**settings.parts, **{name: _train_stage(name, settings, plan, ranks) for name in settings.stages}}
            with _add_recovery_advice(settings, plan, ranks):
                ranks.on_each(partial(fit, settings, plan, data, parts, first_step), plan.run)
    summary = summarise(plan.run, plan.baseline, plan.next_verb) if ranks.is_first else ""
    return Run(plan.run.path, summary)


def _train_stage(name: str, settings: Settings, plan: Plan, ranks: Ranks) -> TrainedModel:
    """Train a model that the task builds on, as a run of its own inside this run's folder."""
    stage = next(stage for stage in settings.task.stages if stage.name == name)
    if plan.previous:  # the stage is over, and this run's checkpoints hold its model
        return ranks.on_first(load_part, plan.run, stage)
    own, number, count = settings.stages[name], [*settings.stages].index(name) + 1, len(settings.stages) + 1
    own = replace(own, values=own.values.updated({"run_dir": str(plan.run.path / name)}))
    log.info(f"Stage {number} of {count}: the {name}")
    with _add_recovery_advice(settings, plan, ranks, own["data"].get("batch_size")), logs.captured(ranks.is_first):
        run = train(own, ranks)
    monitor = run.results["monitor"]
    log.info(f"The {name}'s {monitor} is {run.metrics[monitor]:.4g}.\n")
    if number + 1 == count:
        log.info(f"Stage {count} of {count}: {settings.experiment}")
    return ranks.on_first(load_part, run, stage)


@contextmanager
def _add_recovery_advice(
    settings: Settings, plan: Plan, ranks: Ranks, stage_batch: int | None = None
) -> Iterator[None]:
    """Record how a run ended early, and tell the user how to resume it.

    A stage gives no advice of its own, because the user's command names the run around it.
    """
    try:
        yield
    except (Interrupted, UserError) as cause:
        advice = ""
        if isinstance(cause, Interrupted):
            advice = f"The same command continues the run in {plan.run}"
        elif isinstance(cause, OutOfMemory):
            advice = plan.memory_advice(stage_batch)
        elif isinstance(cause, Killed):
            advice = "The same command continues from the last checkpoint.\nIt may have run out of memory. "
            advice += plan.memory_advice(stage_batch)
        error = type(cause)(f"{str(cause) or 'Interrupted.'} {advice}") if advice and not settings.is_stage else cause
        if ranks.is_first:  # the rank that failed may have been another, or may not have lived to say so
            plan.run.record_ending(settings.experiment, error)
        raise error from cause.__cause__
