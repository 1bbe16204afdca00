"""A network of your own. With these two base classes it gets the run folder, exact resume, devices and sweeps.

A plain LightningModule and LightningDataModule train too, through the adapters in `plain.py`.
"""

import sys
from pathlib import Path
from typing import Any, Self

from torch import nn

from lmtrain.core.data import RecordedData, TaskData, TensorData
from lmtrain.core.module import MeanLosses, TaskModule
from lmtrain.core.optim import OptimizerFactory
from lmtrain.core.schedules import ScheduleFactory
from lmtrain.core.settings import Values, as_plain, build_section
from lmtrain.custom.trained import TrainedNetwork
from lmtrain.errors import UserError

__all__ = ["Data", "Module"]

Data = TensorData
_RECIPE = ("module", "model", "data", "seed", "monitor", "monitor_mode")


class Module(TaskModule):
    """A LightningModule around the network that `model._target_` builds.

    Write `losses`. Each term that it returns is charted and scored, and the lowest `val/loss` picks the best
    checkpoint. A term called `baseline_loss` is shown beside it, under the name in `baseline`.

    Example:
        >>> class Classifier(custom.Module):
        ...     def losses(self, batch):
        ...         x, label = batch
        ...         return {"loss": F.cross_entropy(self.network(x), label)}
    """

    run_recipe: dict[str, Any] | None = None  # the settings that built it, once a run has set them

    def __init__(
        self, network: nn.Module, optimizer: OptimizerFactory, schedule: ScheduleFactory, seed: int = 0
    ) -> None:
        super().__init__(network, MeanLosses(), optimizer, schedule, seed)

    @classmethod
    def from_settings(cls, values: Values, data: TaskData, parts: Values) -> TaskModule:
        module = super().from_settings(values, data, parts)
        assert isinstance(module, Module)
        module.keep_recipe(values)
        return module

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path, strict: bool, **arguments: Any) -> Self:
        recipe = checkpoint.get("recipe")
        if "network" not in arguments:
            # The file names what builds the network, so that has to be code which the user has put beside this class.
            target = recipe["model"]["_target_"] if recipe else ""
            module, _, name = target.rpartition(".")
            builder = vars(sys.modules[module]).get(name) if module in sys.modules else None
            if getattr(builder, "__module__", "").partition(".")[0] != cls.__module__.partition(".")[0]:
                raise UserError(f"{path} holds a network that no code beside {cls.__name__} builds. Pass network=.")
            arguments["network"] = build_section(checkpoint["recipe"]["model"])
        built = cls(**arguments)
        built.run_recipe, built.data = recipe, RecordedData(checkpoint["data"])
        built.load_state_dict(checkpoint["state_dict"], strict)
        return built

    def keep_recipe(self, values: Values) -> None:
        """Keep the settings that it takes to build the network and its data again, to be stored with the weights."""
        self.run_recipe = as_plain({name: values[name] for name in _RECIPE if name in values})

    def has_steady_shapes(self, data: TaskData) -> bool:
        """Override this to return True if your batches and routes never change shape, so that `auto` compiles."""
        return False

    def trained_model(self) -> TrainedNetwork:
        return TrainedNetwork(self.network, self.data.record(), self.run_recipe)
