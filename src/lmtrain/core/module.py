"""The LightningModule that every task extends."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lmtrain.core import hardware, hyperparameters, lightning_internals, own_code
from lmtrain.core.data import RecordedData, TaskData
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.core.settings import Values, build_section, import_target, is_plain
from lmtrain.core.stored import TrainedModel, locate, read_checkpoint
from lmtrain.core.weights import load_weights
from lmtrain.errors import UserError
from lmtrain.files.paths import StrPath
from lmtrain.nn.block import Block

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Pictures = dict[str, "Figure"]  # by name. matplotlib is slow to import, so a module imports it inside `pictures`.


class Step:
    """An optimiser step, as every rank sees it. Reading its losses or its norm waits for the device, so do it late."""

    def __init__(self, losses: Mapping[str, Tensor], gradient_norm: Tensor, rate: float) -> None:
        self._losses, self._gradient_norm, self.rate = losses, gradient_norm, rate

    @cached_property
    def losses(self) -> dict[str, float]:
        return {name: loss.item() for name, loss in self._losses.items()}

    @cached_property
    def gradient_norm(self) -> float:
        return self._gradient_norm.item()

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.losses["loss"] + self.gradient_norm)


def derive_seed(*keys: int) -> int:
    """Return a seed that depends on all the keys, such as the run's seed, a step and a rank."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def loss_scale(trainer: Trainer) -> float:
    """Return the factor by which fp16 scales the loss, which is 1 in any other precision."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler.get_scale() if scaler else 1.0


def can_test(module: LightningModule, data: TaskData) -> bool:
    """Whether there is a test split, and a `test_step` to score it, which a plain module may lack."""
    return "test" in data.splits and is_overridden("test_step", module)


def _definition(vocabulary: Any) -> Any:
    """Return what tells a tokenizer, a pair of them or a list of labels from another."""
    if isinstance(vocabulary, tuple):
        return [_definition(side) for side in vocabulary]
    return vocabulary if isinstance(vocabulary, list) else getattr(vocabulary, "definition", None)


class MeanLosses(Metric):
    """The default metric: the mean over examples of each term that `losses` returns."""

    full_state_update = False
    sums: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sums", [], "cat")

    def update(self, terms: dict[str, Tensor], examples: int) -> None:
        self.names = list(terms)
        self.sums.append(examples * torch.stack([*terms.values(), terms["loss"].new_ones(())]).float()[None])

    def compute(self) -> dict[str, Tensor]:
        *sums, examples = dim_zero_cat(self.sums).sum(0)
        return {name: total / examples for name, total in zip(self.names, sums, strict=True)}


class TaskModule(LightningModule, ABC):
    """The LightningModule that a task extends. The task supplies the network, and this class the optimisation.

    A subclass writes `losses` and `trained_model`. With a metric of its own in place of `MeanLosses`, it also writes
    `score`. The other methods are optional.
    """

    monitor = "loss"  # the score that picks the best checkpoint
    monitor_rises = False  # whether higher is better
    baseline = "the baseline"  # in words, the trivial method that earns the score `baseline_{monitor}`
    headline: str | None = None  # a score that says more than the monitor, for summaries and sweeps
    headline_rises = False  # likewise
    light_best = False  # whether the best checkpoint goes without the optimiser's state, which is twice the weights
    trained_class: ClassVar[type[TrainedModel]]  # what `trained_model` returns
    data: TaskData

    def __init__(
        self, network: nn.Module, metric: Metric, optimizer: OptimizerFactory, schedule: ScheduleFactory, seed: int
    ) -> None:
        super().__init__()
        arguments = lightning_internals.constructor_arguments(self, TaskModule)
        self._own_arguments = hyperparameters.added_by_subclass(type(self), arguments)
        hyperparameters.save(self, network, optimizer, schedule, seed, self._own_arguments)
        self.data = RecordedData({})
        self.network = network
        self.metric = metric
        self.optimizer_factory = optimizer
        self.schedule_factory = schedule
        self.seed = seed
        self.logs_itself = True  # under a plain Trainer. In a run, a callback charts at the true optimiser step.
        self.finished_step: Step | None = None  # None while gradients accumulate
        self._step_losses: list[dict[str, Tensor]] = []
        self.scores: dict[str, float] = {}  # from the latest validation or test, as `val/mse`
        self.details: dict[str, Tensor] = {}  # what the metric gave then besides single numbers

    def __setattr__(self, name: str, value: Any) -> None:
        """Mark a network that a user's classes may have changed, so that it is never taken for the built-in one."""
        super().__setattr__(name, value)
        if name == "network":
            own_code.mark(value, type(self), self._own_arguments)

    @classmethod
    def from_settings(cls, values: Values, data: TaskData, parts: Values) -> "TaskModule":
        """Build the module that a run's settings name, with fresh weights, on the trained models in `parts`."""
        decided_by_data = data.for_module()
        torch.manual_seed(values["seed"])
        sections = [build_section(values[name]) for name in ("model", "optim", "schedule")]
        return import_target(values["module"])(*sections, seed=values["seed"], **decided_by_data, **parts)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: StrPath,
        map_location: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **arguments: Any,
    ) -> Self:
        """Build the module of a checkpoint or a run folder, with its weights, on the CPU or on `map_location`.

        Keywords replace the stored arguments. No code from the file runs, whatever `weights_only` says.
        """
        path = locate(checkpoint_path)
        checkpoint = read_checkpoint(path, "Name a checkpoint or a run folder.")
        arguments = hyperparameters.stored_arguments(cls, checkpoint) | arguments
        module = cls.from_checkpoint(checkpoint, path, strict is not False, **arguments)
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path, strict: bool, **arguments: Any) -> Self:
        cls.check_code_of(checkpoint.get("own_code"), path)
        if "base" in checkpoint:  # it holds adapters alone, and the trained class finds the other weights
            model = cls.trained_class.from_checkpoint(checkpoint, path)
            weights = {f"network.{name}": weight for name, weight in model.network.state_dict().items()}
        else:
            model = cls.trained_class.build_for(checkpoint | {"own_code": None}, path)
            weights = checkpoint["state_dict"]
        module = cls.around(model, **{"config": own_code.config_for(model, checkpoint)} | arguments)
        module.load_state_dict(weights, strict)
        return module

    @classmethod
    def around(cls, model: Any, **arguments: Any) -> Self:
        """Build a module with fresh weights on a stored model's vocabularies, which a subclass adds to `arguments`."""
        module = cls(**hyperparameters.stored_arguments(cls, {}) | arguments)
        module.data = RecordedData(model.data)
        return module

    @classmethod
    def check_code_of(cls, stored: dict[str, Any] | None, source: StrPath) -> None:
        """Refuse the weights of a variant, whose `own_code` is `stored`, unless this class builds that variant."""
        name = (stored or {}).get("module", "lmtrain")
        if own_code.is_own(name) and name not in map(own_code.name_of, cls.__mro__):
            raise UserError(f"{source} was trained with {name}, and this is {cls.__name__}. Use that module.")

    @property
    def has_data(self) -> bool:
        """Whether `self.data` is a data module. With a plain DataLoader, it only holds a record."""
        return not isinstance(self.data, RecordedData)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.network(*inputs, **options)

    def predict_step(self, batch: Any) -> Any:
        """Return the network's output. As written here, it suits batches whose first part is the input."""
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def apply_options(self, options: Any) -> None:
        """Take the task's further top-level settings. It is called once `self.data` is set."""

    @abstractmethod
    def losses(self, batch: Any) -> dict[str, Tensor]:
        """Return the batch's mean `loss`, and any other terms that are worth a chart."""

    def score(self, batch: Any) -> None:
        """Add a batch to `self.metric`. As written here it suits `MeanLosses`, and batches that are tuples."""
        self.metric.update(self.losses(batch), len(batch[0]))

    @abstractmethod
    def trained_model(self) -> TrainedModel:
        """Wrap the network as `lmtrain.load` would return it."""

    def next_verb(self, run_dir: str, data: Any) -> list[str]:
        """Return the arguments of an `lmtrain` command that the summary suggests for the finished run."""
        return []

    def about_weights(self) -> str:
        """Return words to follow the count of parameters at the start of a run."""
        return ""

    def for_trainer(self) -> tuple[LightningModule, list[Callback]]:
        """Return the module to give to Lightning, and its callbacks. Only a plain one's adapter returns another."""
        return self, []

    def finish(self, stop_if_asked: Callable[[], None]) -> None:
        """Do any last work on the best weights, such as a calibration. Every rank calls it.

        Long work should call `stop_if_asked` now and then. What it adds to the trained model's record is stored.
        """

    def time_finish(self) -> float:
        """Return the seconds that `finish` will take. A run that is timed calls it on a throwaway module.

        Where `finish` is long, return an estimate instead. The scoring and the pictures must then do without it.
        """
        began = time.monotonic()
        self.finish(lambda: None)
        return time.monotonic() - began

    def pictures(self) -> Pictures:
        """Return figures by name. It is called once, after the best checkpoint's validation."""
        return {}

    def samples(self) -> dict[str, str]:
        """Return texts by name, for TensorBoard. It is called after each validation."""
        return {}

    def notes(self) -> dict[str, Any]:
        """Return further entries for `results.json`. The summary prints the one called `remark`."""
        return {}

    def shardable_layers(self) -> list[nn.Module]:
        """Return the large layers for FSDP to shard. Every rank must run each exactly once a batch."""
        raise UserError("trainer.strategy=fsdp is for language models. Leave it out: several devices then run DDP.")

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP has sharded the weights, so that no rank can use the network alone."""
        return self.device_mesh is not None

    @property
    def runs_ahead(self) -> bool:
        """Whether Python queues the next step while the device works on this one, so that reading a number stalls."""
        return self.device.type == "cuda" and not self.is_sharded

    def configure_model(self) -> None:
        """Shard the weights under FSDP. Each large layer is gathered only while it runs, and the rest for a batch."""
        if self.device_mesh is None:
            return
        from torch.distributed import fsdp  # slow to import

        if not isinstance(self, fsdp.FSDPModule):
            for part in (*self.shardable_layers(), self):
                fsdp.fully_shard(part, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)
            for method in ("losses", "score"):
                fsdp.register_fsdp_forward_method(self, method)

    def weights_are_finite(self) -> bool:
        """Whether all the weights that this rank holds are finite."""
        return all((weight.to_local() if self.is_sharded else weight).isfinite().all() for weight in self.parameters())  # type: ignore[attr-defined]

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        data = data or getattr(lightning_internals.training_source(self.trainer), "task_data", None)
        if isinstance(data, TaskData) and data is not self.data:
            self._check_vocabulary(data)
            self.data = data

    def _check_vocabulary(self, data: TaskData) -> None:
        for name, theirs in data.for_module().items():
            if hasattr(self, name) and _definition(theirs) != _definition(getattr(self, name)):
                raise UserError(
                    f"The data module and the module differ in their {name}. Make the data module anew, and call "
                    "its reuse_preprocessing(module.trained_model()) before you use it."
                )

    def start_from(self, source: TrainedModel) -> None:
        """Take the weights of the model that this run fine-tunes."""
        load_weights(self.network, source.network.state_dict(), "The model in init_from")

    def start_from_data(self) -> None:
        """Set starting weights from `self.data`. It is called before a run's first step, unless it fine-tunes."""

    def has_steady_shapes(self, data: Any) -> bool:
        """Whether the blocks meet the same few shapes in every training step."""
        return True

    def compile_blocks(self, steady_shapes: bool = False) -> bool:
        """Compile each Transformer block. Return False if the network has none."""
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
        """Run the network as users will load it: uncompiled, in float32 and in evaluation mode."""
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
        scheduler = self.schedule_factory(optimizer, self._count_steps())
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _count_steps(self) -> int:
        steps = self.trainer.max_steps if self.trainer.max_steps > 0 else self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            raise UserError("The schedule needs to know how long training is. Give the Trainer max_steps.")
        return int(steps)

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
        losses = self._mean_losses()
        self.finished_step = Step(losses, norm, optimizer.param_groups[0]["lr"])
        if self.runs_ahead and isinstance(optimizer, torch.optim.Adam) and optimizer.defaults["fused"]:
            # A fused step reads this flag on the device, as it does for fp16's loss scaling.
            optimizer.found_inf = (~(losses["loss"] + norm).isfinite()).float()  # type: ignore[attr-defined]
        elif self.finished_step.skipped:
            optimizer.zero_grad()  # optimisers skip a weight that has no gradient
            return
        if gradient_clip_val and gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(weights, gradient_clip_val)
        elif gradient_clip_val:
            nn.utils.clip_grads_with_norm_(weights, gradient_clip_val, norm)

    def _mean_losses(self) -> dict[str, Tensor]:
        """Average each loss term over the step's micro-batches and ranks."""
        terms = torch.stack([term for losses in self._step_losses for term in losses.values()]).float()
        means = self.trainer.strategy.reduce(terms.view(len(self._step_losses), -1).mean(0))
        return dict(zip(self._step_losses[0], means, strict=True))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        # With dropout a function of the micro-batch's number, a resume has no random state to restore.
        epoch = [self.current_epoch] if self.logs_itself and self.current_epoch else []  # a run is one long epoch
        hardware.seed_generators(self.device, derive_seed(self.seed, batch_idx, self.global_rank, *epoch))
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.finished_step, self._step_losses = None, []
            self.zero_grad()  # Lightning would keep the last step's gradients through this forward pass
        losses, weight = self.losses(batch), self.data.loss_weight(batch_idx)
        if weight != 1:
            losses = {name: weight * loss for name, loss in losses.items()}
        self._step_losses.append({name: loss.detach() for name, loss in losses.items()})
        if self.logs_itself:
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
        self.log_dict(self.scores, logger=self.logs_itself)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        model = self.trained_model()
        checkpoint.update(model.record() | model.vocabulary_record() | {"fitted": model.fitted_tensors()})
        # A subclass may have saved hyperparameters, such as a tokenizer, that could not be read without running code.
        checkpoint["hyper_parameters"] = {name: value for name, value in self.hparams.items() if is_plain(value)}
