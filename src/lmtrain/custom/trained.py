"""A trained network of the user's own: what `lmtrain.load` returns for one."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from lightning import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from lmtrain.core.build import import_target
from lmtrain.core.data import TaskData
from lmtrain.core.module import can_test
from lmtrain.core.stored import RECORD_FILE, RUN_FILE, WEIGHTS_FILE, TrainedModel, scored_on
from lmtrain.errors import UserError, as_user_error
from lmtrain.files.writing import read_yaml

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
        recipe, allowed = record.get("recipe") or _recipe_of_run(path), _targets_named_in(config_dir)
        for target in (str(recipe.get("module")), *_targets_in(recipe)):
            if target not in allowed and not _is_our_data(target):
                raise UserError(
                    f"{path} needs {target}, which no YAML file in {config_dir} names, so it is not imported. "
                    "Name the folder that it was trained with, or add that name to its experiment."
                )
        return super().open(record | {"recipe": recipe}, path, config_dir)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        from lmtrain.custom.build import build_network  # which imports this file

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

    def inherited_settings(self) -> dict[str, dict[str, Any]]:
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
        from lmtrain.custom.build import build_data, build_module  # which imports this file

        if source is not None:
            raise UserError("A network of your own is scored on its own data module. Leave out the file.")
        values = {**(self.recipe or {}), **_NO_TRAINING}
        data = self.reread_data(lambda: build_data(values), lambda found: found.record()["fingerprint"])
        module = build_module(values, data, {})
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


def _recipe_of_run(path: Path) -> dict[str, Any]:
    """Read the recipe from the run's `config.yaml`, because the first release stored none with the weights."""
    config = path.absolute().parents[1 if path.is_file() else 0] / "config.yaml"
    remedy = "Name its whole run folder, or build the network and load model.safetensors into it."
    with as_user_error(f"{path} does not say how its network was built", remedy):
        settings = read_yaml(config)
        return {name: settings[name] for name in ("module", "model", "data", "seed")}


def _targets_named_in(config_dir: Path) -> set[str]:
    targets: set[str] = set()
    for file in (file for group in ("experiment", "model", "data") for file in config_dir.glob(f"{group}/*.yaml")):
        belongs_to_a_model = any((file.parent / name).exists() for name in (RUN_FILE, RECORD_FILE))
        if not belongs_to_a_model:
            content = read_yaml(file)
            targets |= {*_targets_in(content), *([str(content["module"])] if "module" in (content or {}) else [])}
    return targets


def _is_our_data(target: str) -> bool:
    """Whether it is a built-in data module, which an experiment chooses with `data=` and so never names."""
    found = import_target(target) if re.fullmatch(r"lmtrain\.\w+\.data\.\w+", target) else None
    return isinstance(found, type) and issubclass(found, TaskData)


def _targets_in(value: Any) -> Iterator[str]:
    """Yield each `_target_` that the value holds, at any depth."""
    if isinstance(value, Mapping):
        yield from [str(value["_target_"])] if "_target_" in value else []
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _targets_in(item)
