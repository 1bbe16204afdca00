"""A module's `hparams`: its arguments as plain data, and the way back from a checkpoint."""

import inspect
from dataclasses import asdict
from typing import Any

from lightning import LightningModule
from torch import nn

from lmtrain.core import lightning_internals, optim, schedules
from lmtrain.core.settings import ModelConfig, call, is_plain
from lmtrain.errors import UserError

_FACTORIES = {"optimizer": optim, "schedule": schedules}


def added_by_subclass(module: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the plain ones of a module's arguments that only a user's subclass takes."""
    taken = _taken_by_ours(module)
    return {name: value for name, value in arguments.items() if name not in taken and is_plain(value)}


def _taken_by_ours(module: type) -> set[str]:
    ours = next(base for base in module.__mro__ if base.__module__.startswith("lmtrain."))
    return set(inspect.signature(ours).parameters)


def save(
    module: LightningModule, network: nn.Module, optimizer: Any, schedule: Any, seed: int, added: dict[str, Any]
) -> None:
    config = getattr(network, "config", None)
    values = {"config": asdict(config)} if isinstance(config, ModelConfig) else {}  # type: ignore[call-overload]
    values |= {"optimizer": getattr(optimizer, "settings", None), "schedule": getattr(schedule, "settings", None)}
    lightning_internals.set_hyperparameters(module, values | {"seed": seed} | added)


def stored_arguments(module: type, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of the module that a checkpoint gives, but for the config and the vocabularies."""
    stored = checkpoint.get("hyper_parameters", {})
    parameters = inspect.signature(module).parameters
    taken = set(parameters)
    if any(one.kind is one.VAR_KEYWORD for one in parameters.values()):  # a subclass that passes them on to its bases
        taken |= {*_taken_by_ours(module), *(checkpoint.get("own_code") or {}).get("arguments", ())}
    added = {name: value for name, value in added_by_subclass(module, stored).items() if name in taken}
    factories = {name: _factory(name, stored.get(name)) for name in _FACTORIES}
    return added | factories | ({"seed": stored["seed"]} if "seed" in stored and "seed" in taken else {})


def _factory(name: str, settings: dict[str, Any] | None) -> Any:
    """Make one of our own optimisers or schedules again. A file cannot name any other function."""
    settings = dict(settings or {})
    source, _, function = settings.pop("_target_", "").rpartition(".")
    maker = vars(_FACTORIES[name]).get(function)
    if source == _FACTORIES[name].__name__ and getattr(maker, "__module__", None) == source:
        return call(maker, settings)  # type: ignore[arg-type]

    def refuse(*_: Any) -> None:
        raise UserError(f"The checkpoint names no {name} of lmtrain's. To train on, give load_from_checkpoint {name}=.")

    return refuse
