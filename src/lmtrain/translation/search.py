"""Batched beam search. Shapes: B sentences still open, K hypotheses of each, T tokens so far, V vocabulary."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lmtrain.translation.vocabulary import END


class Decoding(Protocol):
    def next_log_probs(self, tokens_BK: Tensor) -> Tensor:
        """Feed each hypothesis one more token, and return the next token's log-probabilities (B, K, V)."""

    def keep(self, sentences: Tensor, parents_BK: Tensor) -> None:
        """Continue with these sentences alone, each new hypothesis from the state of its parent."""


class Hypothesis(NamedTuple):
    score: float  # the log-probability over the length to the power of the length penalty
    tokens: list[int]


def beam_search(
    decoding: Decoding, limits_B: Tensor, beam: int, length_penalty: float, count: int = 1
) -> list[list[Hypothesis]]:
    """Return each sentence's `count` best hypotheses, best first.

    Every rule looks at one sentence alone, so the others in its batch cannot change its result.
    """
    results: list[list[Hypothesis]] = [[] for _ in limits_B]
    settled = set[int]()  # where a search for one would have stopped, so that the best does not depend on `count`
    numbers_B = torch.arange(len(limits_B), device=limits_B.device)
    bar_B = torch.full_like(limits_B, -math.inf, dtype=torch.float32)  # the score to beat
    tokens_BKT = limits_B.new_full((len(limits_B), 1, 1), END)
    scores_BK = torch.zeros_like(bar_B)[:, None]
    while len(numbers_B):
        length = tokens_BKT.size(2)
        totals_BKV = scores_BK[..., None] + decoding.next_log_probs(tokens_BKT[..., -1])
        if length == 1:
            totals_BKV[..., END] = -math.inf  # no translation is empty
        scores_BK, picks_BK = totals_BKV.flatten(1).topk(min(beam, totals_BKV[0].numel()))
        parents_BK, last_BK = picks_BK // totals_BKV.size(2), picks_BK % totals_BKV.size(2)
        tokens_BKT = torch.cat([tokens_BKT.take_along_dim(parents_BK[..., None], 1), last_BK[..., None]], 2)

        ended_BK, scale = (last_BK == END) | (length >= limits_B[:, None]), length**length_penalty
        finals_BK = (scores_BK / scale).masked_fill(~ended_BK, -math.inf)
        for row, place in (finals_BK > bar_B[:, None]).nonzero().tolist():
            ranked, score = results[number := int(numbers_B[row])], finals_BK[row, place].item()
            if number not in settled or score <= ranked[0].score:
                ranked.append(Hypothesis(score, [token for token in tokens_BKT[row, place].tolist() if token != END]))
                ranked[:] = sorted(ranked, key=lambda hypothesis: -hypothesis.score)[:count]
                bar_B[row] = ranked[-1].score if len(ranked) == count else -math.inf
        scores_BK = scores_BK.masked_fill(ended_BK, -math.inf)

        # A sentence stays open while a hypothesis would be among its best by ending now.
        hopes_B = scores_BK.amax(1) / scale
        still_open = (hopes_B > bar_B).nonzero()[:, 0]
        if count > 1:
            hopes = zip(numbers_B.tolist(), hopes_B.tolist(), strict=True)
            settled |= {number for number, hope in hopes if results[number] and hope <= results[number][0].score}
        decoding.keep(still_open, parents_BK[still_open])
        numbers_B, limits_B, bar_B, tokens_BKT, scores_BK = (
            part[still_open] for part in (numbers_B, limits_B, bar_B, tokens_BKT, scores_BK)
        )
    return [ranked or [Hypothesis(-math.inf, [])] for ranked in results]  # empty only if the weights are broken
