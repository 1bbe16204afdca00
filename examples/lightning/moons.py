"""A plain LightningModule and LightningDataModule, which import nothing from lmtrain: which moon is a point on?"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Classifier(L.LightningModule):
    def __init__(self, width: int = 32, lr: float = 1e-2) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 2))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        x, label = batch
        return F.cross_entropy(self(x), label)

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        x, label = batch
        logits = self(x)
        self.log("val_loss", F.cross_entropy(logits, label))
        self.log("val_accuracy", (logits.argmax(-1) == label).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class Moons(L.LightningDataModule):
    def __init__(self, points: int = 1000, batch_size: int = 32) -> None:
        super().__init__()
        self.points, self.batch_size = points, batch_size

    def setup(self, stage: str) -> None:
        angle, label = torch.pi * torch.rand(self.points), torch.randint(2, (self.points,))
        x = torch.stack([angle.cos() + label, (angle.sin() - 0.25) * (1 - 2 * label)], 1)
        self.train, self.val = random_split(TensorDataset(x + 0.1 * torch.randn_like(x), label), [0.8, 0.2])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, self.batch_size)
