"""The LightningDataModule that every task extends."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

from lmtrain.core import lightning_internals, signals
from lmtrain.core.batches import Epochs, TrainingBatches, evenly_spaced, scoring_batches
from lmtrain.core.settings import Values, build_section, is_plain
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import UserError


class Examples(Protocol):
    """A split of the data. Indexing it with an array of indices gives a whole batch."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray) -> Any: ...


class TaskData(LightningDataModule, ABC):
    """The LightningDataModule that a task extends. The task supplies the splits, and this class their order.

    A subclass writes `splits`, `record` and `describe`. The other methods are optional.

    Args:
        batch_size: The examples in a training batch, on each device.
        eval_batch_size: The examples in a validation or test batch.
        val_limit: The most examples in each validation during training.
        workers: The number of loader processes.
        seed: The run's seed, which orders the batches.
    """

    unit: ClassVar[str] = "examples"  # what users call the examples, in the plural
    # The settings that only say where the data lies. The fingerprint stands for them in the run's identity.
    path_settings: ClassVar[tuple[str, ...]] = ("path", "val_path", "test_path", "cache_dir")
    is_one_epoch: ClassVar[bool] = True  # whether the batches come in our order, as one long epoch that resumes exactly
    varies_by_pass: ClassVar[bool] = False  # whether `train` takes `index + pass * len(train)`, to vary its examples

    def __init__(self, batch_size: int, eval_batch_size: int, val_limit: int, workers: int, seed: int) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.eval_batch_size = eval_batch_size
        self.val_limit = val_limit
        self.workers = workers
        self.seed = seed
        self.batches_per_step: float | None = None  # the effective batch over `batch_size`; None: as the Trainer has it
        self.score_limit: int | None = None  # the most examples of each split in the final scoring
        self._batches: TrainingBatches | None = None
        self._epochs: Epochs | None = None
        self._step_weights = (-1, np.ones((0, 0)))
        for name, value in lightning_internals.constructor_arguments(self, TaskData).items():
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            if is_plain(value):  # a checkpoint holds nothing else
                self.hparams[name] = value

    @classmethod
    def accepts(cls, target: type) -> bool:
        """Whether an experiment of this class's task may name the target in `data._target_`."""
        return issubclass(target, cls)

    @classmethod
    def from_settings(cls, values: Values) -> "TaskData":
        """Build the data module that a run's settings name."""
        return build_section(values["data"], seed=values["seed"])

    @classmethod
    def keep_table(cls, table: Any, settings: Values) -> dict[str, Any]:
        """Save data from memory in a file, and return the `data.` settings that read it back."""
        raise UserError("This experiment reads files alone. Save the data, and set data.path.")

    @property
    @abstractmethod
    def splits(self) -> Mapping[str, Examples]:
        """`train`, `val` and perhaps `test`, none of them empty."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """Return plain data to store with the model. Its `fingerprint` must change whenever the data does."""

    @abstractmethod
    def describe(self) -> list[str]:
        """Return lines to print at the start of a run, such as the source and the size of each split."""

    def reuse_preprocessing(self, source: TrainedModel) -> None:
        """Take over what a model that this run builds on has fitted to its own data, such as a vocabulary."""

    def for_module(self) -> dict[str, Any]:
        """Return the module's keyword arguments that the data decides, such as a vocabulary."""
        return {}

    def for_trainer(self) -> LightningDataModule:
        """Return the data module to give to Lightning. Only the adapter of a plain one returns another."""
        return self

    def check_reach(self) -> None:
        """Raise a UserError if this rank cannot read the files that rank 0 has prepared."""

    def batch_sizes(self) -> dict[str, int]:
        """Return the settings that bound the size of a micro-batch, by dotted name."""
        return {"data.batch_size": self.batch_size}

    @property
    def held_out_sizes(self) -> dict[str, int]:
        """The number of examples in each split but `train`."""
        return {name: len(split) for name, split in self.splits.items() if name in ("val", "test")}

    def scored(self, split: str) -> np.ndarray:
        """Return the indices of the examples that the final scoring takes from a held-out split."""
        examples = len(self.splits[split])
        return evenly_spaced(examples, self.score_limit or examples)

    def count_scored(self, score_limit: int | None) -> int:
        return sum(min(size, score_limit or size) for size in self.held_out_sizes.values())

    def tokens_per_example(self) -> float | None:
        """Return the mean tokens of a training example, if the run should show tokens and FLOPs a second."""
        return None

    def examples_per_step(self) -> float:
        """Return the mean number of examples in an optimiser step, over all ranks."""
        plan = {"examples": len(self.splits["train"]), "batch_size": self.batch_size, "steps": 1, "seed": 0}
        return self.training_batches(**plan, batches_per_step=self.batches_per_step).examples_per_step

    def training_batches(self, **plan: Any) -> TrainingBatches:
        """Return the batch sampler for training. `plan` holds the arguments of `TrainingBatches`."""
        return TrainingBatches(**plan)

    def weigh(self, indices: np.ndarray) -> int:
        """Count what the loss of these training examples is a mean over, such as their target tokens."""
        return len(indices)

    def loss_weight(self, micro_batch: int) -> float:
        """Return the factor that turns Lightning's even mean over micro-batches and ranks into a mean over tokens."""
        batches = self._batches
        if batches is None or batches.parts == 1:
            return 1.0
        if self._epochs:
            micro_batch += self._epochs.first
        step, place = divmod(micro_batch, batches.accumulation)
        if self._step_weights[0] != step:
            parts = range(micro_batch - place, micro_batch - place + batches.accumulation)
            sizes = [[self.weigh(batches.indices(part, rank)) for rank in range(batches.ranks)] for part in parts]
            self._step_weights = step, np.array(sizes) / np.mean(sizes)
        return float(self._step_weights[1][place, batches.rank])

    def train_dataloader(self) -> DataLoader:
        """Load one long epoch for a Trainer with `max_steps`, and otherwise a pass over the data in each epoch."""
        trainer, examples = self._running_trainer, len(self.splits["train"])
        plan: dict[str, Any] = {"examples": examples, "batch_size": self.batch_size, "seed": self.seed}
        plan |= {"count_passes": self.varies_by_pass, "batches_per_step": self.batches_per_step}
        if trainer:
            plan |= {"accumulation": trainer.accumulate_grad_batches}
            plan |= {"rank": trainer.global_rank, "ranks": trainer.world_size}
        self._epochs = None
        if trainer and trainer.max_steps > 0 and not self._overfits:
            self._batches = self.training_batches(**plan, steps=trainer.max_steps, first_step=trainer.global_step)
            return self._loader("train", self._batches, self.workers)
        self._batches = self.training_batches(**plan, steps=0)
        self._batches.steps = math.ceil(round(examples / self._batches.examples_per_step, 6))
        self._epochs = Epochs(self._batches)
        return self._loader("train", self._epochs, self.workers)

    def val_dataloader(self) -> DataLoader:
        """Load a fixed subset during training, and up to `score_limit` examples for `Trainer.validate`."""
        is_training = self._running_trainer and self._running_trainer.state.fn == "fit"
        return self._scoring_loader("val", self.val_limit if is_training else self.score_limit)

    def test_dataloader(self) -> DataLoader:
        if "test" not in self.splits:
            raise UserError("This data has no test split. Give it one, as with test_path, or use Trainer.validate.")
        return self._scoring_loader("test", self.score_limit)

    def predict_dataloader(self) -> DataLoader:
        """Load the whole test split, or else the validation split, in order."""
        return self._scoring_loader("test" if "test" in self.splits else "val", None)

    @property
    def _running_trainer(self) -> Trainer | None:
        """A Trainer stays attached when it is done, and a loader for another must not follow its steps."""
        return None if self.trainer is None or self.trainer.state.stopped else self.trainer

    @property
    def _overfits(self) -> bool:
        return bool(getattr(self._running_trainer, "overfit_batches", 0))

    def _scoring_loader(self, split: str, limit: int | None) -> DataLoader:
        trainer = self._running_trainer
        rank, ranks = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        batches = scoring_batches(len(self.splits[split]), self.eval_batch_size, limit, rank, ranks)
        return self._loader(split, batches, workers=0)

    def _loader(self, split: str, batches: Iterable[np.ndarray], workers: int) -> DataLoader:
        trainer = self._running_trainer
        if self._overfits:  # Lightning would put its own sampler in place of ours
            return DataLoader(list(batches), batch_size=None, collate_fn=self.splits[split].__getitem__)  # type: ignore[arg-type]
        loader: DataLoader = DataLoader(
            self.splits[split],  # type: ignore[arg-type]
            batch_size=None,
            sampler=batches,
            num_workers=workers,
            worker_init_fn=signals.tie_worker_to_parent,
            pin_memory=bool(trainer and trainer.strategy.root_device.type == "cuda"),
            generator=torch.Generator(),  # or starting a loader would draw from the global generator
        )
        vars(loader)["task_data"] = self  # for a module that is given the loader alone
        return loader


class RecordedData(TaskData):
    """Stands in for the data module of a module that has none. It knows only what a model stores about its data."""

    def __init__(self, record: dict[str, Any]) -> None:
        super().__init__(1, 1, 1, 0, 0)
        self._record = record

    @property
    def splits(self) -> Mapping[str, Examples]:
        raise UserError("This module needs its data module too. Give that to the Trainer, or set module.data = data.")

    def record(self) -> dict[str, Any]:
        return self._record

    def describe(self) -> list[str]:
        return []


class TensorData(TaskData):
    """A LightningDataModule over tensors in memory, with a row for each example.

    Args:
        splits: A `TensorDataset` for `train`, for `val` and perhaps for `test`.
        batch_size: The examples in a batch, on each device.
        seed: The run's seed, which orders the batches. Pass it on as you get it.
        val_limit: The most examples in each validation during training.
    """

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
