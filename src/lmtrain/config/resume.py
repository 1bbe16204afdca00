"""A run resumes on its own settings, so that a default can change without touching any run that has begun.

`run.json` holds the settings as they were resolved, with each `auto` still open. A command that names the run's folder
starts from those, and puts what the user gives on top. `identity.py` then refuses whatever would change the result.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmtrain.config.overrides import CONF, exists, is_path
from lmtrain.config.settings import COMPUTE, LENGTHS, SECTIONS, STOPPING, Origin, Request, Section, Settings, Values
from lmtrain.core.settings import flatten, import_target, targets_in
from lmtrain.core.stored import BEST_CHECKPOINT, BEST_MODEL, LAST_CHECKPOINT, RUN_FILE, read_versioned
from lmtrain.errors import UserError, as_user_error
from lmtrain.files.paths import absolute, user_path
from lmtrain.files.writing import read_yaml

if TYPE_CHECKING:  # a sweep imports this file before Lightning
    from lmtrain.core.data import TaskData

ELSEWHERE = "Set another run_dir, and name this folder in init_from to build on its model."
# These say where a run trains and reports, and not what it is, so each command sets them anew.
_WHERE = ("run_dir", "loggers", "trainer.devices", "trainer.num_nodes", "trainer.strategy")
_PRESETS = ("debug", "sweep")


def settings_to_store(settings: Settings, data: "TaskData") -> Values:
    """Return what `run.json` needs for `with_stored_settings`."""
    request = settings.request
    # A later command may come from another folder, where a relative path would be missing, or pass for a hub's name.
    inputs = ["init_from", *(stage.name for stage in settings.task.stages)]
    inputs += [f"data.{name}" for name in data.path_settings if is_path(f"data.{name}")]
    paths = {name: _whole_path(settings[name]) for name in inputs if settings.values.get(name)}
    values = settings.values.updated(paths).to_dict()
    for section in SECTIONS:
        values[section] = _signature_defaults(values[section]["_target_"]) | values[section]
    typed = {name for name in request.origins if request.is_typed(name)} | request.typed_before.keys()
    return {"settings": values, "choices": dict(request.choices), "typed": sorted(typed)}


def with_stored_settings(request: Request) -> Request:
    """Return the request with the settings of the run in its `run_dir` in place of all defaults, if one has begun."""
    run_dir = request.values.get("run_dir")
    if not run_dir or not _has_begun(user_path(str(run_dir)), request):
        return request
    file = user_path(str(run_dir)) / RUN_FILE
    stored = read_versioned(file)
    with as_user_error(f"{file} is damaged", "Restore it from a copy.", AttributeError, LookupError, TypeError):
        experiment = stored["identity"]["experiment"]
        if experiment != request.experiment:
            change = f"experiment was {experiment} and is now {request.experiment}"
            raise UserError(f"{run_dir} holds another run: {change}.\n{ELSEWHERE}")
        from_command = _names_from_command(request, stored)
        values = Section(_merged(stored["settings"], request.values.to_dict(), from_command.__contains__))
        choices = {
            group: choice if group in from_command else stored["choices"].get(group, choice)
            for group, choice in request.choices.items()
        }
        left_out = [name for name in stored["typed"] if not request.is_given(name) and name not in from_command]
        typed_before = {name: choices[name] if name in choices else values.get(name) for name in left_out}
        compute = [name for name in COMPUTE if request.is_typed(name)]
        if any(values[name] != stored["settings"].get(name) for name in compute) and "epoch_limit" not in from_command:
            values = values.updated({"epoch_limit": None})  # it belonged to the earlier budget
    _refuse_unnamed_code(values, request, file)
    anew = frozenset(from_command.intersection(SECTIONS))
    return replace(request, values=values, choices=choices, resumes=True, chosen_anew=anew, typed_before=typed_before)


def _whole_path(value: Any) -> Any:
    if isinstance(value, list):
        return [_whole_path(one) for one in value]
    return absolute(value) if isinstance(value, str) and exists(value) else value


def _has_begun(folder: Path, request: Request) -> bool:
    """Whether the folder holds work to go on with, if only that of a first stage."""
    runs = [folder, *(folder / stage for stage in request.stages)]
    saved = [run / name for run in runs for name in (BEST_CHECKPOINT, LAST_CHECKPOINT, BEST_MODEL)]
    return (folder / RUN_FILE).exists() and any(path.exists() for path in saved)


def _names_from_command(request: Request, stored: Values) -> set[str]:
    """Return the settings, and the whole sections, for which the command's value replaces the stored one."""
    changed_groups = {group for group in (*SECTIONS, *_PRESETS) if _chooses_another(group, request, stored)}
    names = {name for name in request.origins if request.is_given(name) and name not in request.choices}
    names |= {*_WHERE, *changed_groups}
    if changed_groups.intersection(_PRESETS):
        names |= {name for name, origin in request.origins.items() if origin is Origin.PRESET}
    if any(name in names and request.values.get(name) for name in LENGTHS):
        names |= set(LENGTHS)  # one budget replaces another, in whatever unit
        # A rule that has stopped the run would stop it again at once, so with a new budget it has to be given anew.
        names |= {name for name in STOPPING if request.values.get(name) is None}
    if "data.batch_size" in names:
        names.add("trainer.accumulate_grad_batches")  # together they say how a step is divided
    for section in SECTIONS:
        own = stored["settings"][section]
        if request.values.get(f"{section}._target_", own["_target_"]) != own["_target_"]:
            # The run has another target than the experiment. It has left out what a YAML sets for that one alone.
            in_yaml = {name for name in names if name.startswith(f"{section}.") and not request.is_typed(name)}
            names -= {name for name in in_yaml if name.split(".")[1] not in own}
    return names


def _chooses_another(group: str, request: Request, stored: Values) -> bool:
    """Whether the user chooses another file of the group than the run did, or another target for its section."""
    choice, target = request.choices.get(group), f"{group}._target_"
    if request.is_given(target) and request.values.get(target) != stored["settings"][group]["_target_"]:
        return True
    if request.is_typed(group):
        return choice != stored["choices"].get(group)
    return request.is_given(group) and choice != stored["choices"].get(group, choice)


def _merged(stored: Values, asked: Values, is_from_command: Callable[[str], bool], prefix: str = "") -> Values:
    """Put the command's values over the stored ones.

    A setting that came after the run began gets the default of its signature, which must therefore leave things as
    they were. Outside the sections there is no signature to give one, so conf/ does.
    """
    values = dict(stored)
    for key, value in asked.items():
        name = f"{prefix}{key}"
        if is_from_command(name):
            values.pop(str(key), None)  # JSON has turned a key that is a number into text
            values[key] = value
        elif isinstance(value, dict) and isinstance(stored.get(key), dict):
            values[key] = _merged(stored[key], value, is_from_command, f"{name}.")
        elif key not in stored:
            holds_given = isinstance(value, dict) and any(map(is_from_command, flatten(value, f"{name}.")))
            if holds_given or name.partition(".")[0] not in SECTIONS:
                values[key] = value
    return values


def _signature_defaults(target: str) -> dict[str, Any]:
    """Return the target's defaults that JSON gives back unchanged. `seed` is no setting: it gets the run's."""
    arguments = inspect.signature(import_target(target)).parameters
    defaults = {name: argument.default for name, argument in arguments.items() if name != "seed"}
    return {name: value for name, value in defaults.items() if type(value) in (str, int, float, bool, type(None))}


def _refuse_unnamed_code(values: Section, request: Request, file: Path) -> None:
    """Import only what the command or conf/ names too, so that a run's files can never choose what runs."""
    unnamed = targets_in(values.to_dict()) - targets_in(request.values.to_dict())
    if unnamed:
        unnamed -= {target for config in CONF.rglob("*.yaml") for target in targets_in(read_yaml(config))}
    if not unnamed:
        for setting in getattr(import_target(values["model._target_"]), "code_settings", ()):
            name = values.get(f"model.{setting}")
            if name and name != request.values.get(f"model.{setting}"):
                unnamed.add(name)
    if unnamed:
        raise UserError(
            f"{file} names {min(unnamed)}, and this command does not, so it is not imported. "
            "Give the command that began the run."
        )
