"""The LightningDataModule that every task extends."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader

from lmtrain.core import signals
from lmtrain.core.batches import TrainingBatches, scoring_batches
from lmtrain.core.errors import UserError
from lmtrain.core.stored import TrainedModel


class Examples(Protocol):
    """A split. It cuts a whole batch in one call."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray) -> Any: ...


class TaskData(LightningDataModule, ABC):
    """A task supplies the splits. This class supplies the order, which is what makes a resume exact."""

    unit: ClassVar[str]  # what users call the examples, in the plural
    varies_by_pass: ClassVar[bool] = False  # whether `train` takes `index + pass * len(train)`, to vary its examples

    def __init__(self, batch_size: int, eval_batch_size: int, val_limit: int, workers: int, seed: int) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.eval_batch_size = eval_batch_size
        self.val_limit = val_limit
        self.workers = workers
        self.seed = seed
        self.batches_per_step: float | None = None  # the effective batch over `batch_size`; None: as the Trainer has it
        self._step_weights = (-1, np.ones((0, 0)))

    @property
    @abstractmethod
    def splits(self) -> Mapping[str, Examples]:
        """`train`, `val` and perhaps `test`, none of them empty."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """Plain data to store with the model. Its `fingerprint` changes whenever the data does."""

    @abstractmethod
    def describe(self) -> list[str]:
        """Lines for the start of a run: the source, and the size of each split."""

    def follow(self, source: TrainedModel) -> None:
        """Take note of the model that this run fine-tunes."""

    def for_module(self) -> dict[str, Any]:
        """The module's arguments that the data decides, such as a vocabulary."""
        return {}

    def check_reach(self) -> None:
        """Rank 0 prepares the data, and sends this object to the others. Refuse if they cannot read its files."""

    def batch_sizes(self) -> dict[str, int]:
        """The settings that bound a micro-batch."""
        return {"data.batch_size": self.batch_size}

    def examples_per_step(self) -> float:
        """On average, over all ranks."""
        plan = {"examples": len(self.splits["train"]), "batch_size": self.batch_size, "steps": 1, "seed": 0}
        return self.training_batches(**plan, batches_per_step=self.batches_per_step).examples_per_step

    def training_batches(self, **plan: Any) -> TrainingBatches:
        return TrainingBatches(**plan)

    def weigh(self, indices: np.ndarray) -> int:
        """How many things the loss of these training examples is a mean of."""
        return len(indices)

    def loss_weight(self, micro_batch: int) -> float:
        """The factor that turns Lightning's even average of micro-batches and ranks into one of their tokens."""
        batches = self._batches
        if batches.parts == 1:
            return 1.0
        step, place = divmod(micro_batch, batches.accumulation)
        if self._step_weights[0] != step:
            parts = range(micro_batch - place, micro_batch - place + batches.accumulation)
            sizes = [[self.weigh(batches.indices(part, rank)) for rank in range(batches.ranks)] for part in parts]
            self._step_weights = step, np.array(sizes) / np.mean(sizes)
        return float(self._step_weights[1][place, batches.rank])

    def train_dataloader(self) -> DataLoader:
        trainer = self._trainer()
        if trainer.max_steps < 1:
            raise UserError("lmtrain trains in one long epoch, counted in steps. Give the Trainer max_steps.")
        self._batches = self.training_batches(
            examples=len(self.splits["train"]),
            batch_size=self.batch_size,
            steps=trainer.max_steps,
            seed=self.seed,
            first_step=trainer.global_step,
            accumulation=trainer.accumulate_grad_batches,
            rank=trainer.global_rank,
            ranks=trainer.world_size,
            count_passes=self.varies_by_pass,
            batches_per_step=self.batches_per_step,
        )
        return self._loader("train", self._batches, self.workers)

    def val_dataloader(self) -> DataLoader:
        """A fixed subset while training, and the whole split for `Trainer.validate`."""
        return self._scoring_loader("val", self.val_limit if self._trainer().state.fn == "fit" else None)

    def test_dataloader(self) -> DataLoader:
        return self._scoring_loader("test", None)

    def _scoring_loader(self, split: str, limit: int | None) -> DataLoader:
        trainer = self._trainer()
        examples = len(self.splits[split])
        batches = scoring_batches(examples, self.eval_batch_size, limit, trainer.global_rank, trainer.world_size)
        return self._loader(split, batches, workers=0)

    def _loader(self, split: str, batches: Iterable[np.ndarray], workers: int) -> DataLoader:
        return DataLoader(
            self.splits[split],  # type: ignore[arg-type]
            batch_size=None,
            sampler=batches,
            num_workers=workers,
            worker_init_fn=signals.tie_worker_to_parent,
            pin_memory=self._trainer().strategy.root_device.type == "cuda",
            generator=torch.Generator(),  # or starting a loader would draw from the global generator
        )

    def _trainer(self) -> Trainer:
        assert self.trainer is not None, "loaders depend on the Trainer's budget and ranks"
        return self.trainer
