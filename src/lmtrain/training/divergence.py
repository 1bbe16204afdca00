"""Counts the steps that were skipped for numbers that are not finite, and ends a run that has only such steps."""

import logging
import math
from typing import Any

from lightning import Callback, Trainer

from lmtrain.core.module import TaskModule, loss_scale
from lmtrain.errors import UserError

log = logging.getLogger(__name__)

MOST_IN_A_ROW = 5


def divergence_error(trainer: Trainer, finding: str) -> UserError:
    return UserError(
        f"Training diverged: at step {trainer.global_step:,}, {finding} not finite. No checkpoint holds such numbers. "
        "Try a lower optim.lr, in a new run folder; init_from can start it from this run's best weights."
    )


class SkippedSteps(Callback):
    """Counts the steps that were skipped, and ends the run after too many in a row."""

    def __init__(self, module: TaskModule) -> None:
        self.module = module
        self.total = 0
        self.in_a_row = 0

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total, "in_a_row": self.in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total, self.in_a_row = state["total"], state["in_a_row"]

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step = self.module.finished_step
        if step is None:
            return
        if not step.skipped:
            self.in_a_row = 0
            return
        self.total += 1
        loss_is_finite = math.isfinite(step.losses["loss"])
        if loss_is_finite and loss_scale(trainer) > 1:  # fp16 finds its loss scale by overflowing
            return
        self.in_a_row += 1
        culprit = "gradient" if loss_is_finite else "loss"
        log.warning(f"Step {trainer.global_step:,} is skipped, as its {culprit} is not finite.")
        if self.in_a_row >= MOST_IN_A_ROW:
            raise divergence_error(trainer, f"for {self.in_a_row} steps in a row, the {culprit} was")
