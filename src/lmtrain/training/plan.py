"""A run's plan: what its settings come to on this machine and with this data.

That is its folder, its number of steps, the examples in each, and how those may be divided when the run resumes.
"""

import logging
import math
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lmtrain.config.identity import describe_changes, find_changes, run_identity, with_stored_paths
from lmtrain.config.resolve import resolve_settings
from lmtrain.config.resume import settings_to_store
from lmtrain.config.settings import BUDGETS, STOPPING, BaseModels, Section, Settings, Values
from lmtrain.config.trainer import count_ranks, on_this_machine
from lmtrain.core import hardware
from lmtrain.core.batches import evenly_spaced
from lmtrain.core.data import TaskData
from lmtrain.core.module import TaskModule
from lmtrain.errors import UserError
from lmtrain.files.digests import digest
from lmtrain.files.paths import user_path
from lmtrain.training.build import build_additions, build_module, build_trainer
from lmtrain.training.failures import memory_advice
from lmtrain.training.run_folder import Run

log = logging.getLogger(__name__)


# Compiling takes a minute or two, and saves a tenth to a quarter. Either of these is several minutes of training.
COMPILE_FROM_STEPS, COMPILE_FROM_WEIGHT_STEPS = 10_000, 8e9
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
class Plan:
    run: Run
    config: Section  # the settings with each `auto`, the budget and the accumulation resolved, as in `config.yaml`
    batching: Batching
    record: Values  # what `run.json` will hold
    previous: Values  # the `run.json` of the run that this one resumes; empty for a new run
    batch_sizes: dict[str, int]  # of a micro-batch
    baseline: str  # these two are for the summary
    next_verb: list[str]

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
    stand_ins = {
        name: build_module(*resolve_settings(stage), data).trained_model() for name, stage in settings.stages.items()
    }
    module = build_module(settings, BaseModels(models.source, models.parts | stand_ins), data)
    trainer = on_this_machine(settings["trainer"])
    batching, accumulation = _divide_batch(settings, trainer, data, stored)
    steps = count_steps(settings, module, data)
    if stored and steps <= stored["steps"]:
        before = stored["stopping"] | {"trainer.max_steps": stored["steps"]}
        run.refuse_changes(describe_changes(before, stopping | {"trainer.max_steps": steps}))

    trainer = trainer.updated({"max_steps": steps, "accumulate_grad_batches": accumulation})
    epoch = steps_per_epoch(module, data)
    if epoch and not data.is_one_epoch:
        trainer = trainer.updated({"max_epochs": rounded_up(steps / epoch)})  # which a plain module's schedule may read
    resolved = {
        name: steps_in(1, module, data) for name in ("eval_every", "checkpoint_every") if settings[name] == "epoch"
    }
    compiles = _should_compile(settings["compile"], trainer, module, data)
    config = settings.values.updated({**resolved, "run_dir": str(run), "trainer": trainer, "compile": compiles})
    if trainer["strategy"] == "fsdp":
        module.shardable_layers()  # which refuses a network that has none
    additions = [build_additions(settings, section, run.path) for section in ("callbacks", "loggers")]
    build_trainer(trainer, data, *additions)  # Lightning has checks of its own

    record = {"identity": identity, "steps": steps, "stopping": stopping, "batching": asdict(batching)}
    record |= settings_to_store(settings, data)
    next_verb = module.next_verb(str(run), data)
    return Plan(run, config, batching, record, stored, data.batch_sizes(), module.baseline, next_verb)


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


def _should_compile(asked: str | bool, trainer: Section, module: TaskModule, data: TaskData) -> bool:
    missing = hardware.missing_to_compile(trainer["accelerator"])
    if asked is True and missing:
        raise UserError(f"compile=true needs {missing}. Without that, set compile=false.")
    if asked != "auto":
        return bool(asked)
    steps = trainer["max_steps"]
    repays = steps >= COMPILE_FROM_STEPS or steps * count_parameters(module) >= COMPILE_FROM_WEIGHT_STEPS
    spoils_resume = trainer["accelerator"] == "cpu" and not module.has_steady_shapes(data)
    return repays and not spoils_resume and not missing


def rounded_up(steps: float) -> int:
    return max(1, math.ceil(round(steps, 6)))  # or an error in the last digit could add a step


def flops_per_example(module: Any, examples: Any) -> float:
    """Count the FLOPs in the matmuls of a forward and a backward pass, with attention unfused to be seen."""
    chosen = evenly_spaced(len(examples), 8)
    with torch.random.fork_rng([]), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for index in chosen[:, None]:
            module.losses(examples[index])["loss"].backward()
    module.zero_grad()
    return counter.get_total_flops() / len(chosen)


def count_steps(settings: Settings, module: TaskModule, data: TaskData) -> int:
    """Return the budget in optimiser steps, whether it is given in steps, FLOPs or epochs."""
    steps = settings["trainer.max_steps"]
    if steps is None and settings["flops"]:
        flops = flops_per_example(module, data.splits["train"])
        steps = rounded_up(settings["flops"] / data.examples_per_step() / flops)
    if steps is None and settings["epochs"] is None:
        raise UserError("The run has no budget. Set trainer.max_steps or epochs.")
    steps = steps or steps_in(settings["epochs"], module, data)
    return min(steps, steps_in(settings["epoch_limit"], module, data)) if settings["epoch_limit"] else steps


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
