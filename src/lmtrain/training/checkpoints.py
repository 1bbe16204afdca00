"""When a run validates, saves and stops, and the history of validations from which that follows."""

import csv
import io
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from lmtrain.config.settings import Section
from lmtrain.config.trainer import EarlyStopping
from lmtrain.core import lightning_internals
from lmtrain.core.module import Step, TaskModule
from lmtrain.core.stored import BEST_CHECKPOINT, BEST_MODEL, LAST_CHECKPOINT, TrainedModel, read_checkpoint
from lmtrain.errors import Interrupted, UserError
from lmtrain.files.writing import atomic_write, warn_if_unwritten, write_text
from lmtrain.training.failures import divergence_error, is_out_of_memory


@dataclass
class History:
    monitor: str
    rows: list[dict[str, float]] = field(default_factory=list)
    rises: bool = False  # whether a higher score is better

    def cost(self, row: Mapping[str, float]) -> float:
        """Return the row's monitored score, turned so that lower is better."""
        return -row[self.monitor] if self.rises else row[self.monitor]

    @property
    def best(self) -> dict[str, float]:
        """The earliest row with the best score."""
        return min(self.rows, key=self.cost)

    @property
    def since_best(self) -> int:
        return len(self.rows) - 1 - self.rows.index(self.best)

    def recent_gain(self) -> float:
        """Return the share by which the best score improved over the last quarter of the steps."""
        early_rows = [row for row in self.rows if row["step"] <= 0.75 * self.rows[-1]["step"]]
        earlier = min(map(self.cost, early_rows or self.rows[:1]))
        return (earlier - self.cost(self.best)) / abs(earlier) if earlier else 0.0

    def stop_reason(self, rules: EarlyStopping) -> str | None:
        """Say why the run should stop now, if it should."""
        if not self.rows:
            return None
        if rules.target is not None and self.cost(self.best) <= self.cost({self.monitor: rules.target}):
            return f"{self.monitor} reached the target of {rules.target:g}"
        if rules.patience and self.since_best >= rules.patience:
            return f"{self.monitor} did not improve in {rules.patience} validations"
        return None

    def to_csv(self) -> str:
        text = io.StringIO()
        fullest_first = sorted(self.rows, key=len, reverse=True)  # some rows have no training loss
        columns = list(dict.fromkeys(name for row in fullest_first for name in row))
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        return text.getvalue()


_STEPS_TO_AGREE = 10
_SECONDS_FOR_READERS = 30  # of a checkpoint, which Windows cannot replace while one has it open


class AtomicCheckpointIO(TorchCheckpointIO):
    """An atomic write. Lightning's is not atomic across file systems, and it swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path), _SECONDS_FOR_READERS) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # on a full disk, torch fails again as it closes its archive
                raise error.__context__ or error from None
            file.flush()
            if not Path(path).exists():  # once is enough, and better now than when the run is over
                _refuse_code(file.name)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


def _refuse_code(path: str) -> None:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if names:
        raise UserError(
            f"The checkpoint would hold {', '.join(sorted(names))}, and could not be read without running code. "
            "Keep to tensors and plain data in the state of your module, data module, schedulers and callbacks."
        )


class CheckpointCallback(Callback):
    """Keeps the history of validations and both checkpoints, and decides when to validate and when to stop.

    It saves only once a step is wholly over, validation included, because Lightning would neither finish an
    accumulation nor make up a validation after a resume. Lightning's sanity check is the validation of step 0.
    """

    def __init__(self, module: TaskModule, folder: Path, config: Section) -> None:
        self.module = module
        self.folder = folder
        self.eval_every, self.checkpoint_every = config["eval_every"], config["checkpoint_every"]
        self.early_stopping = EarlyStopping(**config["early_stopping"])
        self.history = History(f"val/{module.monitor}", rises=module.monitor_rises)
        self.signals: list[int] = []  # a signal handler adds to it
        self.seconds = 0.0
        self.saving_seconds = 0.0
        self._clock = time.monotonic()
        self._losses: list[float] = []  # of the steps since the last validation
        self._unread: list[Step] = []
        self._step_before = 0  # the global step before the latest batch
        self._between_steps = False  # whether the weights, the optimiser and the history are those of a whole step

    def state_dict(self) -> dict[str, Any]:
        self._read_steps()
        times = {"seconds": self.seconds, "saving_seconds": self.saving_seconds}
        return {"rows": self.history.rows, "losses": self._losses} | times

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history.rows, self._losses = state["rows"], state["losses"]
        self.seconds, self.saving_seconds = state["seconds"], state["saving_seconds"]

    def on_load_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        """Set Lightning's counters to the start of the next step, from which it resumes without any special case."""
        if self.module.data.is_one_epoch:  # counting from the step lets the accumulation and the budget change
            lightning_internals.resume_after(checkpoint, checkpoint["global_step"] * trainer.accumulate_grad_batches)
        else:
            lightning_internals.close_finished_epoch(checkpoint)

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        self._clock = time.monotonic()
        trainer.should_stop = self.stop_reason is not None

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._step_before = trainer.global_step

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._between_steps = False

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step = self.module.finished_step
        validates = step is not None and self._is_due(trainer, self.eval_every)
        lightning_internals.validate_after_this_batch(trainer, validates)
        if step is None:
            return
        self._unread.append(step)
        if len(self._unread) >= trainer.log_every_n_steps:  # type: ignore[attr-defined]
            self._read_steps()
        if trainer.global_step >= trainer.max_steps:
            trainer.should_stop = True  # which makes Lightning validate once more
        elif not validates:
            self._end_step(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.state.fn != "fit":
            self.stop_if_asked(trainer)

    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        if trainer.state.fn != "fit" or not self.module.scores:  # a plain module may log nothing before it trains
            return
        self._add_row(trainer)
        is_best = self.history.since_best == 0
        if is_best:
            self._save(trainer, BEST_CHECKPOINT)
        self.write_history(trainer)
        if is_best and trainer.is_global_zero:
            with self._saving(), warn_if_unwritten():
                self._export(self._whole_model())
        if not trainer.sanity_checking:
            trainer.should_stop |= self.stop_reason is not None
            self._end_step(trainer)

    def on_train_end(self, trainer: Trainer, _: Any) -> None:
        if trainer.global_step == 0:  # the target was met before the first step
            self._save(trainer, LAST_CHECKPOINT)

    def on_exception(self, trainer: Trainer, _: Any, exception: BaseException) -> None:
        # Of several ranks, only the one that ran out of memory would come here.
        can_save = self._between_steps and trainer.state.fn == "fit" and trainer.world_size == 1
        if is_out_of_memory(exception) and can_save:
            self.module.zero_grad()
            self._save(trainer, LAST_CHECKPOINT)

    @property
    def stop_reason(self) -> str | None:
        return self.history.stop_reason(self.early_stopping)

    def stop_if_asked(self, trainer: Trainer) -> None:
        """Raise `Interrupted` on all ranks if any got a signal. The final scoring calls it, with nothing to save."""
        if self._asked_to_stop(trainer):
            raise Interrupted

    def write_history(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            with self._saving(), warn_if_unwritten():
                write_text(self.folder / "history.csv", self.history.to_csv())

    def add_outcome(self, outcome: dict[str, Any]) -> None:
        """Add the final scores to the best checkpoint and its export, with all that the module has recorded since."""
        with self._saving():
            model, best = self._whole_model(), self.folder / BEST_CHECKPOINT
            model.outcome = outcome
            AtomicCheckpointIO().save_checkpoint(read_checkpoint(best) | model.record(), best)
            try:
                self._export(model)
            except UserError as error:
                raise UserError(f"{error} The same command then finishes the run.") from error

    def _export(self, model: TrainedModel) -> None:
        """Write `best_model/`. If that fails, the earlier weights in it must not pass for the best."""
        try:
            model.export(self.folder / BEST_MODEL, overwrite=True)
        except UserError:
            with suppress(OSError):
                (self.folder / BEST_MODEL / "config.json").unlink()
            raise

    def _whole_model(self) -> TrainedModel:
        """Return the best model. A sharded module holds only a slice of it, so then it is read from the checkpoint."""
        model, best = self.module.trained_model(), self.folder / BEST_CHECKPOINT
        return model.from_checkpoint(read_checkpoint(best), best) if self.module.is_sharded else model

    def _is_due(self, trainer: Trainer, every: int) -> bool:
        """Whether the latest batch reached a multiple of `every`. With several optimisers it takes several steps."""
        return trainer.global_step // every > self._step_before // every

    def _read_steps(self) -> None:
        self._losses += [step.losses["loss"] for step in self._unread if not step.skipped]
        self._unread = []

    def _add_row(self, trainer: Trainer) -> None:
        self._read_steps()
        if not math.isfinite(self.module.scores[self.history.monitor]):
            raise divergence_error(trainer.global_step, f"{self.history.monitor} is")
        row: dict[str, float] = {"step": trainer.global_step}
        if self._losses:
            row["train/loss"] = sum(self._losses) / len(self._losses)
        self.history.rows.append(row | self.module.scores)
        self._losses = []

    def _end_step(self, trainer: Trainer) -> None:
        self._count_time()
        # Ranks agree on a signal through their devices, which is a wait that most steps can do without.
        is_late = self.module.runs_ahead and trainer.world_size > 1 and not self._is_due(trainer, _STEPS_TO_AGREE)
        self._between_steps = True
        stopping = not is_late and self._asked_to_stop(trainer)
        if stopping or trainer.should_stop or self._is_due(trainer, self.checkpoint_every):
            self._save(trainer, LAST_CHECKPOINT)
        if stopping:
            raise Interrupted

    def _asked_to_stop(self, trainer: Trainer) -> bool:
        return trainer.strategy.reduce_boolean_decision(bool(self.signals), all=False)

    def _save(self, trainer: Trainer, name: Path) -> None:
        if trainer.global_step:
            self._count_time()
        with self._saving():
            if not trainer.strategy.reduce_boolean_decision(self.module.weights_are_finite(), all=True):
                raise divergence_error(trainer.global_step, "the weights are")
            for logger in trainer.loggers:  # or a kill could leave a gap in the curves
                logger.save()
            trainer.save_checkpoint(self.folder / name, weights_only=name == BEST_CHECKPOINT and self.module.light_best)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.saving_seconds += time.monotonic() - began

    def _count_time(self) -> None:
        before, self._clock = self._clock, time.monotonic()
        self.seconds += self._clock - before
