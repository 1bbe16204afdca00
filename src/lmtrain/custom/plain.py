"""Adapters for a plain LightningModule and LightningDataModule.

Lightning gets the user's own objects, so their hooks, logging and optimisers work as under any Trainer. The adapters
only answer what a run asks about them.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from lmtrain.config.trainer import count_ranks, on_this_machine
from lmtrain.core.data import Examples, TaskData
from lmtrain.core.module import Step, derive_seed, loss_scale
from lmtrain.core.optim import adamw
from lmtrain.core.schedules import constant
from lmtrain.core.settings import Values, build, import_target, is_plain
from lmtrain.custom import Module
from lmtrain.custom.trained import TrainedNetwork, build_network, instantiate
from lmtrain.errors import UserError
from lmtrain.files.digests import digest

_NO_FLOPS = "flops= needs subclasses of lmtrain.custom.Module and Data. Set trainer.max_steps or epochs instead."
_SPLIT = "(?:val|valid|validation|test)"


@dataclass(frozen=True)
class Options:
    """The top-level settings of an experiment with a plain LightningModule."""

    monitor: str = "val_loss"  # the logged metric that picks the best checkpoint
    monitor_mode: Literal["min", "max"] = "min"


def lightning_defaults(values: Values, source: TrainedNetwork | None) -> dict[str, Any]:
    """A plain module was written for Lightning's own defaults."""
    return {"eval_every": "epoch", "trainer.gradient_clip_val": None, "trainer.precision": "32-true"}


@dataclass(frozen=True)
class _UnreadSplit:
    """A stand-in that knows only its length, as the user's own loaders read the examples."""

    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, indices: np.ndarray) -> Any:
        raise UserError(_NO_FLOPS)


class PlainData(TaskData):
    """The adapter of a plain LightningDataModule.

    It keeps the settings and not the data module, so that each rank builds its own and none has to be pickled.
    """

    is_one_epoch = False
    path_settings = ()  # nothing fingerprints this data, so its paths are part of the run's identity

    def __init__(self, section: Values, seed: int, ranks: int) -> None:
        self._section, self.seed = section, seed
        probe = self._build()
        # A data module may ask its Trainer for the number of ranks, to divide its batch size.
        probe.trainer = Trainer(accelerator="cpu", devices=ranks, plugins=[LightningEnvironment()], logger=False)
        if not is_overridden("val_dataloader", probe):
            raise UserError(f"{section['_target_']} has no val_dataloader. Add one: validation picks the best model.")
        probe.prepare_data()
        probe.setup("fit")
        loader = probe.train_dataloader()
        super().__init__(getattr(loader, "batch_size", None) or 1, 0, 0, 0, seed)
        self._batches_in_epoch = (sized_len(loader) or 0) if isinstance(loader, DataLoader) else 0  # 0: unknown
        if isinstance(getattr(loader, "sampler", None), DistributedSampler):  # its length is one rank's share already
            self._batches_in_epoch *= ranks
        examples = (sized_len(loader.dataset) or 0) if self._batches_in_epoch else 0
        self._sizes = {"train": examples, "val": 0} | ({"test": 0} if is_overridden("test_dataloader", probe) else {})
        self._datamodule: LightningDataModule | None = None

    @classmethod
    def accepts(cls, target: type) -> bool:
        return issubclass(target, LightningDataModule)

    @classmethod
    def from_settings(cls, values: Values) -> TaskData:
        if issubclass(import_target(values["data"]["_target_"]), TaskData):  # it needs no adapter
            return super().from_settings(values)
        trainer = values.get("trainer")  # a stored recipe has none, and is scored on one device
        return cls(values["data"], values["seed"], count_ranks(on_this_machine(trainer)) if trainer else 1)

    @property
    def splits(self) -> Mapping[str, Examples]:
        return {name: _UnreadSplit(size) for name, size in self._sizes.items()}

    def record(self) -> dict[str, Any]:
        return {"fingerprint": digest(self._sizes["train"], 12), "examples": self._sizes["train"]}

    def describe(self) -> list[str]:
        size = f"{self._sizes['train']:,}" if self._sizes["train"] else "an unknown number of"
        return [f"Data: {self._section['_target_']}, with {size} training examples"]

    def examples_per_step(self) -> float:
        batches = self.batches_per_step or 1
        if not self._sizes["train"]:
            return self.batch_size * batches
        return self._sizes["train"] / math.ceil(self._batches_in_epoch / batches)  # an epoch's last step may be short

    def loss_weight(self, micro_batch: int) -> float:
        return 1.0

    def for_trainer(self) -> LightningDataModule:
        self._datamodule = self._datamodule or self._build()
        # Lightning calls `setup` for each stage. A `random_split` in it must be the same each time, on every rank.
        seed_everything(self.seed, verbose=False)
        return self._datamodule

    def _build(self) -> LightningDataModule:
        seed_everything(self.seed, verbose=False)
        return instantiate(self._section)


class PlainModule(Module):
    """The adapter of a plain LightningModule, which is its `network`."""

    def __init__(self, module: nn.Module, options: Options, seed: int) -> None:
        super().__init__(module, adamw(), constant(), seed)  # Lightning never asks for those two
        if not is_overridden("validation_step", module):
            raise UserError(f"{type(module).__name__} has no validation_step. Add one that logs {options.monitor}.")
        self.automatic_optimization = bool(module.automatic_optimization)
        self.monitor = _without_split(options.monitor)
        self.monitor_rises = self.headline_rises = options.monitor_mode == "max"

    @classmethod
    def from_settings(cls, values: Values, data: TaskData, parts: Values) -> "PlainModule":
        seed_everything(values["seed"], verbose=False)
        module = cls(build_network(values), build(Options, values), values["seed"])
        module.keep_recipe(values)
        return module

    def losses(self, batch: Any) -> dict[str, Tensor]:
        raise UserError(_NO_FLOPS)

    def trained_model(self) -> TrainedNetwork:
        return TrainedNetwork(self.network, self.data.record(), self.run_recipe, "lightning_module")

    def for_trainer(self) -> tuple[LightningModule, list[Callback]]:
        assert isinstance(self.network, LightningModule)
        return self.network, [_PlainModuleObserver(self)]


class _PlainModuleObserver(Callback):
    """A callback that records a plain module's steps and scores, as a `TaskModule` does in its own hooks."""

    def __init__(self, adapter: PlainModule) -> None:
        self.adapter = adapter
        self._logged: dict[str, float] = {}  # by the latest validation, under the user's own names
        self._before_validation: dict[str, Tensor] = {}
        self._loss = torch.zeros(())  # since the last optimiser step
        self._first_step = 0
        self._weights_to_score: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"logged": self._logged}

    def on_load_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        self._logged, self._first_step = checkpoint["callbacks"][self.state_key]["logged"], checkpoint["global_step"]

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Keep the trained weights, because a module that makes layers in its `setup` is about to make them anew."""
        self._weights_to_score = {} if stage == "fit" else module.state_dict()

    def on_save_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        for key in {"optimizer_states", "lr_schedulers"} & checkpoint.keys():  # a schedule may compute with NumPy
            checkpoint[key] = apply_to_collection(checkpoint[key], np.generic, np.generic.item)
        for key in {"hyper_parameters", "datamodule_hyper_parameters"} & checkpoint.keys():
            # A checkpoint is read without running code, so it cannot hold a Path, a network or a function.
            checkpoint[key] = {name: value for name, value in checkpoint[key].items() if is_plain(value)}
        checkpoint.update(self.adapter.trained_model().record())

    def on_fit_start(self, trainer: Trainer, _: Any) -> None:
        """Seed by the step and the rank, so that a resume does not repeat the first epoch's shuffle and dropout."""
        torch.manual_seed(derive_seed(self.adapter.seed, self._first_step, trainer.global_rank))

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        """Give back the latest scores, which a scheduler such as ReduceLROnPlateau needs right after a resume."""
        trainer.callback_metrics.update({name: torch.tensor(score) for name, score in self._logged.items()})

    def on_train_batch_start(self, *_: Any) -> None:
        self.adapter.finished_step = None

    def on_before_backward(self, trainer: Trainer, _: Any, loss: Tensor) -> None:
        self._loss = self._loss + loss.detach().float().mean() / loss_scale(trainer)  # it comes scaled already

    def on_before_optimizer_step(self, trainer: Trainer, _: Any, optimizer: Optimizer) -> None:
        gradients = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
        norm = nn.utils.get_total_norm([grad for grad in gradients if grad is not None and not grad.is_sparse])
        loss, self._loss = trainer.strategy.reduce(self._loss), torch.zeros(())
        self.adapter.finished_step = Step({"loss": loss}, norm, float(optimizer.param_groups[0]["lr"]))
        if self.adapter.finished_step.skipped:
            optimizer.zero_grad()

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Set aside what training has logged, because Lightning keeps the metrics of all stages together."""
        if self._weights_to_score:
            pl_module.load_state_dict(self._weights_to_score)
        self._before_validation = dict(trainer.callback_metrics)
        trainer.callback_metrics.clear()

    on_test_start = on_validation_start

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        self._collect_scores(trainer, "val")
        may_log_later = trainer.sanity_checking and not self._logged
        if f"val/{self.adapter.monitor}" not in self.adapter.scores and not may_log_later:
            raise UserError(
                f"validation_step logs {', '.join(self._logged) or 'nothing'}, and no val_{self.adapter.monitor}. "
                "Name the metric that picks the best checkpoint in monitor=, with monitor_mode=max if higher is better."
            )

    def on_test_end(self, trainer: Trainer, _: Any) -> None:
        self._collect_scores(trainer, "test")

    def _collect_scores(self, trainer: Trainer, split: str) -> None:
        """Average each score over the ranks, which must agree on the best checkpoint even without `sync_dist`."""
        metrics, device = trainer.callback_metrics, trainer.strategy.root_device
        self._logged = {
            name: trainer.strategy.reduce(metrics[name].to(device, torch.float32, copy=True)).item()
            for name in sorted(metrics)
        }
        self.adapter.scores = {f"{split}/{_without_split(name)}": score for name, score in self._logged.items()}
        metrics.update(self._before_validation | metrics)


def _without_split(name: str) -> str:
    """Turn `val_loss`, `val/loss` or `loss/val` into `loss`. The first of several loaders gets the bare name."""
    return re.sub(rf"^{_SPLIT}[_/.-]|[_/.-]{_SPLIT}$", "", name.removesuffix("/dataloader_idx_0"))
