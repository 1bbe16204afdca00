"""Overrides as people type them, turned into what Hydra's grammar takes."""

import glob
import itertools
import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from lmtrain.errors import UserError, suggestion
from lmtrain.files.paths import StrPath, make_importable, user_path
from lmtrain.files.writing import DEEPEST, read_yaml
from lmtrain.tasks import TASKS

# The wheel has conf/ inside the package, and a checkout has it at the top.
CONF = next(path for path in (Path(__file__).parents[1] / "conf", Path(__file__).parents[3] / "conf") if path.is_dir())

_DEPTH_CHANGE = dict.fromkeys("[{(", 1) | dict.fromkeys("]})", -1)
_VERBATIM = (
    *("data.hub", "data.subset", "data.split", "data.text_column", "data.label_column"),
    *("data.source_lang", "data.target_lang", "data.columns", "data.symbol", "data.timezone"),
)


def choices(group: str) -> list[str]:
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))


def groups() -> list[str]:
    return [folder.name for folder in CONF.iterdir() if folder.is_dir()]


def use_config_dir(config_dir: StrPath) -> Path:
    """Check a user's folder of configs, and make the code in it importable."""
    folder = make_importable(config_dir)
    for file in folder.glob("*/*.yaml"):
        if (CONF / file.relative_to(folder)).exists() and not folder.samefile(CONF):
            raise UserError(f"{file} has the name of a built-in config, which Hydra would use instead. Rename it.")
        if file.parent.name in (*groups(), "hydra"):
            read_yaml(file)  # Hydra would answer one that is broken or nested too deeply with a traceback
    return folder


def is_path(key: str) -> bool:
    """Whether the setting names a file or a folder, as far as its name tells."""
    return key.endswith(("_path", ".path", "_dir")) or key in ("data.tokenizer", "data.events")


def _is_verbatim(key: str) -> bool:
    """Whether the setting's value is text that may hold anything, as a path or `train[:5%]` does."""
    return _may_be_a_path(key) or key in _VERBATIM


def _may_be_a_path(key: str) -> bool:
    names_a_model = key == "init_from" or any(key == stage.name for task in TASKS.values() for stage in task.stages)
    return names_a_model or is_path(key)


def asks_for_sweep(arguments: list[str]) -> bool:
    """Whether the command line starts a sweep."""
    if {"-c", "--cfg", "-h", "--help", "-i", "--info"} & {*arguments}:  # these only print
        return False
    return any(re.fullmatch(r"-m|--multirun|hydra.mode=MULTIRUN|\+?sweep=.*", argument) for argument in arguments)


def for_hydra(arguments: list[str], config_dir: Path | None = None, sweep: bool = False) -> list[str]:
    """Quote the paths, and add `++` so that every setting reaches our own check, which knows more names than YAML."""
    own_groups = {file.parent.name for file in config_dir.glob("*/*.yaml")} if config_dir else set()
    return [_rewrite(argument, own_groups, sweep) for argument in arguments]


def _rewrite(argument: str, own_groups: set[str], sweep: bool) -> str:
    key, equals, value = argument.partition("=")
    if key == ("hydra.sweep.dir" if sweep else "hydra.run.dir") and (sweep or "${" not in value):
        key = "run_dir"  # Hydra would make its folder before anything is checked
    if key in groups() and equals and re.fullmatch(r"null|true|false|[-.\d]*", value):  # Hydra wants text
        raise unknown_choice(key, value, choices(key))
    if not _is_verbatim(key.lstrip("+~")):
        depths = itertools.accumulate(_DEPTH_CHANGE.get(mark, 0) for mark in value)
        if max(depths, default=0) > DEEPEST or re.search(r"[\d_]{100}", value):
            raise UserError(f"{key} is nested too deeply, or has too many digits. Give it an ordinary value.")
    if not equals or key.startswith(("-", "~", "hydra")) or "/" in key or "@" in key:
        return argument
    if key.lstrip("+") in groups() and not value.startswith("{"):
        return argument.lstrip("+")  # conf/config.yaml lists each of our groups, so none has to be added
    if key.lstrip("+") in own_groups and not value.startswith("{"):
        return argument
    key = key.lstrip("+")
    is_quoted = re.fullmatch(r"(['\"]).*\1", value)
    if _is_verbatim(key) and value != "null" and not is_quoted:
        value = _quoted(key, value, sweep)
    return f"++{key}={value}"


def _quoted(key: str, value: str, sweep: bool) -> str:
    """Quote a value that may hold anything. A list of paths stays a list, and a sweep's commas part its choices."""
    if not value:
        raise UserError(f"{key} is empty. Give it a value, or leave the setting out.")
    if key == "data.path" and re.fullmatch(r"\[[^][]+\]", value) and not user_path(value).exists():
        paths = [_with_variables(key, path.strip(" '\"")) for path in value[1:-1].split(",")]
        return f"[{','.join(map(quote, paths))}]"
    value = _with_variables(key, value)
    if sweep and key not in ("run_dir", "data.columns") and not exists(value):
        return ",".join(map(quote, value.split(",")))
    return quote(value)


def _with_variables(key: str, value: str) -> str:
    """Fill in a path's `${HOME}`, which a shell leaves as it is in quotes, and a notebook always."""
    if "${" not in value or not _may_be_a_path(key) or exists(value):
        return value
    value = os.path.expandvars(value)
    parent = str(Path(value).parent)
    is_in_a_folder_so_named = "${" in parent and exists(parent)
    if key == "run_dir" and "${" in value and not is_in_a_folder_so_named:
        raise UserError(f"run_dir={value} names a variable that is not set in the environment. Write the path out.")
    return value


def as_override(name: str, value: Any) -> str:
    return f"{name}={quote(value) if isinstance(value, str) else json.dumps(value)}"


def as_typed(settings: dict[str, Any]) -> str:
    """Write settings as a person would type them into a shell."""
    written = {name: value if isinstance(value, str) else json.dumps(value) for name, value in settings.items()}
    return shlex.join(f"{name}={value}" for name, value in written.items())


def quote(path: str) -> str:
    return QuotedString(path.replace("${", "\\${"), Quote.single).with_quotes()  # `${` would start an interpolation


def exists(pattern: str) -> bool:
    """Whether the path exists, or as a glob matches any."""
    path = user_path(pattern)
    return path.exists() or bool(glob.glob(str(path)))  # noqa: PTH207


def unknown_choice(group: str, wrong: str | None, known: list[str]) -> UserError:
    problem = f"There is no {group}={wrong}.{suggestion(wrong, known)}" if wrong else f"Say which {group} to use."
    return UserError("\n".join([f"{problem} The choices are:", *(f"  {group}={name}" for name in known)]))
