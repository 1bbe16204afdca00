"""Building a run's data module, LightningModule, callbacks and loggers from its settings."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning import Callback
from lightning.pytorch.loggers import Logger

from lmtrain.config.settings import BaseModels, Settings
from lmtrain.core.data import TaskData
from lmtrain.core.module import TaskModule
from lmtrain.core.settings import as_plain, build, build_section, import_target
from lmtrain.errors import UserError, first_line
from lmtrain.training.memory import is_out_of_memory

_ADDITIONS = {"callbacks": Callback, "loggers": Logger}


def prepare_data(settings: Settings, models: BaseModels) -> TaskData:
    """Build the data module, and have it read and check its data."""
    for section in ("optim", "schedule", "model") if settings.task.config else ("optim", "schedule"):
        build_section(settings[section])  # to refuse them before the data takes its time
    data = import_target(settings.task.data).from_settings(settings.values)
    for model in (models.source, *models.parts.values()):
        if model:
            data.reuse_preprocessing(model)
    data.record()  # some data modules read their files only when they are first asked
    return data


def build_module(settings: Settings, models: BaseModels, data: TaskData) -> TaskModule:
    """Build the module on the trained parts, with the weights of `init_from` if there is one."""
    try:
        module = import_target(settings.task.module).from_settings(settings.values, data, models.parts)
    except Exception as error:
        if is_out_of_memory(error):
            raise UserError("The model alone does not fit in memory. Lower model.width or model.layers.") from error
        raise
    module.data = data  # a FLOP count takes the losses before any Trainer has set the module up
    if settings.task.options:
        module.apply_options(build(import_target(settings.task.options), settings.values))
    if models.source:
        module.start_from(models.source)
    return module


def build_additions(settings: Settings, section: str, run_dir: Path) -> list[Any]:
    """Build the user's callbacks or loggers. One that takes a `save_dir` writes into the run folder by default."""
    built, configs = [], settings[section]
    for name, config in configs.items() if isinstance(configs, Mapping) else [("NAME", None)]:
        kind = import_target(config["_target_"]) if isinstance(config, Mapping) and "_target_" in config else None
        if not (isinstance(kind, type) and issubclass(kind, _ADDITIONS[section])):
            raise UserError(f"Set {section}.{name}._target_ to the class of a Lightning {section[:-1]}.")
        folder = {"save_dir": str(run_dir)} if "save_dir" in inspect.signature(kind).parameters else {}
        try:
            built.append(instantiate(folder | as_plain(config), _convert_="all"))
        except InstantiationException as error:
            raise UserError(f"Cannot build {section}.{name}: {first_line(error.__cause__ or error)}") from error
    return built
