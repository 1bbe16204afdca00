"""A module with its Trainer and callbacks: Lightning's `fit`, and then the final scores of the best checkpoint."""

import io
import logging
import secrets
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from lightning.pytorch.loggers import WandbLogger

from lmtrain import startup
from lmtrain.config.settings import Settings
from lmtrain.core import hardware, lightning_internals
from lmtrain.core.module import TaskModule, can_test
from lmtrain.core.stored import BEST_CHECKPOINT, read_checkpoint
from lmtrain.errors import UserError
from lmtrain.files.output import open_output
from lmtrain.files.writing import warn_if_unwritten
from lmtrain.nn.block import Block
from lmtrain.training.build import build_additions, build_trainer
from lmtrain.training.checkpoints import CheckpointCallback
from lmtrain.training.failures import SkippedSteps
from lmtrain.training.plan import Plan, count_parameters, steps_per_epoch
from lmtrain.training.progress import (
    ProgressCallback,
    RunTensorBoardLogger,
    SamplesCallback,
    ScoringProgress,
    best_tag,
    chart,
)
from lmtrain.training.summary import STILL_IMPROVING
from lmtrain.training.timing import in_words

log = logging.getLogger(__name__)


@cache
def compiler_failure(device: torch.device) -> str | None:
    """Compile a tiny function, and return the error's last line if that fails.

    torch's own fallback misses the backward pass, which it compiles late.
    """
    unseen = secrets.randbelow(10**6)  # or torch's cache could answer for a compiler that has broken since
    try:
        torch.compile(lambda x: (x + unseen).sin())(torch.zeros(8, device=device))
    except Exception as error:  # a broken toolchain can raise nearly anything
        lines = [line for line in str(error).splitlines() if line.strip() and "TORCHDYNAMO_VERBOSE" not in line]
        return lines[-1] if lines else repr(error)
    return None


class Loop:
    """What one rank trains and scores with."""

    def __init__(self, settings: Settings, plan: Plan, module: TaskModule, first_step: int) -> None:
        self.settings = settings
        self.plan = plan
        self.run = plan.run
        self.first_step = first_step
        self.compiles = False
        self.module = module
        self.data = module.data
        self.data.score_limit = plan.config["score_limit"]
        module.logs_itself = False
        self.checkpoints = CheckpointCallback(module, self.run.path, plan.config)
        self.history = self.checkpoints.history
        self.headline = f"val/{module.headline or module.monitor}"
        self.tensorboard = RunTensorBoardLogger(self.run.path, first_step)
        self.skipped = SkippedSteps(module, plan.config["trainer.log_every_n_steps"])
        self.lightning_module, callbacks = module.for_trainer()
        callbacks += [
            self.skipped,
            ProgressCallback(module, self.history, plan.config["trainer.log_every_n_steps"], plan.flops_per_example),
            ScoringProgress(),
            SamplesCallback(module, self.tensorboard),
            *build_additions(plan.config, "callbacks", self.run.path),
            self.checkpoints,  # last: it saves the others' state, and adds to the history that progress compares with
        ]
        loggers = [self.tensorboard, *build_additions(plan.config, "loggers", self.run.path)]
        self.trainer = build_trainer(plan.config["trainer"], self.data, callbacks, loggers)

    def train(self) -> None:
        self._announce()
        hardware.keep_freed_memory()
        startup.begin_training()
        steady_shapes = self.module.has_steady_shapes(self.data)
        self.compiles = bool(self.plan.config["compile"]) and self._compile(steady_shapes)
        self.tensorboard.open()
        self.tensorboard.pair_curves(self.module.monitor)
        settings = self.plan.config.to_dict() | {"experiment": self.settings.experiment}
        del settings["loggers"]  # which may hold a server's password
        for logger in self.trainer.loggers[1:]:
            logger.log_hyperparams(settings)
        if self.settings.request.swept:
            self.tensorboard.list_settings(self.settings.request.swept, self._compared_scores())
        last = self.run.last_checkpoint if self.first_step else None
        try:
            with hardware.attention_for(steady_shapes):
                self.trainer.fit(self.lightning_module, self.data.for_trainer(), ckpt_path=last, weights_only=True)
        finally:
            lightning_internals.stop_loader_workers(self.trainer)

    def _compile(self, steady_shapes: bool) -> bool:
        has_blocks = any(isinstance(layer, Block) for layer in self.module.network.modules())
        failure = compiler_failure(self.trainer.strategy.root_device) if has_blocks else None
        if failure and self.settings["compile"] != "auto":
            raise UserError(
                f"compile=true needs a compiler that works, and it says: {failure}\nMend it, or set compile=false."
            )
        if failure:
            log.warning(f"The compiler fails, so the run goes on uncompiled. It says: {failure}")
        elif self.module.compile_blocks(steady_shapes):
            log.info("Compiling: the first step can take a minute or two")
            return True
        return False

    def outcome(self) -> dict[str, Any]:
        """Return how training ended, for the results."""
        history = self.history
        outcome: dict[str, Any] = {"status": "finished", "still_improving": history.recent_gain() > STILL_IMPROVING}
        if self.trainer.global_step < self.trainer.max_steps:
            outcome |= {"status": "stopped_early", "stop_reason": self.checkpoints.stop_reason or "a callback asked"}
        if self.settings["init_from"] and history.rows[0]["step"] == 0:
            rows = {"before": history.rows[0], "after": history.best, "last": history.rows[-1]}
            outcome["fine_tune"] = {name: row[history.monitor] for name, row in rows.items()}
        return outcome

    def score_best(self) -> dict[str, float]:
        """Load the best weights, let the module finish them, and score them."""
        log.info("Scoring the best checkpoint")
        self.load_best()
        if not self.module.is_sharded:
            with self.module.as_loaded():
                self.module.finish(lambda: self.checkpoints.stop_if_asked(self.trainer))
        return self.score()

    def load_best(self) -> None:
        self.module.zero_grad()
        for optimizer in self.trainer.optimizers:  # its state is twice the weights, and has been saved
            optimizer.state.clear()
        self.trainer.strategy.load_model_state_dict(read_checkpoint(self.run.path / BEST_CHECKPOINT))
        if not self.module.is_sharded:
            self.module.to(self.trainer.strategy.root_device)  # Lightning has left it on the CPU

    def score(self) -> dict[str, float]:
        """Score each held-out split, draw the pictures, and store the scores with the best checkpoint."""
        trainer, module, best_step = self.trainer, self.module, int(self.history.best["step"])
        self.checkpoints.write_history(trainer)  # a kill may have come between the checkpoint and the history
        trainer.validate(self.lightning_module, self.data.for_trainer(), verbose=False)
        metrics = module.scores
        if self.settings.request.swept:
            chart(trainer, {best_tag(name): metrics[name] for name in self._compared_scores()}, trainer.global_step)
        for logger in trainer.loggers[1:]:  # a tracker lists each metric's last value, which may not be the best
            logger.log_metrics({best_tag(name): score for name, score in metrics.items()}, trainer.global_step)
        if trainer.is_global_zero and not module.is_sharded:
            self._save_pictures(best_step)
        if can_test(self.lightning_module, self.data):
            trainer.test(self.lightning_module, self.data.for_trainer(), verbose=False)
            chart(trainer, module.scores, best_step)
        for logger in trainer.loggers:
            logger.save()
        metrics = metrics | module.scores
        if trainer.is_global_zero:
            self.checkpoints.add_outcome({"experiment": self.settings.experiment, "step": best_step} | metrics)
        return metrics

    def close_loggers(self) -> None:
        with suppress(OSError):
            self.tensorboard.close()
        for logger in self.trainer.loggers:
            # Lightning leaves W&B's run open, and the next run of this process would chart into it.
            if isinstance(logger, WandbLogger) and self.trainer.is_global_zero and logger.version:
                logger.experiment.finish(exit_code=0 if self.run.is_complete else 1)

    def write_results(self, outcome: dict[str, Any]) -> None:
        if not self.trainer.is_global_zero:
            return
        step, epoch = self.trainer.global_step, steps_per_epoch(self.module, self.data)
        results = {
            "experiment": self.settings.experiment,
            "status": outcome["status"],
            "step": step,
            "best_step": self.history.best["step"] if self.history.rows else None,
            "skipped_steps": self.skipped.total,
            "parameters": count_parameters(self.module),
            "train_seconds": round(self.checkpoints.seconds, 3),
            "checkpoint_seconds": round(self.checkpoints.saving_seconds, 3),
            "passes": step / epoch if epoch else None,
            "monitor": self.history.monitor,
            "headline": self.headline,
            "headline_rises": self.module.headline_rises,
            "metrics": {},
            "scored": self._scored_in_part(),
        }
        if self.plan.timing and not self.plan.timing.is_extension:  # which no single command repeats
            results["repeat"] = self.plan.repeating_settings(self.settings, self.compiles)
        self.run.write_results(results | outcome)

    def _scored_in_part(self) -> dict[str, list[int]]:
        """Return the examples that are scored and all that there are, for each split that `score_limit` cuts."""
        counts = {split: [len(self.data.scored(split)), size] for split, size in self.data.held_out_sizes.items()}
        return {split: count for split, count in counts.items() if count[0] < count[1]}

    def _compared_scores(self) -> list[str]:
        """Return the scores by which TensorBoard compares a sweep's jobs."""
        return list(dict.fromkeys([self.headline, self.history.monitor]))

    def _announce(self) -> None:
        settings, plan, trainer, device = self.settings, self.plan, self.trainer, self.trainer.strategy.root_device
        is_plain = self.lightning_module is not self.module
        if settings["init_from"]:
            rate = "" if is_plain or "lr" not in settings["optim"] else f", at a rate of {settings['optim.lr']:g}"
            log.info(f"Fine-tuning {settings['init_from']}, with its sizes{rate}")
        if plan.previous and plan.previous["steps"] < trainer.max_steps:
            log.info(f"Extending the budget from {plan.previous['steps']:,} steps")
        as_given = plan.batching.on_device["data.batch_size"] * trainer.world_size
        if as_given != plan.batching.effective["data.batch_size"]:
            log.info("The batch is divided in another way than before, and the run keeps its effective batch")
        log.info(f"{settings.experiment}: {count_parameters(self.module):,} parameters{self.module.about_weights()}")
        log.info(f"Device: {trainer.world_size} x {hardware.device_name(device)}; precision {trainer.precision}")
        for line in self.data.describe():
            log.info(line)
        log.info(f"Budget: {trainer.max_steps:,} steps of {self.data.examples_per_step():,.0f} {self.data.unit}")
        if plan.timing and not self.first_step:
            log.info(f"The run should take {in_words(plan.timing.seconds)} in all")
        if self.first_step:
            log.info(f"Continuing from step {self.first_step:,} in {self.run}")
        else:
            log.info(f"Run folder: {self.run}")
        if is_plain or not self.data.is_one_epoch:
            log.warning("With a plain LightningModule or LightningDataModule, a resume is close but not bit-exact.")
        if is_plain:
            log.info("The module's own configure_optimizers applies, and optim= and schedule= have no effect.")
        if trainer.precision == "bf16-mixed" and not hardware.has_fast_bf16(device.type):
            log.warning("This device only emulates bf16, which can be 100 times slower. Prefer trainer.precision=auto.")

    def _save_pictures(self, step: int) -> None:
        with self.module.as_loaded():
            pictures = self.module.pictures()
        for name, figure in pictures.items():
            from matplotlib.image import imread  # late, as it is slow and not every model draws

            png = io.BytesIO()
            figure.savefig(png, format="png")  # once for both, as drawing takes a second
            with warn_if_unwritten(), open_output(self.run.path / "pictures" / f"{name}.png") as file:
                file.write(png.getvalue())
            png.seek(0)
            self.tensorboard.experiment.add_image(f"pictures/{name}", imread(png)[..., :3], step, dataformats="HWC")
