"""What identifies a run: the settings and the data that decide its result."""

import inspect
import json
import os
import re
from pathlib import Path
from typing import Any

from lmtrain.config.overrides import is_path
from lmtrain.config.settings import SECTIONS, Settings, Values
from lmtrain.core.build import import_target
from lmtrain.core.data import TaskData
from lmtrain.core.settings import flatten
from lmtrain.core.stored import BEST_CHECKPOINT, BEST_MODEL, LAST_CHECKPOINT, RUN_FILE, read_versioned
from lmtrain.core.weights import weights_fingerprint
from lmtrain.files.paths import file_digest, user_path
from lmtrain.tasks import TASKS

# Raised when the same command would resolve to other settings, so that a run that began earlier keeps its own.
# In revision 1, YAML did not count as given, a fine-tune forgot that it was pretrained, and no path was identifying.
# Up to revision 2, a pretrained tokenizer took special tokens for text, and llama.cpp did not know our own.
# `earlier.py` keeps the recipes that have changed.
REVISION = 3

# These never change the result. The models that a run names count through the fingerprints of their weights.
_INCIDENTAL = (
    "run_dir",
    "init_from",
    "checkpoint_every",
    "data.workers",
    "trainer.log_every_n_steps",
    "activation_checkpointing",
)
# A path whose name has one of these words is one that the run writes to, so its content says nothing about the run.
_OUTPUTS = {"cache", "dump", "log", "logs", "out", "output", "plot", "report", "results", "save"}


def run_identity(settings: Settings, data: TaskData) -> Values:
    """Return the settings that define this run, by dotted name and as JSON would give them back.

    `auto` values stay unresolved, so the run can resume on another machine.
    """
    left_out = {*_INCIDENTAL, *(f"data.{name}" for name in data.path_settings)}
    left_out |= {stage.name for stage in settings.task.stages}
    identity = {
        name: _identifying_value(name, value)
        for name, value in flatten(settings.values).items()
        if name not in left_out and not name.startswith("loggers.") and not (is_path(name) and value is None)
    }
    for stage in settings.task.stages:
        if part := settings.parts.get(stage.name):
            identity |= {
                f"the {stage.name}'s fingerprint": weights_fingerprint(part.network),
                stage.steps_setting: None,
            }
    return identity | {
        "experiment": settings.experiment,
        "the data's fingerprint": data.record()["fingerprint"],
        "init_from's fingerprint": weights_fingerprint(settings.source.network) if settings.source else None,
    }


def with_stored_paths(settings: Settings, stored: Values, identity: Values) -> Values:
    """Keep identifying a path by its text if the stored run did, as it does for a file that the run itself has made."""
    written = {name: value for name, value in flatten(settings.values).items() if name in identity and is_path(name)}
    return identity | {name: value for name, value in written.items() if stored.get(name, value) == value}


def find_changes(settings: Settings, stored: Values, identity: Values) -> list[str]:
    """Describe each setting in which this run differs from the stored identity of the one in its folder."""
    # A setting that is left out, or that came after the stored run's version of lmtrain, has its default.
    defaults = {
        f"{section}.{name}": argument.default
        for section in SECTIONS
        for name, argument in inspect.signature(import_target(settings[section]["_target_"])).parameters.items()
    }
    never_stored = {name: value for name, value in identity.items() if settings.revision == 1 and is_path(name)}
    return describe_changes(defaults | never_stored | stored, defaults | identity)


def describe_changes(before: Values, now: Values) -> list[str]:
    changed = [name for name in sorted(before | now) if before.get(name) != now.get(name)]
    return [f"{name} was {before.get(name)} and is now {now.get(name)}" for name in changed]


def revision_of(run_dir: str | None) -> int:
    """Return the revision under which the run in the folder began, or today's if there is nothing to resume."""
    folder = user_path(run_dir or "")
    stages = {stage.name for task in TASKS.values() for stage in task.stages}
    saved = (folder / part / name for part in ("", *stages) for name in (BEST_CHECKPOINT, LAST_CHECKPOINT, BEST_MODEL))
    has_begun = run_dir and (folder / RUN_FILE).exists() and any(map(Path.exists, saved))
    return read_versioned(folder / RUN_FILE).get("revision", 1) if has_begun else REVISION


def _identifying_value(name: str, value: Any) -> Any:
    """Identify a file that a user's own network or data reads by its content, and any other value as written."""
    is_input = is_path(name) and name.startswith(("model.", "data.")) and _OUTPUTS.isdisjoint(re.split("[._]", name))
    if is_input and isinstance(value, str) and os.path.isfile(user_path(value)):  # noqa: PTH113 (it never raises)
        return f"a file with the digest {file_digest(user_path(value))[:12]}"
    return json.loads(json.dumps(value))
