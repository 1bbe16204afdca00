"""What a run shows while it trains: the terminal's bar or lines, and TensorBoard's charts and text samples."""

import logging
import math
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
from torch.utils.tensorboard.summary import hparams

from lmtrain.core import hardware
from lmtrain.core.module import Step, TaskModule
from lmtrain.training.checkpoints import History
from lmtrain.training.logs import LOG_ONLY
from lmtrain.training.speed import peak_flops_per_second

log = logging.getLogger(__name__)


SECONDS_BETWEEN_LINES = 10


def chart(trainer: Trainer, values: dict[str, float], step: int) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(values, step)


def _start_bar(trainer: Trainer, description: str, total: float | None, completed: int = 0) -> Progress | None:
    """Start a bar on the first rank, if there is a terminal and the run is not keeping quiet."""
    if not (trainer.is_global_zero and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        return None
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
    bar.add_task(description, total=total, completed=completed)
    bar.start()
    return bar


class ProgressCallback(Callback):
    """Shows the progress, and charts the loss terms as means over `every` steps."""

    def __init__(self, module: TaskModule, history: History, every: int, flops_per_example: float | None) -> None:
        self.module = module
        self.history = history
        self.examples_per_step, self.unit = module.data.examples_per_step(), module.data.unit
        self.tokens_per_example, self.flops_per_example = module.data.tokens_per_example(), flops_per_example
        self.every = every
        self._bar: Progress | None = None
        self._first_report: tuple[int, float] | None = None  # the step and the time of the first report
        self._losses: list[dict[str, float]] = []  # of the steps since the last report
        self._unread: list[Step] = []

    def state_dict(self) -> dict[str, Any]:
        self._read_steps()
        return {"losses": self._losses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses = state["losses"]

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        self._last_report = self._last_line = (trainer.global_step, time.monotonic())
        self._bar = _start_bar(trainer, "", trainer.max_steps, trainer.global_step)
        self._peak = peak_flops_per_second(hardware.device_name(trainer.strategy.root_device), trainer.precision)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        finished = self.module.finished_step
        if finished:
            self._unread.append(finished)
            is_due = trainer.global_step % self.every == 0 or trainer.global_step in (1, trainer.max_steps)
            if is_due and not finished.skipped:
                self._read_steps()
                self._report(trainer, finished)

    def on_validation_start(self, trainer: Trainer, _: Any) -> None:
        self._validation_began = time.monotonic()

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        if trainer.state.fn != "fit" or not self.module.scores:
            return
        if not trainer.sanity_checking:  # throughput is that of training alone
            self._last_report = (self._last_report[0], self._last_report[1] + time.monotonic() - self._validation_began)
        chart(trainer, self.module.scores, trainer.global_step)
        score = self.module.scores[self.history.monitor]
        best = all(self.history.cost(self.module.scores) < self.history.cost(row) for row in self.history.rows)
        log.info(f"step {trainer.global_step:,}  {self.history.monitor} {score:.4g}{'  (best so far)' if best else ''}")

    def on_train_end(self, trainer: Trainer, _: Any) -> None:
        if self._bar:
            self._bar.stop()

    def on_exception(self, trainer: Trainer, _: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, None)

    def _read_steps(self) -> None:
        self._losses += [step.losses for step in self._unread if not step.skipped]
        self._unread = []

    def _report(self, trainer: Trainer, finished: Step) -> None:
        step, steps = trainer.global_step, trainer.global_step - self._last_report[0]
        values = {f"train/{name}": fmean(losses[name] for losses in self._losses) for name in finished.losses}
        now = time.monotonic()
        rates = self._rates(trainer, steps * self.examples_per_step / (now - self._last_report[1]))
        values |= {"optim/lr": finished.rate, "optim/grad_norm": finished.gradient_norm}
        chart(trainer, values | {f"throughput/{name}": rate for name, rate in rates.items()}, step)
        self._losses, self._last_report = [], (step, now)

        status = f"loss {values['train/loss']:.4f}"
        if self._first_report is None:
            self._first_report = (step, now)  # the first steps pay for compilation, and say nothing of the pace
        else:
            left = (trainer.max_steps - step) * (now - self._first_report[1]) / (step - self._first_report[0])
            status += f"  {self._in_words(rates)}  {timedelta(seconds=round(left))} left"
        if self._bar:
            self._bar.update(TaskID(0), completed=step, description=status)
        if now - self._last_line[1] > SECONDS_BETWEEN_LINES or step == trainer.max_steps:
            log.info(f"step {step:,}/{trainer.max_steps:,}  {status}", extra=LOG_ONLY if self._bar else None)
            self._last_line = (step, now)

    def _rates(self, trainer: Trainer, examples_per_second: float) -> dict[str, float]:
        rates = {f"{self.unit}_per_second": examples_per_second}
        if self.tokens_per_example:
            rates["tokens_per_second"] = examples_per_second * self.tokens_per_example
        if self.flops_per_example:
            rates["flops_per_second"] = examples_per_second * self.flops_per_example
        if self.flops_per_example and self._peak:
            rates["mfu"] = rates["flops_per_second"] / (self._peak * trainer.world_size)
        return rates

    def _in_words(self, rates: dict[str, float]) -> str:
        unit = "tokens" if self.tokens_per_example else self.unit
        speed, flops = rates[f"{unit}_per_second"], rates.get("flops_per_second")
        words = [f"{speed:,.{0 if speed >= 10 else 2}f} {unit}/s"]
        if flops:
            words.append(f"{flops / 1e12:.3g} TFLOP/s" if flops >= 999.5e9 else f"{flops / 1e9:.3g} GFLOP/s")
        if "mfu" in rates:
            words.append(f"MFU {rates['mfu']:.0%}")
        return "  ".join(words)


class ScoringProgress(Callback):
    """Shows how far the final scoring of each split has come."""

    _bar: Progress | None = None

    def on_validation_start(self, trainer: Trainer, _: Any) -> None:
        if trainer.state.fn == "fit":
            return
        batches = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        total = sum(batches) if isinstance(batches, list) else batches
        self._total = total if math.isfinite(total) else None  # a stream has no length
        self._words = f"batches of the {'test' if trainer.testing else 'validation'} split"
        self._done, self._last_line = 0, time.monotonic()
        self._bar = _start_bar(trainer, self._words, self._total)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn == "fit":
            return
        self._done += 1
        if self._bar:
            self._bar.update(TaskID(0), completed=self._done)
        elif time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            log.info(f"Scored {self._done:,}/{self._total or '?'} {self._words}")
            self._last_line = time.monotonic()

    def on_validation_end(self, *_: Any) -> None:
        if self._bar:
            self._bar.stop()

    on_test_start, on_test_batch_end = on_validation_start, on_validation_batch_end  # type: ignore[assignment]
    on_test_end = on_exception = on_validation_end  # type: ignore[assignment]


def best_tag(metric: str) -> str:
    """Turn `val/mse` into `best/mse`, the tag of the best checkpoint's score on the whole split."""
    return metric.replace("val/", "best/")


class RunTensorBoardLogger(TensorBoardLogger):
    """A logger that hides what a killed run had charted past `resumed_step`, so each chart has one curve."""

    def __init__(self, run_dir: Path, resumed_step: int) -> None:
        first_hidden = resumed_step + 1 if resumed_step else 0
        super().__init__(run_dir, name="", version="tensorboard", purge_step=first_hidden)

    @rank_zero_only
    def open(self) -> None:
        """Start a new file in a later second than any other. TensorBoard reads them in the order of their names."""
        if any(Path(self.log_dir).glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1 - time.time() % 1)
        self.save()

    def finalize(self, status: str) -> None:
        """Only flush. Lightning would close the file after each stage, and the next might sort before it."""
        self.save()

    @rank_zero_only
    def close(self) -> None:
        self.experiment.close()

    @rank_zero_only
    def save(self) -> None:
        """Flush. Lightning would write an empty hparams.yaml instead."""
        self.experiment.flush()

    @rank_zero_only
    def pair_curves(self, metric: str) -> None:
        """Put training and validation on one chart, in the Custom Scalars tab."""
        chart = ["Multiline", [f"^{split}/{metric}$" for split in ("train", "val")]]
        self.experiment.add_custom_scalars({"training and validation": {metric: chart}})

    @rank_zero_only
    def list_settings(self, settings: Mapping[str, Any], metrics: list[str]) -> None:
        """Fill the HPARAMS tab. Lightning's `log_hyperparams` would also add a point to each metric's curve."""
        plain = {name: value if isinstance(value, int | float) else str(value) for name, value in settings.items()}
        for summary in hparams(plain, dict.fromkeys([*map(best_tag, metrics), *metrics], 0)):
            self.experiment.file_writer.add_summary(summary)


class SamplesCallback(Callback):
    """Puts the module's text samples into TensorBoard after each validation."""

    def __init__(self, module: TaskModule, logger: RunTensorBoardLogger) -> None:
        self.module, self.logger = module, logger

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        if trainer.state.fn == "fit" and trainer.is_global_zero and not self.module.is_sharded:
            with self.module.as_loaded():
                samples = self.module.samples()
            for name, text in samples.items():
                # TensorBoard reads Markdown, in which an indented block alone is safe from whatever it holds.
                block = "".join(f"    {line}\n" for line in text.splitlines())
                self.logger.experiment.add_text(f"samples/{name}", block, trainer.global_step)
