"""A network of your own: which of two spirals does a point lie on?"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from lmtrain import custom


def network(width: int = 64, dropout: float = 0.0) -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2)
    )


class Spirals(custom.Data):
    def __init__(self, points: int = 2000, batch_size: int = 64, seed: int = 0) -> None:
        generator = torch.Generator().manual_seed(0)  # the run's seed orders the batches, and never changes the data
        angle, label = 8 * torch.rand(points, generator=generator), torch.randint(2, (points,), generator=generator)
        x = torch.view_as_real(torch.polar((1 + angle) / 3, angle + torch.pi * label))
        cut = points * 4 // 5
        splits = {"train": TensorDataset(x[:cut], label[:cut]), "val": TensorDataset(x[cut:], label[cut:])}
        super().__init__(splits, batch_size, seed)


class Classifier(custom.Module):
    def losses(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        x, label = batch
        logits = self.network(x)
        return {"loss": F.cross_entropy(logits, label), "accuracy": (logits.argmax(-1) == label).float().mean()}
