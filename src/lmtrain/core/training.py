"""A run from its first line to its summary."""

import logging
from dataclasses import dataclass
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lmtrain.core import hardware
from lmtrain.core.checkpoints import Keeper
from lmtrain.core.data import TaskData
from lmtrain.core.errors import Interrupted
from lmtrain.core.files import atomic_write
from lmtrain.core.history import EarlyStopping
from lmtrain.core.logs import LOG_ONLY
from lmtrain.core.module import TaskModule
from lmtrain.core.progress import Reporter, Sampler, chart
from lmtrain.core.run_folder import Run
from lmtrain.core.stored import BEST_CHECKPOINT, read_checkpoint
from lmtrain.core.summary import STILL_IMPROVING, summarise
from lmtrain.core.trainer import build_trainer, parts_per_step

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

    def __post_init__(self) -> None:
        self.per_step = self.data.examples_per_step(parts_per_step(self.trainer_settings))
        self.parameters = sum(weight.numel() for weight in self.module.parameters())
        monitor = f"val/{self.module.monitor}"
        self.keeper = Keeper(self.run.path, monitor, self.eval_every, self.checkpoint_every, self.early_stopping)
        self.board = TensorBoardLogger(self.run.path, name="", version="tensorboard", default_hp_metric=False)
        reporter = Reporter(
            self.keeper.history, self.per_step, self.data.unit, self.trainer_settings["log_every_n_steps"]
        )
        # The reporter goes first: it compares a score with the history before the keeper adds it.
        self.trainer: Trainer = build_trainer(
            self.trainer_settings, self.eval_every, [reporter, Sampler(self.board), self.keeper], self.board
        )

    def train(self) -> None:
        """Train, or go on from the last checkpoint; then score the best one. Any ending is put on record."""
        self._announce()
        hardware.keep_freed_memory()
        if self.compile and self.module.compile_blocks():
            log.info("Compiling: the first step can take a minute")
        try:
            self.trainer.fit(self.module, self.data, ckpt_path=self.run.last_checkpoint, weights_only=True)
            outcome = self._outcome() | {"metrics": self._score_best()} | self.module.notes()
        except (Interrupted, SystemExit, KeyboardInterrupt):  # Lightning turns Ctrl-C outside the steps into an exit
            self._record({"status": "interrupted"})
            step = self.trainer.global_step
            raise Interrupted(
                f"Interrupted at step {step:,}. The same command continues the run in {self.run}."
            ) from None
        except Exception as error:
            log.exception("The run failed.", extra=LOG_ONLY)
            self._record({"status": "failed", "error": str(error)})
            raise
        self._record(outcome)
        self.trainer.strategy.barrier()  # so that every rank finds the results

    def print_summary(self) -> None:
        folder, module = str(self.run), self.module
        headline = f"val/{module.headline or module.monitor}"
        summary = summarise(self.run.results, headline, module.baseline, folder, module.next_verb(folder, self.data))
        log.info(summary, extra=LOG_ONLY)
        print(f"\n{summary}")

    def _announce(self) -> None:
        trainer = self.trainer
        device = hardware.device_name(trainer.strategy.root_device)
        log.info(f"{self.experiment}: {self.parameters:,} parameters")
        log.info(f"Device: {trainer.world_size} x {device}; precision {trainer.precision}")
        for line in self.data.describe():
            log.info(line)
        log.info(f"Budget: {trainer.max_steps:,} steps of {self.per_step:,.0f} {self.data.unit}")
        log.info(f"{'Continuing in' if self.run.last_checkpoint else 'Run folder:'} {self.run}")
        if trainer.precision == "bf16-mixed" and not hardware.has_fast_bf16(trainer.strategy.root_device.type):
            log.warning("This device only emulates bf16, which can be 100 times slower. Prefer trainer.precision=auto.")

    def _outcome(self) -> dict[str, Any]:
        history, step = self.keeper.history, self.trainer.global_step
        outcome: dict[str, Any] = {"status": "finished", "still_improving": history.recent_gain() > STILL_IMPROVING}
        if step < self.trainer.max_steps:
            outcome |= {"status": "stopped_early", "stop_reason": self.early_stopping.reason(history)}
        if self.fine_tune:
            rows = {"before": history.rows[0], "after": history.best, "last": history.rows[-1]}
            outcome["fine_tune"] = {name: row[history.monitor] for name, row in rows.items()}
        return outcome

    def _score_best(self) -> dict[str, float]:
        log.info("Scoring the best checkpoint on the whole of each held-out split")
        best_step = int(self.keeper.history.best["step"])
        self.module.load_state_dict(read_checkpoint(self.run.path / BEST_CHECKPOINT)["state_dict"])
        self.trainer.validate(self.module, self.data, verbose=False)
        metrics = self.module.scores
        if self.trainer.is_global_zero:
            self._save_pictures(best_step)
        if "test" in self.data.splits:
            self.trainer.test(self.module, self.data, verbose=False)
            chart(self.trainer, self.module.scores, best_step)
        self.board.finalize("success")
        return metrics | self.module.scores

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
            "parameters": self.parameters,
            "train_seconds": round(self.keeper.seconds, 3),
            "passes": step * self.per_step / len(self.data.splits["train"]),
            "monitor": history.monitor,
            "metrics": {},
        }
        self.run.write_results(results | outcome)
