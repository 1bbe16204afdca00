"""Batched beam search. Shapes: B sentences still open, K hypotheses of each, T tokens so far, V vocabulary."""

import math
from typing import Protocol

import torch
from torch import Tensor

from lmtrain.translation.vocabulary import END


class Decoding(Protocol):
    def next_log_probs(self, tokens_BK: Tensor) -> Tensor:
        """Feed each hypothesis one more token, and return the next token's log-probabilities (B, K, V)."""

    def keep(self, sentences: Tensor, parents_BK: Tensor) -> None:
        """Continue with these sentences alone, each new hypothesis from the state of its parent."""


def beam_search(decoding: Decoding, limits_B: Tensor, beam: int, length_penalty: float) -> list[list[int]]:
    """Return each sentence's best tokens, by log-probability over length to the power of `length_penalty`.

    Every rule looks at one sentence alone, so the others in its batch cannot change its result.
    """
    results: list[list[int]] = [[] for _ in limits_B]
    numbers_B = torch.arange(len(limits_B), device=limits_B.device)
    best_B = torch.full_like(limits_B, -math.inf, dtype=torch.float32)
    tokens_BKT = limits_B.new_full((len(limits_B), 1, 1), END)
    scores_BK = torch.zeros_like(best_B)[:, None]
    while len(numbers_B):
        length = tokens_BKT.size(2)
        totals_BKV = scores_BK[..., None] + decoding.next_log_probs(tokens_BKT[..., -1])
        if length == 1:
            totals_BKV[..., END] = -math.inf  # no translation is empty
        scores_BK, picks_BK = totals_BKV.flatten(1).topk(min(beam, totals_BKV[0].numel()))
        parents_BK, last_BK = picks_BK // totals_BKV.size(2), picks_BK % totals_BKV.size(2)
        tokens_BKT = torch.cat([tokens_BKT.take_along_dim(parents_BK[..., None], 1), last_BK[..., None]], 2)

        ended_BK, scale = (last_BK == END) | (length >= limits_B[:, None]), length**length_penalty
        candidate_B, place_B = (scores_BK / scale).masked_fill(~ended_BK, -math.inf).max(1)
        for row in (candidate_B > best_B).nonzero()[:, 0].tolist():
            results[numbers_B[row]] = [token for token in tokens_BKT[row, place_B[row]].tolist() if token != END]
        best_B, scores_BK = best_B.maximum(candidate_B), scores_BK.masked_fill(ended_BK, -math.inf)

        # A sentence stays open while a hypothesis would beat its best by ending now.
        still_open = (scores_BK.amax(1) / scale > best_B).nonzero()[:, 0]
        decoding.keep(still_open, parents_BK[still_open])
        numbers_B, limits_B, best_B, tokens_BKT, scores_BK = (
            part[still_open] for part in (numbers_B, limits_B, best_B, tokens_BKT, scores_BK)
        )
    return results
