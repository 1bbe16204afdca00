"""KL-Shampoo (Lin et al., 2025): each matrix's momentum, whitened by the covariances of its rows and its columns.

Muon whitens one momentum by itself. These covariances average many gradients, which pays when a batch is small.
Everything is kept in their eigenbases, so a covariance's diagonal is its eigenvalues.

Shapes: N blocks of one shape, R rows, C columns, S either side.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lmtrain.core.matrix_optimizer import MatrixOptimizer

_MEMORY = 0.95  # of the covariances
_LOOK_AHEAD = 0.15  # the newest gradient's share of the direction, as in Nesterov's momentum
_DAMPING = 1e-4  # of the mean eigenvalue
_UNRESOLVED = 1e-2  # likewise. Directions under it take several turns to part.
_REFRESH_EVERY = 10  # steps between turns of the bases


class Shampoo(MatrixOptimizer):
    """A block's update has the norm that Muon's has."""

    momentum_key = "shampoo_momentum"

    def update_matrices(self, group: dict[str, Any], momentum: float) -> None:
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            rows, columns = matrix.shape
            # Queries, keys and values share a matrix, as do a gate and its value. Square blocks keep them apart.
            by_shape[rows if rows % columns else columns, columns].append(matrix)
        for shape, matrices in by_shape.items():
            if all(matrix.grad is None for matrix in matrices):
                continue
            gradients = [torch.zeros_like(matrix) if matrix.grad is None else matrix.grad for matrix in matrices]
            # The first matrix holds the state of all, so that a step is a few batched calls.
            state = self.state[matrices[0]]
            updates = _whitened(torch.cat(gradients).view(-1, *shape), state, momentum).flatten(0, 1)
            for matrix, update in zip(matrices, updates.split([*map(len, matrices)]), strict=True):
                if matrix.grad is not None:
                    matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])
                    matrix.grad = None


def _whitened(gradient_NRC: Tensor, state: dict[str, Tensor], momentum: float) -> Tensor:
    """Add the gradients to the state, and return the update."""
    if not state:
        state.update(step=torch.zeros(()), momentum=torch.zeros_like(gradient_NRC))
        for side, size in zip(("rows", "columns"), gradient_NRC.shape[1:], strict=True):
            state[f"{side}_basis"] = torch.eye(size).to(gradient_NRC).repeat(len(gradient_NRC), 1, 1)
            state[side] = torch.zeros_like(state[f"{side}_basis"])
    step, rows_NRR, columns_NCC = int(state["step"].add_(1)), state["rows"], state["columns"]
    gradient_NRC = state["rows_basis"].mT @ gradient_NRC @ state["columns_basis"]

    # Each side's covariance is taken with the other side whitened, which is what sets this apart from plain Shampoo.
    halves = gradient_NRC * _inverse_roots(columns_NCC), gradient_NRC.mT * _inverse_roots(rows_NRR)
    share = max(1 - _MEMORY, 1 / step)
    for covariance, half in zip((rows_NRR, columns_NCC), halves, strict=True):
        covariance.baddbmm_(half, half.mT, beta=1 - share, alpha=share)

    update_NRC = state["momentum"].lerp_(gradient_NRC, max(1 - momentum, 1 / step)).lerp(gradient_NRC, _LOOK_AHEAD)
    update_NRC *= _inverse_roots(rows_NRR).mT * _inverse_roots(columns_NCC)
    update_NRC *= update_NRC.size(1) ** 0.5 / update_NRC.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    update_NRC = state["rows_basis"] @ update_NRC @ state["columns_basis"].mT
    if step % _REFRESH_EVERY == 0 or step in (1, 2, 4):
        state["momentum"] = _turn_basis(state, "rows").mT @ state["momentum"] @ _turn_basis(state, "columns")
    return update_NRC


def _inverse_roots(covariance_NSS: Tensor) -> Tensor:
    """Return (N, 1, S): each eigenvalue, over their mean, to the power of -1/2."""
    values_N1S = covariance_NSS.diagonal(dim1=1, dim2=2)[:, None].clamp(min=1e-30)
    return (values_N1S / values_N1S.mean(2, keepdim=True) + _DAMPING).rsqrt_()


def _turn_basis(state: dict[str, Tensor], side: str) -> Tensor:
    """Take a step of orthogonal iteration towards the covariance's eigenvectors, and return the turn (N, S, S)."""
    covariance_NSS = state[side]
    values_N1S = covariance_NSS.diagonal(dim1=1, dim2=2)[:, None]
    scaled_NSS = covariance_NSS / values_N1S.mean(2, keepdim=True).clamp(min=1e-30)
    # Where there has been next to no gradient, the basis stays as it is, or rounding errors would choose it.
    diagonal_NS = scaled_NSS.diagonal(dim1=1, dim2=2)
    largest_first = diagonal_NS.clamp(min=_UNRESOLVED).argsort(dim=1, descending=True, stable=True)[:, None]
    diagonal_NS.add_(_UNRESOLVED)
    turn_NSS = torch.linalg.qr(scaled_NSS.take_along_dim(largest_first, 2)).Q.contiguous()
    state[side], state[f"{side}_basis"] = turn_NSS.mT @ covariance_NSS @ turn_NSS, state[f"{side}_basis"] @ turn_NSS
    return turn_NSS
