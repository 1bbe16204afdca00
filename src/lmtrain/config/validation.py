"""Checking an experiment's settings against the signatures that receive them, before anything else happens."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, make_dataclass
from typing import Any, Literal

from lightning import LightningDataModule, LightningModule, Trainer

from lmtrain.config.overrides import groups
from lmtrain.config.settings import SECTIONS, MissingSetting, Origin, Request, Section, Values
from lmtrain.config.trainer import EarlyStopping, resolve_hardware, trainer_setting_names
from lmtrain.core.data import TaskData
from lmtrain.core.module import TaskModule
from lmtrain.core.settings import (
    Count,
    Natural,
    Positive,
    checked,
    flatten,
    import_target,
    is_plain,
    parameters,
    setting_names,
)
from lmtrain.errors import UserError, suggestion
from lmtrain.tasks import TASKS, Stage, Task

ADDITIONS = ("callbacks", "loggers")  # Lightning's own, under any names, checked when they are built
_OTHER_PACKAGE = (
    "pytorch_lightning.core.module.LightningModule",
    "pytorch_lightning.core.datamodule.LightningDataModule",
)
_FOR_OTHER_NAMES = {
    "trainer.max_epochs": "epochs",
    "trainer.val_check_interval": "eval_every",
    "optim.learning_rate": "optim.lr",
    "trainer.limit_train_batches": "trainer.max_steps",
    "trainer.limit_val_batches": "data.val_limit",
    "trainer.limit_test_batches": "score_limit",
    "trainer.fast_dev_run": "debug=smoke",
    "trainer.default_root_dir": "run_dir",
    "trainer.enable_model_summary": "callbacks=model_summary",
    "trainer.callbacks": "callbacks=NAME",
    "trainer.logger": "loggers=NAME",
}
_RESUMING = (
    "To resume a run, give its command again, or name its folder in run_dir. To start from weights, set init_from."
)
_DONE_OTHERWISE = {
    "ckpt_path": _RESUMING,
    "trainer.resume_from_checkpoint": _RESUMING,
    "trainer.overfit_batches": "To overfit, train on a small file and watch train/loss, or give overfit_batches to a "
    "Trainer of your own, as docs/extending.md shows.",
}


@dataclass(frozen=True)
class TopLevel:
    """The names and ranges of the settings outside any section. `conf/config.yaml` has their defaults."""

    module: str
    run_dir: str | None
    init_from: str | None
    seed: Natural
    tags: list[str]
    minutes: Positive | None
    epochs: Positive | None
    flops: Positive | None
    epoch_limit: Positive | None
    eval_every: Count | Literal["epoch"]
    checkpoint_every: Count | Literal["epoch"]
    score_limit: Count | Literal["auto"] | None
    compile: Literal["auto"] | bool
    dry_run: bool


def find_task(values: Mapping[str, Any]) -> Task:
    """Return the entry of the table of tasks whose module, config and data the experiment's own extend."""
    values = _with_module(Section(values))
    module, config = import_target(values["module"]), import_target(values["model._target_"])
    module_base = _nearest_base(module, {task.module for task in TASKS.values()}) or TASKS["lightning_module"].module
    config_base = _nearest_base(config, {task.config for task in TASKS.values()})
    data = import_target(values["data._target_"])
    if any(_nearest_base(one, _OTHER_PACKAGE) for one in (module, data)):
        raise UserError(
            "Your classes extend those of pytorch_lightning, which Lightning cannot mix with those of lightning. "
            "Write `import lightning.pytorch as pl` in place of `import pytorch_lightning as pl`."
        )
    if not _extends(module, LightningModule):
        raise UserError(
            f"The module {values['module']} must be a LightningModule, such as a subclass of lmtrain.custom.Module."
        )
    if not _extends(data, LightningDataModule):
        raise UserError(f"{values['data._target_']} must be a LightningDataModule, such as lmtrain.custom.Data.")
    for task in TASKS.values():
        if (task.module, task.config) == (module_base, config_base) and import_target(task.data).accepts(data):
            return task
    raise UserError("That model= or data= belongs to another experiment. Choose it with experiment= instead.")


def validate_settings(request: Request) -> Section:
    """Refuse an unknown name or a value out of range, and return the values in the types of their arguments."""
    task = find_task(request.values)
    for name in ("optim", "schedule", "trainer", "early_stopping", *ADDITIONS):
        if not isinstance(request.values[name], Mapping):
            raise UserError(f"{name} is a section, and not one value. Set what is in it, as in {name}.NAME=VALUE.")
    values = _choose_scratch_or_fine_tune(_with_module(request.values))
    targets = {name: import_target(values[f"{name}._target_"]) for name in SECTIONS}
    targets |= {"trainer": resolve_hardware, "early_stopping": EarlyStopping}
    top_level = [TopLevel, *map(_settings_of, task.stages)]
    if task.options:
        top_level.append(import_target(task.options))
    known = {name for target in top_level for name in setting_names(target)}
    known |= {name for section, target in targets.items() for name in setting_names(target, f"{section}.")}
    known |= {f"trainer.{name}" for name in trainer_setting_names()}
    if issubclass(targets["data"], TaskData):
        known.discard("data.seed")  # it gets the run's

    plain = values.to_dict()
    for name in flatten(values):
        section = name.partition(".")[0]
        if _is_known(name, known) or section in ADDITIONS or _takes_any_name(section, targets):
            continue
        if request.origin(name) is not Origin.PRESET or section not in SECTIONS:
            raise _unknown(name, known)
        del plain[section][name.partition(".")[2]]  # `debug=smoke` shrinks only what the network has
    _refuse_missing(plain, TopLevel, "")
    for target in top_level:
        plain = _converted(target, plain, "")
    plain_classes = _plain_lightning_sections(values)
    for section, target in targets.items():
        _refuse_missing(plain[section] | ({"seed": 0} if section == "data" else {}), target, f"{section}.")
        if section not in plain_classes:
            plain[section] = _converted(target, plain[section], f"{section}.")
    return Section(plain)


def _plain_lightning_sections(values: Section) -> set[str]:
    """Return the sections that go to classes written for Hydra, which expect their settings unconverted."""
    ours = {"model": (values["module"], TaskModule), "data": (values["data._target_"], TaskData)}
    return {section for section, (name, base) in ours.items() if not _extends(import_target(name), base)}


def _with_module(values: Section) -> Section:
    """Let a plain LightningModule, which is both the module and the model, be named in either place."""
    module, model = values.get("module"), values.get("model") or Section({})
    if not (module or "_target_" in model) or "_target_" not in (values.get("data") or {}):
        raise UserError("The experiment needs a module or a model._target_, and a data._target_. Add what is missing.")
    model = model.updated({"_target_": model.get("_target_", module)})
    return values.updated({"module": module or model["_target_"], "model": model})


def _nearest_base(target: Any, names: Collection[str | None]) -> str | None:
    bases = (f"{base.__module__}.{base.__name__}" for base in getattr(target, "__mro__", ()))
    return next((base for base in bases if base in names), None)


def _extends(target: Any, base: type) -> bool:
    return isinstance(target, type) and issubclass(target, base)


def _settings_of(stage: Stage) -> type:
    return make_dataclass("StageSettings", [(stage.name, str | None), (stage.steps_setting, Count | None)])


def _choose_scratch_or_fine_tune(values: Section) -> Section:
    """Pick one side of each setting that is given as `{scratch: ..., fine_tune: ...}`."""
    side = "fine_tune" if values.get("init_from") else "scratch"
    settings = dict(values)  # one of these may refer to such a setting, as in `eval_every=${trainer.max_steps}`
    for section in (*SECTIONS, "trainer"):
        settings |= {f"{section}.{name}": value for name, value in values[section].items()}
    return values.updated({name: value[side] for name, value in settings.items() if _has_two_sides(value)})


def _has_two_sides(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() == {"scratch", "fine_tune"}


def _is_known(name: str, known: set[str]) -> bool:
    """Whether it is a setting, or lies within a section's argument that takes a whole mapping."""
    parts = name.split(".")
    return name.endswith("._target_") or name in known or ".".join(parts[:2]) in known


def _takes_any_name(section: str, targets: Mapping[str, Any]) -> bool:
    arguments = inspect.signature(targets[section]).parameters.values() if section in SECTIONS else ()
    return any(argument.kind is argument.VAR_KEYWORD for argument in arguments)


def _refuse_missing(values: Values, target: Any, prefix: str) -> None:
    arguments = inspect.signature(target).parameters
    for name in parameters(target):
        if name not in values and arguments[name].default is inspect.Parameter.empty:
            raise MissingSetting(f"{prefix}{name}")


def _converted(target: Any, values: Values, prefix: str) -> Values:
    """Convert the values, but for those that would not be plain data, such as a Path. Building converts those."""
    return {name: value if is_plain(value) else values[name] for name, value in checked(target, values, prefix).items()}


def _unknown(name: str, known: set[str]) -> UserError:
    section, _, last = name.rpartition(".")
    for habit in (name, f"trainer.{name}", name.removeprefix("trainer.")):
        if habit in _FOR_OTHER_NAMES:
            return UserError(f"There is no setting {name}. Did you mean {_FOR_OTHER_NAMES[habit]}?")
        if habit in _DONE_OTHERWISE:
            return UserError(f"There is no setting {name}. {_DONE_OTHERWISE[habit]}")
    if section == "trainer" and last in parameters(Trainer):
        return UserError(f"{name} cannot be set: the budget, the batch order and the checkpoints rest on it.")
    siblings = sorted(other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section)
    listing = f"\n{section or 'The top level'} takes: {', '.join(siblings)}." if siblings else ""
    nearest = suggestion(name, known if section else {*known, *groups()})
    return UserError(f"There is no setting {name}.{nearest}{listing}")
