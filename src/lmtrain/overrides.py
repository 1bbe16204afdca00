"""Overrides as people type them, turned into what Hydra's grammar takes."""

import glob
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from lmtrain.core.errors import UserError
from lmtrain.core.files import StrPath, user_path
from lmtrain.core.settings import suggestion

# The wheel has conf/ inside the package, and a checkout has it at the top.
CONF = next(path for path in (Path(__file__).parent / "conf", Path(__file__).parents[2] / "conf") if path.is_dir())


def choices(group: str) -> list[str]:
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))


def groups() -> list[str]:
    return [folder.name for folder in CONF.iterdir() if folder.is_dir()]


def admit(config_dir: StrPath) -> Path:
    """Let this process, and those that it starts, import the code in a user's folder of configs."""
    folder = user_path(config_dir).absolute()
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}. Give --config-dir one that holds experiment/NAME.yaml.")
    for file in folder.glob("*/*.yaml"):
        if (CONF / file.relative_to(folder)).exists() and not folder.samefile(CONF):
            raise UserError(f"{file} has the name of a built-in config, which Hydra would use instead. Rename it.")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))
    return folder


def is_path(key: str) -> bool:
    return key in ("init_from", "tokenizer", "data.tokenizer") or key.endswith(("_path", ".path", "_dir"))


def _is_verbatim(key: str) -> bool:
    """Whether the value is text that may hold anything, as `train[:5%]` does."""
    names = ("hub", "subset", "split", "text_column", "source_lang", "target_lang", "columns", "symbol", "timezone")
    return is_path(key) or key in (f"data.{name}" for name in names)


def asks_for_sweep(arguments: list[str]) -> bool:
    if {"-c", "--cfg", "-h", "--help", "-i", "--info"} & {*arguments}:  # these only print
        return False
    return any(re.fullmatch(r"-m|--multirun|hydra.mode=MULTIRUN|\+?sweep=.*", argument) for argument in arguments)


def for_hydra(arguments: list[str], sweep: bool = False) -> list[str]:
    """Quote the paths, and let every setting through to our own check, which knows the names that YAML omits."""
    return [_rewrite(argument, sweep) for argument in arguments]


def _rewrite(argument: str, sweep: bool) -> str:
    key, equals, value = argument.partition("=")
    if key in groups() and equals and re.fullmatch(r"null|true|false|[-.\d]*", value):  # Hydra wants text
        raise unknown_choice(key, value, choices(key))
    if not equals or key.startswith(("-", "~", "hydra")) or "/" in key or "@" in key or key.lstrip("+") in groups():
        return argument
    key = key.lstrip("+")
    if _is_verbatim(key) and value != "null" and not re.fullmatch(r"(['\"]).*\1", value):  # unless quoted already
        if not value:
            raise UserError(f"{key} is empty. Give it a value, or leave the setting out.")
        several = sweep and key not in ("run_dir", "data.columns") and not _exists(value)
        value = ",".join(map(quote, value.split(",") if several else [value]))
    return f"++{key}={value}"


def quote(path: str) -> str:
    return QuotedString(path.replace("${", "\\${"), Quote.single).with_quotes()  # `${` would start an interpolation


def _exists(pattern: str) -> bool:
    path = user_path(pattern)
    return path.exists() or bool(glob.glob(str(path)))  # noqa: PTH207


def typed_keys(overrides: Collection[str]) -> set[str]:
    return {override.partition("=")[0].lstrip("+~") for override in overrides}


def unknown_choice(group: str, wrong: str | None, known: list[str]) -> UserError:
    problem = f"There is no {group}={wrong}.{suggestion(wrong, known)}" if wrong else f"Say which {group} to use."
    return UserError("\n".join([f"{problem} The choices are:", *(f"  {group}={name}" for name in known)]))
