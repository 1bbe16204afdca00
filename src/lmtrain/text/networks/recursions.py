"""Mixture-of-Recursions (Bae et al., 2025): shared layers, which each token passes as often as a router says.

The two routers come first, and then the network that follows their routes.

Shapes: B batch, T time, D width, N the real tokens of a batch, M those that take a recursion, C those that took the
one before.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.nn.attention import Packed, Packing, Rotation, Scope
from lmtrain.nn.cache import Cached
from lmtrain.text.config import RecursiveConfig
from lmtrain.text.networks.transformer import Caches, Hidden, Transformer, real_part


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
        scores = torch.cat([route.logits for route in routes[1:]])
        kept = torch.cat([route.kept_C for route in routes if route.kept_C is not None])
        terms = {
            "choice": F.binary_cross_entropy_with_logits(scores, kept.float()),
            "expected_depth": 1 + scores.sigmoid().sum() / packing.tokens,
            "router_agreement": ((scores > 0) == kept).float().mean(),
        }
        return self.config.choice_weight * terms["choice"], terms

    def _top_k(self, score_C: Tensor, packing: Packing, earlier: list[Route]) -> Tensor:
        """Return whether each candidate is among the best of its row. Each recursion keeps a smaller share."""
        recursions = self.config.recursions
        candidates = earlier[-1].packing
        quota_B = (packing.counts_B * (recursions - len(earlier)) / recursions).ceil()
        order = candidates.to_rows(score_C.detach(), -torch.inf).argsort(dim=1, descending=True, stable=True)
        rank_C = candidates.from_rows(order.argsort(1))
        return rank_C < quota_B[candidates.row_N]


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


class MixtureOfRecursions(Transformer):
    """Each shared block is stored once and called again, so no save or load can untie it."""

    config: RecursiveConfig

    def build_layers(self) -> None:
        config = self.config
        self.first = self.new_blocks(config.end_layers)
        self.shared = self.new_blocks(config.shared_layers)
        self.last = self.new_blocks(config.end_layers)
        self.router = ExpertChoice(config) if config.routing == "expert" else TokenChoice(config)

    def unshared_layers(self) -> list[nn.Module]:
        return [*self.first, *self.last]

    def hidden(self, tokens_BT: Tensor, lengths_B: Tensor, caches: Caches | None = None) -> Hidden:
        config = self.config
        packing = Packing(lengths_B)
        decoding = caches is not None
        if caches is None and config.cache == "shared":  # the first recursion's keys must be kept for the others
            caches = self.new_caches(*tokens_BT.shape)
        scope, position_N = self.scope_and_positions(packing, caches)
        rotation = self.rotation(position_N)
        x_ND = _run(self.first, self.embed(real_part(tokens_BT, lengths_B)), rotation, scope)

        # A cycle repeats all the shared blocks together. A sequence repeats each in turn, along the first one's routes.
        groups = [list(self.shared)] if config.is_cyclic else [[block] for block in self.shared]
        routes: list[Route] = []
        scopes = [scope]
        for blocks in groups:
            for recursion in range(config.recursions):
                if recursion == len(routes):
                    routes.append(self.router(x_ND, packing, routes))
                route = routes[recursion]
                if not route.packing.tokens:
                    break
                if recursion == len(scopes):
                    scopes.append(self._scope(route, recursion, position_N, caches))
                x_ND = self._recur(blocks, x_ND, rotation, route, scopes[recursion])

        depth_N = torch.cat([route.index_M for route in routes]).bincount()
        if decoding:
            return Hidden(_run(self.last, x_ND, rotation, scope), depth_N=depth_N)
        penalty, terms = self.router.routing_loss(packing, routes)
        penalty = penalty + config.compute_penalty * terms["expected_depth"]
        return Hidden(_run(self.last, x_ND, rotation, scope), penalty, terms, depth_N)

    def _scope(self, route: Route, recursion: int, position_N: Tensor, caches: Caches | None) -> Scope:
        if caches is None:
            return Packed(route.packing)
        if self.config.cache == "shared":
            return Cached(caches[0], route.packing, position_N[route.index_M], borrows_keys=True)
        return caches[recursion].extend(route.packing)

    def _recur(self, blocks: list[nn.Module], x_ND: Tensor, rotation: Rotation, route: Route, scope: Scope) -> Tensor:
        """Gather the route's tokens, and add to each a gated share of what the blocks would add."""
        gate_M1 = self.config.gate_scale * route.gate_M[:, None]
        if len(gate_M1) == len(x_ND):
            return x_ND.lerp(_run(blocks, x_ND, rotation, scope), gate_M1)
        x_MD, cos, sin = (part.index_select(0, route.index_M) for part in (x_ND, *rotation))
        return x_ND.index_add(0, route.index_M, gate_M1 * (_run(blocks, x_MD, (cos, sin), scope) - x_MD))


def _run(blocks: nn.ModuleList | list[nn.Module], x: Tensor, rotation: Rotation, scope: Scope) -> Tensor:
    for block in blocks:
        x = block(x, rotation, scope)
    return x
