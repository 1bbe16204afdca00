"""From an experiment's settings, as plain data, to a finished run."""

import logging
import pkgutil
from contextlib import nullcontext
from typing import Any, Literal

import torch
from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import OmegaConf

from lmtrain.core import hardware, logs
from lmtrain.core.data import TaskData
from lmtrain.core.errors import UserError
from lmtrain.core.files import user_path, write_text
from lmtrain.core.history import EarlyStopping
from lmtrain.core.run_folder import Run, default_run_dir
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
from lmtrain.core.stored import TrainedModel, weights_fingerprint
from lmtrain.core.trainer import parts_per_step, resolve_hardware, steps_for, trainer_setting_names
from lmtrain.core.training import Training
from lmtrain.loading import load_model
from lmtrain.overrides import groups, is_path

log = logging.getLogger(__name__)

Settings = dict[str, Any]

SECTIONS = ("model", "data", "optim", "schedule")  # each names what receives its settings in `_target_`
COMPILE_FROM_STEPS = 10_000
# Changing these does not make it another run. Paths count through the fingerprints of what they hold.
_INCIDENTAL = ("checkpoint_every", "data.workers", "trainer.log_every_n_steps")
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
    epoch_limit: Positive | None,
    eval_every: Count | Literal["epoch"],
    checkpoint_every: Count | Literal["epoch"],
    compile: Literal["auto"] | bool,
) -> None:
    """The names and ranges of the settings outside any section."""


def run_experiment(experiment: str, settings: Settings, typed: set[str]) -> Run:
    """`typed` names the settings that the user gave on the command line."""
    with logs.routed(terminal=getattr(rank_zero_only, "rank", 0) == 0) as run_log:
        _choose_by_start(settings)
        _check(settings)
        source = load_model(settings["init_from"]) if settings["init_from"] else None
        if source:
            _inherit(settings, source, typed)
        if "epochs" in typed and "trainer.max_steps" not in typed:
            settings["trainer"]["max_steps"] = None  # the experiment's own budget gives way
        if typed & {"epochs", "trainer.max_steps"} and "epoch_limit" not in typed:
            settings["epoch_limit"] = None

        model, optimizer, schedule = (_build(settings[name]) for name in ("model", "optim", "schedule"))
        data = _build(settings["data"], seed=settings["seed"])
        if source:
            data.follow(source)
        decided_by_data, module_type = data.for_module(), pkgutil.resolve_name(settings["module"])
        torch.manual_seed(settings["seed"])
        module = module_type(model, optimizer, schedule, seed=settings["seed"], **decided_by_data)
        if source:
            module.start_from(source)

        identity = _identity(experiment, settings, data.record()["fingerprint"], source)
        run = Run(user_path(settings["run_dir"] or default_run_dir(experiment, identity)))
        _resolve_autos(settings, data)
        training = Training(
            experiment=experiment,
            run=run,
            module=module,
            data=data,
            trainer_settings=settings["trainer"],
            eval_every=settings["eval_every"],
            checkpoint_every=settings["checkpoint_every"],
            early_stopping=EarlyStopping(**settings["early_stopping"]),
            compile=settings["compile"],
            fine_tune=source is not None,
        )

        rank = training.trainer.global_rank
        with run.claim(identity) if rank == 0 else nullcontext():
            if run.is_complete:
                log.info("This run is already complete. To train again, change a setting or set another run_dir.")
            else:
                run.path.mkdir(parents=True, exist_ok=True)
                run_log.open(run.path, rank)
                if rank == 0:
                    write_text(run.path / "config.yaml", OmegaConf.to_yaml(settings | {"run_dir": str(run)}))
                if source:
                    log.info(
                        f"Fine-tuning {settings['init_from']}, with its sizes, at a rate of {settings['optim']['lr']:g}"
                    )
                training.train()
            if rank == 0:
                training.print_summary()
    return run


def _choose_by_start(settings: Settings) -> None:
    """Settle each setting that is given as `{scratch: ..., fine_tune: ...}`."""
    for section in SECTIONS:
        for name, value in settings[section].items():
            if isinstance(value, dict) and value.keys() == {"scratch", "fine_tune"}:
                settings[section][name] = value["fine_tune" if settings["init_from"] else "scratch"]


def _check(settings: Settings) -> None:
    """Refuse an unknown name or a value out of range, and give every value its argument's type."""
    targets = {name: pkgutil.resolve_name(settings[name]["_target_"]) for name in SECTIONS}
    module_type = pkgutil.resolve_name(settings["module"])
    if targets["model"].kind not in module_type.kinds or not issubclass(targets["data"], module_type.data_type):
        raise UserError("That model= or data= belongs to another experiment. Choose it with experiment= instead.")
    targets |= {"trainer": resolve_hardware, "early_stopping": EarlyStopping}
    known = {name for section, target in targets.items() for name in setting_names(target, f"{section}.")} - {
        "data.seed"
    }
    known |= {*parameters(_top_level), *(f"trainer.{name}" for name in trainer_setting_names())}
    for name in flatten(settings):
        if name not in known and not name.endswith("._target_"):
            raise _unknown(name, known)
    settings.update(checked(_top_level, settings))
    for section, target in targets.items():
        settings[section] = checked(target, settings[section], f"{section}.")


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


def _inherit(settings: Settings, source: TrainedModel, typed: set[str]) -> None:
    inherited, kind = source.inherited_settings(), pkgutil.resolve_name(settings["model"]["_target_"]).kind
    if source.kind != kind:
        raise UserError(f"init_from holds a {source.kind}, and this is a {kind}. Set experiment={source.kind}.")
    for name, size in inherited["model"].items():
        if f"model.{name}" in typed and settings["model"][name] != size:
            raise UserError(
                f"The model in init_from has {name} {size}. Leave out model.{name}: the sizes come from it."
            )
    for section, values in inherited.items():
        settings[section] |= {name: value for name, value in values.items() if f"{section}.{name}" not in typed}


def _build(section: Settings, **extra: Any) -> Any:
    arguments = dict(section)
    return build(pkgutil.resolve_name(arguments.pop("_target_")), arguments | extra)


def _identity(experiment: str, settings: Settings, data_fingerprint: str, source: TrainedModel | None) -> Settings:
    """All that decides the result, as JSON would give it back. An `auto` stays, so a run can change machines."""
    identity = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in flatten(settings).items()
        if name not in _INCIDENTAL and not is_path(name)
    }
    return identity | {
        "experiment": experiment,
        "the data's fingerprint": data_fingerprint,
        "init_from's fingerprint": weights_fingerprint(source.network) if source else None,
    }


def _resolve_autos(settings: Settings, data: TaskData) -> None:
    trainer = settings["trainer"]
    trainer |= resolve_hardware(**trainer)
    examples, per_step = len(data.splits["train"]), data.examples_per_step(parts_per_step(trainer))
    if trainer["max_steps"] is None:
        if settings["epochs"] is None:
            raise UserError("The run has no budget. Set trainer.max_steps or epochs.")
        trainer["max_steps"] = steps_for(settings["epochs"], examples, per_step)
    if settings["epoch_limit"]:
        trainer["max_steps"] = min(trainer["max_steps"], steps_for(settings["epoch_limit"], examples, per_step))
    for name in ("eval_every", "checkpoint_every"):
        if settings[name] == "epoch":
            settings[name] = steps_for(1, examples, per_step)
    if settings["compile"] == "auto":
        settings["compile"] = trainer["max_steps"] >= COMPILE_FROM_STEPS and hardware.has_compiler()
    elif settings["compile"] and trainer["accelerator"] == "cpu" and not hardware.has_compiler():
        raise UserError("compile=true needs a C++ compiler. Install g++, or set compile=false.")
