"""The two ways to choose which tokens take each recursion.

Shapes: N the tokens of a batch, C those that took the recursion before, M those that take this one, D width.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.nn.packing import Packing
from lmtrain.text.config import RecursiveConfig


@dataclass
class Route:
    """The tokens that take one recursion."""

    index_M: Tensor  # among the batch's tokens, rising
    packing: Packing
    logits: Tensor  # what the router said of each token that it judged
    gate_M: Tensor
    kept_C: Tensor | None = None  # its decisions, for those that came from the recursion before


def _scores(linear: Any, x_CD: Tensor) -> Tensor:
    """Apply `linear` to the RMS-normalised states. Scaling its few outputs is cheaper than scaling its inputs."""
    with torch.autocast(x_CD.device.type, enabled=False):  # 16 bits would tie many tokens
        rms_C1 = torch.linalg.vector_norm(x_CD, dim=-1, keepdim=True).clamp(min=1e-6) / x_CD.size(-1) ** 0.5
        return F.linear(x_CD, linear.weight) / rms_C1 + linear.bias


class ExpertChoice(nn.Module):
    """Each recursion picks its tokens. Top-k sees a whole row, so only training may use it."""

    def __init__(self, config: RecursiveConfig) -> None:
        super().__init__()
        self.config = config
        self.scorers = nn.ModuleList(nn.Linear(config.width, 1) for _ in range(config.recursions))

    def forward(self, x_ND: Tensor, packing: Packing, earlier: list[Route]) -> Route:
        scorer = self.scorers[len(earlier)]
        if not earlier:
            score_N = _scores(scorer, x_ND)[:, 0]
            return Route(torch.arange(len(x_ND), device=x_ND.device), packing, score_N, score_N.sigmoid())
        before = earlier[-1]
        score_C = _scores(scorer, x_ND.index_select(0, before.index_M))[:, 0]
        kept_C = self._top_k(score_C, packing, earlier) if self.training else score_C > 0
        index_M = before.index_M[kept_C]
        return Route(index_M, packing.subset(index_M), score_C, score_C[kept_C].sigmoid(), kept_C)

    def routing_loss(self, packing: Packing, routes: list[Route]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the routing loss, and its terms."""
        if len(routes) == 1:
            return routes[0].logits.new_zeros(()), {"expected_depth": routes[0].logits.new_ones(())}
        scores, kept = (torch.cat([getattr(route, name) for route in routes[1:]]) for name in ("logits", "kept_C"))
        terms = {
            "choice": F.binary_cross_entropy_with_logits(scores, kept.float()),
            "expected_depth": 1 + scores.sigmoid().sum() / packing.tokens,
            "router_agreement": ((scores > 0) == kept).float().mean(),
        }
        return self.config.choice_weight * terms["choice"], terms

    def _top_k(self, score_C: Tensor, packing: Packing, earlier: list[Route]) -> Tensor:
        recursions, candidates = self.config.recursions, earlier[-1].packing
        quota_B = (packing.counts_B * (recursions - len(earlier)) / recursions).ceil()
        order_RL = candidates.to_rows(score_C.detach(), -torch.inf).argsort(dim=1, descending=True, stable=True)
        return candidates.from_rows(order_RL.argsort(1)) < quota_B[candidates.row_N]


class TokenChoice(nn.Module):
    """Each token picks its depth, once, before the first recursion."""

    def __init__(self, config: RecursiveConfig) -> None:
        super().__init__()
        self.config = config
        self.scorer = nn.Linear(config.width, config.recursions)

    def forward(self, x_ND: Tensor, packing: Packing, earlier: list[Route]) -> Route:
        logits = earlier[0].logits if earlier else _scores(self.scorer, x_ND)
        gate_N, choice_N = logits.softmax(-1).max(-1)
        index_M = (choice_N >= len(earlier)).nonzero()[:, 0]
        return Route(index_M, packing.subset(index_M), logits, gate_N[index_M])

    def routing_loss(self, packing: Packing, routes: list[Route]) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the routing loss, and its terms."""
        config, logits = self.config, routes[0].logits
        mean_probability = logits.softmax(-1).mean(0)
        load = logits.argmax(-1).bincount(minlength=config.recursions) / packing.tokens
        terms = {
            "balance": config.recursions * (mean_probability * load).sum(),
            "z": logits.logsumexp(-1).square().mean(),
            "expected_depth": (mean_probability * torch.arange(1, config.recursions + 1, device=logits.device)).sum(),
        }
        return config.balance_weight * terms["balance"] + config.z_weight * terms["z"], terms
