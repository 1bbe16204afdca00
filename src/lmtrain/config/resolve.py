"""From a request to frozen settings. Each rule that can change a value is one function here, and returns a copy."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmtrain.config.identity import revision_of
from lmtrain.config.settings import BUDGETS, SECTIONS, Origin, Request, Section, Settings, Values
from lmtrain.config.validation import find_task, validate_settings
from lmtrain.core.build import import_target
from lmtrain.core.settings import flatten, parameters
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import UserError
from lmtrain.loading import load_part, load_source
from lmtrain.tasks import Stage, Task

log = logging.getLogger(__name__)

_SHARED_WITH_STAGES = ("accelerator", "devices", "num_nodes", "precision", "deterministic")  # of `trainer`


def resolve_settings(request: Request) -> Settings:
    """Check a request, and complete it from the task's defaults and from the models that it names."""
    task, values = find_task(request.values), validate_settings(request)
    revision = revision_of(values["run_dir"])
    if revision == 1:  # a run resumes on the recipe that it began with, when only the command line counted as given
        request = replace(request, origins={name: Origin.TYPED for name in request.origins if request.is_typed(name)})
    values = _with_task_defaults(values, task, request, revision)
    values = _with_one_budget(values, request)

    source = None
    if values["init_from"]:
        source = load_source(values["init_from"], request.config_dir, task).as_opened_in(revision)
        inherited = source.inherited_settings()  # a model of another kind had other data, with other settings
        values = _inherit(values, inherited if source.kind == task.kind else {"model": inherited["model"]}, request)
    if source and (source.is_foreign if revision == 1 else source.is_pretrained):
        values = _with_fine_tuning_defaults(values, task, request)
    if task.suited_defaults:
        values = _in_place_of_ours(values, import_target(task.suited_defaults)(values, source), request)

    parts, stages = {}, {}
    for stage in task.stages:
        if part := _named_part(values, stage, source):
            parts[stage.name] = part
            values = values if source else _inherit(values, {"data": part.inherited_settings()["data"]}, request)
        else:
            values = _with_debug_steps(values, stage, request)
            stages[stage.name] = _stage_settings(values, stage, request)
    return Settings(request.experiment, task.kind, values, source, parts, stages, request.swept or {}, revision)


def _with_task_defaults(values: Section, task: Task, request: Request, revision: int) -> Section:
    unset = [name for name in task.defaults if request.origin(name) is Origin.DEFAULT and _is_taken(name, values)]
    values = values.updated({name: task.defaults[name] for name in unset})
    for change in sorted(task.defaults_before, reverse=True):
        values = _in_place_of_ours(values, task.defaults_before[change] if revision < change else {}, request)
    return values


def _in_place_of_ours(values: Section, defaults: Mapping[str, Any], request: Request) -> Section:
    """Replace the values that come from conf/. One that is null stays so, as a budget that has given way."""
    ours = [name for name in defaults if request.origin(name) in (Origin.DEFAULT, Origin.EXPERIMENT)]
    ours = [name for name in ours if _is_taken(name, values)]
    return values.updated({name: defaults[name] for name in ours if values.get(name, True) is not None})


def _is_taken(name: str, values: Section) -> bool:
    """Whether the section's target takes the setting, as a user's subclass with its own arguments may not."""
    section, _, argument = name.partition(".")
    return section not in SECTIONS or argument in parameters(import_target(values[section]["_target_"]))


def _with_one_budget(values: Section, request: Request) -> Section:
    """Make the experiment's own budget give way to one that the user sets."""
    budgets = BUDGETS[:3]
    if any(map(request.is_typed, budgets)):
        return values.updated({name: None for name in BUDGETS if not request.is_typed(name)})
    own = next((place for place, name in enumerate(budgets) if request.is_given(name) and values[name]), 0)
    built_in = [name for name in budgets[:own] if request.origin(name) is Origin.EXPERIMENT]
    return values.updated(dict.fromkeys(built_in))


def _inherit(values: Section, inherited: Mapping[str, Values], request: Request) -> Section:
    """Take a trained model's sizes, and those of its data's settings that the user has not given."""
    for name, size in inherited.get("model", {}).items():
        if request.is_typed(f"model.{name}") and values["model"][name] != size:
            raise UserError(
                f"The model in init_from has {name} {size}. Leave out model.{name}: the sizes come from it."
            )
    settings = flatten(inherited).items()
    return values.updated(
        {name: value for name, value in settings if name.startswith("model.") or not request.is_given(name)}
    )


def _with_fine_tuning_defaults(values: Section, task: Task, request: Request) -> Section:
    """Replace each section that the user has not chosen, keeping the single settings that were given."""
    for section, defaults in task.fine_tuning.items():
        if request.is_given(section):
            continue
        given = {
            name: value
            for name, value in values[section].items()
            if request.origin(f"{section}.{name}") is not Origin.DEFAULT
        }
        target = (defaults | given)["_target_"]
        for name in sorted(given.keys() - {"_target_", *parameters(import_target(target))}):
            if not request.is_typed(f"{section}.{name}"):  # a YAML may serve training from scratch as well
                log.warning(f"{section}.{name} is not used, as a pretrained model gets {target}. {section}= chooses.")
                del given[name]
        values = values.updated({section: defaults | given})
    return validate_settings(replace(request, values=values))


def _named_part(values: Section, stage: Stage, source: TrainedModel | None) -> TrainedModel | None:
    """Return the part that the stage's setting names, or else that of `init_from`, which never gets a new one."""
    if values.get(stage.name):
        return load_part(values[stage.name], stage)
    if source and stage.name not in source.parts:
        raise UserError(f"init_from holds no {stage.name}. Name the one that it was trained with: {stage.name}=FOLDER.")
    return source.parts[stage.name] if source else None


def _with_debug_steps(values: Section, stage: Stage, request: Request) -> Section:
    """Let `debug=` shorten the stage too."""
    own = request.stages[stage.name]
    if not own.is_typed("debug") or request.is_typed(stage.steps_setting):
        return values
    return values.updated({stage.steps_setting: own.values["trainer.max_steps"]})


def _stage_settings(values: Section, stage: Stage, request: Request) -> Settings:
    """Give a stage this run's data, seed and devices. It keeps its own network, budget and batch size."""
    kept = {"_target_"} if request.is_typed("data.batch_size") else {"_target_", "batch_size"}
    shared = {f"data.{name}": value for name, value in values["data"].items() if name not in kept}
    shared |= {f"trainer.{name}": value for name, value in values["trainer"].items() if name in _SHARED_WITH_STAGES}
    shared["seed"] = values["seed"]
    if steps := values.get(stage.steps_setting):
        shared["trainer.max_steps"] = steps
    own = request.stages[stage.name]
    return replace(resolve_settings(replace(own, values=own.values.updated(shared))), is_stage=True)
