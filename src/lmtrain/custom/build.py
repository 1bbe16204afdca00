"""Building a user's own data module and LightningModule, each inside an adapter if it is a plain one."""

from lightning import seed_everything
from torch import nn

from lmtrain.config.trainer import on_this_machine
from lmtrain.core import build as generic
from lmtrain.core.build import Values, as_plain, build_section, import_target
from lmtrain.core.data import TaskData
from lmtrain.core.module import TaskModule
from lmtrain.core.settings import build, parameters
from lmtrain.custom.plain import Options, PlainData, PlainModule, instantiate
from lmtrain.training.cluster import count_ranks

_RECIPE = ("module", "model", "data", "seed", *parameters(Options))  # the settings that it takes to build them again


def build_data(values: Values) -> TaskData:
    if issubclass(import_target(values["data"]["_target_"]), TaskData):
        return generic.build_data(values)
    return PlainData(values["data"], values["seed"], _count_ranks(values))


def _count_ranks(values: Values) -> int:
    trainer = values.get("trainer")  # a stored recipe has none, and is scored on one device
    return count_ranks(on_this_machine(trainer)) if trainer else 1


def build_module(values: Values, data: TaskData, parts: Values) -> TaskModule:
    if issubclass(import_target(values["module"]), TaskModule):
        module = generic.build_module(values, data, parts)
    else:
        seed_everything(values["seed"], verbose=False)
        module = PlainModule(build_network(values), build(Options, values), values["seed"])
    module.run_recipe = as_plain({name: values[name] for name in _RECIPE if name in values})
    return module


def build_network(values: Values) -> nn.Module:
    """Build what holds the weights: the network inside a `custom.Module`, or a plain LightningModule itself."""
    module_type = import_target(values["module"])
    if issubclass(module_type, TaskModule):
        return build_section(values["model"])
    model = instantiate(values["model"])
    module = model if isinstance(model, module_type) else module_type(model)
    module.configure_model()  # where a module may make its layers. Lightning requires that a second call does nothing.
    return module
