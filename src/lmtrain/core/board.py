"""A run's TensorBoard files."""

import time
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.tensorboard.summary import hparams


def best_tag(metric: str) -> str:
    """`best/mse` is the `val/mse` of the best checkpoint, on the whole split."""
    return metric.replace("val/", "best/")


class Board(TensorBoardLogger):
    """It hides what a killed run had charted past `resumed_step`, so that each chart has one curve."""

    def __init__(self, run_dir: Path, resumed_step: int) -> None:
        super().__init__(run_dir, name="", version="tensorboard", purge_step=resumed_step and resumed_step + 1)

    @rank_zero_only
    def open(self) -> None:
        """TensorBoard reads files in the order of their names, which tell the time only to the second."""
        if any(Path(self.log_dir).glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1 - time.time() % 1)
        self.save()

    def finalize(self, status: str) -> None:
        """Lightning's would close the file after each stage, and the next one might sort before it."""
        self.save()

    @rank_zero_only
    def close(self) -> None:
        self.experiment.close()

    @rank_zero_only
    def save(self) -> None:
        """Lightning's would write an empty hparams.yaml, and not flush."""
        self.experiment.flush()

    @rank_zero_only
    def pair_curves(self, metric: str) -> None:
        """Training and validation on one chart, in the Custom Scalars tab."""
        chart = ["Multiline", [f"^{split}/{metric}$" for split in ("train", "val")]]
        self.experiment.add_custom_scalars({"training and validation": {metric: chart}})

    @rank_zero_only
    def list_settings(self, settings: dict[str, Any], metrics: list[str]) -> None:
        """For the HPARAMS tab. Lightning's `log_hyperparams` would also add a point to each metric's curve."""
        plain = {name: value if isinstance(value, int | float) else str(value) for name, value in settings.items()}
        for summary in hparams(plain, dict.fromkeys([*map(best_tag, metrics), *metrics], 0)):
            self.experiment.file_writer.add_summary(summary)
