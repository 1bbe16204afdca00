"""Building a user's own data module and LightningModule, each inside an adapter if it is a plain one."""

from collections.abc import Mapping
from typing import Any

from lightning import seed_everything
from torch import nn

from lmtrain.core import build as generic
from lmtrain.core.build import Values, build_section, import_target
from lmtrain.core.data import TaskData
from lmtrain.core.module import TaskModule
from lmtrain.core.settings import build, parameters
from lmtrain.custom.plain import Options, PlainData, PlainModule
from lmtrain.errors import UserError

_RECIPE = ("module", "model", "data", "seed", *parameters(Options))  # the settings that it takes to build them again


def build_data(values: Values) -> TaskData:
    if issubclass(import_target(values["data"]["_target_"]), TaskData):
        return generic.build_data(values)
    return PlainData(values["data"], values["seed"])


def build_module(values: Values, data: TaskData, parts: Values) -> TaskModule:
    if issubclass(import_target(values["module"]), TaskModule):
        module = generic.build_module(values, data, parts)
    else:
        seed_everything(values["seed"], verbose=False)
        module = PlainModule(build_network(values), build(Options, values), values["seed"])
    module.recipe = _plain({name: values[name] for name in _RECIPE if name in values})
    return module


def build_network(values: Values) -> nn.Module:
    """Build what holds the weights: the network inside a `custom.Module`, or a plain LightningModule itself."""
    module_type, model = import_target(values["module"]), build_section(values["model"])
    if not isinstance(model, nn.Module):
        raise UserError(f"model._target_={values['model']['_target_']} must give a torch.nn.Module.")
    return model if issubclass(module_type, TaskModule) or isinstance(model, module_type) else module_type(model)


def _plain(value: Any) -> Any:
    return {name: _plain(item) for name, item in value.items()} if isinstance(value, Mapping) else value
