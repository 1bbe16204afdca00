"""A run's plan: what its settings come to on this machine and with this data.

That is its folder, its number of steps, the examples in each, and how those may be divided when the run resumes.
"""

import logging
import math
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from omegaconf import OmegaConf

from lmtrain.config.identity import command_digest, describe_changes, find_changes, run_identity, with_stored_paths
from lmtrain.config.resolve import resolve_settings
from lmtrain.config.resume import settings_to_store
from lmtrain.config.settings import BUDGETS, STOPPING, BaseModels, Section, Settings, Values
from lmtrain.config.trainer import count_ranks, on_this_machine
from lmtrain.core import hardware
from lmtrain.core.data import TaskData
from lmtrain.core.module import TaskModule
from lmtrain.core.stored import RUN_FILE, TrainedModel
from lmtrain.core.upgrade import FORMAT_VERSION
from lmtrain.errors import UserError
from lmtrain.files.digests import digest
from lmtrain.files.paths import user_path
from lmtrain.files.writing import warn_if_unwritten, write_json, write_text
from lmtrain.training.build import build_additions, build_module, build_trainer
from lmtrain.training.failures import memory_advice
from lmtrain.training.run_folder import Run
from lmtrain.training.speed import flops_per_example

log = logging.getLogger(__name__)


# Compiling takes a minute or two, and saves a tenth to a quarter. Either of these is several minutes of training.
COMPILE_FROM_STEPS, COMPILE_FROM_WEIGHT_STEPS = 10_000, 8e9
COMPILE_FROM_MINUTES = 15
# Scoring an example costs up to half as much as training on it, so a fifth as many take up to a tenth of the time.
_SCORED_SHARE, _LEAST_SCORED = 0.2, 1024
_COUNT_FLOPS_FROM_STEPS = 200  # as counting takes as long as several steps
# These are part of a run's default folder name, but may change as it resumes, within rules of their own.
_DIVISION = ("trainer.devices", "trainer.num_nodes", "trainer.strategy", "trainer.accumulate_grad_batches")


@dataclass(frozen=True)
class Batching:
    """The data's batch sizes, each summed over one step's micro-batches."""

    on_device: dict[str, int]
    effective: dict[str, int]  # on all devices; it never changes, because a step's examples follow from it

    @classmethod
    def of(cls, sizes: dict[str, int], accumulation: int, ranks: int) -> "Batching":
        on_device = {name: size * accumulation for name, size in sizes.items()}
        return cls(on_device, {name: size * ranks for name, size in on_device.items()})

    def batches_per_step(self, batch_size: int) -> float:
        """Return how many micro-batches of this size make up a step, on all devices together."""
        return self.effective["data.batch_size"] / batch_size

    def resumed_from(self, before: "Batching", can_redivide: bool) -> "Batching":
        """Keep the stored run's effective batch, and refuse sizes that ask for another one.

        With `can_redivide`, the devices alone may change too, and the same examples are dealt out anew.
        """
        now = self.effective
        if now != before.effective and not (can_redivide and self.on_device == before.on_device):
            changes = [
                f"{name} times accumulation and devices was {before.effective.get(name)} and is now {now.get(name)}"
                for name in before.effective | now
                if now.get(name) != before.effective.get(name)
            ]
            raise UserError(
                f"The run in run_dir has another effective batch: {'; '.join(changes)}.\n"
                "Set trainer.accumulate_grad_batches to make them agree, or set another run_dir."
            )
        return replace(self, effective=before.effective)


@dataclass(frozen=True)
class Timing:
    """What the clock has decided for a run."""

    minutes: float
    steps: int
    score_limit: int | None
    seconds: float  # that the run is expected to take in all; under `minutes` if another budget ends it first
    is_extension: bool = False  # whether the first steps had the schedule of a smaller budget


@dataclass(frozen=True)
class Plan:
    run: Run
    config: Section  # the settings with each `auto`, the budget and the accumulation resolved, as in `config.yaml`
    batching: Batching
    record: Values  # what `run.json` will hold
    previous: Values  # the `run.json` of the run that this one resumes; empty for a new run
    batch_sizes: dict[str, int]  # of a micro-batch
    baseline: str  # these two are for the summary
    next_verb: list[str]
    epoch: float | None  # in steps, where the Trainer counts epochs
    flops_per_example: float | None  # where throughput is shown in FLOPs
    # Under `minutes=`, the steps are a placeholder until the run has been timed.
    awaits_timing: bool = False
    most_steps: int | None = None  # what the other budgets then allow

    @property
    def timing(self) -> Timing | None:
        is_timed = self.config["minutes"] and not self.awaits_timing
        return Timing(**self.record["timing"]) if is_timed else None

    def with_steps(self, steps: int, score_limit: int | None) -> "Plan":
        changes = {"trainer.max_steps": steps, "score_limit": score_limit}
        if self.epoch:  # a plain module's schedule may read it
            changes["trainer.max_epochs"] = rounded_up(steps / self.epoch)
        return replace(self, config=self.config.updated(changes), record=self.record | {"steps": steps})

    def with_timing(self, timing: Timing) -> "Plan":
        plan = self.with_steps(timing.steps, timing.score_limit)
        return replace(plan, record=plan.record | {"timing": asdict(timing)}, awaits_timing=False)

    def repeating_settings(self, settings: Settings, compiles: bool) -> Values:
        """Return the settings that give this run again in place of `minutes=`, with no clock."""
        plain = {"trainer.max_steps": self.config["trainer.max_steps"], **self.record["sizes"]}
        for stage in settings.task.stages:
            steps = Run(self.run.path / stage.name).stored_plan().get("steps")
            if steps:
                plain[stage.steps_setting] = steps
        decided = {"score_limit": self.config["score_limit"], "compile": compiles}
        return plain | {name: value for name, value in decided.items() if settings[name] == "auto"}

    def store(self) -> None:
        write_json(self.run.path / RUN_FILE, self.record | {"format_version": FORMAT_VERSION})
        with warn_if_unwritten():
            write_text(self.run.path / "config.yaml", OmegaConf.to_yaml(self.config.to_dict()))

    def claim_run_folder(self) -> AbstractContextManager[int | None]:
        """Lock the run folder and write this plan. The context gives the first step, or None if the run is complete."""
        return self.run.claim(self.record, self.previous, self.config)

    def memory_advice(self, below: int | None = None) -> str:
        accumulation = self.batching.on_device["data.batch_size"] // self.batch_sizes["data.batch_size"]
        return memory_advice(self.batch_sizes, accumulation, str(self.run), below)


def make_plan(settings: Settings, models: BaseModels, data: TaskData) -> Plan:
    """Resolve each `auto`, and refuse settings that cannot train or cannot resume. It writes nothing."""
    identity = run_identity(settings, models, data)
    run = Run(user_path(settings["run_dir"] or Path("runs", settings.experiment, digest(identity))))
    stored = run.stored_plan()
    stopping = {name: identity[name] for name in STOPPING}
    may_change = {*BUDGETS, *_DIVISION, *STOPPING, *data.batch_sizes()}
    identity = {name: value for name, value in identity.items() if name not in may_change}
    if stored:
        identity = with_stored_paths(settings, stored["identity"], identity)
        run.refuse_changes(find_changes(settings, stored, identity))

    # Untrained parts stand in for those that a stage has yet to train, so that mistakes are found before it starts.
    module = build_module(settings, BaseModels(models.source, models.parts | untrained_parts(settings, data)), data)
    trainer = on_this_machine(settings["trainer"])
    batching, accumulation = _divide_batch(settings, trainer, data, stored)
    steps = most_steps = count_steps(settings, module, data)
    awaits_timing = False
    if settings["minutes"]:
        steps, awaits_timing = _steps_before_timing(settings["minutes"], most_steps, run, stored)
    if steps is None:
        raise UserError("The run has no budget. Set minutes, trainer.max_steps or epochs.")
    if stored and steps <= stored["steps"]:
        before = stored["stopping"] | {"trainer.max_steps": stored["steps"]}
        run.refuse_changes(describe_changes(before, stopping | {"trainer.max_steps": steps}))

    trainer = trainer.updated({"max_steps": steps, "accumulate_grad_batches": accumulation})
    resolved = {
        name: steps_in(1, module, data) for name in ("eval_every", "checkpoint_every") if settings[name] == "epoch"
    }
    compiles = _should_compile(settings, trainer, most_steps, module, data)
    config = settings.values.updated({**resolved, "run_dir": str(run), "trainer": trainer, "compile": compiles})
    if trainer["strategy"] == "fsdp":
        module.shardable_layers()  # which refuses a network that has none
    additions = [build_additions(config, section, run.path) for section in ("callbacks", "loggers")]
    build_trainer(trainer, data, *additions)  # Lightning has checks of its own

    record: Values = {"identity": identity, "steps": steps, "stopping": stopping, "batching": asdict(batching)}
    record |= settings_to_store(settings, data)
    if settings["minutes"]:
        record |= _timed_record(settings, stored)
    is_long = (most_steps or math.inf) >= _COUNT_FLOPS_FROM_STEPS
    plan = Plan(
        run,
        config,
        batching,
        record,
        stored,
        data.batch_sizes(),
        module.baseline,
        module.next_verb(str(run), data),
        epoch=None if data.is_one_epoch else steps_per_epoch(module, data),
        flops_per_example=_flops_to_show(module, data) if is_long else None,
        awaits_timing=awaits_timing,
        most_steps=most_steps,
    )
    is_as_timed = plan.timing and settings["score_limit"] == "auto"
    return plan.with_steps(
        steps, record["timing"]["score_limit"] if is_as_timed else score_limit_for(settings, steps, data)
    )


def untrained_parts(settings: Settings, data: TaskData) -> dict[str, TrainedModel]:
    return {name: build_module(*resolve_settings(own), data).trained_model() for name, own in settings.stages.items()}


def _steps_before_timing(minutes: float, most_steps: int | None, run: Run, stored: Values) -> tuple[int, bool]:
    """Return the steps of a run under `minutes=`, and whether they are a placeholder until it has been timed."""
    if not stored:
        return 1, True
    timed = stored.get("timing", {})
    if minutes == timed.get("minutes"):
        return stored["steps"], False
    spent = seconds_so_far(run, stored) / 60
    if minutes <= max(spent, timed.get("minutes", 0)):
        before = timed.get("minutes", spent)
        raise UserError(f"{run} holds a run of {before:.3g} minutes. Give more to extend it, or set another run_dir.")
    if most_steps is not None and most_steps <= steps_so_far(stored):
        raise UserError(f"{run} has all the steps that its other budget allows. Raise that too, or leave it out.")
    return stored["steps"] + 1, True


def steps_so_far(stored: Values) -> int:
    return stored.get("timing", stored).get("steps", 0)


def seconds_so_far(run: Run, stored: Values) -> float:
    """Return the time that the stored run's steps take, as it was planned or else as it has been."""
    if not stored:
        return 0.0
    return stored["timing"]["seconds"] if "timing" in stored else run.results.get("train_seconds", 0.0)


def _timed_record(settings: Settings, stored: Values) -> Values:
    """Return what `run.json` needs so that a run under `minutes=` is never measured twice."""
    sizes = {name: settings[name] for name in settings.sized}
    record = {"sizes": sizes, "measured_flops": {command_digest(settings.request): settings.request.measured_flops}}
    return record | {name: stored[name] for name in (*record, "timing") if name in stored}


def score_limit_for(settings: Settings, steps: float, data: TaskData) -> int | None:
    if settings["score_limit"] != "auto":
        return settings["score_limit"]
    return max(_LEAST_SCORED, int(_SCORED_SHARE * steps * data.examples_per_step() / len(data.held_out_sizes)))


def _flops_to_show(module: TaskModule, data: TaskData) -> float | None:
    """Count the FLOPs of a model of tokens. One example has to do where each takes seconds."""
    if data.tokens_per_example() is not None:
        with suppress(RuntimeError):  # a subclass's losses may ask for the Trainer
            return flops_per_example(module, data.splits["train"], 8 if count_parameters(module) < 1e7 else 1)
    return None


def _divide_batch(settings: Settings, trainer: Section, data: TaskData, stored: Values) -> tuple[Batching, int]:
    """Return the batch sizes and the accumulation that makes them up, and tell the data how large a step is."""
    devices = count_ranks(trainer)
    batching = Batching.of(data.batch_sizes(), trainer["accumulate_grad_batches"], devices)
    if stored and settings.request.is_stage:
        # It has no accumulation setting, so any micro-batch keeps its effective batch.
        batching = replace(batching, effective=stored["batching"]["effective"])
    elif stored:
        batching = batching.resumed_from(Batching(**stored["batching"]), can_redivide=data.is_one_epoch)
    examples = batching.effective["data.batch_size"]
    data.batches_per_step = batching.batches_per_step(data.batch_size)
    accumulation = math.ceil(data.batches_per_step / devices)
    if examples < devices * accumulation:
        raise UserError(f"A step of this run has {examples} {data.unit}, too few for {devices} devices. Use fewer.")
    return batching, accumulation


def _should_compile(
    settings: Settings, trainer: Section, steps: int | None, module: TaskModule, data: TaskData
) -> bool:
    asked = settings["compile"]
    missing = hardware.missing_to_compile(trainer["accelerator"])
    if asked is True and missing:
        raise UserError(f"compile=true needs {missing}. Without that, set compile=false.")
    if asked != "auto":
        return bool(asked)
    repays = not steps or steps >= COMPILE_FROM_STEPS or steps * count_parameters(module) >= COMPILE_FROM_WEIGHT_STEPS
    if settings["minutes"] and settings["minutes"] < COMPILE_FROM_MINUTES:
        repays = False
    spoils_resume = trainer["accelerator"] == "cpu" and not module.has_steady_shapes(data)
    return repays and not spoils_resume and not missing


def rounded_up(steps: float) -> int:
    return max(1, math.ceil(round(steps, 6)))  # or an error in the last digit could add a step


def count_steps(settings: Settings, module: TaskModule, data: TaskData) -> int | None:
    """Return the budget in optimiser steps, whether it is given in steps, FLOPs or epochs. `minutes` is left aside."""
    steps = settings["trainer.max_steps"]
    if steps is None and settings["flops"]:
        flops = flops_per_example(module, data.splits["train"])
        steps = rounded_up(settings["flops"] / data.examples_per_step() / flops)
    if steps is None and settings["epochs"]:
        steps = steps_in(settings["epochs"], module, data)
    if not settings["epoch_limit"] or not (steps or settings["minutes"]):
        return steps
    limit = steps_in(settings["epoch_limit"], module, data)
    return min(steps or limit, limit)


def steps_per_epoch(module: TaskModule, data: TaskData) -> float | None:
    """Return None where it is unknown: a stream has no length, and manual optimisation may step any number of times."""
    examples = len(data.splits["train"])
    return examples / data.examples_per_step() if examples and module.automatic_optimization else None


def steps_in(epochs: float, module: TaskModule, data: TaskData) -> int:
    epoch = steps_per_epoch(module, data)
    if epoch is None:
        raise UserError(
            "The steps in an epoch are unknown, as the data has no length or the module optimises manually. "
            "Give trainer.max_steps and eval_every in optimiser steps."
        )
    return rounded_up(epochs * epoch)


def count_parameters(module: TaskModule) -> int:
    """Count the network's weights, but for those of lazy layers that have not run yet."""
    return sum(weight.numel() for weight in module.network.parameters() if not torch.nn.parameter.is_lazy(weight))
