"""Building a run's data module, LightningModule, callbacks, loggers and Trainer from its settings."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lmtrain.config.settings import BaseModels, Section, Settings
from lmtrain.config.trainer import FIXED, OFF_UNLESS_ADDED, count_ranks
from lmtrain.core import lightning_internals
from lmtrain.core.data import TaskData
from lmtrain.core.module import TaskModule
from lmtrain.core.settings import as_plain, build, build_section, import_target
from lmtrain.errors import UserError, as_user_error, first_line
from lmtrain.training.checkpoints import AtomicCheckpointIO
from lmtrain.training.cluster import ReplicatedStrategy, cluster_environment
from lmtrain.training.failures import is_out_of_memory

_ADDITIONS = {"callbacks": Callback, "loggers": Logger}


def prepare_data(settings: Settings, models: BaseModels) -> TaskData:
    """Build the data module, and have it read and check its data."""
    sections = ("optim", "schedule", "model") if settings.task.config else ("optim", "schedule")
    for section in sections:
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
        module.check_code_of(models.source.own_code, "The model in init_from")
        module.start_from(models.source)
    return module


def build_additions(settings: Section, section: str, run_dir: Path) -> list[Any]:
    """Build the user's callbacks or loggers.

    The run folder is the default of a `save_dir`, and stands in for a `name` or `run_name` that is null.
    """
    configs = settings[section]  # by name. Validation has made sure that it is a mapping.
    built = []
    for name, config in configs.items():
        kind = import_target(config["_target_"]) if isinstance(config, Mapping) and "_target_" in config else None
        if not (isinstance(kind, type) and issubclass(kind, _ADDITIONS[section])):
            raise UserError(f"Set {section}.{name}._target_ to the class of a Lightning {section.removesuffix('s')}.")
        folder = {"save_dir": str(run_dir)} if "save_dir" in inspect.signature(kind).parameters else {}
        names = {key: str(run_dir) for key in ("name", "run_name") if key in config and config[key] is None}
        try:
            built.append(instantiate(folder | as_plain(config) | names, _convert_="all"))
        except InstantiationException as error:
            raise UserError(f"Cannot build {section}.{name}: {first_line(error.__cause__ or error)}") from error
    return built


def build_trainer(settings: Section, data: TaskData, callbacks: list[Callback], loggers: list[Logger]) -> Trainer:
    """Build the Trainer from the resolved `trainer` settings."""
    switches: dict[str, Any] = {
        flag: any(isinstance(one, kind) for one in callbacks) for flag, kind in OFF_UNLESS_ADDED.items()
    }
    refusals = (MisconfigurationException, TypeError, ValueError)
    with as_user_error("Lightning refuses the trainer settings", "Change them.", *refusals):
        trainer = Trainer(
            **FIXED | settings.to_dict() | switches | _distribution(settings),
            use_distributed_sampler=not data.is_one_epoch,  # our own batch order deals out to the ranks by itself
            callbacks=callbacks,
            logger=loggers,
            plugins=[AtomicCheckpointIO(), cluster_environment(settings)],
        )
    lightning_internals.keep_signal_handlers(trainer)
    return trainer


def _distribution(settings: Section) -> dict[str, Any]:
    if count_ranks(settings) == 1:
        return {"strategy": "auto"}
    if settings["strategy"] != "fsdp":
        return {"strategy": ReplicatedStrategy()}
    from lmtrain.training.sharding import ShardedStrategy  # slow to import

    # FSDP cannot gather its weights in inference mode.
    return {"strategy": ShardedStrategy(count_ranks(settings)), "inference_mode": False}
