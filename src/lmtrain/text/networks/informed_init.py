"""Starting weights that already hold what a short run would spend its first few hundred steps on.

Shapes: N tokens of text, V the commonest tokens of the vocabulary, K the still fewer that count as neighbours,
C their contexts, D width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lmtrain.nn.attention import Attention
from lmtrain.text.networks.transformer import TextNetwork, Transformer

MOST_TOKENS = 1 << 23  # of text to count, which bounds the time and the memory
_COMMONEST = 16384  # tokens that are placed
_MOST_PAIRS = 1 << 22  # of a token and a neighbour, so more tokens are placed by fewer kinds of neighbour
_DISTANCES = (1, 2)
_SMOOTHING = 0.25  # of a count, or chance meetings of rare tokens would outweigh the rest
_LIKENESS = 0.95  # the correlation of a query's weights with its key's


@torch.no_grad()
def inform(network: TextNetwork, tokens_N: Tensor | None) -> None:
    """Turn a network's random weights into those of `model.init=informed`, given tokens of its training text.

    Without any, the embeddings stay random.
    """
    network.awaits_informed_start = False
    if tokens_N is not None:
        _place_by_neighbours(network.embed.weight, tokens_N)
    for layer in network.modules():
        if isinstance(layer, Attention):
            _attend_to_like_tokens(layer)
    if isinstance(network, Transformer) and network.causal and network.config.tie_embeddings:
        gain_D = next((weight for weight in network.norm.parameters() if weight.ndim == 1), None)
        if gain_D is not None:  # a user's own norm may have none
            gain_D[::2] *= -1  # or the network would begin sure that each token comes again at once


def _attend_to_like_tokens(layer: Attention) -> None:
    """Start queries like their keys (Trockman and Kolter, 2023). Heads that copy from earlier text then form sooner."""
    queries, keys, _ = layer.qkv.weight.view(sum(layer.heads), layer.head_size, -1).split(layer.heads)
    key_of_each_query = keys.repeat_interleave(len(queries) // len(keys), 0)
    queries.mul_((1 - _LIKENESS**2) ** 0.5).add_(key_of_each_query, alpha=_LIKENESS)


def _place_by_neighbours(embeddings: Tensor, tokens_N: Tensor) -> None:
    """Embed common tokens by a low-rank factor of their pointwise mutual information (Levy and Goldberg, 2014)."""
    counts = tokens_N.bincount(minlength=len(embeddings))
    common_V = counts.argsort(descending=True, stable=True)[: min(_COMMONEST, int(counts.count_nonzero()))]
    place = torch.full_like(counts, len(common_V)).index_put_((common_V,), torch.arange(len(common_V)))
    places_N = place[tokens_N]
    counts_V = counts[common_V]
    by_chance_VK = torch.outer(counts_V / len(places_N), counts_V[: _MOST_PAIRS // len(common_V)].float())
    sides = []
    for distance in _DISTANCES:
        earlier, later = places_N[:-distance], places_N[distance:]
        sides += [_information(*pair, by_chance_VK) / distance for pair in ((earlier, later), (later, earlier))]
    information_VC = torch.cat(sides, 1)

    # Subspace iteration, and not an SVD, whose vectors' signs and order would depend on the machine's rounding.
    width = embeddings.size(1)
    basis_CD = torch.randn(information_VC.size(1), min(width, len(common_V)))
    for _ in range(2):
        basis_CD = torch.linalg.qr(information_VC.T @ (information_VC @ basis_CD)).Q
    spread_DD = torch.linalg.qr(torch.randn(width, width)).Q[: basis_CD.size(1)]  # so that no channel leads
    found_VD = F.normalize(information_VC @ basis_CD @ spread_DD) * width**0.5
    # A little of the random start stays, to tell apart tokens that have the same neighbours.
    embeddings[common_V] = 2 * embeddings.std() * found_VD + 0.45 * embeddings[common_V]


def _information(places_N: Tensor, neighbours_N: Tensor, by_chance_VK: Tensor) -> Tensor:
    """Return (V, K): the log of how much more often than by chance a token has that neighbour."""
    rows, columns = (size + 1 for size in by_chance_VK.shape)  # the last of each is for all the rarer tokens
    pairs = places_N * columns + neighbours_N.clamp(max=columns - 1)
    together_VK = pairs.bincount(minlength=rows * columns).view(rows, columns)[:-1, :-1]
    return ((together_VK + _SMOOTHING) / (by_chance_VK + _SMOOTHING)).log_()
