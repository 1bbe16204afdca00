"""Muon (Jordan et al., 2024): momentum, made orthogonal, for the hidden matrices; AdamW for the rest."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lmtrain.core.hardware import has_fast_bf16
from lmtrain.core.matrix_optimizer import MatrixOptimizer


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
        by_shape, taken = defaultdict(list), 1 if self.found_inf is None else 1 - self.found_inf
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
