"""What identifies a run: the settings and the data that decide its result."""

import inspect
import json
import os
import re
from typing import Any

from lmtrain.config.overrides import is_path
from lmtrain.config.settings import SECTIONS, BaseModels, Request, Settings, Values
from lmtrain.core.data import TaskData
from lmtrain.core.settings import flatten, import_target
from lmtrain.core.weights import weights_fingerprint
from lmtrain.files.digests import digest, file_digest
from lmtrain.files.paths import user_path

# These never change the result. The models that a run names count through the fingerprints of their weights.
_INCIDENTAL = (
    "run_dir",
    "init_from",
    "checkpoint_every",
    "data.workers",
    "trainer.log_every_n_steps",
    "activation_checkpointing",
    "auto_size",  # the sizes that it chooses count
    "dry_run",
    "tags",
    "score_limit",
)
# A path whose name has one of these words is one that the run writes to, so its content says nothing about the run.
_OUTPUTS = {"cache", "dump", "log", "logs", "out", "output", "plot", "report", "results", "save"}


def run_identity(settings: Settings, models: BaseModels, data: TaskData) -> Values:
    """Return the settings that define this run, by dotted name and as JSON would give them back.

    `auto` values stay unresolved, so the run can resume on another machine.
    """
    left_out = {*_INCIDENTAL, *(f"data.{name}" for name in data.path_settings)}
    left_out |= {stage.name for stage in settings.task.stages}
    if settings["minutes"] is None:
        left_out.add("minutes")
    identity = {
        name: _identifying_value(name, value)
        for name, value in flatten(settings.values).items()
        if name not in left_out and not name.startswith("loggers.") and not (is_path(name) and value is None)
    }
    for stage in settings.task.stages:
        if stage.name in models.parts:
            identity[f"the {stage.name}'s fingerprint"] = weights_fingerprint(models.parts[stage.name].network)
            identity[stage.steps_setting] = None
    return identity | {
        "experiment": settings.experiment,
        "the data's fingerprint": data.record()["fingerprint"],
        "init_from's fingerprint": weights_fingerprint(models.source.network) if models.source else None,
    }


def command_digest(request: Request) -> str:
    """Identify what the user asked for, before any default has been worked out."""
    values = flatten(request.values)
    return digest(
        {name: values[name] for name in values if name not in _INCIDENTAL and not name.startswith("loggers.")}
    )


def with_stored_paths(settings: Settings, stored: Values, identity: Values) -> Values:
    """Keep identifying a path by its text if the stored run did, as it does for a file that the run itself has made."""
    written = {name: value for name, value in flatten(settings.values).items() if name in identity and is_path(name)}
    return identity | {name: value for name, value in written.items() if stored.get(name, value) == value}


def find_changes(settings: Settings, stored: Values, identity: Values) -> list[str]:
    """Describe each setting in which this run differs from the one in its folder, whose `run.json` is `stored`."""
    # A setting that is left out, or that came after the stored run began, has the default of its signature.
    defaults = {
        f"{section}.{name}": argument.default
        for section in SECTIONS
        for name, argument in inspect.signature(import_target(settings[section]["_target_"])).parameters.items()
    }
    defaults_then = {name: value for name, value in flatten(stored["settings"]).items() if name in identity}
    return describe_changes(defaults | defaults_then | stored["identity"], defaults | identity)


def describe_changes(before: Values, now: Values) -> list[str]:
    changed = [name for name in sorted(before | now) if before.get(name) != now.get(name)]
    return [f"{name} was {before.get(name)} and is now {now.get(name)}" for name in changed]


def _identifying_value(name: str, value: Any) -> Any:
    """Identify a file that a user's own network or data reads by its content, and any other value as written."""
    is_input = is_path(name) and name.startswith(("model.", "data.")) and _OUTPUTS.isdisjoint(re.split("[._]", name))
    if is_input and isinstance(value, str) and os.path.isfile(user_path(value)):  # noqa: PTH113 (it never raises)
        return f"a file with the digest {file_digest(user_path(value))[:12]}"
    return json.loads(json.dumps(value))
