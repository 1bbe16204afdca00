"""What Muon and Shampoo share."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch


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
