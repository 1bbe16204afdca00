"""The settings of the text networks. The vocabulary's size is not among them: the data decides it."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from lmtrain.core.errors import UserError
from lmtrain.core.settings import Count, NonNegative, Positive, ShareBelowOne


@dataclass(frozen=True)
class TextConfig:
    kind: ClassVar[str]
    training_only: ClassVar[tuple[str, ...]] = ("dropout",)  # a fine-tune may change these, and no others

    width: Count = 128
    layers: Count = 3
    heads: Count = 4
    dropout: ShareBelowOne = 0.0

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise UserError(
                f"model.width={self.width} does not split into model.heads={self.heads} heads of an even size, "
                f"which the positions need. Use a multiple of {2 * self.heads}."
            )

    @property
    def sizes(self) -> dict[str, Any]:
        """The settings that a set of weights belongs to."""
        return {name: value for name, value in vars(self).items() if name not in self.training_only}


@dataclass(frozen=True)
class ClassicConfig(TextConfig):
    kind = "transformer_lm_classic"


@dataclass(frozen=True)
class TransformerConfig(TextConfig):
    """With `qk_norm` the network is a Qwen3, and without it a Llama."""

    kind = "transformer_lm"
    training_only: ClassVar[tuple[str, ...]] = ("dropout", "init_std")

    kv_heads: Count | None = None  # None: as many as `heads`
    ff_width: Count | None = None  # None: twice the width
    qk_norm: bool = True
    tie_embeddings: bool = True
    rope_theta: Positive = 10_000.0
    init_std: Positive | None = None  # draw every matrix from N(0, this); None: each block starts as the identity
    head_size: Annotated[Count, Field(multiple_of=2)] | None = None  # None: the width over the heads
    norm_eps: Positive = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % (self.kv_heads or 1):
            raise UserError(f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}.")

    @property
    def sizes(self) -> dict[str, Any]:
        return super().sizes | {
            "kv_heads": self.kv_heads or self.heads,
            "head_size": self.head_size or self.width // self.heads,
            "ff_width": self.ff_width or 2 * self.width,
        }


@dataclass(frozen=True)
class MaskedConfig(TransformerConfig):
    kind = "transformer_mlm"


@dataclass(frozen=True)
class RecursiveConfig(TransformerConfig):
    kind = "mor_lm"
    training_only = (*TransformerConfig.training_only, "choice_weight", "balance_weight", "z_weight", "compute_penalty")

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
        return int(self.sharing.startswith("middle"))

    @property
    def shared_layers(self) -> int:
        return max(1, round(((self.layers or 6) - 2 * self.end_layers) / self.recursions))

    @property
    def sizes(self) -> dict[str, Any]:
        return super().sizes | {"layers": 2 * self.end_layers + self.shared_layers * self.recursions}
