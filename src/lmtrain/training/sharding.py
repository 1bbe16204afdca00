"""`trainer.strategy=fsdp`: each rank holds a slice of the weights, their gradients and the optimiser's state."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from lmtrain.core.lightning_internals import WithoutLauncher


class ShardedStrategy(WithoutLauncher, ModelParallelStrategy):
    """Lightning's strategy for FSDP2, with checkpoints like any other run's: one file, of whole tensors."""

    def __init__(self, ranks: int) -> None:
        super().__init__(data_parallel_size=ranks, tensor_parallel_size=1, save_distributed_checkpoint=False)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        return self._gathered(self.model.state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._gathered(optimizer.state_dict())

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.model is not None
        own = self.model.state_dict()
        self.model.load_state_dict({name: _slice(whole, own[name]) for name, whole in checkpoint["state_dict"].items()})

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,), (stored,) = self.optimizers, checkpoint["optimizer_states"]
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        state = {
            number: {name: _slice(whole, weights[number]) if whole.ndim else whole for name, whole in entries.items()}
            for number, entries in stored["state"].items()
        }
        optimizer.load_state_dict(stored | {"state": state})

    def _gathered(self, state: dict[str, Any]) -> dict[str, Any]:
        """Gather sharded tensors one at a time, into the main memory of rank 0."""

        def gather(part: DTensor) -> Tensor | None:
            whole = part.full_tensor()
            return whole.cpu() if self.is_global_zero else None

        return apply_to_collection(state, DTensor, gather)


def _slice(whole: Tensor, like: Any) -> Tensor:
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
