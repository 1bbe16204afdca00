"""Base classes for a network of your own. With them it gets the run folder, exact resume, devices and sweeps."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lmtrain.core.data import Examples, TaskData
from lmtrain.core.errors import UserError
from lmtrain.core.files import write_json
from lmtrain.core.module import TaskModule
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.core.stored import CUSTOM_KIND, WEIGHTS_FILE, StoredModel, write_safetensors


class Data(TaskData):
    """A LightningDataModule over tensors with a row for each example. Pass `seed` on as you get it."""

    unit = "examples"

    def __init__(self, splits: Mapping[str, TensorDataset], batch_size: int, seed: int, val_limit: int = 4096) -> None:
        super().__init__(batch_size, batch_size, val_limit, 0, seed)
        if not {"train", "val"} <= splits.keys() or not all(map(len, splits.values())):
            raise UserError("The data needs the splits train and val, and may have test. None may be empty.")
        self._splits, digest = splits, hashlib.sha256()
        for name, split in splits.items():
            for tensor in split.tensors:
                digest.update(f"{name}{tensor.shape}".encode() + tensor.flatten().view(torch.uint8).numpy().tobytes())
        self._record: dict[str, Any] = {
            "fingerprint": digest.hexdigest()[:12],
            "examples": {name: len(splits[name]) for name in splits},
        }

    @property
    def splits(self) -> Mapping[str, Examples]:
        return self._splits

    def record(self) -> dict[str, Any]:
        return self._record

    def describe(self) -> list[str]:
        return ["Data: " + ", ".join(f"{count:,} {name}" for name, count in self._record["examples"].items())]


class Module(TaskModule):
    """A LightningModule around the network that `model._target_` builds. Write `losses`; each term is scored too."""

    monitor = "loss"
    baseline = "the baseline"  # if `losses` has a `baseline_loss`
    kinds = (CUSTOM_KIND,)
    data_type = TaskData
    metric: "_Means"

    def __init__(self, network: nn.Module, optimizer: OptimizerFactory, schedule: ScheduleFactory, seed: int) -> None:
        super().__init__(network, _Means(), optimizer, schedule, seed)

    def score(self, batch: Any) -> None:
        self.metric.update(self.losses(batch), len(batch[0]))

    def has_steady_shapes(self, data: TaskData) -> bool:
        return False  # unknown; say True if your batches and routes never change shape

    def trained_model(self) -> StoredModel:
        return _Weights(self.network, self.data.record())

    def next_verb(self, run_dir: str, data: TaskData) -> list[str]:
        return []


class _Means(Metric):
    """Over examples, of terms that are not known before the first batch."""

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


class _Weights(StoredModel):
    kind = CUSTOM_KIND

    def save_network(self, folder: Path) -> None:
        weights = {name: weight.clone().contiguous() for name, weight in self.network.state_dict().items()}  # untied
        write_safetensors(folder / WEIGHTS_FILE, weights)
        write_json(folder / "config.json", self.network_config())

    def network_config(self) -> dict[str, Any]:
        return {"class": type(self.network).__name__}
