"""When and how a run saves: the best checkpoint, the last one, and a stop on request."""

import math
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from lmtrain.core.errors import Interrupted, UserError
from lmtrain.core.files import atomic_write, write_text
from lmtrain.core.history import EarlyStopping, History
from lmtrain.core.module import TaskModule
from lmtrain.core.stored import BEST_CHECKPOINT, BEST_MODEL, LAST_CHECKPOINT, read_checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own write is not atomic across file systems, and it swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path), "Delete it to start again, or name this run in init_from for a new one.")


def ends_step(trainer: Trainer, batch_idx: int) -> bool:
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0


class Keeper(Callback):
    """Keeps the history and both checkpoints, and decides when training ends.

    It saves only once a step is wholly over, validation included, because Lightning would neither finish an
    accumulation nor make up a validation after a resume. Lightning's sanity check is the validation of step 0.
    """

    def __init__(
        self, folder: Path, monitor: str, eval_every: int, checkpoint_every: int, early_stopping: EarlyStopping
    ) -> None:
        self.folder = folder
        self.eval_every = eval_every
        self.checkpoint_every = checkpoint_every
        self.early_stopping = early_stopping
        self.history = History(monitor)
        self.seconds = 0.0
        self._clock = time.monotonic()
        self._loss_sum: Any = 0.0  # since the last validation; it stays on the device between them
        self._signalled = False

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.history.rows, "seconds": self.seconds, "loss_sum": float(self._loss_sum)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history.rows, self.seconds, self._loss_sum = state["rows"], state["seconds"], state["loss_sum"]

    def on_sanity_check_start(self, trainer: Trainer, module: Any) -> None:
        self._listen()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._listen()
        self._clock = time.monotonic()
        trainer.should_stop = self.early_stopping.reason(self.history) is not None

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._loss_sum = self._loss_sum + outputs["loss"]  # already divided by the accumulation
        if not ends_step(trainer, batch_idx):
            return
        self._tick()
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # which makes Lightning validate once more
        elif trainer.global_step % self.eval_every:
            self._close_step(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.state.fn != "fit":
            return
        self._add_row(trainer, module)
        if self.history.since_best == 0:
            trainer.save_checkpoint(self.folder / BEST_CHECKPOINT, weights_only=False)
            if trainer.is_global_zero:
                module.trained_model().export(self.folder / BEST_MODEL, overwrite=True)
        if trainer.is_global_zero:
            write_text(self.folder / "history.csv", self.history.to_csv())
        if not trainer.sanity_checking:
            self._tick()
            trainer.should_stop |= self.early_stopping.reason(self.history) is not None
            self._close_step(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.global_step == 0:  # the target was met before the first step
            trainer.save_checkpoint(self.folder / LAST_CHECKPOINT, weights_only=False)

    def _add_row(self, trainer: Trainer, module: TaskModule) -> None:
        row: dict[str, float] = {"step": trainer.global_step}
        if not math.isfinite(module.scores[self.history.monitor]):
            raise _diverged(trainer)
        if self.history.rows:
            row["train/loss"] = float(self._loss_sum) / (trainer.global_step - self.history.rows[-1]["step"])
        self.history.rows.append(row | module.scores)
        self._loss_sum = 0.0

    def _close_step(self, trainer: Trainer, module: TaskModule) -> None:
        signalled = trainer.strategy.reduce_boolean_decision(self._signalled, all=False)
        if signalled or trainer.should_stop or trainer.global_step % self.checkpoint_every == 0:
            if not all(weight.isfinite().all() for weight in module.parameters()):
                raise _diverged(trainer)
            trainer.save_checkpoint(self.folder / LAST_CHECKPOINT, weights_only=False)
        if signalled:
            raise Interrupted

    def _tick(self) -> None:
        before, self._clock = self._clock, time.monotonic()
        self.seconds += self._clock - before

    def _listen(self) -> None:
        """Take the signals from Lightning, whose SIGTERM exits with status 0, unsaved. Its teardown restores them."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._on_signal)
            signal.signal(signal.SIGTERM, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._signalled and number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise Interrupted
        self._signalled = True


def _diverged(trainer: Trainer) -> UserError:
    return UserError(
        f"Training diverged: by step {trainer.global_step} the model gives numbers that are not finite. "
        "No checkpoint holds them. Try a lower optim.lr, in a new run folder."
    )
