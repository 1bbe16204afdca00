"""`dry_run=true`: what a run would be, and what it would take. It is rehearsed in a temporary folder."""

import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from omegaconf import OmegaConf

from lmtrain.config.resolve import resolve_settings
from lmtrain.config.settings import BaseModels, Settings
from lmtrain.core.data import TaskData
from lmtrain.training.build import build_module, prepare_data
from lmtrain.training.fit import explain, on_the_devices
from lmtrain.training.plan import Plan, count_parameters, make_plan, steps_per_epoch, untrained_parts
from lmtrain.training.ranks import Ranks
from lmtrain.training.rehearsal import rehearse
from lmtrain.training.run_folder import Run
from lmtrain.training.timing import fit_to_time, in_words


@dataclass(frozen=True)
class _Forecast:
    plan: Plan  # with its steps fixed
    seconds: float
    lines: list[str]


def dry_run(settings: Settings, plan: Plan, models: BaseModels, data: TaskData, ranks: Ranks) -> str:
    """Return the report, on the first rank."""
    stages, seconds = [], time.monotonic() - settings.request.began
    for name, request in settings.stages.items():
        request = replace(request, began=time.monotonic())
        own, own_models = ranks.on_first(resolve_settings, request)
        own_data = ranks.on_first(prepare_data, own, own_models)
        own_plan = ranks.on_first(make_plan, own, own_models, own_data)
        stage = _forecast(own, own_plan, own_models, own_data, ranks)
        stages.append(
            f"First stage: the {name}, for {stage.plan.record['steps']:,} steps and {in_words(stage.seconds)}"
        )
        seconds += stage.seconds
    models.parts |= untrained_parts(settings, data)
    settings = replace(settings, request=replace(settings.request, began=time.monotonic() - seconds))
    forecast = _forecast(settings, plan, models, data, ranks)
    config = OmegaConf.to_yaml(forecast.plan.config.to_dict())
    ending = "This was a dry run, which has left no run folder."
    return "\n".join([config, *data.describe(), *stages, *forecast.lines, ending]) if ranks.is_first else ""


def _forecast(settings: Settings, plan: Plan, models: BaseModels, data: TaskData, ranks: Ranks) -> _Forecast:
    with TemporaryDirectory(prefix="lmtrain-", ignore_cleanup_errors=True) as folder:
        run = Run(Path(folder))
        return ranks.on_each(partial(_on_this_rank, settings, plan, models, data, run), run)


def _on_this_rank(settings: Settings, plan: Plan, models: BaseModels, data: TaskData, scratch: Run) -> _Forecast:
    data.batches_per_step = plan.batching.batches_per_step(data.batch_size)
    module = build_module(settings, models, data)
    if not settings["init_from"]:
        module.start_from_data()
    parameters, epoch = (
        f"{count_parameters(module):,} parameters{module.about_weights()}",
        steps_per_epoch(module, data),
    )
    del module  # or it would count as memory
    elapsed = time.monotonic() - settings.request.began
    with on_the_devices(plan) as received:
        try:
            pace = rehearse(settings, replace(plan, run=scratch), models, data, received)
        except Exception as error:
            raise explain(error, 0, scratch) from error.__cause__
    if plan.awaits_timing:
        plan = plan.with_timing(fit_to_time(pace, settings, plan, data))
    steps, scored = plan.config["trainer.max_steps"], data.count_scored(plan.config["score_limit"])
    seconds = plan.timing.seconds if plan.timing else elapsed + pace.seconds(steps, scored, plan.config)
    passes = f", which is {steps / epoch:.3g} passes over the training data" if epoch else ""
    lines = [
        f"{settings.experiment}: {parameters}",
        f"Budget: {steps:,} steps of {data.examples_per_step():,.0f} {data.unit}{passes}",
        f"Expected time: {in_words(seconds)}, at {pace.step:.3g} s a step",
        f"Expected memory: {_peak_memory(plan.config['trainer.accelerator'])}",
    ]
    return _Forecast(plan, seconds, lines)


def _peak_memory(accelerator: str) -> str:
    """Describe the most memory that this process has had, which is now that of a whole run."""
    peaks = [f"{torch.cuda.max_memory_reserved() / 1e9:.2f} GB on each GPU"] if accelerator == "cuda" else []
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peaks.append(
            f"{unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9:.2f} GB of main memory a process"
        )
    return ", and ".join(peaks) or "unknown on this system"
