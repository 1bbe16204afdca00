"""The Transformer, causal or bidirectional.

Shapes: B batch, T time, N the real tokens of a batch, packed row after row, D width, V vocabulary.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmtrain.nn.attention import Attention, Packed, Packing, Rotation, Scope, rotary_frequencies, rotation_at
from lmtrain.nn.block import Block
from lmtrain.nn.cache import Cache
from lmtrain.nn.tuned import RMSNorm, linear
from lmtrain.text.config import ClassicConfig, TextConfig, TransformerConfig, own_class

Caches = defaultdict[int, Cache]  # by recursion. The first has every token, and a plain Transformer needs no other.


@dataclass
class Hidden:
    """The last layer's states, and what a router has to say about them."""

    states_ND: Tensor
    penalty: Tensor | float = 0.0  # to add to the loss
    terms: dict[str, Tensor] = field(default_factory=dict)  # single numbers that are worth a chart
    depth_N: Tensor | None = None


class TextNetwork(nn.Module):
    """The base of the text networks. Rows are padded on the right, past `lengths_B`.

    `hidden` and `logits` are separate, because few states need logits.
    """

    embed: nn.Embedding

    def __init__(self, config: TextConfig, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.vocab_size = vocab_size
        self.awaits_informed_start = config.starts_informed
        self.register_load_state_dict_post_hook(_keep_loaded_weights)

    def forward(self, tokens_BT: Tensor) -> Tensor:
        """Return the logits (B, T, V) of whole rows."""
        lengths_B = torch.full_like(tokens_BT[:, 0], tokens_BT.size(1))
        return self.logits(self.hidden(tokens_BT, lengths_B).states_ND).unflatten(0, tokens_BT.shape)

    def hidden(self, tokens_BT: Tensor, lengths_B: Tensor, caches: Caches | None = None) -> Hidden:
        """Return the last layer's states. With `caches`, each row continues from where its cache ends."""
        raise NotImplementedError

    def logits(self, states_ND: Tensor) -> Tensor:
        raise NotImplementedError

    def token_layers(self) -> list[nn.Module]:
        """Return the layers that have a row for each token."""
        return [layer for name, layer in self.named_children() if name in ("embed", "head")]

    def unshared_layers(self) -> list[nn.Module]:
        """Return the layers that run exactly once a batch, whatever it holds."""
        raise NotImplementedError

    def recompute_activations(self, past_bytes: float = 0) -> None:
        """Keep only a block's input for the backward pass, which then runs the block again.

        With `past_bytes`, only the blocks whose activations would take more memory than that. On a CUDA GPU a quarter
        of its memory stands in for that number.
        """
        raise NotImplementedError

    def new_caches(self, rows: int, capacity: int) -> Caches | None:
        return defaultdict(lambda: Cache(rows, capacity, self.device))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def _keep_loaded_weights(network: TextNetwork, _: object) -> None:
    network.awaits_informed_start = False


def is_real(x_BT: Tensor, lengths_B: Tensor) -> Tensor:
    """Return (B, T): true for a token, and false for padding."""
    return torch.arange(x_BT.size(1), device=x_BT.device) < lengths_B[:, None]


def real_part(x_BT: Tensor, lengths_B: Tensor) -> Tensor:
    return x_BT[is_real(x_BT, lengths_B)]


class Transformer(TextNetwork):
    config: TransformerConfig
    causal = True
    extra_embeddings = 0
    _kept_bytes = math.inf

    def __init__(self, config: TransformerConfig, vocab_size: int) -> None:
        super().__init__(config, vocab_size)
        self.embed = nn.Embedding(vocab_size + self.extra_embeddings, config.width)
        self.build_layers()
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.head = None if config.tie_embeddings else nn.Linear(config.width, vocab_size, bias=False)
        nn.init.normal_(self.embed.weight, std=0.05)
        if config.init_std:
            for weight in self.parameters():
                if weight.ndim == 2:
                    nn.init.normal_(weight, std=config.init_std)

    def build_layers(self) -> None:
        self.blocks = self.new_blocks(self.config.layers)

    def unshared_layers(self) -> list[nn.Module]:
        return list(self.blocks)

    def new_blocks(self, count: int) -> nn.ModuleList:
        config = self.config
        block_type = own_class(config.block, Block, "model.block") if config.block else Block
        blocks = nn.ModuleList(
            block_type(
                config.width,
                config.heads,
                config.sizes["ff_width"],
                residual_dropout=config.dropout,
                ff_dropout=config.dropout,
                kv_heads=config.kv_heads,
                bias=False,
                qk_norm=config.qk_norm,
                head_size=config.head_size,
                norm_eps=config.norm_eps,
            )
            for _ in range(count)
        )
        for layer in blocks.modules():
            if config.qkv_bias and isinstance(layer, Attention):
                layer.qkv.bias = nn.Parameter(torch.zeros(layer.qkv.out_features))
        return blocks

    def recompute_activations(self, past_bytes: float = 0) -> None:
        self._kept_bytes = past_bytes

    def _keeps_activations(self, blocks: int, x_ND: Tensor) -> bool:
        if not self.training or self._kept_bytes == math.inf:
            return True
        most = self._kept_bytes
        if most and x_ND.is_cuda:
            most = torch.cuda.get_device_properties(x_ND.device).total_memory / 4
        floats_a_token = 8 * self.config.width + 3 * self.config.sizes["ff_width"]  # about what a block saves
        return torch.float32.itemsize * blocks * len(x_ND) * floats_a_token <= most

    def hidden(self, tokens_BT: Tensor, lengths_B: Tensor, caches: Caches | None = None) -> Hidden:
        scope, position_N = self.scope_and_positions(Packing(lengths_B), caches)
        rotation = self.rotation(position_N)
        x_ND = self.embed(real_part(tokens_BT, lengths_B))
        for count, block in enumerate(self.blocks, 1):
            if self._keeps_activations(count, x_ND):
                x_ND = block(x_ND, rotation, scope)
            else:
                x_ND = checkpoint(block, x_ND, rotation, scope, use_reentrant=False)
        return Hidden(x_ND)

    @property
    def output_weight(self) -> Tensor:
        """(V, D)"""
        if self.head:
            return self.head.weight
        return self.embed.weight[: self.vocab_size] if self.extra_embeddings else self.embed.weight

    @property
    def has_plain_head(self) -> bool:
        """Whether the output layer is `output_weight` alone, and no layer that a variant has put in its place."""
        return self.head is None or (type(self.head) is nn.Linear and self.head.bias is None)

    def logits(self, states_ND: Tensor) -> Tensor:
        if self.head is not None and not self.has_plain_head:
            return self.head(self.norm(states_ND)).float()
        return linear(self.norm(states_ND), self.output_weight).float()

    def scope_and_positions(self, packing: Packing, caches: Caches | None) -> tuple[Scope, Tensor]:
        """Return what the tokens attend to, and their positions."""
        if caches is None:
            return Packed(packing, self.causal), packing.rank_N
        scope = caches[0].extend(packing)
        return scope, scope.slot_N

    def rotation(self, position_N: Tensor) -> Rotation:
        return rotation_at(position_N, self.config.sizes["head_size"], self.config.rope_theta, self.config.rope_scaling)


class MaskedTransformer(Transformer):
    """The bidirectional form. Its mask token is one past the tokenizer's own, so any tokenizer serves."""

    causal = False
    extra_embeddings = 1


class ClassicTransformer(TextNetwork):
    """torch's own encoder layers under a causal mask, with sinusoidal positions. It has no cache."""

    def __init__(self, config: ClassicConfig, vocab_size: int) -> None:
        super().__init__(config, vocab_size)
        self.embed = nn.Embedding(vocab_size, config.width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(config.width, config.heads, 4 * config.width, config.dropout, batch_first=True)
            for _ in range(config.layers)
        )
        self.head = nn.Linear(config.width, vocab_size)

    def hidden(self, tokens_BT: Tensor, lengths_B: Tensor, caches: Caches | None = None) -> Hidden:
        length = tokens_BT.size(1)
        device = tokens_BT.device
        angles = torch.arange(length, device=device)[:, None] * rotary_frequencies(self.config.width, device)
        x_BTD = self.embed(tokens_BT) + torch.cat([angles.sin(), angles.cos()], -1)
        mask_TT = nn.Transformer.generate_square_subsequent_mask(length, device)
        for layer in self.layers:
            x_BTD = layer(x_BTD, mask_TT, is_causal=True)
        return Hidden(real_part(x_BTD, lengths_B))

    def logits(self, states_ND: Tensor) -> Tensor:
        return self.head(states_ND).float()

    def unshared_layers(self) -> list[nn.Module]:
        return list(self.layers)

    def new_caches(self, rows: int, capacity: int) -> None:
        return None
