"""From a request to frozen settings.

A default has one of three sources, each of which wins over those before it: the signature that receives the setting,
the YAML in conf/, and the task's `defaults` function. What the user gives wins over all three. A run that resumes has
its own stored settings in their place: see `resume.py`.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmtrain.config.settings import BUDGETS, COMPUTE, LENGTHS, SECTIONS, BaseModels, Origin, Request, Section, Settings
from lmtrain.config.validation import find_task, validate_settings
from lmtrain.core.settings import import_target, parameters
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import UserError
from lmtrain.loading import load_part, load_source
from lmtrain.tasks import Stage, Task

log = logging.getLogger(__name__)

_SHARED_WITH_STAGES = ("accelerator", "devices", "num_nodes", "precision", "deterministic")  # of `trainer`
_STAGES_SHARE = 1 / 3  # of `minutes`, at most


def resolve_settings(request: Request) -> tuple[Settings, BaseModels]:
    """Check a request, open the models that it names, and complete it with the task's defaults."""
    task = find_task(request.values)
    values = _with_one_budget(validate_settings(request), request)
    models = _open_models(values, task, request)
    if models.source:
        values = _with_sizes_of(models.source, values, request)
    defaults: Mapping[str, Any] = {}
    if task.defaults and (request.chosen_anew or not request.resumes):
        builds_on = models.source or next(iter(models.parts.values()), None)
        defaults = import_target(task.defaults)(_as_defaults_see(values, request), builds_on)
        values = _with_defaults(defaults, values, request)
    sized = [name for name in defaults if name not in (*SECTIONS, *BUDGETS) and _is_open(name, request)]

    stages = {}
    for stage in task.stages:
        if stage.name not in models.parts:
            values = _with_debug_steps(values, stage, request)
            stages[stage.name] = _stage_request(values, stage, request)
    return Settings(request, task, values, stages, tuple(name for name in sized if name in values)), models


def _with_one_budget(values: Section, request: Request) -> Section:
    """Make the experiment's own budget give way to one that the user sets."""
    typed = {name for name in LENGTHS if request.is_typed(name)}
    if typed:
        keeps_limit = request.resumes and typed <= {*COMPUTE}  # which its task gave it for that budget
        others = LENGTHS if keeps_limit else BUDGETS
        return values.updated({name: None for name in others if not request.is_typed(name)})
    own = next((place for place, name in enumerate(LENGTHS) if request.is_given(name) and values[name]), 0)
    built_in = [name for name in LENGTHS[:own] if request.origin(name) is Origin.EXPERIMENT]
    return values.updated(dict.fromkeys(built_in))


def _as_defaults_see(values: Section, request: Request) -> Section:
    """Add the names of the settings that no default replaces, and the FLOPs that `minutes` comes to."""
    given = [name for name in request.origins if not _is_open(name, request)]
    flops = values["flops"] or (request.measured_flops if values["minutes"] else None)
    return values.updated({"given": sorted(given), "flops": flops})


def _is_open(name: str, request: Request) -> bool:
    return not request.is_stored(name) and request.origin(name) in (Origin.DEFAULT, Origin.EXPERIMENT)


def _takes_budget(name: str, values: Section, request: Request) -> bool:
    """Whether a default may set this budget. Under one that the user chose, only a limit on FLOPs or minutes may."""
    chosen = {length for length in LENGTHS if values[length] and not _is_open(length, request)}
    if name == "epoch_limit":
        return values[name] is not None or chosen <= {*COMPUTE}
    return not chosen


def _open_models(values: Section, task: Task, request: Request) -> BaseModels:
    """Open `init_from`, and each part that a stage's setting names. A model in `init_from` never gets a new part."""
    source = load_source(values["init_from"], request.config_dir, task) if values["init_from"] else None
    parts = {}
    for stage in task.stages:
        if values.get(stage.name):
            parts[stage.name] = load_part(values[stage.name], stage, request.config_dir)
        elif source and stage.name in source.parts:
            parts[stage.name] = source.parts[stage.name]
        elif source:
            raise UserError(
                f"init_from holds no {stage.name}. Name the one that it was trained with: {stage.name}=FOLDER."
            )
    return BaseModels(source, parts)


def _with_sizes_of(source: TrainedModel, values: Section, request: Request) -> Section:
    """Take the sizes that the weights of `init_from` have. They are no defaults, so nothing replaces them."""
    for name, size in source.sizes.items():
        if request.is_typed(f"model.{name}") and values["model"][name] != size:
            raise UserError(
                f"The model in init_from has {name} {size}. Leave out model.{name}: the sizes come from it."
            )
    return values.updated({f"model.{name}": size for name, size in source.sizes.items()})


def _with_defaults(defaults: Mapping[str, Any], values: Section, request: Request) -> Section:
    """Put the task's defaults in place of those from conf/ and the signatures."""
    for name, default in defaults.items():
        if not _is_open(name, request) or (name in BUDGETS and not _takes_budget(name, values, request)):
            continue
        if name in SECTIONS:
            values = _with_section(name, default, values, request)
        elif _is_taken(name, values):
            values = values.updated({name: default})
    return values


def _with_section(section: str, defaults: Mapping[str, Any], values: Section, request: Request) -> Section:
    """Replace a whole section, but for the single settings that an experiment or the user has set in it."""
    kept = {
        name: value
        for name, value in values[section].items()
        if request.origin(f"{section}.{name}") is not Origin.DEFAULT
    }
    target = kept.get("_target_", defaults["_target_"])
    for name in sorted(kept.keys() - {"_target_", *parameters(import_target(target))}):
        if not request.is_typed(f"{section}.{name}"):  # a YAML may serve training from scratch as well
            log.warning(f"{section}.{name} is not used, as a pretrained model gets {target}. {section}= chooses.")
            del kept[name]
    return validate_settings(replace(request, values=values.updated({section: {**defaults, **kept}})))


def _is_taken(name: str, values: Section) -> bool:
    """Whether the section's target takes the setting, as a user's subclass with its own arguments may not."""
    section, _, argument = name.partition(".")
    if section not in SECTIONS or argument in values[section]:
        return True
    return argument in parameters(import_target(values[section]["_target_"]))


def _with_debug_steps(values: Section, stage: Stage, request: Request) -> Section:
    """Let `debug=` shorten the stage too."""
    own = request.stages[stage.name]
    if not own.is_typed("debug") or request.is_typed(stage.steps_setting) or request.resumes:
        return values
    return values.updated({stage.steps_setting: own.values["trainer.max_steps"]})


def _stage_request(values: Section, stage: Stage, request: Request) -> Request:
    """Give a stage this run's data, seed and devices. It keeps its own network, budget and batch size."""
    kept = {"_target_"} if request.is_typed("data.batch_size") else {"_target_", "batch_size"}
    shared = {f"data.{name}": value for name, value in values["data"].items() if name not in kept}
    shared |= {f"trainer.{name}": value for name, value in values["trainer"].items() if name in _SHARED_WITH_STAGES}
    shared["seed"] = values["seed"]
    if values.get(stage.steps_setting):
        shared["trainer.max_steps"] = values[stage.steps_setting]
    if values["minutes"] and not request.is_given(stage.steps_setting):
        shared["minutes"] = values["minutes"] * _STAGES_SHARE
    own = request.stages[stage.name]
    origins = {**own.origins, **dict.fromkeys(shared, Origin.USER)}
    return replace(own, values=own.values.updated(shared), origins=origins, is_stage=True)
