"""A run from start to end. `train` shows the whole sequence, and the other files of this folder are its steps."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from lmtrain.config.resolve import resolve_settings
from lmtrain.config.resume import with_stored_settings
from lmtrain.config.settings import Request, Settings
from lmtrain.config.validation import validate_settings
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import Interrupted, Killed, OutOfMemory, UserError
from lmtrain.loading import load_part
from lmtrain.training import logs
from lmtrain.training.build import prepare_data
from lmtrain.training.dry_run import dry_run
from lmtrain.training.fit import fit
from lmtrain.training.plan import Plan, make_plan
from lmtrain.training.ranks import Ranks, with_ranks
from lmtrain.training.run_folder import Run
from lmtrain.training.summary import summarise
from lmtrain.training.timing import with_flops

log = logging.getLogger(__name__)


def launch(request: Request, should_stop: Callable[[], bool] = lambda: False) -> Run:
    """Take up the settings of a run that has begun, meet the other ranks if a launcher started any, and train."""
    request = with_stored_settings(request)
    trainer = validate_settings(request)["trainer"]
    return with_ranks(partial(train, request), trainer, request.swept is not None, should_stop)


def train(request: Request, ranks: Ranks) -> Run:
    """Train one experiment to its end, or resume it, and return its run folder.

    One device, ranks that we start, and ranks that torchrun or SLURM started all go through this sequence.
    `settings.task` is the model's entry in `lmtrain.tasks`, and nothing here knows more about the model than that.
    """
    request = ranks.on_first(with_flops, request)  # under `minutes=`, what this machine does in that time
    settings, models = ranks.on_first(resolve_settings, request)  # `models` are those that the run builds on
    data = ranks.on_first(prepare_data, settings, models)  # refuses bad input before anything is written
    plan = ranks.on_first(make_plan, settings, models, data)  # resolves each `auto`; the settings stay as they are
    _mention_kept_settings(request)
    if settings["dry_run"]:
        return Run(plan.run.path, dry_run(settings, plan, models, data, ranks))
    with ranks.enter_on_first(plan.claim_run_folder()) as first_step:
        if first_step is None:  # the run is complete already
            ranks.on_first(plan.run.repair_export, request.config_dir)
        else:
            ranks.check_access(plan.run, data)
            for name in settings.stages:  # the parts that the user has not named are trained first
                models.parts[name] = _train_stage(name, settings, plan, ranks)
            with _add_recovery_advice(settings, plan, ranks):
                ranks.on_each(partial(fit, settings, plan, models, data, first_step), plan.run)
    summary = summarise(plan.run, plan.baseline, plan.next_verb) if ranks.is_first else ""
    return Run(plan.run.path, summary)


def _mention_kept_settings(request: Request) -> None:
    """Say what an earlier command gave and this one does not, lest the user take the run for one without it."""
    kept = [f"{name}={value}" for name, value in request.typed_before.items() if value is not None]
    if kept and not request.is_stage:
        log.info(f"This run keeps its own settings: {' '.join(kept)}. For a run without them, set another run_dir.")


def _train_stage(name: str, settings: Settings, plan: Plan, ranks: Ranks) -> TrainedModel:
    """Train a model that the task builds on, as a run of its own inside this run's folder."""
    stage = next(stage for stage in settings.task.stages if stage.name == name)
    if plan.previous:  # the stage is over, and this run's checkpoints hold its model
        return ranks.on_first(load_part, plan.run, stage, settings.request.config_dir)
    own = settings.stages[name]
    own = replace(own, values=own.values.updated({"run_dir": str(plan.run.path / name)}), began=time.monotonic())
    own = ranks.on_first(with_stored_settings, own)
    number, count = list(settings.stages).index(name) + 1, len(settings.stages) + 1
    log.info(f"Stage {number} of {count}: the {name}")
    with _add_recovery_advice(settings, plan, ranks, own.values.get("data.batch_size")), logs.captured(ranks.is_first):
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
        error = cause
        if advice and not settings.request.is_stage:
            error = type(cause)(f"{str(cause) or 'Interrupted.'} {advice}")
        if ranks.is_first:  # the rank that failed may have been another, or may not have lived to say so
            plan.run.record_ending(settings.experiment, error)
        raise error from cause.__cause__
