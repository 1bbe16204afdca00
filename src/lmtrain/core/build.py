"""Turning checked settings into a task's data module and LightningModule."""

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from lmtrain.core.settings import call
from lmtrain.errors import as_user_error

if TYPE_CHECKING:
    from lmtrain.core.data import TaskData
    from lmtrain.core.module import TaskModule

Values = Mapping[str, Any]


def import_target(name: str) -> Any:
    """Import the class or function of a dotted name. Never pass it a name from a stored model unchecked."""
    remedy = "Your own code belongs in the --config-dir folder."
    with as_user_error(f"Cannot import {name}", remedy, ImportError, AttributeError, TypeError, ValueError):
        return pkgutil.resolve_name(name)


def build_section(section: Values, **extra: Any) -> Any:
    """Call a section's `_target_` with its other settings."""
    arguments = as_plain(section) | extra
    return call(import_target(arguments.pop("_target_")), arguments)


def as_plain(value: Any) -> Any:
    """Turn frozen sections, at any depth, into dicts."""
    return {name: as_plain(item) for name, item in value.items()} if isinstance(value, Mapping) else value


def build_data(values: Values) -> "TaskData":
    return build_section(values["data"], seed=values["seed"])


def build_module(values: Values, data: "TaskData", parts: Values) -> "TaskModule":
    """Build the module with fresh weights. `parts` are the trained models that it builds on, by name."""
    decided_by_data = data.for_module()
    torch.manual_seed(values["seed"])
    sections = [build_section(values[name]) for name in ("model", "optim", "schedule")]
    return import_target(values["module"])(*sections, seed=values["seed"], **decided_by_data, **parts)
