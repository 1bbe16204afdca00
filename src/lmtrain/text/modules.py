"""The LightningModules that train the language models, with the samples and pictures that show their progress."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric

from lmtrain.core.batches import evenly_spaced
from lmtrain.core.data import RecordedData
from lmtrain.core.module import Pictures, TaskModule
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.core.settings import Count
from lmtrain.core.stored import TrainedModel
from lmtrain.core.weights import load_weights, weights_fingerprint
from lmtrain.errors import UserError
from lmtrain.text.config import MaskedConfig, RecursiveConfig, TextConfig, import_own_code
from lmtrain.text.data import TextData
from lmtrain.text.examples import SCORING_MASK_RATIO, UNSCORED, Batch, Scorer, scored_states
from lmtrain.text.generation import Sampling
from lmtrain.text.networks.informed_init import MOST_TOKENS, inform
from lmtrain.text.networks.lora import Lora, add_adapters, is_adapter
from lmtrain.text.networks.sampled_softmax import SampledSoftmax
from lmtrain.text.networks.transformer import TextNetwork, Transformer, is_real
from lmtrain.text.ppmd import Ppmd
from lmtrain.text.tokenizer import TextTokenizer
from lmtrain.text.trained import BASELINE, TrainedTextModel, network_for
from lmtrain.text.trained_causal import TrainedLanguageModel
from lmtrain.text.trained_masked import MASK, TrainedMaskedModel

# Bytes of activations. Eight long conversations would take ten gigabytes of them, even in a small pretrained model.
_KEPT_WITH_LORA = 2e8
_KEPT_WITH_CHATS = 1e9
_KEPT_WITH_TEXT = 8e9


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """The further top-level settings of the language models."""

    auto_size: bool = False  # whether the sizes follow the budget and the text: see `sizing.py`
    sampled_softmax: Count | None = None  # the tokens that get logits in a training batch; None: all


@dataclass(frozen=True)
class Options(TextOptions):
    """Those of `transformer_lm`."""

    lora: Lora = field(default_factory=Lora)
    activation_checkpointing: Literal["auto"] | bool = "auto"


class TextScores(Metric):
    """Holds a `Scorer`'s totals, so that they are summed over the ranks."""

    full_state_update = False

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer
        for name, zeros in scorer.zeros().items():
            self.add_state(name, zeros, "sum")

    def update(self, network: TextNetwork, batch: Batch) -> None:
        self.scorer.add(self.metric_state, network, batch)

    def compute(self) -> dict[str, Tensor]:
        return self.scorer.scores(self.metric_state)


def _head_loss(network: TextNetwork, states_SD: Tensor, targets_S: Tensor) -> Tensor:
    return F.cross_entropy(network.logits(states_SD), targets_S)


def _check_own_batch(parts: list[Any]) -> None:
    """Refuse a batch that would train without an error, but not on what its author meant."""
    are_tokens = [isinstance(part, Tensor) and part.ndim == 2 and not part.is_floating_point() for part in parts]
    if len(parts) not in (1, 2) or not all(are_tokens) or parts[0].shape != parts[-1].shape:
        raise UserError(
            "A batch of your own is a tensor of integer tokens (B, T), or a pair of tokens and targets of one shape."
        )
    if len(parts) == 2:
        scored = parts[1] != UNSCORED
        if torch.equal(parts[0][scored], parts[1][scored]) and len(parts[1][scored].unique()) > 1:
            raise UserError(
                "The batch's targets are its tokens, so the model would learn to copy. Unlike transformers, it does "
                "not shift them. Give the tokens alone, or at each place the token to predict there."
            )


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
        if isinstance(config, MaskedConfig) != issubclass(self.trained_class, TrainedMaskedModel):
            right = "MaskedModule" if isinstance(config, MaskedConfig) else "LanguageModule"
            raise UserError(f"{type(self).__name__} cannot train a {config.kind} model. Use {right}.")
        import_own_code(config)
        metric = TextScores(Scorer(config, tokenizer, token_counts))
        super().__init__(network_for(config, tokenizer), metric, optimizer, schedule, seed)
        self.tokenizer = tokenizer
        self._token_counts = token_counts
        self._head_loss = _head_loss
        self.sampled_softmax: SampledSoftmax | None = None
        self.data = RecordedData({"context": 1, "mode": "packed", "token_counts": token_counts})  # type: ignore[assignment]

    @classmethod
    def around(cls, model: TrainedTextModel, **arguments: Any) -> Self:
        counts = model.data.get("token_counts") or [1] * model.tokenizer.size
        return super().around(model, **{"tokenizer": model.tokenizer, "token_counts": counts} | arguments)

    def apply_options(self, options: TextOptions) -> None:
        # It would bypass the output layer of a variant, or of a model that transformers runs.
        has_our_logits = getattr(self.network.logits, "__func__", None) is Transformer.logits
        if options.sampled_softmax and has_our_logits and self.network.has_plain_head:
            self.sampled_softmax = SampledSoftmax(self._token_counts, options.sampled_softmax)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and self.logs_itself:  # under a plain Trainer, where no run has done this
            self.start_from_data()

    def start_from_data(self) -> None:
        if self.network.awaits_informed_start:
            inform(self.network, self.data.sample_of_tokens(MOST_TOKENS) if self.has_data else None)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Batch:
        """Take a user's own batch: rows of tokens (B, T), alone or with their targets, in which -100 is not scored."""
        if not isinstance(batch, Batch):
            parts = [batch] if isinstance(batch, Tensor) else list(batch)
            _check_own_batch(parts)
            if len(parts) == 1 and not self.trainer.predicting:
                parts = list(self.with_targets(parts[0]))
            tokens_BT, targets_BT = parts[0].long(), parts[-1].long()
            batch = Batch(tokens_BT, torch.full((len(tokens_BT),), tokens_BT.size(1)), targets_BT)
        if not self.has_data and self.trainer.training:
            record = self.data.record()
            record["context"] = max(record["context"], batch.tokens.size(1))
        return batch

    def with_targets(self, tokens_BT: Tensor) -> tuple[Tensor, Tensor]:
        return tokens_BT[:, :-1], tokens_BT[:, 1:]

    def predict_step(self, batch: Batch) -> Tensor:
        """Return the logits (B, T, V), which are 0 for padding."""
        logits_NV = self.network.logits(self.network.hidden(batch.tokens, batch.lengths).states_ND)
        logits_BTV = logits_NV.new_zeros(*batch.tokens.shape, logits_NV.size(1))
        logits_BTV[is_real(batch.tokens, batch.lengths)] = logits_NV
        return logits_BTV

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        states_SD, targets_S, hidden = scored_states(self.network, batch)
        head_loss = self.sampled_softmax if self.sampled_softmax and self.network.training else self._head_loss
        loss = head_loss(self.network, states_SD, targets_S)
        terms = {"cross_entropy": loss, **hidden.terms} if hidden.terms else {}
        return {"loss": loss + hidden.penalty, **terms}

    def score(self, batch: Batch) -> None:
        self.metric.update(self.network, batch)

    def has_steady_shapes(self, data: TextData) -> bool:
        config = self.network.config
        if isinstance(config, RecursiveConfig) and (config.routing == "token" or config.depth_spread or config.router):
            return False
        return data.mode == "packed"

    def shardable_layers(self) -> list[nn.Module]:
        return self.network.unshared_layers()

    def excerpt(self, data: TextData, tokens: int) -> str:
        """Return the start of the validation split's middle example."""
        examples = data.spans["val"]
        targets_T = examples[np.array([len(examples) // 2])].targets[0]
        row = targets_T[targets_T != UNSCORED][:tokens].tolist()
        return self.tokenizer.decode(row).strip("\ufffd")

    def suggested_prompt(self, data: TextData) -> str:
        """Return a few words of validation text, with nothing that a shell would need escaped."""
        words = re.findall(r"\w+", self.excerpt(data, 32))
        return " ".join(words[1:6] or words)[:40]


class LanguageModule(TextModule):
    """Trains a causal Transformer on `TextData`."""

    headline = "bits_per_byte"
    trained_class = TrainedLanguageModel
    lora = Lora()
    _base: dict[str, Any] | None = None  # where the frozen weights are, and their fingerprint
    _ppmd_bits: Mapping[str, float] = {}  # by split, once training is over
    _remark: str | None = None

    def apply_options(self, options: TextOptions) -> None:
        super().apply_options(options)
        if not isinstance(options, Options):
            return
        self.lora = options.lora
        if options.activation_checkpointing is True:
            self.network.recompute_activations()
        elif options.activation_checkpointing and options.lora.rank:
            self.network.recompute_activations(_KEPT_WITH_LORA)
        elif options.activation_checkpointing:
            self.network.recompute_activations(_KEPT_WITH_CHATS if self.data.mode == "chats" else _KEPT_WITH_TEXT)

    def start_from(self, source: TrainedModel) -> None:
        assert isinstance(source, TrainedTextModel)
        load_weights(self.network, source.weights_for(self.network, self.tokenizer), "The model in init_from")
        self.light_best = source.is_pretrained or bool(self.lora.rank)
        if self.lora.rank:
            self._base = {"location": source.location, "fingerprint": weights_fingerprint(source.network)}
            add_adapters(self.network, self.lora, self.seed)

    def about_weights(self) -> str:
        trained = sum(weight.numel() for weight in self.parameters() if weight.requires_grad)
        return f", of which LoRA trains {trained:,}" if self._base else ""

    def shardable_layers(self) -> list[nn.Module]:
        if self._base:
            raise UserError("trainer.strategy=fsdp does not take LoRA. Leave it out: several devices then run DDP.")
        return super().shardable_layers()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._base:
            adapters = {name: weight for name, weight in checkpoint["state_dict"].items() if is_adapter(name)}
            checkpoint |= {"state_dict": adapters, "base": self._base, "lora": asdict(self.lora)}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """A LoRA checkpoint holds only the adapters, so the frozen weights stay as they are."""
        if self._base:
            frozen = {name: weight for name, weight in self.state_dict().items() if not is_adapter(name)}
            state_dict = {**frozen, **state_dict}
        return super().load_state_dict(state_dict, strict, assign)

    def compile_blocks(self, steady_shapes: bool = False) -> bool:
        """Compile the loss too, as its logits are a step's largest tensor. A masked model has too few to gain."""
        has_blocks = super().compile_blocks(steady_shapes)
        if has_blocks:
            self._head_loss = torch.compile(_head_loss, dynamic=False if steady_shapes else None)
        return has_blocks

    @property
    def _ppmd(self) -> Ppmd:
        return Ppmd(self.data.prepared, self.data.ppmd_megabytes)

    def finish(self, stop_if_asked: Callable[[], None]) -> None:
        """Score the rival on the examples that the final scoring takes. Of a chat, those are only scattered answers."""
        bits = {}
        for split in self.data.held_out_sizes if self.data.mode != "chats" else ():
            stop_if_asked()
            bits[split] = self._ppmd.bits_per_byte(self.data.spans[split], self.data.scored(split))
        self._ppmd_bits = bits

    def time_finish(self) -> float:
        return self._ppmd.seconds() * len(self.data.held_out_sizes) if self.data.mode != "chats" else 0.0

    def _finish_scoring(self, split: str) -> None:
        super()._finish_scoring(split)
        if split in self._ppmd_bits:
            self.scores[f"{split}/ppmd_bits_per_byte"] = self._ppmd_bits[split]
            if split == "val":
                self._remark = self._ppmd.verdict(self.scores["val/bits_per_byte"], self._ppmd_bits[split])

    def notes(self) -> dict[str, Any]:
        return {"remark": self._remark} if self._remark else {}

    def trained_model(self) -> TrainedLanguageModel:
        return TrainedLanguageModel(self.network, self.tokenizer, self.data.record())

    def samples(self) -> dict[str, str]:
        if self.data.mode == "chats":
            return self._answers()
        prompts = ["", self.excerpt(self.data, min(12, self.data.context // 2))]
        texts = self.trained_model().generate(prompts, max_tokens=64, seed=0)
        return dict(zip(("from_nothing", "from_validation_text"), texts, strict=True))

    def next_verb(self, run_dir: str, data: TextData) -> list[str]:
        return ["chat", run_dir] if data.mode == "chats" else ["generate", run_dir, self.suggested_prompt(data)]

    def _answers(self) -> dict[str, str]:
        """Answer a few held-out prompts. At step 0, this shows the answers before training."""
        chats = self.data.spans["val"]
        batch = chats[evenly_spaced(len(chats), 3)]
        prompts, references = [], []
        for tokens, targets in zip(batch.tokens.tolist(), batch.targets.tolist(), strict=True):
            first = next(place for place, target in enumerate(targets) if target != UNSCORED)
            prompts.append(tokens[: first + 1])
            references.append(list(takewhile(lambda target: target != UNSCORED, targets[first:])))
        answers = self.trained_model().continue_tokens(prompts, Sampling(max_tokens=48, temperature=0), is_chat=True)
        decode = self.tokenizer.decode
        return {
            f"chat_{number}": f"{decode(prompt)}{answer}\n\nThe held-out answer:\n{decode(reference)}"
            for number, (prompt, answer, reference) in enumerate(zip(prompts, answers, references, strict=True), 1)
        }


class RecursiveModule(LanguageModule):
    """Trains Mixture-of-Recursions on `TextData`."""

    def samples(self) -> dict[str, str]:
        superscripts = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
        depths = self.trained_model().depths(self.excerpt(self.data, 256))
        return super().samples() | {
            "depths": "".join(text + str(depth).translate(superscripts) for text, depth in depths)
        }

    def pictures(self) -> Pictures:
        return {"depth": self.trained_model().depth_figure(self.excerpt(self.data, 256))}


class MaskedModule(TextModule):
    """Trains a bidirectional Transformer on `MaskedTextData`."""

    trained_class = TrainedMaskedModel

    def with_targets(self, tokens_BT: Tensor) -> tuple[Tensor, Tensor]:
        is_hidden_BT = torch.rand(tokens_BT.shape) < SCORING_MASK_RATIO
        is_hidden_BT[:, tokens_BT.size(1) // 2] |= ~is_hidden_BT.any(1)
        return tokens_BT.masked_fill(is_hidden_BT, self.tokenizer.size), tokens_BT.masked_fill(~is_hidden_BT, UNSCORED)

    def trained_model(self) -> TrainedMaskedModel:
        return TrainedMaskedModel(self.network, self.tokenizer, self.data.record())

    def samples(self) -> dict[str, str]:
        text = self.excerpt(self.data, 48).replace(MASK, "")
        masked = re.sub(r"((?:\s+\S+){4} )\w+", rf"\1{MASK}", text)  # every fifth word
        if MASK not in masked:
            masked = text[:-1] + MASK
        return {"fill": f"{text}\n\n{masked}\n\n{self.trained_model().fill(masked)}"}

    def next_verb(self, run_dir: str, data: TextData) -> list[str]:
        text = self.suggested_prompt(data)
        if " " in text:
            separator, parts = " ", text.split()
        else:  # One word, or a script without spaces, gets a character masked.
            separator, parts = "", list(text or " ")
        parts[len(parts) // 2] = MASK
        return ["fill", run_dir, separator.join(parts)]
