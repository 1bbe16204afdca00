"""Opening a stored model: from a path or a hub name, through the table of tasks, to the task's trained class."""

import logging
import pkgutil
from pathlib import Path
from typing import Any

from lmtrain.core import own_code
from lmtrain.core.exports import CARD_FILE, CARD_HEADER
from lmtrain.core.stored import RECORD_FILE, TrainedModel, locate, read_checkpoint, read_record
from lmtrain.errors import UserError, as_user_error
from lmtrain.files.hub import pinned_name
from lmtrain.files.paths import StrPath, absolute, make_importable, user_path
from lmtrain.files.writing import read_json
from lmtrain.tasks import TASKS, Stage, Task

log = logging.getLogger(__name__)


class _UnknownFolder(UserError):
    """A model folder that no task recognises."""


def load_model(model: StrPath, config_dir: StrPath | None = None, **parts: StrPath | None) -> TrainedModel:
    """Open a model. `parts` name other models for it to build on, by the names of its task's stages."""
    path = locate(model, lambda folder: _trained_class(_identify(folder)[1]).check_folder(folder))
    loaded = _open(model, path, config_dir)
    stages = {stage.name: stage for stage in TASKS[loaded.kind].stages}
    for name, part in parts.items():
        if part is not None and name not in stages:
            raise UserError(f"{model} holds a {loaded.kind}, which takes no {name}. Leave the {name} out.")
        if part is not None:
            loaded = loaded.with_part(name, load_part(part, stages[name], config_dir))
    return loaded


def load_source(model: str, config_dir: StrPath | None, task: Task) -> TrainedModel:
    """Open the model in `init_from`, or say which ones this task takes, before any weights are downloaded."""
    kinds = (task.kind, *task.also_starts_from)
    accepted = [f"a run or an export of {' or '.join(kinds)}"]
    if task.kind in _trained_class(task).published:
        accepted.append(_trained_class(task).published[task.kind])
    takes = f"It takes {', or '.join(accepted)}."

    def check(path: Path) -> None:
        try:
            record, found = _identify(path)
        except _UnknownFolder as error:
            raise UserError(f"{error}\nThis is a {task.kind}. {takes}") from None
        if found.kind not in kinds and "format_version" in record:
            remedy = f"Set experiment={found.kind}, or name another model."
            raise UserError(f"init_from holds a {found.kind}, and this is a {task.kind}. {remedy} {takes}")
        if found.kind not in kinds:
            name = read_json(path / "config.json").get("model_type", found.kind)
            raise UserError(f"init_from holds a {name} model, and this is a {task.kind}. {takes}")
        if path.is_dir():
            _trained_class(found).check_folder(path)

    path = locate(model, check)
    check(path)
    return _open(model, path, config_dir)


def load_part(model: StrPath, stage: Stage, config_dir: StrPath | None = None) -> TrainedModel:
    """Open the model of a stage: one of the stage's kind, or the one inside a model that builds on it."""
    loaded = load_model(model, config_dir)
    part = loaded.parts.get(stage.name, loaded)
    if part.kind != stage.kind:
        raise UserError(f"The {stage.name} that you named is a {part.kind}. Name a {stage.kind}'s run or folder.")
    return part


def _open(model: StrPath, path: Path, config_dir: StrPath | None) -> TrainedModel:
    record, task = _identify(path)
    folder = make_importable(config_dir) if config_dir else None
    _import_own_code(record, task, path, folder)
    loaded = _trained_class(task).open(record, path, folder)
    loaded.location = absolute(str(model)) if user_path(model).exists() else pinned_name(str(model), path)
    loaded.outcome = record.get("outcome", {})
    return loaded


def _import_own_code(record: dict[str, Any], task: Task, path: Path, config_dir: Path | None) -> None:
    for stage in task.stages:
        _import_own_code(record.get(stage.name) or {}, TASKS[stage.kind], path, config_dir)
    own = record.get("own_code")
    if own:
        with as_user_error(f"{path} is damaged", "Restore it from a copy.", AttributeError, LookupError, TypeError):
            names = [str(name) for name in own["names"]]
        own_code.import_for(names, path, config_dir)
        if own.get("module") == task.module:  # which builds the network from a config of the user's own
            pkgutil.resolve_name(task.module)


def _trained_class(task: Task) -> type[TrainedModel]:
    return pkgutil.resolve_name(task.trained)


def _identify(path: Path) -> tuple[dict[str, Any], Task]:
    record = read_checkpoint(path) if path.is_file() else read_record(path) or _foreign_record(path)
    task = TASKS.get(str(record.get("kind")))
    if task is None:
        known = ", ".join(TASKS)
        raise UserError(
            f"{path} holds a model of kind {record.get('kind')}, and this lmtrain knows {known}. Upgrade it."
        )
    return record, task


def _foreign_record(folder: Path) -> dict[str, Any]:
    """Infer the model kind of a folder that has no record, as those written by transformers or upstream Kronos."""
    config = read_json(folder / "config.json")
    kind = next((task.kind for task in TASKS.values() if _trained_class(task).recognises(config)), None)
    if kind is None:
        raise _UnknownFolder(
            f"{folder} has no {RECORD_FILE}, and its config.json is not that of transformers or Kronos. "
            f"If lmtrain exported it, restore its {RECORD_FILE}, or export the model again."
        )
    card = folder / CARD_FILE
    if card.is_file() and card.read_bytes().startswith(CARD_HEADER.encode()):
        log.warning(f"{folder} has lost its {RECORD_FILE}, so it opens without the settings of its training data.")
    return {"kind": kind}
