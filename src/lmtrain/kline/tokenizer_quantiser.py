"""A transform quantiser that is fitted to the training candles, and written into the weights of a Kronos tokenizer.

A gradient through the sign finds bits that are little more than hyperplanes, and those cut candles into few cells. So
the codes are worked out instead. Candles are turned into their principal components, each component gets a share of
the bits and a Lloyd-Max quantiser, and each cell's number is written in Gray code, so that a rounding error at an edge
costs one cell. A Kronos network computes that exactly with one feed-forward unit for each cell, and with attention
that sees the previous candle alone, so that a window's length does not matter.

Shapes: B windows, T time, N candles, C the six channels or components, I a candle's channels and the close before it,
K a component's cells, L bits, U feed-forward units, D width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.kline.tokenizer_config import FIRST_BIT_CHANNEL
from lmtrain.kline.windows import CLOSE
from lmtrain.nn.attention import rotary_frequencies

_MOST_BITS = 10  # of one component
_LEAST_SPACING = 2e-3  # of two centres, which bounds the slopes that the encoder needs
_LLOYD_ROUNDS = 30
_LEAST_GAIN = 1e-7  # of a bit, in squared error. Below it, a bit would describe rounding noise.
# How much more the close counts in choosing the coarse token's bits. A predictor foresees that token far better
# than the fine one, so its forecasts would otherwise scatter over a coarse cell.
_CLOSE_COUNTS = 100.0

# Where a market trades without a break, the open is nearly the close before it, and needs few bits as a gap from that.
# Each row is scaled by how much its error costs: a close also moves the next open, and the highs and lows of both.
_GAP = 1.5**0.5
_FROM_LAST_CLOSE_CI = np.array(
    [  # open, high, low, close, volume, amount, last close
        [0, 0, 0, 2, 0, 0, 0],
        [_GAP, 0, 0, 0, 0, 0, -_GAP],
        [-0.5, 1, 0, -0.5, 0, 0, 0],
        [0.5, 0, -1, 0.5, 0, 0, 0],
        [0, 0, 0, 0, 1, 0, 0],
        [0, 0, 0, 0, 0, 1, 0],
    ]
)
_BY_ITSELF_CI = np.eye(6, 7)

# The channels of the residual stream, before those of the bits. The decoder has the rebuilt candle in `_CANDLE`.
_CONSTANT, _CANDLE, _LAST_CLOSE = 0, slice(1, 7), 7
_INPUTS = slice(1, FIRST_BIT_CHANNEL)
_LARGE = 1e4  # the constant. Beside it a candle adds nothing to the stream's length, so RMSNorm is a fixed scale.
_STEEP = 2e4  # a gate this steep turns SiLU into ReLU
_FOCUS = 400.0  # the attention score that each rotary frequency gives to the previous candle


@dataclass(frozen=True)
class Quantiser:
    axes_CI: np.ndarray  # from a candle and the close before it to its components
    centres: list[np.ndarray]  # of each component's cells, in rising order
    owners_L: np.ndarray  # the component of each bit
    # The least-squares map back to the candle, from its own quantised components and from the candle before it.
    from_own_CC: np.ndarray
    from_previous_CC: np.ndarray
    offset_C: np.ndarray
    mse: float

    def components(self) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """List each component that has bits: its number, the places of its bits, and its cells' codes as signs."""
        found = []
        for component in np.unique(self.owners_L):
            places = np.flatnonzero(self.owners_L == component)
            numbers_K = np.arange(2 ** len(places))
            gray_K = numbers_K ^ (numbers_K >> 1)
            bits = (gray_K[:, None] >> np.arange(len(places))[::-1]) & 1  # the most significant first
            found.append((component, places, 2.0 * bits - 1))
        return found


def previous(x_BTC: Tensor) -> Tensor:
    """Return the candle before each one. The first has none, and attends to itself."""
    return torch.cat([x_BTC[:, :1], x_BTC[:, :-1]], 1)


def fit_quantiser(x_BTC: Tensor, bits: int, cells: int) -> Quantiser:
    """Fit a quantiser of at most so many bits and cells, with the previous close or without, whichever is better."""
    candidates = [_fit(x_BTC.double(), frame, bits, cells) for frame in (_BY_ITSELF_CI, _FROM_LAST_CLOSE_CI)]
    return min(candidates, key=lambda quantiser: quantiser.mse)


def _fit(x_BTC: Tensor, frame_CI: np.ndarray, bits: int, cells: int) -> Quantiser:
    inputs_NI = torch.cat([x_BTC, previous(x_BTC)[..., CLOSE, None]], -1).flatten(0, 1).numpy()
    _, vectors_CC = np.linalg.eigh(np.cov(frame_CI @ inputs_NI.T))
    axes_CI = vectors_CC.T[::-1] @ frame_CI
    values_CN = axes_CI @ inputs_NI.T

    choices = []  # for each component, its centres at each number of bits
    errors = []
    for sorted_N in np.sort(values_CN):
        choices.append([_lloyd_max(sorted_N, 2**own_bits) for own_bits in range(_MOST_BITS + 1)])
        errors.append([np.square(_nearest(sorted_N, centres_K) - sorted_N).mean() for centres_K in choices[-1]])
    bits_C = _allot_bits(np.array(errors), bits, cells)
    centres = [own[own_bits] for own, own_bits in zip(choices, bits_C, strict=True)]

    rounded_CN = np.array([_nearest(*pair) for pair in zip(values_CN, centres, strict=True)])
    rounded_CN[bits_C == 0] = 0  # such a component is a constant, which the offset takes
    rounded_BTC = torch.from_numpy(rounded_CN.T.copy()).view_as(x_BTC)
    from_own_CC = _regress(torch.cat([rounded_BTC, previous(rounded_BTC)], -1), x_BTC)[0][: len(axes_CI)]
    # Attention fetches the previous candle as it was rebuilt, which can hold less than its components did.
    rebuilt_BTC = rounded_BTC @ torch.from_numpy(from_own_CC)
    solution, mse = _regress(previous(rebuilt_BTC), x_BTC - rebuilt_BTC)
    costs_C = np.square(from_own_CC).sum(1) + _CLOSE_COUNTS * np.square(from_own_CC[:, CLOSE])
    owners_L = _order_bits(bits_C, -np.diff(errors) * costs_C[:, None])
    return Quantiser(axes_CI, centres, owners_L, from_own_CC, solution[:-1], solution[-1], mse)


def _regress(known_BTI: Tensor, wanted_BTC: Tensor) -> tuple[np.ndarray, float]:
    """Return the least-squares weights, with the offset as their last row, and the mean squared error that is left."""
    known_NI = F.pad(known_BTI, (0, 1), value=1).flatten(0, 1).numpy()
    wanted_NC = wanted_BTC.flatten(0, 1).numpy()
    weights_IC = np.linalg.lstsq(known_NI, wanted_NC, rcond=1e-3)[0]
    return weights_IC, np.square(known_NI @ weights_IC - wanted_NC).mean()


def _lloyd_max(sorted_N: np.ndarray, cells: int) -> np.ndarray:
    """Return the centres of k-means on a line. They start at the cube root of the density, which is nearly optimal."""
    counts, edges = np.histogram(sorted_N, 256)
    cumulative = np.concatenate([[0], np.cbrt(counts).cumsum()])
    centres_K = np.interp((np.arange(cells) + 0.5) / cells, cumulative / cumulative[-1], edges)
    sums = np.concatenate([[0], sorted_N.cumsum()])
    for _ in range(_LLOYD_ROUNDS):
        bounds = np.concatenate([[0], np.searchsorted(sorted_N, _midpoints(centres_K)), [len(sorted_N)]])
        sizes_K = np.diff(bounds)
        centres_K = np.where(sizes_K > 0, np.diff(sums[bounds]) / sizes_K.clip(min=1), centres_K)
    spacing_K = _LEAST_SPACING * np.arange(cells)
    return np.maximum.accumulate(centres_K - spacing_K) + spacing_K


def _midpoints(centres_K: np.ndarray) -> np.ndarray:
    return (centres_K[1:] + centres_K[:-1]) / 2


def _nearest(values_N: np.ndarray, centres_K: np.ndarray) -> np.ndarray:
    return centres_K[np.searchsorted(_midpoints(centres_K), values_N)]


def _allot_bits(errors: np.ndarray, bits: int, cells: int) -> np.ndarray:
    """Return each component's number of bits, given its error at each number of bits.

    It tries every division, because a heavy tail gains little from its first bit and much from its second.
    """
    total_error = np.zeros(())
    total_bits = np.zeros((), np.int8)
    total_cells = np.zeros((), np.int16)
    own_bits = np.arange(errors.shape[1], dtype=np.int8)
    for own_errors in errors:  # each adds an axis
        total_error = np.add.outer(total_error, own_errors)
        total_bits = np.add.outer(total_bits, own_bits)
        total_cells = np.add.outer(total_cells, 2 ** own_bits.astype(np.int16))
    total_error += _LEAST_GAIN * total_bits
    total_error[(total_bits > bits) | (total_cells > cells)] = np.inf
    return np.array(np.unravel_index(total_error.argmin(), total_error.shape))


def _order_bits(bits_C: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return each bit's component, with the most useful bits first, where they make up the coarse token."""
    taken_C = np.zeros_like(bits_C)
    owners = []
    for _ in range(bits_C.sum()):
        owners.append(max(np.flatnonzero(taken_C < bits_C), key=lambda component: gains[component, taken_C[component]]))
        taken_C[owners[-1]] += 1
    return np.array(owners, int)


@torch.no_grad()
def write_quantiser(network: Any, x_BTC: Tensor, seed: int) -> None:
    """Fit a quantiser to scaled windows, and make the tokenizer compute it. Its last block is left for training."""
    blocks = min(len(network.encoder), len(network.decoder) - 1)
    quantiser = fit_quantiser(x_BTC, network.config.bits, blocks * network.config.sizes["ff_width"])
    for weight in network.parameters():
        weight.zero_()
    for layer in (network.embed, network.from_coarse, network.from_full):
        layer.bias[_CONSTANT] = _LARGE
    for block in (*network.encoder, *network.decoder):
        _make_plain(block)
    _write_encoder(network, quantiser)
    _write_decoder(network, quantiser)
    _start_last_block(network.decoder[-1], x_BTC, seed)
    network.has_quantiser = True


def _make_plain(block: Any) -> None:
    """Make both norms pass a candle on unchanged, with the constant as 1, and attention fetch the candle before."""
    width = len(block.ff_norm.weight)
    for norm in (block.attention_norm, block.ff_norm):
        norm.weight.fill_(_LARGE / width**0.5)
        norm.weight[_CONSTANT] = 1 / width**0.5
    # Queries and keys are their biases alone. A key is turned one position ahead, so it matches the query after it.
    attention = block.attention
    frequencies = rotary_frequencies(attention.head_size)
    length = (_FOCUS * attention.head_size**0.5) ** 0.5
    queries, keys, _ = attention.qkv.bias.view(3, -1, attention.head_size)
    queries[:, : len(frequencies)] = length
    keys[:] = length * torch.cat([frequencies.cos(), frequencies.sin()])
    attention.qkv.weight[2 * width :] = torch.eye(width)


def _write_encoder(network: Any, quantiser: Quantiser) -> None:
    """Make each bit the broken line through its signs at the centres, which changes sign halfway between two."""
    channel_DD = np.eye(network.config.width)  # a row reads or writes one channel
    network.embed.weight[_CANDLE] = torch.eye(6)
    network.encoder[0].attention.out.weight[_LAST_CLOSE, _CANDLE.start + CLOSE] = 1
    network.to_latent.weight[:, FIRST_BIT_CHANNEL:].fill_diagonal_(1)
    network.to_latent.bias.fill_(-1)  # for a bit that found no cells to spare
    gates, outputs = [], []
    for component, places, codes in quantiser.components():
        # The ramps rise away from the middle, so that a usual candle sums few of them, and rounding stays small.
        centres_K = quantiser.centres[component]
        middle = len(centres_K) // 2 - 1
        knots_U = np.concatenate([centres_K[1 : middle + 1], centres_K[middle:-1]])
        sides_U = np.where(np.arange(len(knots_U)) < middle, -1, 1)
        ramps_KU = (sides_U * (centres_K[:, None] - knots_U)).clip(min=0)
        offset, *slopes = np.linalg.solve(np.column_stack([np.ones(len(centres_K)), ramps_KU]), codes)
        network.to_latent.bias[places] = _as_weights(offset)
        value_D = quantiser.axes_CI[component] @ channel_DD[_INPUTS]
        gates += list(sides_U[:, None] * (value_D - knots_U[:, None] * channel_DD[_CONSTANT]))
        outputs += list(slopes @ channel_DD[FIRST_BIT_CHANNEL + places])
    _write_units(network.encoder, gates, outputs)


def _write_decoder(network: Any, quantiser: Quantiser) -> None:
    """Give each cell a unit that opens when all its bits match, and adds the cell's centre to the candle."""
    config = network.config
    channel_DD = np.eye(config.width)
    for layer in (network.from_full, network.from_coarse):
        layer.weight[FIRST_BIT_CHANNEL:].fill_diagonal_(config.bits**0.5)  # from a corner of the sphere to signs
    gates, outputs = [], []
    for component, places, codes in quantiser.components():
        gates += list(codes @ channel_DD[FIRST_BIT_CHANNEL + places] - (len(places) - 1) * channel_DD[_CONSTANT])
        candles_KC = quantiser.centres[component][:, None] * quantiser.from_own_CC[component]
        outputs += list(candles_KC @ channel_DD[_CANDLE])
        # A coarse token alone stands for the cell beside the middle of its own, whose Gray code goes on 0, 1, 0, 0, ...
        for number, place in enumerate(places[places >= config.s1_bits]):
            network.from_coarse.bias[FIRST_BIT_CHANNEL + place] = 1 if number == 1 else -1
    _write_units(network.decoder[:-1], gates, outputs)
    out = network.decoder[-1].attention.out
    out.weight[_CANDLE, _CANDLE] = _as_weights(quantiser.from_previous_CC.T)
    out.bias[_CANDLE] = _as_weights(quantiser.offset_C)
    network.head.weight[:, _CANDLE] = torch.eye(6)


def _write_units(blocks: Sequence[Any], gates: list[np.ndarray], outputs: list[np.ndarray]) -> None:
    """Fill feed-forward layers with units that each add `relu(gate @ x) * output`."""
    for number, (gate_D, output_D) in enumerate(zip(gates, outputs, strict=True)):
        ff_width = blocks[0].down.in_features
        block, unit = blocks[number // ff_width], number % ff_width
        block.gate_up.weight[unit] = _as_weights(gate_D * _STEEP)
        block.gate_up.weight[ff_width + unit, _CONSTANT] = 1 / _STEEP
        block.down.weight[:, unit] = _as_weights(output_D)


def _start_last_block(block: Any, x_BTC: Tensor, seed: int) -> None:
    """Give it random units on the whitened candle, in which a wick counts as much as the price level does."""
    generator = torch.Generator().manual_seed(seed)
    variances_C, vectors_CC = torch.linalg.eigh(x_BTC.flatten(0, 1).T.cov())
    whitening_CC = (vectors_CC / variances_C.clamp(min=1e-2).sqrt()).T
    weight = block.gate_up.weight
    weight[:, _CANDLE] = torch.randn(len(weight), 6, generator=generator) @ whitening_CC / 6**0.5
    weight[:, _CONSTANT] = 0.5 * torch.randn(len(weight), generator=generator)
    weight[len(weight) // 2 :] *= 0.1  # the values, so that the first steps add little to a candle that is nearly right


def _as_weights(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def shows_quantiser(decoder: nn.ModuleList) -> bool:
    """Whether these weights came from `write_quantiser`. Training from random ones never leaves a query at zero."""
    blocks: list[Any] = list(decoder)
    return bool(blocks) and not any(block.attention.qkv.weight[: block.down.out_features].any() for block in blocks)


def through_quantiser(blocks: Any, x_BTD: Tensor) -> Tensor:
    """Apply blocks that came from `write_quantiser`, without working out which candle each one attends to."""
    for block in blocks:
        qkv, values = block.attention.qkv, slice(2 * x_BTD.size(-1), None)
        fetched_BTD = previous(F.linear(block.attention_norm(x_BTD), qkv.weight[values], qkv.bias[values]))
        x_BTD = x_BTD + block.attention.out(fetched_BTD)
        x_BTD = x_BTD + block.down(block.gated(x_BTD))
    return x_BTD
