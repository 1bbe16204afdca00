"""The routers of Mixture-of-Recursions, which choose the tokens that take each recursion.

Shapes: B batch, D width, N the real tokens of a batch, M those that take a recursion, C those that took the one before.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.nn.attention import Packing
from lmtrain.text.config import RecursiveConfig


@dataclass
class Route:
    """The tokens that take one recursion."""

    index_M: Tensor  # among the batch's tokens, rising
    packing: Packing
    logits: Tensor  # what the router said of each token that it judged
    gate_M: Tensor
    kept_C: Tensor | None = None  # its decisions, for those that came from the recursion before


@dataclass(frozen=True)
class Candidates:
    """What a router chooses from, before one recursion."""

    states_ND: Tensor  # of all the batch's tokens, as the recursions so far have left them
    tokens_N: Tensor
    packing: Packing  # the row of each
    earlier: list[Route]  # a route for each recursion so far
    threshold: float = 0.5  # outside training, the probability over which a token goes on


class Router(nn.Module):
    """The base of the routers, and of one that `model.router=` names.

    Every token must take the first recursion, and a token may take a later one only if it took the one before.
    Outside training, a token's route may not depend on the tokens after it.
    """

    takes_threshold = False  # whether it heeds `Candidates.threshold`

    def __init__(self, config: RecursiveConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, candidates: Candidates) -> Route:
        raise NotImplementedError

    def routing_loss(self, packing: Packing, routes: list[Route]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what to add to the loss, and single numbers to chart, among which is `expected_depth`."""
        depth = sum(route.packing.tokens for route in routes) / packing.tokens
        return routes[0].gate_M.new_zeros(()), {"expected_depth": routes[0].gate_M.new_tensor(depth)}


def _scores(linear: Any, x_CD: Tensor) -> Tensor:
    """Apply `linear` to the RMS-normalised states. Scaling its few outputs is cheaper than scaling its inputs."""
    with torch.autocast(x_CD.device.type, enabled=False):  # 16 bits would tie many tokens
        rms_C1 = torch.linalg.vector_norm(x_CD, dim=-1, keepdim=True).clamp(min=1e-6) / x_CD.size(-1) ** 0.5
        return F.linear(x_CD, linear.weight) / rms_C1 + linear.bias


class ExpertChoice(Router):
    """Each recursion picks its tokens. Top-k sees a whole row, so only training may use it."""

    takes_threshold = True

    def __init__(self, config: RecursiveConfig) -> None:
        super().__init__(config)
        self.scorers = nn.ModuleList(nn.Linear(config.width, 1) for _ in range(config.recursions))

    def score(self, states_CD: Tensor, recursion: int) -> Tensor:
        """Return each token's logit for taking this recursion, which counts from 0."""
        return _scores(self.scorers[recursion], states_CD)[:, 0]

    def forward(self, candidates: Candidates) -> Route:
        x_ND, packing, earlier = candidates.states_ND, candidates.packing, candidates.earlier
        if not earlier:
            score_N = self.score(x_ND, 0)
            return Route(torch.arange(len(x_ND), device=x_ND.device), packing, score_N, score_N.sigmoid())
        before = earlier[-1]
        score_C = self.score(x_ND.index_select(0, before.index_M), len(earlier))
        kept_C = self._top_k(score_C, candidates) if self.training else score_C > _logit(candidates.threshold)
        index_M = before.index_M[kept_C]
        return Route(index_M, packing.subset(index_M), score_C, score_C[kept_C].sigmoid(), kept_C)

    def routing_loss(self, packing: Packing, routes: list[Route]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the routing loss, and its terms."""
        if len(routes) == 1:
            return super().routing_loss(packing, routes)
        scores = torch.cat([route.logits for route in routes[1:]])
        kept = torch.cat([route.kept_C for route in routes if route.kept_C is not None])
        terms = {
            "choice": F.binary_cross_entropy_with_logits(scores, kept.float()),
            "expected_depth": 1 + scores.sigmoid().sum() / packing.tokens,
            "router_agreement": ((scores > 0) == kept).float().mean(),
        }
        return self.config.choice_weight * terms["choice"], terms

    def _top_k(self, score_C: Tensor, candidates: Candidates) -> Tensor:
        """Return whether each candidate is among the best of its row. Each recursion keeps a smaller share."""
        recursions, counts_B = self.config.recursions, candidates.packing.counts_B
        quota_B = counts_B * (recursions - len(candidates.earlier)) / recursions
        if self.config.depth_spread:
            # Rows at every depth teach the layers to use any, and the probabilities to rank the tokens.
            quota_B = (quota_B + self.config.depth_spread * _drawn_by_row(candidates) * counts_B).clamp(min=1)
        remaining = candidates.earlier[-1].packing
        order = remaining.to_rows(score_C.detach(), -torch.inf).argsort(dim=1, descending=True, stable=True)
        rank_C = remaining.from_rows(order.argsort(1))
        return rank_C < quota_B.ceil()[remaining.row_N]


def _drawn_by_row(candidates: Candidates) -> Tensor:
    """Return a number from -1 to 1 for each row. Its tokens decide it, and not how a step's rows are divided."""
    packing = candidates.packing
    sums_B = torch.zeros_like(packing.counts_B).index_add_(0, packing.row_N, candidates.tokens_N)
    return sums_B % 17 / 8 - 1


def _logit(probability: float) -> float:
    if probability in (0, 1):
        return math.inf if probability else -math.inf
    return math.log(probability / (1 - probability))


class TokenChoice(Router):
    """Each token picks its depth, once, before the first recursion."""

    def __init__(self, config: RecursiveConfig) -> None:
        super().__init__(config)
        self.scorer = nn.Linear(config.width, config.recursions)

    def forward(self, candidates: Candidates) -> Route:
        x_ND, packing, earlier = candidates.states_ND, candidates.packing, candidates.earlier
        logits = earlier[0].logits if earlier else _scores(self.scorer, x_ND)
        gate_N, choice_N = logits.softmax(-1).max(-1)
        index_M = (choice_N >= len(earlier)).nonzero()[:, 0]
        return Route(index_M, packing.subset(index_M), logits, gate_N[index_M])

    def routing_loss(self, packing: Packing, routes: list[Route]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the routing loss, and its terms."""
        config = self.config
        logits = routes[0].logits
        mean_probability = logits.softmax(-1).mean(0)
        load = logits.argmax(-1).bincount(minlength=config.recursions) / packing.tokens
        terms = {
            "balance": config.recursions * (mean_probability * load).sum(),
            "z": logits.logsumexp(-1).square().mean(),
            "expected_depth": (mean_probability * torch.arange(1, config.recursions + 1, device=logits.device)).sum(),
        }
        return config.balance_weight * terms["balance"] + config.z_weight * terms["z"], terms
