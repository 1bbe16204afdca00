"""A run's TensorBoard files."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.tensorboard.summary import hparams

from lmtrain.core.module import TaskModule


def best_tag(metric: str) -> str:
    """Turn `val/mse` into `best/mse`, the tag of the best checkpoint's score on the whole split."""
    return metric.replace("val/", "best/")


class RunTensorBoardLogger(TensorBoardLogger):
    """A logger that hides what a killed run had charted past `resumed_step`, so each chart has one curve."""

    def __init__(self, run_dir: Path, resumed_step: int) -> None:
        super().__init__(run_dir, name="", version="tensorboard", purge_step=resumed_step and resumed_step + 1)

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
