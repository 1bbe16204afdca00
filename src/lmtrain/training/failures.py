"""The two ways in which training itself fails: numbers that are not finite, and running out of memory."""

import logging
import math
import re
import shlex
from typing import Any

import torch
from lightning import Callback, Trainer

from lmtrain.core.module import Step, TaskModule, loss_scale
from lmtrain.errors import UserError

log = logging.getLogger(__name__)


MOST_IN_A_ROW = 5


def divergence_error(step: int, finding: str) -> UserError:
    return UserError(
        f"Training diverged: at step {step:,}, {finding} not finite. No checkpoint holds such numbers. "
        "Try a lower optim.lr, in a new run folder; init_from can start it from this run's best weights."
    )


class SkippedSteps(Callback):
    """Counts the steps that were skipped, and ends the run after too many in a row.

    Where reading a step would stall the device, it reads `every` of them at a time. They do no harm meanwhile.
    """

    def __init__(self, module: TaskModule, every: int) -> None:
        self.module, self.every = module, every
        self.total = 0
        self.in_a_row = 0
        self._unread: list[tuple[int, Step]] = []

    def state_dict(self) -> dict[str, Any]:
        self._read_steps()
        return {"total": self.total, "in_a_row": self.in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total, self.in_a_row = state["total"], state["in_a_row"]

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._trainer = trainer
        if self.module.finished_step:
            self._unread.append((trainer.global_step, self.module.finished_step))
        if not self.module.runs_ahead or len(self._unread) >= self.every or trainer.precision == "16-mixed":
            self._read_steps()

    def _read_steps(self) -> None:
        unread, self._unread = self._unread, []
        for number, step in unread:
            if not step.skipped:
                self.in_a_row = 0
                continue
            self.total += 1
            loss_is_finite = math.isfinite(step.losses["loss"])
            if loss_is_finite and loss_scale(self._trainer) > 1:  # fp16 finds its loss scale by overflowing
                continue
            self.in_a_row += 1
            culprit = "gradient" if loss_is_finite else "loss"
            log.warning(f"Step {number:,} is skipped, as its {culprit} is not finite.")
            if self.in_a_row >= MOST_IN_A_ROW:
                raise divergence_error(number, f"for {self.in_a_row} steps in a row, the {culprit} was")


# Only CUDA's own allocator raises torch.OutOfMemoryError. The CPU, the driver, its libraries and MPS say it in words.
_MESSAGES = re.compile(r"DefaultCPUAllocator|(CUDA error:|MPS backend) out of memory|CU\w+_ALLOC(ATION)?_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    in_words = isinstance(error, RuntimeError) and bool(_MESSAGES.search(str(error)))
    return in_words or isinstance(error, torch.OutOfMemoryError | MemoryError)


def memory_advice(batch_sizes: dict[str, int], accumulation: int, run_dir: str, below: int | None = None) -> str:
    """Suggest the next smaller micro-batch that leaves a step's examples as they are.

    A stage takes over a batch size that the user types, so for its sake the size must also be `below` its own.
    """
    common, size = math.gcd(*batch_sizes.values()), batch_sizes["data.batch_size"]
    factors = (factor for factor in range(2, common + 1) if common % factor == 0 and size // factor < (below or size))
    factor = next(factors, None)
    if factor is None:
        return "The batch cannot be divided further, so try a smaller model or shorter examples, in a new run folder."
    settings = {name: size // factor for name, size in batch_sizes.items()}
    settings["trainer.accumulate_grad_batches"] = accumulation * factor
    overrides = " ".join(f"{name}={value}" for name, value in settings.items())
    return f"For the same effective batch in less memory, resume with {overrides} run_dir={shlex.quote(run_dir)}"
