"""The LightningModule that every task extends."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from lmtrain.core.data import TaskData
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.core.stored import TrainedModel
from lmtrain.nn.block import Block

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class TaskModule(LightningModule, ABC):
    """A task supplies the network, its loss and its scores. This class supplies the optimisation."""

    monitor: ClassVar[str]  # the score that picks the best checkpoint; lower is better
    baseline: ClassVar[str]  # in words, the trivial method that earns the score `baseline_{monitor}`
    headline: ClassVar[str | None] = None  # a score that says more than the monitor, for the summary
    kinds: ClassVar[tuple[str, ...]]  # of the configs that it trains
    data_type: ClassVar[type[TaskData]]
    data: TaskData

    def __init__(
        self, network: nn.Module, metric: Metric, optimizer: OptimizerFactory, schedule: ScheduleFactory, seed: int
    ) -> None:
        super().__init__()
        self.network = network
        self.metric = metric
        self.optimizer_factory = optimizer
        self.schedule_factory = schedule
        self.seed = seed
        self.gradient_norm = torch.zeros(())
        self.scores: dict[str, float] = {}  # from the latest validation or test, as `val/mse`
        self.details: dict[str, Tensor] = {}  # what the metric gave then besides single numbers

    @abstractmethod
    def losses(self, batch: Any) -> dict[str, Tensor]:
        """`loss`, and any of its terms that are worth a chart."""

    @abstractmethod
    def score(self, batch: Any) -> None:
        """Add a batch to `self.metric`."""

    @abstractmethod
    def trained_model(self) -> TrainedModel:
        """The network as `lmtrain.load` would give it."""

    @abstractmethod
    def next_verb(self, run_dir: str, data: Any) -> list[str]:
        """The arguments of an `lmtrain` command to try on the finished run."""

    def pictures(self) -> dict[str, "Figure"]:
        """Figures by name. Called once, after the best checkpoint's validation."""
        return {}

    def samples(self) -> dict[str, str]:
        """Texts by name, for TensorBoard. Called after each validation."""
        return {}

    def notes(self) -> dict[str, Any]:
        """What `results.json` must say for its metrics to be understood."""
        return {}

    def setup(self, stage: str) -> None:
        self.data = self.trainer.datamodule  # type: ignore[attr-defined]

    def start_from(self, source: TrainedModel) -> None:
        self.network.load_state_dict(source.network.state_dict())

    def compile_blocks(self) -> bool:
        """Whether the network has any."""
        blocks = [module for module in self.network.modules() if isinstance(module, Block)]
        # Alike blocks share one compilation, and compiling in place keeps `_orig_mod.` out of checkpoints.
        for block in blocks:
            block.compile()
        return bool(blocks)

    @contextmanager
    def as_loaded(self) -> Iterator[None]:
        """Uncompiled, in float32 and out of training mode: the model that users will load."""
        was_training = self.network.training
        self.network.eval()
        try:
            with torch.autocast(self.device.type, enabled=False), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.network.train(was_training)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # A fused step unscales fp16 gradients by itself, which is too late for clipping.
        fused = self.trainer.precision != "16-mixed" and self.device.type in ("cpu", "cuda")
        optimizer = self.optimizer_factory(self.network, fused)
        scheduler = self.schedule_factory(optimizer, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning's own clipping refuses a fused optimiser under mixed precision, and drops the norm.
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self.gradient_norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        if gradient_clip_val and gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(weights, gradient_clip_val)
        elif gradient_clip_val:
            nn.utils.clip_grads_with_norm_(weights, gradient_clip_val, self.gradient_norm)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        # With dropout a function of the micro-batch's number, a resume has no random state to restore.
        seed = int(np.random.SeedSequence([self.seed, batch_idx, self.global_rank]).generate_state(1)[0])
        (torch.default_generator if self.device.type == "cpu" else torch).manual_seed(seed)
        losses, weight = self.losses(batch), self.data.loss_weight(batch_idx)
        return losses if weight == 1 else {name: weight * loss for name, loss in losses.items()}

    def validation_step(self, batch: Any) -> None:
        with self.as_loaded():
            self.score(batch)

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self._finish_scoring("val")

    def on_test_epoch_end(self) -> None:
        self._finish_scoring("test")

    def _finish_scoring(self, split: str) -> None:
        results = self.metric.compute()
        self.metric.reset()
        self.scores = {f"{split}/{name}": value.item() for name, value in results.items() if value.ndim == 0}
        self.details = {name: value.cpu() for name, value in results.items() if value.ndim > 0}
        self.log_dict(self.scores, logger=False)  # for callbacks; loggers get them at the true step from Reporter

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.trained_model().record())
