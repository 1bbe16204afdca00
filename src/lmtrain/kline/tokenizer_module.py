"""The LightningModule that trains the tokenizer."""

import numpy as np
import torch
from torch import Tensor

from lmtrain.core.module import Pictures, TaskModule
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.kline.data import KlineData
from lmtrain.kline.tokenizer_config import TokenizerConfig
from lmtrain.kline.tokenizer_network import KlineTokenizer
from lmtrain.kline.tokenizer_scoring import TokenizerScores
from lmtrain.kline.tokenizer_trained import BASELINE, TrainedTokenizer
from lmtrain.kline.windows import make_valid, unscale


class TokenizerModule(TaskModule):
    """Trains the Kronos tokenizer on `KlineData`."""

    monitor = "mse"
    baseline = BASELINE
    network: KlineTokenizer
    data: KlineData

    def __init__(
        self, config: TokenizerConfig, optimizer: OptimizerFactory, schedule: ScheduleFactory, seed: int = 0
    ) -> None:
        super().__init__(KlineTokenizer(config), TokenizerScores(config), optimizer, schedule, seed)

    def losses(self, batch: Tensor) -> dict[str, Tensor]:
        return self.network.losses(batch)

    def score(self, batch: Tensor) -> None:
        self.metric.update(self.network, batch)

    def compile_blocks(self, steady_shapes: bool = False) -> bool:
        self.network.folds = False  # folding takes the blocks apart, and would pass their compiled forms by
        return super().compile_blocks(steady_shapes)

    def trained_model(self) -> TrainedTokenizer:
        return TrainedTokenizer(self.network, self.data.record())

    @torch.no_grad()
    def pictures(self) -> Pictures:
        from lmtrain.kline import tokenizer_pictures as pictures  # matplotlib is slow to import

        windows = self.data.windows["val"]
        raw = windows.raw(np.unique([0, len(windows) - 1]))
        mean, std = windows.spec.statistics(raw)
        coarse, full, _ = self.network(windows.spec.scale(raw).to(self.device))
        versions = {"Real (validation split)": raw}
        for title, scaled in (("Rebuilt from both tokens", full), ("Rebuilt from the coarse token", coarse)):
            versions[title] = make_valid(unscale(scaled.cpu().numpy(), mean, std))
        counts = {name: self.details[f"{name}_counts"].numpy() for name in ("coarse", "fine")}
        return {"reconstruction": pictures.reconstruction(versions), "codebook": pictures.codebook_use(counts)}

    def next_verb(self, run_dir: str, data: KlineData) -> list[str]:
        return ["encode", run_dir, data.source, "-o", "tokens.csv"]
