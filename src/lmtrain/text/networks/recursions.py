"""Mixture-of-Recursions (Bae et al., 2025): shared layers, which each token passes as often as a router says.

Shapes: B batch, T time, D width, N the real tokens of a batch, M those that take a recursion.
"""

import copy
from typing import Self

import torch
from torch import Tensor, nn

from lmtrain.errors import UserError
from lmtrain.nn.attention import Packed, Packing, Rotation, Scope
from lmtrain.nn.cache import Cached
from lmtrain.text.config import RecursiveConfig, own_class
from lmtrain.text.networks.routers import Candidates, ExpertChoice, Route, Router, TokenChoice
from lmtrain.text.networks.transformer import Caches, Hidden, Transformer, real_part


class MixtureOfRecursions(Transformer):
    """Each shared block is stored once and called again, so no save or load can untie it."""

    config: RecursiveConfig
    limit: int | None = None  # of the recursions. `at_depth` sets these two.
    threshold = 0.5

    def build_layers(self) -> None:
        config = self.config
        self.first = self.new_blocks(config.end_layers)
        self.shared = self.new_blocks(config.shared_layers)
        self.last = self.new_blocks(config.end_layers)
        built_in = ExpertChoice if config.routing == "expert" else TokenChoice
        self.router = (own_class(config.router, Router, "model.router") if config.router else built_in)(config)

    def at_depth(self, recursions: int | None = None, threshold: float | None = None) -> Self:
        """Return a network on the same weights, with a limit on the recursions or another threshold for going on."""
        if recursions is not None and not 1 <= recursions <= self.config.recursions:
            raise UserError(f"The model has {self.config.recursions} recursions. Ask for 1 to that, not {recursions}.")
        if threshold is not None and not self.router.takes_threshold:
            raise UserError("This model's router chooses a depth without a threshold. Limit its recursions instead.")
        network = copy.copy(self)
        network.limit = recursions or self.limit
        network.threshold = self.threshold if threshold is None else threshold
        return network

    @property
    def is_dialled(self) -> bool:
        """Whether `at_depth` has made it run otherwise than its stored form would."""
        return self.limit not in (None, self.config.recursions) or self.threshold != type(self).threshold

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
        tokens_N = real_part(tokens_BT, lengths_B)
        x_ND = _run(self.first, self.embed(tokens_N), rotation, scope)

        # A cycle repeats all the shared blocks together. A sequence repeats each in turn, along the first one's routes.
        groups = [list(self.shared)] if config.is_cyclic else [[block] for block in self.shared]
        routes: list[Route] = []
        scopes = [scope]
        for blocks in groups:
            for recursion in range(self.limit or config.recursions):
                if recursion == len(routes):
                    routes.append(self.router(Candidates(x_ND, tokens_N, packing, routes, self.threshold)))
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
