"""An experiment's settings as plain data: settled, checked, and turned into objects."""

import inspect
import pkgutil
from typing import Any, Literal

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger

from lmtrain.core.errors import UserError, first_line
from lmtrain.core.history import EarlyStopping
from lmtrain.core.module import TaskModule
from lmtrain.core.settings import (
    Count,
    Natural,
    Positive,
    build,
    checked,
    flatten,
    parameters,
    setting_names,
    suggestion,
)
from lmtrain.core.stored import CUSTOM_KIND, TrainedModel
from lmtrain.core.trainer import resolve_hardware, trainer_setting_names
from lmtrain.overrides import groups

Settings = dict[str, Any]

SECTIONS = ("model", "data", "optim", "schedule")  # each names what receives its settings in `_target_`
ADDITIONS = {"callbacks": Callback, "loggers": Logger}
BUDGETS = ("trainer.max_steps", "flops", "epochs", "epoch_limit")
_FOR_OTHER_NAMES = {
    "trainer.max_epochs": "epochs",
    "trainer.val_check_interval": "eval_every",
    "optim.learning_rate": "optim.lr",
}


def _top_level(
    module: str,
    run_dir: str | None,
    init_from: str | None,
    seed: Natural,
    epochs: Positive | None,
    flops: Positive | None,
    epoch_limit: Positive | None,
    eval_every: Count | Literal["epoch"],
    checkpoint_every: Count | Literal["epoch"],
    compile: Literal["auto"] | bool,
) -> None:
    """The names and ranges of the settings outside any section."""


def _for_predictors(tokenizer: str | None, tokenizer_steps: Count | None) -> None:
    """Likewise."""


def settle(settings: Settings, typed: set[str]) -> None:
    """`typed` names the settings that the user gave on the command line."""
    _choose_by_start(settings)
    _check(settings)
    if typed & {"trainer.max_steps", "flops", "epochs"}:  # the experiment's own budget gives way
        for name in {*BUDGETS} - typed:
            (settings["trainer"] if "." in name else settings)[name.removeprefix("trainer.")] = None


def _choose_by_start(settings: Settings) -> None:
    """Settle each setting that is given as `{scratch: ..., fine_tune: ...}`."""
    for section in SECTIONS:
        for name, value in settings[section].items():
            if isinstance(value, dict) and value.keys() == {"scratch", "fine_tune"}:
                settings[section][name] = value["fine_tune" if settings["init_from"] else "scratch"]


def _check(settings: Settings) -> None:
    """Refuse an unknown name or a value out of range, and give every value its argument's type."""
    targets = {name: _resolve(settings[name]["_target_"]) for name in SECTIONS}
    module_type, kind = _resolve(settings["module"]), _kind(settings)
    if not (isinstance(module_type, type) and issubclass(module_type, TaskModule)):
        raise UserError(f"{settings['module']} must extend lmtrain.custom.Module, which is a LightningModule.")
    if kind not in module_type.kinds or not issubclass(targets["data"], module_type.data_type):
        raise UserError("That model= or data= belongs to another experiment. Choose it with experiment= instead.")
    targets |= {"trainer": resolve_hardware, "early_stopping": EarlyStopping}
    known = {name for section, target in targets.items() for name in setting_names(target, f"{section}.")} - {
        "data.seed"
    }
    known |= {*parameters(_top_level), *(f"trainer.{name}" for name in trainer_setting_names())}
    if kind == "kline_predictor":
        known |= {*parameters(_for_predictors)}
    for name in flatten(settings):
        if name not in known and not name.endswith("._target_") and name.partition(".")[0] not in ADDITIONS:
            raise _unknown(name, known)
    settings.update(checked(_for_predictors, checked(_top_level, settings)))
    for section, target in targets.items():
        settings[section] = checked(target, settings[section], f"{section}.")


def _resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import {name}: {error}. Your own code belongs in the --config-dir folder.") from error


def _kind(settings: Settings) -> str:
    return getattr(_resolve(settings["model"]["_target_"]), "kind", CUSTOM_KIND)


def _unknown(name: str, known: set[str]) -> UserError:
    section, _, last = name.rpartition(".")
    if name in _FOR_OTHER_NAMES:
        return UserError(f"There is no setting {name}. Did you mean {_FOR_OTHER_NAMES[name]}?")
    if section == "trainer" and last in parameters(Trainer):
        return UserError(f"{name} cannot be set: the budget, the batch order and the checkpoints rest on it.")
    siblings = sorted(other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section)
    listing = f"\n{section or 'The top level'} takes: {', '.join(siblings)}." if siblings else ""
    return UserError(
        f"There is no setting {name}.{suggestion(name, known if section else {*known, *groups()})}{listing}"
    )


def inherit(settings: Settings, source: TrainedModel, typed: set[str]) -> None:
    inherited, kind = source.inherited_settings(), _kind(settings)
    if source.kind != kind:
        raise UserError(f"init_from holds a {source.kind}, and this is a {kind}. Set experiment={source.kind}.")
    for name, size in inherited["model"].items():
        if f"model.{name}" in typed and settings["model"][name] != size:
            raise UserError(
                f"The model in init_from has {name} {size}. Leave out model.{name}: the sizes come from it."
            )
    for section, values in inherited.items():
        if "_target_" not in values:
            fill(settings, section, values, typed)
        elif section not in typed:  # another choice for the whole group, which keeps only what the user typed
            kept = {name: value for name, value in settings[section].items() if f"{section}.{name}" in typed}
            settings[section] = values | kept
            _check(settings)


def fill(settings: Settings, section: str, values: Settings, typed: set[str]) -> None:
    settings[section] |= {name: value for name, value in values.items() if f"{section}.{name}" not in typed}


def defaults(settings: Settings) -> Settings:
    """By dotted name, what each section takes for a setting that is left out."""
    return {
        f"{section}.{name}": parameter.default
        for section in SECTIONS
        for name, parameter in inspect.signature(_resolve(settings[section]["_target_"])).parameters.items()
    }


def build_additions(settings: Settings, section: str, run_dir: str) -> list[Any]:
    """The user's callbacks or loggers. One that takes a `save_dir` writes into the run folder unless told otherwise."""
    built = []
    for name, config in settings[section].items() if isinstance(settings[section], dict) else [("NAME", None)]:
        kind = _resolve(config["_target_"]) if isinstance(config, dict) and "_target_" in config else None
        if not (isinstance(kind, type) and issubclass(kind, ADDITIONS[section])):
            raise UserError(f"Set {section}.{name}._target_ to the class of a Lightning {section[:-1]}.")
        folder = {"save_dir": run_dir} if "save_dir" in inspect.signature(kind).parameters else {}
        try:
            built.append(instantiate(folder | (config or {}), _convert_="all"))
        except InstantiationException as error:
            raise UserError(f"Cannot build {section}.{name}: {first_line(error.__cause__ or error)}") from error
    return built


def build_section(section: Settings, **extra: Any) -> Any:
    arguments = dict(section)
    return build(pkgutil.resolve_name(arguments.pop("_target_")), arguments | extra)
