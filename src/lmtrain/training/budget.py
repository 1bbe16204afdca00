"""How many steps a run takes, how many examples each has, and how that may be divided when the run resumes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lmtrain.config.settings import Settings
from lmtrain.core.batches import evenly_spaced
from lmtrain.core.data import TaskData
from lmtrain.core.module import TaskModule
from lmtrain.errors import UserError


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
        if self.effective != before.effective and not (can_redivide and self.on_device == before.on_device):
            changes = [
                f"{name} times accumulation and devices was {before.effective.get(name)} and is now {size}"
                for name in before.effective | self.effective
                if (size := self.effective.get(name)) != before.effective.get(name)
            ]
            raise UserError(
                f"The run in run_dir has another effective batch: {'; '.join(changes)}.\n"
                "Set trainer.accumulate_grad_batches to make them agree, or set another run_dir."
            )
        return replace(self, effective=before.effective)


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
