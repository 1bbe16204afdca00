"""A run's settings before and after they are resolved. Both forms are frozen, so a value is the same on every line."""

import time
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from lmtrain.core.stored import TrainedModel
from lmtrain.errors import UserError
from lmtrain.tasks import Task

Values = dict[str, Any]

SECTIONS = ("model", "data", "optim", "schedule")  # each names what receives its settings in `_target_`
# Of the first three, the first that is set wins. `minutes` and `epoch_limit` can each end the run sooner than that.
LENGTHS = ("trainer.max_steps", "flops", "epochs", "minutes")
BUDGETS = (*LENGTHS, "epoch_limit")
COMPUTE = ("flops", "minutes")  # the budgets by which a task may size its network
STOPPING = ("early_stopping.patience", "early_stopping.target")


class MissingSetting(UserError, KeyError):
    """A setting that every run needs was deleted, as by `~trainer.max_steps`."""

    def __str__(self) -> str:
        return f"The setting {self.args[0]} is missing, and has no default. Give it a value."


class Section(Mapping[str, Any]):
    """Nested settings that cannot be changed. A dotted name reaches into a subsection."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values: Values = values.to_dict() if isinstance(values, Section) else deepcopy(dict(values))

    def __getitem__(self, name: str) -> Any:
        if name not in self._values and "." in name:
            section, _, rest = name.partition(".")
            return self[section][rest]
        if name not in self._values:
            raise MissingSetting(name)
        value = self._values[name]
        return Section(value) if isinstance(value, dict) else deepcopy(value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)

    def to_dict(self) -> Values:
        """Return a copy as plain data."""
        return deepcopy(self._values)

    def updated(self, changes: Mapping[str, Any]) -> "Section":
        """Return a copy with other values under these dotted names."""
        values = self.to_dict()
        for name, value in changes.items():
            *sections, last = name.split(".")
            section = values
            for key in sections:
                section = section[key]
            section[last] = value.to_dict() if isinstance(value, Section) else value
        return Section(values)


class Origin(Enum):
    """Where a setting, or the choice of a group such as `optim`, got its value."""

    DEFAULT = "conf/"
    EXPERIMENT = "an experiment in conf/"
    USER = "a YAML file of the user's own"
    PRESET = "debug= or sweep="
    TYPED = "the command line"


@dataclass(frozen=True)
class Request:
    """What the user asked for, as Hydra composed it."""

    experiment: str
    values: Section
    origins: Mapping[str, Origin]  # by dotted name
    choices: Mapping[str, str | None]  # the file that is chosen in each group, such as `optim` or `debug`
    config_dir: Path | None = None
    stages: Mapping[str, "Request"] = field(default_factory=dict)  # each stage's experiment, under the same `debug=`
    swept: Mapping[str, Any] | None = None  # the settings that tell a sweep's job from the others; None outside one
    is_stage: bool = False
    resumes: bool = False  # whether the values are those of the run in `run_dir`, which no default may replace
    chosen_anew: frozenset[str] = frozenset()  # the sections that the command replaces all the same, with `optim=`
    typed_before: Mapping[str, Any] = field(default_factory=dict)  # for that run, and left out of this command
    began: float = field(default_factory=lambda: time.monotonic())  # from when `minutes` counts
    measured_flops: float | None = None  # what this machine does in `minutes`

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, Origin.DEFAULT)

    def is_typed(self, name: str) -> bool:
        return self.origin(name) is Origin.TYPED

    def is_stored(self, name: str) -> bool:
        return self.resumes and name.partition(".")[0] not in self.chosen_anew

    def is_given(self, name: str) -> bool:
        """Whether the user set it, on the command line or in YAML of their own. No default may then replace it."""
        return self.origin(name) in (Origin.USER, Origin.TYPED)


@dataclass(frozen=True)
class Settings:
    """A request once it is checked and completed with the task's defaults. `auto` values are still `auto`."""

    request: Request
    task: Task
    values: Section
    stages: Mapping[str, Request]  # the runs that have to train the task's other parts first
    sized: tuple[str, ...] = ()  # the single settings that the task's `defaults` function has chosen

    @property
    def experiment(self) -> str:
        return self.request.experiment

    def __getitem__(self, name: str) -> Any:
        """Return a setting or a section by its dotted name."""
        return self.values[name]


@dataclass
class BaseModels:
    """The trained models that a run builds on. They travel beside the settings, which are plain data."""

    source: TrainedModel | None  # the model in `init_from`. `fit` lets go of it once it has copied the weights.
    parts: dict[str, TrainedModel]  # by the names of their stages
