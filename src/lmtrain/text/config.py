"""The settings of the text networks. The vocabulary's size is not among them: the data decides it."""

import sys
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field

from lmtrain.core.settings import (
    Count,
    ModelConfig,
    NonNegative,
    Positive,
    Share,
    ShareBelowOne,
    check_heads,
    import_target,
)
from lmtrain.errors import UserError

_USUAL_DEPTH = 6  # layers as run, for Mixture-of-Recursions

T = TypeVar("T")


@dataclass(frozen=True)
class TextConfig(ModelConfig):
    training_only: ClassVar[tuple[str, ...]] = ("dropout", "init")

    width: Count = 128
    layers: Count = 3
    heads: Count = 4
    dropout: ShareBelowOne = 0.0
    init: Literal["random", "informed"] = field(default="random", kw_only=True)

    def __post_init__(self) -> None:
        check_heads(self.width, self.heads)

    @property
    def starts_informed(self) -> bool:
        return self.init == "informed"


@dataclass(frozen=True)
class ClassicConfig(TextConfig):
    """The settings of a language model made of torch's own encoder layers."""

    kind = "transformer_lm_classic"


@dataclass(frozen=True)
class TransformerConfig(TextConfig):
    """The causal Transformer's settings: a Qwen3 with `qk_norm`, a Qwen2 with `qkv_bias`, and else a Llama."""

    kind = "transformer_lm"
    code_settings: ClassVar[tuple[str, ...]] = ("block",)
    training_only: ClassVar[tuple[str, ...]] = (*TextConfig.training_only, "init_std")

    kv_heads: Count | None = None  # None: as many as `heads`
    ff_width: Count | None = None  # None: twice the width
    qk_norm: bool = True
    tie_embeddings: bool = True
    rope_theta: Positive = 10_000.0
    init_std: Positive | None = None  # draw every matrix from N(0, this); None: each block starts as the identity
    head_size: Annotated[Count, Field(multiple_of=2)] | None = None  # None: the width over the heads
    norm_eps: Positive = 1e-5
    _: KW_ONLY
    qkv_bias: bool = False  # as in Qwen2
    rope_scaling: tuple[Positive, Positive, Positive, Positive] | None = None  # Llama 3's: see `rotary_frequencies`
    transformers: str | None = None  # from `init_from`: the config of an architecture that transformers runs for us
    block: str | None = None  # the user's subclass of lmtrain.nn.block.Block

    def __post_init__(self) -> None:
        if self.transformers and self.kind != RecursiveConfig.kind:
            return  # Transformers checks the sizes of its own architectures.
        super().__post_init__()
        if self.qkv_bias and self.qk_norm:
            raise UserError("No other tool runs model.qkv_bias with model.qk_norm. Set model.qk_norm=false.")
        if self.heads % (self.kv_heads or 1):
            raise UserError(f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}.")

    @property
    def starts_informed(self) -> bool:
        return super().starts_informed and not (self.init_std or self.transformers)

    @property
    def sizes(self) -> dict[str, Any]:
        return super().sizes | {
            "kv_heads": self.kv_heads or self.heads,
            "head_size": self.head_size or self.width // self.heads,
            "ff_width": self.ff_width or 2 * self.width,
        }


@dataclass(frozen=True)
class MaskedConfig(TransformerConfig):
    """The settings of the bidirectional Transformer."""

    kind = "transformer_mlm"


@dataclass(frozen=True)
class RecursiveConfig(TransformerConfig):
    """The settings of Mixture-of-Recursions."""

    kind = "mor_lm"
    code_settings = ("block", "router")
    training_only = (
        *TransformerConfig.training_only,
        *("choice_weight", "balance_weight", "z_weight", "compute_penalty", "depth_spread"),
    )

    layers: Count | None = None  # type: ignore[assignment]  # as run at full depth; None: the nearest to 6 that fits
    recursions: Count = 4
    sharing: Literal["cycle", "sequence", "middle_cycle", "middle_sequence"] = "middle_cycle"
    routing: Literal["expert", "token"] = "expert"
    cache: Literal["per_recursion", "shared"] = "per_recursion"
    gate_scale: Positive = 1.0
    choice_weight: NonNegative = 0.05  # expert choice: teaches each router to foresee its own top-k
    balance_weight: NonNegative = 0.1  # token choice: evens out the depths
    z_weight: NonNegative = 1e-5  # token choice: keeps the router's logits small
    compute_penalty: NonNegative = 0.0  # weighs the expected depth
    _: KW_ONLY
    depth_spread: Share = 0.0  # expert choice: how far a training sample's shares of deeper tokens may be moved
    router: str | None = None  # the user's subclass of lmtrain.text.networks.routers.Router, in place of `routing`

    def __post_init__(self) -> None:
        super().__post_init__()
        ends = 2 * self.end_layers
        if self.layers is not None and (self.layers <= ends or (self.layers - ends) % self.recursions):
            fitting = ", ".join(str(ends + shared * self.recursions) for shared in (1, 2, 3))
            raise UserError(
                f"model.layers={self.layers} counts the layers as run, and model.sharing={self.sharing} with "
                f"model.recursions={self.recursions} runs {fitting} and so on. Set model.layers to one of those."
            )

    @property
    def end_layers(self) -> int:
        """The unshared layers at each end."""
        return 1 if self.sharing in ("middle_cycle", "middle_sequence") else 0

    @property
    def shared_layers(self) -> int:
        middle_layers = (self.layers or _USUAL_DEPTH) - 2 * self.end_layers
        return max(1, round(middle_layers / self.recursions))

    @property
    def is_cyclic(self) -> bool:
        """Whether the shared layers repeat together, as in ABAB. Otherwise each repeats in turn, as in AABB."""
        return self.sharing in ("cycle", "middle_cycle")

    @property
    def sizes(self) -> dict[str, Any]:
        return super().sizes | {"layers": 2 * self.end_layers + self.shared_layers * self.recursions}


def import_own_code(config: TextConfig) -> None:
    """Import the classes that a run's settings name. Never pass it the config of a stored model."""
    for name in config.own_code:
        import_target(name)


def own_class(name: str, base: type[T], setting: str) -> type[T]:
    """Find the user's subclass among the imported modules. It imports none, as a model's files may give the name."""
    module, _, attribute = name.rpartition(".")
    if module not in sys.modules:
        raise UserError(
            f"{setting}={name} is code of your own. Name its folder: config_dir= in Python, or --config-dir to a "
            "command."
        )
    found = vars(sys.modules[module]).get(attribute)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{setting}={name} must name a subclass of {base.__module__}.{base.__name__}.")
    return found


ENCODERS = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")  # as transformers calls them
AN_ENCODER = "a BERT, RoBERTa, DistilBERT or MPNet encoder, such as sentence-transformers/all-MiniLM-L6-v2"


def is_encoder_config(config: Mapping[str, Any]) -> bool:
    """Whether this `config.json` of transformers describes an encoder that we can open."""
    return config.get("model_type") in ENCODERS and not config.get("is_decoder")


def has_labels(config: Mapping[str, Any]) -> bool:
    """Whether this `config.json` of transformers describes a classifier."""
    return "ForSequenceClassification" in str(config.get("architectures"))
