"""A GRU encoder-decoder. Attention comes after the decoder's GRU, so a whole target goes through it in one call.

Shapes: B batch, S source time, T target time, N real target tokens, E embedding, D width, H heads, L layers,
K hypotheses of a sentence, V target vocabulary.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.nn.attention import attend
from lmtrain.nn.block import HiddenLayer
from lmtrain.translation.config import TranslatorConfig
from lmtrain.translation.tokens import END, Padded


class Memory(NamedTuple):
    """What the decoder may look at in the source."""

    keys: Tensor  # (B, S, H, D / H), like the values
    values: Tensor
    real_BS: Tensor


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=1e-6)


def resized(before: int, after: int) -> nn.Module:
    return nn.Identity() if before == after else nn.Linear(before, after, bias=False)


class GRU(nn.GRU):
    """torch's own, but in float32 under a GPU's bf16. Autocast would give cuDNN fp16 there, with no loss scaling."""

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        if not (x.is_cuda and torch.get_autocast_dtype(x.device.type) == torch.bfloat16):
            return super().forward(x, state)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float(), state if state is None else state.float())


class EncoderLayer(HiddenLayer):
    def __init__(self, inputs: int, config: TranslatorConfig) -> None:
        super().__init__()
        width = config.width // 2 if config.bidirectional else config.width
        self.forwards = GRU(inputs, width, batch_first=True)
        self.backwards = GRU(inputs, width, batch_first=True) if config.bidirectional else None

    def forward(self, x_BSE: Tensor, lengths_B: Tensor) -> tuple[Tensor, Tensor]:
        """Return all states, and each direction's last. Padding follows the words both ways, so it changes neither."""
        time_S = torch.arange(x_BSE.size(1), device=x_BSE.device)
        last_B1 = lengths_B[:, None] - 1
        states = self.forwards(x_BSE)[0]
        last = _at(states, last_B1)[:, 0]
        if self.backwards is None:
            return states, last
        mirror_BS = torch.where(time_S <= last_B1, last_B1 - time_S, time_S)
        back = _at(self.backwards(_at(x_BSE, mirror_BS))[0], mirror_BS)
        return torch.cat([states, back], -1), torch.cat([last, back[:, 0]], -1)


def _at(x_BSD: Tensor, times: Tensor) -> Tensor:
    return x_BSD.take_along_dim(times[..., None], 1)


class SourceAttention(HiddenLayer):
    def __init__(self, embedding: int, config: TranslatorConfig) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.widen = resized(embedding, width)
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.dropout = nn.Dropout(config.dropout)
        self.combine = nn.Linear(2 * width, width)

    def build_memory(self, words_BSE: Tensor, layers: list[Tensor], real_BS: Tensor) -> Memory:
        words_BSD = self.widen(words_BSE)
        x_BSD = norm(sum(map(norm, layers), words_BSD))
        # With the words themselves among the values, a plain word-for-word rendering is learnt early.
        return Memory(self._split(self.key(x_BSD)), self._split(self.value(x_BSD) + words_BSD), real_BS)

    def forward(self, y_BTD: Tensor, memory: Memory) -> Tensor:
        queries = self._split(self.query(norm(y_BTD)))
        mask = memory.real_BS[:, None, None]
        context_BTD = attend(queries, memory.keys, memory.values.type_as(queries), 0.0, mask, causal=False).flatten(2)
        return self.combine(self.dropout(torch.cat([y_BTD, context_BTD], -1))).tanh()

    def weights(self, y_BTD: Tensor, memory: Memory) -> Tensor:
        """Return the attention weights (B, T, S), averaged over the heads."""
        queries = self._split(self.query(norm(y_BTD)))
        scores = torch.einsum("bthk,bshk->bhts", queries, memory.keys) / queries.size(-1) ** 0.5
        return scores.masked_fill(~memory.real_BS[:, None, None], -torch.inf).softmax(-1).mean(1)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1))


class DecoderGRU(GRU, HiddenLayer):
    """A GRU that is marked as a hidden layer for Muon."""


class Translator(nn.Module):
    def __init__(self, config: TranslatorConfig, source_size: int, target_size: int) -> None:
        super().__init__()
        self.config = config
        width, embedding, layers = config.width, config.sizes["embedding"], config.layers
        self.source_embed = nn.Embedding(source_size, embedding)
        self.target_embed = nn.Embedding(target_size, embedding)
        self.dropout = nn.Dropout(config.dropout)
        self.encoder = nn.ModuleList(EncoderLayer(width if depth else embedding, config) for depth in range(layers))
        self.decoder = DecoderGRU(embedding, width, layers, batch_first=True)
        self.attention = SourceAttention(embedding, config) if config.attention else None
        self.narrow = resized(width, embedding if config.tie_embeddings else width)
        self.norm = nn.RMSNorm(embedding if config.tie_embeddings else width, eps=1e-6)
        self.head = None if config.tie_embeddings else nn.Linear(width, target_size, bias=False)
        self.bias = nn.Parameter(torch.zeros(target_size))
        for embed in (self.source_embed, self.target_embed):
            nn.init.normal_(embed.weight, std=embedding**-0.5)

    @property
    def device(self) -> torch.device:
        return self.bias.device

    def encode(self, source: Padded) -> tuple[Tensor, Memory | None]:
        """Return the decoder's first state (L, B, D), and the memory that it attends to."""
        x = words_BSE = self.dropout(norm(self.source_embed(source.tokens)))
        layers: list[Tensor] = []
        lasts: list[Tensor] = []
        for layer in self.encoder:
            x, last_BD = layer(self.dropout(x) if layers else x, source.lengths)
            layers.append(x)
            lasts.append(last_BD)
        memory = self.attention.build_memory(words_BSE, layers, source.real) if self.attention else None
        return torch.stack(lasts), memory

    def run_decoder(self, tokens_BT: Tensor, state_LBD: Tensor) -> tuple[Tensor, Tensor]:
        return self.decoder(self.dropout(norm(self.target_embed(tokens_BT))), state_LBD)

    def attend_to_source(self, y_BTD: Tensor, memory: Memory | None) -> Tensor:
        return self.attention(y_BTD, memory) if self.attention else self.dropout(y_BTD)

    def logits(self, y: Tensor) -> Tensor:
        weight = (self.head or self.target_embed).weight
        return F.linear(self.norm(self.narrow(y).float()), weight, self.bias).float()

    def predict(self, source: Padded, target: Padded) -> tuple[Tensor, Tensor]:
        """Return the logits (N, V) for the target's real tokens, and those tokens."""
        state_LBD, memory = self.encode(source)
        inputs_BT = _shifted(target.tokens)
        real_BT = target.real
        if self.training and self.config.teacher_forcing < 1:
            inputs_BT = self._with_guesses(inputs_BT, Decoding(self, state_LBD, memory))
        y_BTD = self.attend_to_source(self.run_decoder(inputs_BT, state_LBD)[0], memory)
        return self.logits(y_BTD[real_BT]), target.tokens[real_BT]

    def decoding(self, source: Padded) -> "Decoding":
        return Decoding(self, *self.encode(source))

    def attention_map(self, source: Padded, target: Padded) -> Tensor:
        state_LBD, memory = self.encode(source)
        assert self.attention and memory
        return self.attention.weights(self.run_decoder(_shifted(target.tokens), state_LBD)[0], memory)

    @torch.no_grad()
    def _with_guesses(self, inputs_BT: Tensor, decoding: "Decoding") -> Tensor:
        """Replace some inputs by the decoder's own guesses. They need no gradient, so training stays one call."""
        forced_BT = torch.rand(inputs_BT.shape, device=self.device) < self.config.teacher_forcing
        columns = [inputs_BT[:, :1]]
        for time in range(1, inputs_BT.size(1)):
            guess_B1 = decoding.next_log_probs(columns[-1]).argmax(-1)
            columns.append(inputs_BT[:, time, None].where(forced_BT[:, time, None], guess_B1))
        torch.clear_autocast_cache()  # or the 16-bit weights made here, without gradients, could be used again
        return torch.cat(columns, 1)


def _shifted(tokens_BT: Tensor) -> Tensor:
    return F.pad(tokens_BT[:, :-1], (1, 0), value=END)


@dataclass
class Decoding:
    """The state of decoding token by token. A sentence's hypotheses attend as its time steps, and share one memory."""

    network: Translator
    state: Tensor  # (L, B * K, D)
    memory: Memory | None
    hypotheses: int = 1  # K

    def next_log_probs(self, tokens_BK: Tensor) -> Tensor:
        network = self.network
        self.hypotheses = tokens_BK.size(1)
        y, self.state = network.run_decoder(tokens_BK.reshape(-1, 1), self.state)
        return network.logits(network.attend_to_source(y.reshape(*tokens_BK.shape, -1), self.memory)).log_softmax(-1)

    def keep(self, sentences: Tensor, parents_BK: Tensor) -> None:
        self.state = self.state[:, (sentences[:, None] * self.hypotheses + parents_BK).flatten()]
        if self.memory and len(sentences) < len(self.memory.keys):
            self.memory = Memory(*(part[sentences] for part in self.memory))
