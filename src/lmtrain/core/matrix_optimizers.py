"""Two optimisers for a network's hidden matrices. Each leaves the other weights to AdamW.

Muon (Jordan et al., 2024) makes a matrix's momentum orthogonal. KL-Shampoo (Lin et al., 2025) whitens it by the
covariances of its rows and its columns. Those average many gradients, which pays when a batch is small. Shampoo keeps
everything in their eigenbases, so a covariance's diagonal is its eigenvalues.

Shapes: N blocks of one shape, R rows, C columns, S either side.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from lmtrain.core.hardware import has_fast_bf16


class MatrixOptimizer(torch.optim.AdamW):
    """AdamW, except for the groups of matrices. Being one optimiser, it keeps Lightning's loop automatic."""

    momentum_key: ClassVar[str]  # a group that has this setting is one of matrices

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if self.momentum_key in group:
                    self.update_matrices(group, group[self.momentum_key])
        super().step()
        return loss

    def update_matrices(self, group: dict[str, Any], momentum: float) -> None:
        """Update the group's matrices, and clear their gradients so that AdamW skips them."""
        raise NotImplementedError


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix in a batch towards 1, by a quintic Newton-Schulz iteration."""
    tall = matrices.size(-2) > matrices.size(-1)
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    if has_fast_bf16(x.device.type):  # torch.optim.Muon takes bf16 even where it is emulated
        x = x.bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).type_as(matrices)


def _orthogonalise_sharded(matrix: Any) -> Tensor:
    """Gather a sharded matrix, orthogonalise the whole, and keep this rank's slice."""
    from torch.distributed.tensor import distribute_tensor  # slow to import

    (whole,) = orthogonalise(matrix.full_tensor()[None])
    return distribute_tensor(whole, matrix.device_mesh, matrix.placements, src_data_rank=None)


class Muon(MatrixOptimizer):
    momentum_key = "muon_momentum"
    found_inf: Tensor | None = None  # 1 to skip a step, as torch's fused optimisers read it without a wait

    def update_matrices(self, group: dict[str, Any], momentum: float) -> None:
        taken = 1 if self.found_inf is None else 1 - self.found_inf  # 0 for a step that is skipped
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            if matrix.grad is not None:
                by_shape[matrix.shape].append(matrix)
        for (rows, columns), matrices in by_shape.items():
            directions = [self._take_gradient(matrix, momentum) for matrix in matrices]
            sharded = hasattr(directions[0], "full_tensor")
            updates = map(_orthogonalise_sharded, directions) if sharded else orthogonalise(torch.stack(directions))
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"] * taken)
                update = update if self.found_inf is None else update * taken
                matrix.sub_(update, alpha=group["lr"] * max(1, rows / columns) ** 0.5)

    def _take_gradient(self, matrix: Tensor, momentum: float) -> Tensor:
        """Return the Nesterov direction, and clear the gradient."""
        gradient, matrix.grad = matrix.grad, None
        assert gradient is not None
        state = self.state[matrix]
        if not state:
            state.update(momentum=torch.zeros_like(matrix), step=torch.zeros(()))  # AdamW's loader wants a step
        if self.found_inf is not None:
            gradient = gradient.where(self.found_inf == 0, state["momentum"])
        return gradient.lerp(state["momentum"].lerp_(gradient, 1 - momentum), momentum)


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
            for matrix, update in zip(matrices, updates.split([len(matrix) for matrix in matrices]), strict=True):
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
    sorted_NSS = scaled_NSS.take_along_dim(largest_first, 2)
    if sorted_NSS.is_mps:  # which has no QR in torch 2.11
        sorted_NSS = sorted_NSS.cpu()
    turn_NSS = torch.linalg.qr(sorted_NSS).Q.contiguous().to(covariance_NSS.device)
    state[side], state[f"{side}_basis"] = turn_NSS.mT @ covariance_NSS @ turn_NSS, state[f"{side}_basis"] @ turn_NSS
    return turn_NSS
