"""Each token's loss. Shapes: N a batch's real tokens, S those with a target, D width, V vocabulary."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lmtrain.text.examples import SCORING_TOKENS, UNSCORED, Batch
from lmtrain.text.networks.transformer import Hidden, TextNetwork, real_part

_LOGITS_AT_ONCE = 2**23


def scored_states(network: TextNetwork, batch: Batch) -> tuple[Tensor, Tensor, Hidden]:
    """Return the states and targets of the scored tokens, and all that the network gave."""
    hidden = network.hidden(batch.tokens, batch.lengths)
    targets_N = real_part(batch.targets, batch.lengths)
    scored_S = (targets_N != UNSCORED).nonzero()[:, 0]
    return hidden.states_ND.index_select(0, scored_S), targets_N[scored_S], hidden


def token_losses(network: TextNetwork, states_SD: Tensor, targets_S: Tensor) -> tuple[Tensor, Tensor]:
    """Return each target's loss and the likeliest token in its place, a few at a time if the vocabulary is large."""
    nats, best, size = [], [], max(1, _LOGITS_AT_ONCE // network.vocab_size)
    for states, targets in zip(states_SD.split(size), targets_S.split(size), strict=True):
        logits_SV = network.logits(states)
        nats.append(F.cross_entropy(logits_SV, targets, reduction="none"))
        best.append(logits_SV.argmax(-1))
    return torch.cat(nats), torch.cat(best)


@torch.inference_mode()
def losses_by_row(
    network: TextNetwork, rows: list[tuple[np.ndarray, np.ndarray]], context: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's summed loss and its number of targets. A row is its tokens and whether each is scored."""
    spans = []
    for row, (tokens, is_scored) in enumerate(rows):
        pairs_2T = torch.from_numpy(np.stack([tokens[:-1], np.where(is_scored, tokens, UNSCORED)[1:]]))
        spans += [(row, span_2T.T) for span_2T in pairs_2T.split(context, 1) if span_2T.numel()]
    spans.sort(key=lambda span: len(span[1]))  # so that a batch has little padding
    nats, counts = np.zeros(len(rows)), np.zeros(len(rows), int)
    while spans:
        size = max(1, SCORING_TOKENS // len(spans[-1][1]))
        (owners, parts), spans = zip(*spans[-size:], strict=True), spans[:-size]
        tokens_BT, targets_BT = pad_sequence([*parts], True, UNSCORED).to(network.device).unbind(-1)
        batch = Batch(tokens_BT.clamp(min=0), tokens_BT.new_tensor([*map(len, parts)]), targets_BT)
        owners_S = np.repeat(owners, (targets_BT != UNSCORED).sum(1).tolist())
        np.add.at(nats, owners_S, token_losses(network, *scored_states(network, batch)[:2])[0].cpu().numpy())
        np.add.at(counts, owners_S, 1)
    return nats, counts
