"""A trained network of the user's own: what `lmtrain.load` returns for one."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from lightning import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from lmtrain.core.data import TaskData
from lmtrain.core.module import TaskModule, can_test
from lmtrain.core.own_code import configs_in
from lmtrain.core.settings import Values, build_section, import_target, targets_in
from lmtrain.core.stored import WEIGHTS_FILE, TrainedModel, scored_on
from lmtrain.errors import UserError
from lmtrain.tasks import TASKS

# Scoring takes no optimiser step, so it need not import an optimiser that the run's files name.
_NO_TRAINING = {
    "optim": {"_target_": "lmtrain.core.optim.adamw"},
    "schedule": {"_target_": "lmtrain.core.schedules.constant"},
}


class TrainedNetwork(TrainedModel):
    """A network of your own, with its best weights. Call it as you would call the network.

    Attributes:
        network: What `model._target_` built, or your plain LightningModule, in evaluation mode.

    Example:
        >>> model = lmtrain.load("runs/spirals", config_dir="examples/spirals")
        >>> model(torch.tensor([[0.5, 1.0]])).argmax(-1)
    """

    def __init__(
        self, network: nn.Module, data: dict[str, Any], recipe: dict[str, Any] | None, kind: str = "custom"
    ) -> None:
        super().__init__(network, data)
        self.recipe, self.kind = recipe, kind

    @classmethod
    def open(cls, record: dict[str, Any], path: Path, config_dir: Path | None) -> Self:
        """Import only what the user's own YAML names too, so that a model's files can never choose what runs."""
        if config_dir is None:
            raise UserError(
                f"{path} holds a network of your own. Name the folder of its experiment and code: "
                "config_dir= in Python, or --config-dir to a command."
            )
        if not record.get("recipe"):
            raise UserError(
                f"{path} does not say how its network was built. "
                "Name its whole run folder, or build the network and load model.safetensors into it."
            )
        for target in sorted(targets_in(record["recipe"]) - _targets_named_in(config_dir)):
            if not _is_our_data(target):
                raise UserError(
                    f"{path} needs {target}, which no YAML file in {config_dir} names, so it is not imported. "
                    "Name the folder that it was trained with, or add that name to its experiment."
                )
        return super().open(record, path, config_dir)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(build_network(record["recipe"]), record["data"], record["recipe"], record["kind"])

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path) -> Self:
        """Load the network's own weights, and leave out any other state of the module around it."""
        weights = checkpoint["state_dict"]
        if checkpoint["kind"] == "custom" and path.name != WEIGHTS_FILE:  # a checkpoint holds the module around it
            weights = {
                name.removeprefix("network."): weight for name, weight in weights.items() if name.startswith("network.")
            }
        try:
            model = cls.from_record(checkpoint)
            model.network.eval().load_state_dict(weights)
        except (RuntimeError, TypeError) as error:
            raise UserError(f"Your code no longer builds the network in {path}: {error}") from error
        return model

    def network_config(self) -> dict[str, Any]:
        return {"class": type(self.network).__name__}

    def record(self) -> dict[str, Any]:
        return super().record() | {"recipe": self.recipe}

    @property
    def own_code(self) -> None:
        return None  # it is no variant of a built-in network, and its recipe says how it is built

    @property
    def sizes(self) -> dict[str, Any]:
        return {}  # which of a user's settings are sizes is unknown, so a mismatch shows in the weights

    @torch.no_grad()
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Run the network on its device. Inputs that are all on the CPU get their result there."""
        inputs = (*arguments, *options.values())
        arguments, options = move_data_to_device((arguments, options), self.device)
        result = self.network(*arguments, **options)
        return move_data_to_device(result, "cpu") if all(getattr(one, "is_cpu", True) for one in inputs) else result

    def evaluate(self, source: None = None) -> dict[str, Any]:
        """Score the model on the test split of its own data module, or else on the validation split.

        Args:
            source: Must be None, because only your data module knows how to read your data.

        Returns:
            Each metric of your module by its name, and the `split`.

        Example:
            >>> model.evaluate()["loss"]
        """
        if source is not None:
            raise UserError("A network of your own is scored on its own data module. Leave out the file.")
        values, task = {**(self.recipe or {}), **_NO_TRAINING}, TASKS[self.kind]
        build_data = partial(import_target(task.data).from_settings, values)
        data = self.reread_data(build_data, lambda found: found.record()["fingerprint"])
        module = import_target(task.module).from_settings(values, data, {})
        module.data = data
        module.start_from(self)
        lightning_module, callbacks = module.for_trainer()
        where: dict[str, Any] = {
            "accelerator": self.device.type,
            "devices": [self.device.index] if self.device.index else 1,
        }
        trainer = Trainer(**where, callbacks=callbacks, logger=False, enable_progress_bar=False)
        datamodule = data.for_trainer()
        datamodule.trainer = trainer
        datamodule.setup("fit")  # as before the run's own scoring; many data modules make their validation split there
        split = "test" if can_test(lightning_module, data) else "val"
        (trainer.test if split == "test" else trainer.validate)(lightning_module, data.for_trainer(), verbose=False)
        return {name.partition("/")[2]: score for name, score in module.scores.items()} | {"split": split}

    def describe(self, metrics: dict[str, Any]) -> str:
        scores = ", ".join(f"{name} {score:.4g}" for name, score in metrics.items() if name != "split")
        return f"On {scored_on(metrics, 'this data')} the model scores: {scores}."


def build_network(values: Values) -> nn.Module:
    """Build what holds the weights: the network inside a `custom.Module`, or a plain LightningModule itself."""
    module_type = import_target(values["module"])
    if issubclass(module_type, TaskModule):
        return build_section(values["model"])
    model = instantiate(values["model"])
    module = model if isinstance(model, module_type) else module_type(model)
    module.configure_model()  # where a module may make its layers. Lightning requires that a second call does nothing.
    return module


def instantiate(value: Any) -> Any:
    """Build each `_target_` and `_partial_` at any depth, as plain classes that were written for Hydra expect.

    Hydra's own function would also evaluate the `${...}` in a stored model's settings, which can name any function.
    """
    if not isinstance(value, Mapping):
        return [instantiate(item) for item in value] if isinstance(value, list) else value
    arguments = {name: instantiate(item) for name, item in value.items()}
    if "_target_" not in arguments:
        return arguments
    target = import_target(arguments.pop("_target_"))
    return partial(target, **arguments) if arguments.pop("_partial_", False) else target(**arguments)


def _targets_named_in(config_dir: Path) -> set[str]:
    return {target for config in configs_in(config_dir) for target in targets_in(config)}


def _is_our_data(target: str) -> bool:
    """Whether it is a built-in data module, which an experiment chooses with `data=` and so never names."""
    found = import_target(target) if re.fullmatch(r"lmtrain\.\w+\.data\.\w+", target) else None
    return isinstance(found, type) and issubclass(found, TaskData)
