"""The LightningModule that every task extends."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from lmtrain.core import hardware
from lmtrain.core.data import TaskData
from lmtrain.core.errors import UserError
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.core.stored import StoredModel, TrainedModel
from lmtrain.nn.block import Block

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Step(NamedTuple):
    """An optimiser step, as every rank sees it."""

    losses: dict[str, float]
    gradient_norm: float
    rate: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.losses["loss"] + self.gradient_norm)


class TaskModule(LightningModule, ABC):
    """A task supplies the network, its loss and its scores. This class supplies the optimisation."""

    monitor: ClassVar[str]  # the score that picks the best checkpoint; lower is better
    baseline: ClassVar[str]  # in words, the trivial method that earns the score `baseline_{monitor}`
    headline: ClassVar[str | None] = None  # a score that says more than the monitor, for summaries and sweeps
    headline_rises: ClassVar[bool] = False  # whether higher is better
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
        self.has_reporter = False  # which charts at the true step. Under a plain Trainer, the module logs by itself.
        self.finished_step: Step | None = None  # None while gradients accumulate
        self._step_losses: list[dict[str, Tensor]] = []
        self.scores: dict[str, float] = {}  # from the latest validation or test, as `val/mse`
        self.details: dict[str, Tensor] = {}  # what the metric gave then besides single numbers

    @abstractmethod
    def losses(self, batch: Any) -> dict[str, Tensor]:
        """`loss`, and any of its terms that are worth a chart."""

    @abstractmethod
    def score(self, batch: Any) -> None:
        """Add a batch to `self.metric`."""

    @abstractmethod
    def trained_model(self) -> StoredModel:
        """The network as `lmtrain.load` would give it."""

    @abstractmethod
    def next_verb(self, run_dir: str, data: Any) -> list[str]:
        """The arguments of an `lmtrain` command to try on the finished run."""

    def finish(self, stop_if_asked: Callable[[], None]) -> None:
        """Last work on the best weights, on every rank. It may add to the trained model's record."""

    def pictures(self) -> dict[str, "Figure"]:
        """Figures by name. Called once, after the best checkpoint's validation."""
        return {}

    def samples(self) -> dict[str, str]:
        """Texts by name, for TensorBoard. Called after each validation."""
        return {}

    def notes(self) -> dict[str, Any]:
        """What `results.json` must say for its metrics to be understood. The summary prints a `remark`."""
        return {}

    def shardable_layers(self) -> list[nn.Module]:
        """For FSDP: the large layers, which every rank runs exactly once a batch."""
        raise UserError("trainer.strategy=fsdp is for language models. Leave it out: several devices then run DDP.")

    @property
    def is_sharded(self) -> bool:
        """If so, no rank can use the network alone."""
        return self.device_mesh is not None

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            from lmtrain.core.sharding import shard  # slow to import

            shard(self, self.shardable_layers(), self.device_mesh)

    def weights_are_finite(self) -> bool:
        """Those that this rank holds."""
        return all((weight.to_local() if self.is_sharded else weight).isfinite().all() for weight in self.parameters())  # type: ignore[attr-defined]

    def setup(self, stage: str) -> None:
        self.data = self.trainer.datamodule  # type: ignore[attr-defined]

    def start_from(self, source: TrainedModel) -> None:
        self.network.load_state_dict(source.network.state_dict())

    def has_steady_shapes(self, data: Any) -> bool:
        """Whether the blocks meet the same few shapes in every training step."""
        return True

    def compile_blocks(self, steady_shapes: bool = False) -> bool:
        """Whether the network has any."""
        blocks = [module for module in self.network.modules() if isinstance(module, Block)]
        torch.compiler.reset()  # or an earlier run's variants of the block count against torch's limit of eight
        # Alike blocks share one compilation, and compiling in place keeps `_orig_mod.` out of checkpoints.
        # Left to itself, torch goes over to a graph for any shape once it has met two. That graph rounds differently,
        # so a step's result would depend on the step at which its process began.
        for block in blocks:
            block.compile(dynamic=False if steady_shapes else None)
        return bool(blocks)

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        with torch.autocast(self.device.type, enabled=False), hardware.tf32(False):
            yield

    @contextmanager
    def as_loaded(self) -> Iterator[None]:
        """Uncompiled, in float32 and out of training mode: the model that users will load."""
        was_training = self.network.training
        self.network.eval()
        try:
            with self.in_float32(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.network.train(was_training)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # A fused step unscales fp16 gradients by itself, which is too late for clipping.
        fused = self.trainer.precision != "16-mixed" and self.device.type in ("cpu", "cuda")
        optimizer = self.optimizer_factory(self.network, fused)
        scheduler = self.schedule_factory(optimizer, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["lr_schedulers"] = []  # a schedule follows from the step and the budget, which may have grown

    def on_train_start(self) -> None:
        if self.global_step:
            for config in self.trainer.lr_scheduler_configs:
                config.scheduler.last_epoch = self.global_step - 1
                config.scheduler.step()  # type: ignore[call-arg]

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning's own clipping refuses a fused optimiser under mixed precision, and drops the norm.
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        norm = norm.full_tensor() if self.is_sharded else norm  # type: ignore[attr-defined]
        self.finished_step = Step(self._mean_losses(), norm.item(), optimizer.param_groups[0]["lr"])
        if self.finished_step.skipped:
            optimizer.zero_grad()  # optimisers pass over a weight that has no gradient
        elif gradient_clip_val and gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(weights, gradient_clip_val)
        elif gradient_clip_val:
            nn.utils.clip_grads_with_norm_(weights, gradient_clip_val, norm)

    def _mean_losses(self) -> dict[str, float]:
        """Over the step's micro-batches and ranks."""
        terms = torch.stack([term for losses in self._step_losses for term in losses.values()]).float()
        means = self.trainer.strategy.reduce(terms.view(len(self._step_losses), -1).mean(0))
        return dict(zip(self._step_losses[0], means.tolist(), strict=True))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        # With dropout a function of the micro-batch's number, a resume has no random state to restore.
        seed = int(np.random.SeedSequence([self.seed, batch_idx, self.global_rank]).generate_state(1)[0])
        (torch.default_generator if self.device.type == "cpu" else torch).manual_seed(seed)
        losses, weight = self.losses(batch), self.data.loss_weight(batch_idx)
        if weight != 1:
            losses = {name: weight * loss for name, loss in losses.items()}
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.finished_step, self._step_losses = None, []
        self._step_losses.append({name: loss.detach() for name, loss in losses.items()})
        if not self.has_reporter:
            self.log("train/loss", losses["loss"], prog_bar=True)
        return losses["loss"]

    def validation_step(self, batch: Any) -> None:
        with self.as_loaded():
            self.score(batch)

    test_step = validation_step

    def on_validation_epoch_start(self) -> None:
        self.metric.reset()  # not at the end: what `Trainer.validate` makes in inference mode, `fit` could not add to

    on_test_epoch_start = on_validation_epoch_start

    def on_validation_epoch_end(self) -> None:
        self._finish_scoring("val")

    def on_test_epoch_end(self) -> None:
        self._finish_scoring("test")

    def _finish_scoring(self, split: str) -> None:
        results = self.metric.compute()
        self.scores = {f"{split}/{name}": value.item() for name, value in results.items() if value.ndim == 0}
        self.details = {name: value.cpu() for name, value in results.items() if value.ndim > 0}
        self.log_dict(self.scores, logger=not self.has_reporter)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.trained_model().record())
