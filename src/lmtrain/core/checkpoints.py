"""When and how a run saves: the best checkpoint, the last one, and a stop on request."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from lmtrain.core import memory
from lmtrain.core.divergence import diverged
from lmtrain.core.errors import Interrupted
from lmtrain.core.files import atomic_write, write_text
from lmtrain.core.history import EarlyStopping, History
from lmtrain.core.module import TaskModule
from lmtrain.core.stored import BEST_CHECKPOINT, BEST_MODEL, LAST_CHECKPOINT, StoredModel, read_checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own write is not atomic across file systems, and it swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # on a full disk, torch fails again as it closes its archive
                raise error.__context__ or error from None

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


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
        self.signals: list[int] = []  # a signal handler adds to it
        self.seconds = 0.0
        self.saving_seconds = 0.0
        self._clock = time.monotonic()
        self._losses: list[float] = []  # of the steps since the last validation
        self._between_steps = False  # whether the weights, the optimiser and the history are those of a whole step

    def state_dict(self) -> dict[str, Any]:
        times = {"seconds": self.seconds, "saving_seconds": self.saving_seconds}
        return {"rows": self.history.rows, "losses": self._losses} | times

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history.rows, self._losses = state["rows"], state["losses"]
        self.seconds, self.saving_seconds = state["seconds"], state["saving_seconds"]

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning counts micro-batches. Counting them afresh lets the accumulation and the budget change."""
        batches = checkpoint["global_step"] * trainer.accumulate_grad_batches
        counts = dict.fromkeys(("ready", "started", "processed", "completed"), batches)
        progress = {"total": counts, "current": counts, "is_last_batch": False}
        checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"] = progress

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._clock = time.monotonic()
        trainer.should_stop = self.early_stopping.reason(self.history) is not None

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        self._between_steps = False

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not (step := module.finished_step):
            return
        if not step.skipped:
            self._losses.append(step.losses["loss"])
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # which makes Lightning validate once more
        elif trainer.global_step % self.eval_every:
            self._close_step(trainer, module)

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.state.fn != "fit":
            self.stop_if_asked(trainer)

    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.state.fn != "fit":
            return
        self._add_row(trainer, module)
        if self.history.since_best == 0:
            self._save(trainer, module, BEST_CHECKPOINT)
        self.write_reports(trainer, module, export=self.history.since_best == 0)
        if not trainer.sanity_checking:
            trainer.should_stop |= self.early_stopping.reason(self.history) is not None
            self._close_step(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.global_step == 0:  # the target was met before the first step
            self._save(trainer, module, LAST_CHECKPOINT)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        # Of several ranks, only the one that ran out would come here.
        if memory.ran_out(exception) and self._between_steps and trainer.state.fn == "fit" and trainer.world_size == 1:
            module.zero_grad()
            self._save(trainer, module, LAST_CHECKPOINT)

    def stop_if_asked(self, trainer: Trainer) -> None:
        """For the final scoring, which has nothing to save."""
        if self._asked_to_stop(trainer):
            raise Interrupted

    def write_reports(self, trainer: Trainer, module: TaskModule, export: bool) -> None:
        """The history, and perhaps the export of the module, which must then hold the best weights."""
        if not trainer.is_global_zero:
            return
        with self._saving():
            write_text(self.folder / "history.csv", self.history.to_csv())
            if export:
                self._whole_model(module).export(self.folder / BEST_MODEL, overwrite=True)

    def add_outcome(self, module: TaskModule, outcome: dict[str, Any]) -> None:
        """To the best checkpoint and its export, with all that the module has added to its record since."""
        with self._saving():
            model, best = self._whole_model(module), self.folder / BEST_CHECKPOINT
            model.outcome = outcome
            AtomicCheckpointIO().save_checkpoint(read_checkpoint(best) | model.record(), best)
            model.export(self.folder / BEST_MODEL, overwrite=True)

    def _whole_model(self, module: Any) -> StoredModel:
        model, best = module.trained_model(), self.folder / BEST_CHECKPOINT
        return model.from_checkpoint(read_checkpoint(best), best) if module.is_sharded else model

    def _add_row(self, trainer: Trainer, module: TaskModule) -> None:
        row: dict[str, float] = {"step": trainer.global_step}
        if not math.isfinite(module.scores[self.history.monitor]):
            raise diverged(trainer, f"{self.history.monitor} is")
        if self._losses:
            row["train/loss"] = sum(self._losses) / len(self._losses)
        self.history.rows.append(row | module.scores)
        self._losses = []

    def _close_step(self, trainer: Trainer, module: TaskModule) -> None:
        self._tick()
        self._between_steps, stopping = True, self._asked_to_stop(trainer)
        if stopping or trainer.should_stop or trainer.global_step % self.checkpoint_every == 0:
            self._save(trainer, module, LAST_CHECKPOINT)
        if stopping:
            raise Interrupted

    def _asked_to_stop(self, trainer: Trainer) -> bool:
        return trainer.strategy.reduce_boolean_decision(bool(self.signals), all=False)

    def _save(self, trainer: Trainer, module: TaskModule, name: Path) -> None:
        if trainer.global_step:
            self._tick()
        with self._saving():
            if not trainer.strategy.reduce_boolean_decision(module.weights_are_finite(), all=True):
                raise diverged(trainer, "the weights are")
            for logger in trainer.loggers:  # or a kill could leave a gap in the curves
                logger.save()
            trainer.save_checkpoint(self.folder / name, weights_only=False)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.saving_seconds += time.monotonic() - began

    def _tick(self) -> None:
        before, self._clock = self._clock, time.monotonic()
        self.seconds += self._clock - before
