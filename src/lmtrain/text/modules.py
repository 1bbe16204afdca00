"""The LightningModules that train the text networks."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmtrain.core.module import Pictures, TaskModule
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.nn.fast.loss import cross_entropy
from lmtrain.text.config import RecursiveConfig, TextConfig
from lmtrain.text.data import TextData
from lmtrain.text.examples import Batch
from lmtrain.text.networks.transformer import TextNetwork
from lmtrain.text.scoring import TextScores, scored_states
from lmtrain.text.tokenizer import TextTokenizer
from lmtrain.text.trained import BASELINE, new_network
from lmtrain.text.trained_causal import TrainedLanguageModel
from lmtrain.text.trained_masked import MASK, TrainedMaskedModel


def _head_loss(network: TextNetwork, states_SD: Tensor, targets_S: Tensor) -> Tensor:
    return cross_entropy(network.logits(states_SD), targets_S)


class TextModule(TaskModule):
    """What the language models' modules share. `TextData.for_module` gives `tokenizer` and `token_counts`."""

    baseline = BASELINE
    network: TextNetwork
    data: TextData

    def __init__(
        self,
        config: TextConfig,
        optimizer: OptimizerFactory,
        schedule: ScheduleFactory,
        tokenizer: TextTokenizer,
        token_counts: list[int],
        seed: int = 0,
    ) -> None:
        metric = TextScores(config, tokenizer, token_counts)
        super().__init__(new_network(config, tokenizer.size), metric, optimizer, schedule, seed)
        self.tokenizer = tokenizer
        self._head_loss = _head_loss

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        states_SD, targets_S, hidden = scored_states(self.network, batch)
        loss = self._head_loss(self.network, states_SD, targets_S)
        terms = {"cross_entropy": loss, **hidden.terms} if hidden.terms else {}
        return {"loss": loss + hidden.penalty, **terms}

    def score(self, batch: Batch) -> None:
        self.metric.update(self.network, batch)

    def has_steady_shapes(self, data: TextData) -> bool:
        config = self.network.config
        return data.mode == "packed" and not (isinstance(config, RecursiveConfig) and config.routing == "token")

    def shardable_layers(self) -> list[nn.Module]:
        return self.network.unshared_layers()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["tokenizer"] = self.tokenizer.definition

    def excerpt(self, data: TextData, tokens: int) -> str:
        """Return the start of the validation split's middle example."""
        examples = data.spans["val"]
        row = examples[np.array([len(examples) // 2])].targets[0, :tokens].tolist()
        return self.tokenizer.decode(row).strip("\ufffd")

    def suggested_prompt(self, data: TextData) -> str:
        """Return a few words of validation text, with nothing that a shell would need escaped."""
        words = re.findall(r"\w+", self.excerpt(data, 32))
        return " ".join(words[1:6] or words)[:40]


class LanguageModule(TextModule):
    """Trains a causal Transformer on `TextData`."""

    headline = "bits_per_byte"

    def compile_blocks(self, steady_shapes: bool = False) -> bool:
        """Compile the loss too, as its logits are a step's largest tensor. A masked model has too few to gain."""
        if has_blocks := super().compile_blocks(steady_shapes):
            self._head_loss = torch.compile(_head_loss, dynamic=False if steady_shapes else None)
        return has_blocks

    def trained_model(self) -> TrainedLanguageModel:
        return TrainedLanguageModel(self.network, self.tokenizer, self.data.record())

    def samples(self) -> dict[str, str]:
        prompts = ["", self.excerpt(self.data, min(12, self.data.context // 2))]
        texts = self.trained_model().generate(prompts, max_tokens=64, seed=0)
        return dict(zip(("from_nothing", "from_validation_text"), texts, strict=True))

    def next_verb(self, run_dir: str, data: TextData) -> list[str]:
        return ["generate", run_dir, self.suggested_prompt(data)]


class RecursiveModule(LanguageModule):
    """Trains Mixture-of-Recursions on `TextData`."""

    def samples(self) -> dict[str, str]:
        raised = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
        depths = self.trained_model().depths(self.excerpt(self.data, 256))
        return super().samples() | {"depths": "".join(text + str(depth).translate(raised) for text, depth in depths)}

    def pictures(self) -> Pictures:
        return {"depth": self.trained_model().depth_figure(self.excerpt(self.data, 256))}


class MaskedModule(TextModule):
    """Trains a bidirectional Transformer on `MaskedTextData`."""

    def trained_model(self) -> TrainedMaskedModel:
        return TrainedMaskedModel(self.network, self.tokenizer, self.data.record())

    def samples(self) -> dict[str, str]:
        text = self.excerpt(self.data, 48).replace(MASK, "")
        masked = re.sub(r"((?:\s+\S+){4} )\w+", rf"\1{MASK}", text)
        masked = masked if MASK in masked else text[:-1] + MASK
        return {"fill": f"{text}\n\n{masked}\n\n{self.trained_model().fill(masked)}"}

    def next_verb(self, run_dir: str, data: TextData) -> list[str]:
        text = self.suggested_prompt(data)
        words = text.split() if " " in text else list(text or " ")
        words[len(words) // 2] = MASK
        return ["fill", run_dir, (" " if " " in text else "").join(words)]
