"""One rank's part in a run, from its first line to its results."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger

from lmtrain.core import hardware, memory, ranks, signals
from lmtrain.core.board import Board, best_tag
from lmtrain.core.checkpoints import Keeper
from lmtrain.core.data import TaskData
from lmtrain.core.divergence import SkippedSteps
from lmtrain.core.errors import Interrupted, LostRank, OutOfMemory, UserError
from lmtrain.core.files import atomic_write
from lmtrain.core.history import EarlyStopping
from lmtrain.core.logs import LOG_ONLY
from lmtrain.core.module import TaskModule
from lmtrain.core.progress import Reporter, Sampler, chart
from lmtrain.core.run_folder import Run
from lmtrain.core.stored import BEST_CHECKPOINT, read_checkpoint
from lmtrain.core.summary import STILL_IMPROVING
from lmtrain.core.trainer import build_trainer

log = logging.getLogger(__name__)


@dataclass
class Training:
    """Building one touches nothing on disk, so a refused setting leaves no trace."""

    experiment: str
    run: Run
    module: TaskModule
    data: TaskData
    trainer_settings: dict[str, Any]
    eval_every: int
    checkpoint_every: int
    early_stopping: EarlyStopping
    compile: bool
    fine_tune: bool
    resumed_step: int
    swept: dict[str, Any]
    callbacks: list[Callback]  # the user's own
    loggers: list[Logger]

    def __post_init__(self) -> None:
        self.module.has_reporter = True
        self.per_step = self.data.examples_per_step()
        self.parameters = sum(weight.numel() for weight in self.module.network.parameters())
        monitor = f"val/{self.module.monitor}"
        self.compared = [*dict.fromkeys([f"val/{self.module.headline or self.module.monitor}", monitor])]
        self.keeper = Keeper(self.run.path, monitor, self.eval_every, self.checkpoint_every, self.early_stopping)
        self.board = Board(self.run.path, self.resumed_step)
        self.skipped = SkippedSteps()
        reporter = Reporter(
            self.keeper.history, self.per_step, self.data.unit, self.trainer_settings["log_every_n_steps"]
        )
        # The keeper goes last: it saves the others' state, and adds to the history that the reporter compares with.
        callbacks = [self.skipped, reporter, Sampler(self.board), *self.callbacks, self.keeper]
        self.trainer: Trainer = build_trainer(
            self.trainer_settings, self.eval_every, callbacks, [self.board, *self.loggers]
        )

    def train(self) -> None:
        """Train, or go on from the last checkpoint; then score the best one. Any ending is put on record."""
        with signals.deferred() as self.keeper.signals:
            try:
                self._fit()
                self._record(self._outcome() | {"metrics": self._score_best()} | self.module.notes())
                self.trainer.strategy.barrier()  # so that every rank finds the results
            except Interrupted:
                self._record({"status": "interrupted"})
                raise Interrupted(f"Interrupted at step {self.trainer.global_step:,}.") from None
            except Exception as error:
                log.exception("The run failed.", extra=LOG_ONLY)
                explained = self._explained(error)
                with suppress(UserError):  # the disk may be what failed
                    if not self.run.is_complete:
                        self._record({"status": "failed", "error": str(explained)})
                raise explained from error.__cause__
            finally:
                with suppress(OSError):
                    self.board.close()

    def _fit(self) -> None:
        self._announce()
        hardware.keep_freed_memory()
        if self.compile and self.module.compile_blocks(self.module.has_steady_shapes(self.data)):
            log.info("Compiling: the first step can take a minute or two")
        self.board.open()
        self.board.pair_curves(self.module.monitor)
        if self.swept:
            self.board.list_settings(self.swept, self.compared)
        last = self.run.last_checkpoint if self.resumed_step else None
        try:
            with hardware.tf32(self.trainer.strategy.root_device.type == "cuda"):
                self.trainer.fit(self.module, self.data, ckpt_path=last, weights_only=True)
        finally:
            self.trainer.fit_loop.teardown()  # after an error in validation, Lightning leaves the loader's workers

    def _explained(self, error: Exception) -> Exception:
        if memory.ran_out(error):
            return OutOfMemory(f"Out of memory after step {self.trainer.global_step:,}.")
        if ranks.lost_contact(error):
            return LostRank()
        if isinstance(error, OSError):
            return UserError(f"Cannot use {error.filename or self.run}: {error.strerror or error}. Check the disk.")
        return error

    def _announce(self) -> None:
        trainer = self.trainer
        device = hardware.device_name(trainer.strategy.root_device)
        log.info(f"{self.experiment}: {self.parameters:,} parameters")
        log.info(f"Device: {trainer.world_size} x {device}; precision {trainer.precision}")
        for line in self.data.describe():
            log.info(line)
        log.info(f"Budget: {trainer.max_steps:,} steps of {self.per_step:,.0f} {self.data.unit}")
        log.info(
            f"{f'Continuing from step {self.resumed_step:,} in' if self.resumed_step else 'Run folder:'} {self.run}"
        )
        if trainer.precision == "bf16-mixed" and not hardware.has_fast_bf16(trainer.strategy.root_device.type):
            log.warning("This device only emulates bf16, which can be 100 times slower. Prefer trainer.precision=auto.")

    def _outcome(self) -> dict[str, Any]:
        history, step = self.keeper.history, self.trainer.global_step
        outcome: dict[str, Any] = {"status": "finished", "still_improving": history.recent_gain() > STILL_IMPROVING}
        if step < self.trainer.max_steps:
            outcome |= {
                "status": "stopped_early",
                "stop_reason": self.early_stopping.reason(history) or "a callback asked",
            }
        if self.fine_tune:
            rows = {"before": history.rows[0], "after": history.best, "last": history.rows[-1]}
            outcome["fine_tune"] = {name: row[history.monitor] for name, row in rows.items()}
        return outcome

    def _score_best(self) -> dict[str, float]:
        log.info("Scoring the best checkpoint on the whole of each held-out split")
        best_step = int(self.keeper.history.best["step"])
        self._finish_best()
        self.keeper.write_reports(self.trainer, self.module, export=False)  # a kill may have come between the files
        self.trainer.validate(self.module, self.data, verbose=False)
        metrics = self.module.scores
        if self.swept:
            chart(self.trainer, {best_tag(name): metrics[name] for name in self.compared}, self.trainer.global_step)
        if self.trainer.is_global_zero and not self.module.is_sharded:
            self._save_pictures(best_step)
        if "test" in self.data.splits:
            self.trainer.test(self.module, self.data, verbose=False)
            chart(self.trainer, self.module.scores, best_step)
        for logger in self.trainer.loggers:
            logger.save()
        metrics = metrics | self.module.scores
        if self.trainer.is_global_zero:
            self.keeper.add_outcome(self.module, {"experiment": self.experiment, "step": best_step} | metrics)
        return metrics

    def _finish_best(self) -> None:
        self.trainer.strategy.load_model_state_dict(read_checkpoint(self.run.path / BEST_CHECKPOINT))
        if not self.module.is_sharded:
            with self.module.to(self.trainer.strategy.root_device).as_loaded():  # Lightning has left it on the CPU
                self.module.finish(lambda: self.keeper.stop_if_asked(self.trainer))

    def _save_pictures(self, step: int) -> None:
        with self.module.as_loaded():
            pictures = self.module.pictures()
        for name, figure in pictures.items():
            with atomic_write(self.run.path / "pictures" / f"{name}.png") as file:
                figure.savefig(file, format="png")
            self.board.experiment.add_figure(f"pictures/{name}", figure, step, close=False)

    def _record(self, outcome: dict[str, Any]) -> None:
        if not self.trainer.is_global_zero:
            return
        history, step = self.keeper.history, self.trainer.global_step
        results = {
            "experiment": self.experiment,
            "status": outcome["status"],
            "step": step,
            "best_step": history.best["step"] if history.rows else None,
            "skipped_steps": self.skipped.total,
            "parameters": self.parameters,
            "train_seconds": round(self.keeper.seconds, 3),
            "checkpoint_seconds": round(self.keeper.saving_seconds, 3),
            "passes": step * self.per_step / len(self.data.splits["train"]),
            "monitor": history.monitor,
            "headline": self.compared[0],
            "headline_rises": self.module.headline_rises,
            "metrics": {},
        }
        self.run.write_results(results | outcome)
