"""How many steps a run takes, of how many examples, and which of that may change when it goes on."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lmtrain.core.batches import evenly_spaced
from lmtrain.core.errors import UserError


@dataclass(frozen=True)
class Batching:
    """Each of the data's batch sizes, summed over one step's micro-batches."""

    on_device: dict[str, int]
    effective: dict[str, int]  # on all devices; it never changes, because a step's examples follow from it

    @classmethod
    def of(cls, sizes: dict[str, int], accumulation: int, ranks: int) -> "Batching":
        on_device = {name: size * accumulation for name, size in sizes.items()}
        return cls(on_device, {name: size * ranks for name, size in on_device.items()})

    def going_on_from(self, before: "Batching") -> "Batching":
        """The devices may change, or how the same effective batch is divided."""
        if self.effective != before.effective and self.on_device != before.on_device:
            changes = [
                f"{name} times accumulation and devices was {before.effective.get(name)} and is now {size}"
                for name in before.effective | self.effective
                if (size := self.effective.get(name)) != before.effective.get(name)
            ]
            raise UserError(
                f"The run in run_dir has another effective batch: {'; '.join(changes)}.\n"
                "Set trainer.accumulate_grad_batches to make them agree, or set another run_dir."
            )
        return Batching(self.on_device, before.effective)


def rounded_up(steps: float) -> int:
    return max(1, math.ceil(round(steps, 6)))  # or an error in the last digit could add a step


def flops_per_example(module: Any, examples: Any) -> float:
    """In the matmuls of a forward and a backward pass. The counter cannot see into fused attention."""
    chosen = evenly_spaced(len(examples), 8)
    with torch.random.fork_rng([]), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for index in chosen[:, None]:
            module.losses(examples[index])["loss"].backward()
    module.zero_grad()
    return counter.get_total_flops() / len(chosen)
