"""Counts the steps that were skipped for numbers that are not finite, and ends a run that has only such steps."""

import logging
import math
from typing import Any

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
