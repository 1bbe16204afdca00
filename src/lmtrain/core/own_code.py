"""Variants: built-in models whose network a user's own classes have built or changed.

A variant's record names those classes, under `own_code`. It opens only by building its network from them again, and it
is written in no other tool's format. A name in a record is never enough to have anything imported.
"""

import ast
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from lmtrain.core.settings import ModelConfig, build, flatten, import_target
from lmtrain.errors import UserError, as_user_error
from lmtrain.files.writing import read_yaml

_LIBRARIES = ("lmtrain", "torch", "lightning", "transformers", "abc", "builtins", "typing")
# A module's subclass that writes no other methods than these trains the built-in network, and makes no variant.
_TRAINING_ONLY = {
    *("losses", "training_step", "configure_optimizers", "start_from_data"),
    *("samples", "pictures", "notes", "predict_step"),
}
_RECORDS = ("run.json", "lmtrain.json")


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def is_own(name: str) -> bool:
    return name.partition(".")[0] not in _LIBRARIES


def mark(network: nn.Module, module: type, arguments: dict[str, Any]) -> None:
    """Note on a task's network which module builds it, if that or its config is the user's and may have changed it."""
    config = getattr(network, "config", None)
    if isinstance(config, ModelConfig) and (_may_change_network(module) or is_own(name_of(type(config)))):
        vars(network)["built_by"] = {"module": name_of(module), "arguments": arguments}


def _may_change_network(module: type) -> bool:
    """Whether a user's subclass of a task's module writes any method in which it could build another network."""
    own_classes = [base for base in module.__mro__ if is_own(name_of(base))]
    methods = {name for base in own_classes for name, value in vars(base).items() if hasattr(value, "__get__")}
    return bool(methods - _TRAINING_ONLY - {"__dict__", "__weakref__"})


def record_of(network: nn.Module) -> dict[str, Any] | None:
    """Describe the user's code in a network, or return None for a built-in one.

    `names` are the classes that it takes to build it, and `layers` those that must then be found in it.
    """
    config = getattr(network, "config", None)
    if not isinstance(config, ModelConfig):
        return None
    found = {"config": name_of(type(config))} if is_own(name_of(type(config))) else {}
    found |= getattr(network, "built_by", {})
    names = [*(found[role] for role in ("module", "config") if is_own(found.get(role, "lmtrain"))), *config.own_code]
    layers = sorted(filter(is_own, {name_of(type(layer)) for layer in network.modules()}))
    return found | {"names": names, "layers": layers} if names or layers else None


def refuse_in(network: nn.Module, tool: str) -> None:
    """Refuse to write a variant for another tool, which would run it as the built-in network."""
    own = record_of(network)
    if own:
        name = (own["names"] or own["layers"])[0]
        raise UserError(f"{tool} cannot run {name}, which is your own code. Export the model to a folder for lmtrain.")


def import_for(names: list[str], path: Path, config_dir: Path | None) -> None:
    """Import a variant's classes, as far as the user's folder vouches for them."""
    for name in names:
        module = name.rpartition(".")[0]
        if module == "__main__":  # a notebook or a script has no folder to name, and has run its code already
            continue
        if config_dir is None:
            raise UserError(
                f"{path} was trained with {name}, which is code of your own. Name the folder of that code: "
                "config_dir= in Python, or --config-dir to a command."
            )
        if module not in sys.modules and not _is_in(config_dir, name):
            raise UserError(
                f"{path} needs {name}, which {config_dir} neither defines nor names in a YAML file, so it is not "
                "imported. Name the folder that it was trained with."
            )
        if module not in sys.modules:
            import_target(name)


def configs_in(config_dir: Path) -> Iterator[dict[str, Any]]:
    """Read the user's own YAML files. Those of a stored model that lies in the same folder do not count."""
    for group in ("experiment", "model", "data"):
        if not any((config_dir / group / name).exists() for name in _RECORDS):
            yield from map(read_yaml, config_dir.glob(f"{group}/*.yaml"))


def _is_in(config_dir: Path, name: str) -> bool:
    if any(name in flatten(config).values() for config in configs_in(config_dir)):
        return True
    *module, wanted = name.split(".")
    folders = [config_dir.joinpath(*module[:depth]) for depth in range(len(module) + 1)]
    if not all(map(str.isidentifier, module)) or any((one / file).exists() for one in folders for file in _RECORDS):
        return False
    for file in filter(Path.is_file, (folders[-1].with_suffix(".py"), folders[-1] / "__init__.py")):
        with as_user_error(f"Cannot read {file}", "Fix it.", OSError, SyntaxError):
            statements = ast.walk(ast.parse(file.read_bytes()))
        if any(isinstance(statement, ast.ClassDef) and statement.name == wanted for statement in statements):
            return True
    return False


def imported(name: str, base: str) -> Any:
    """Find a subclass of the class called `base` among the modules that are imported. It imports none."""
    module, _, attribute = name.rpartition(".")
    found = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
    if not isinstance(found, type) or base not in map(name_of, found.__mro__):
        raise UserError(f"The model needs {name}, a subclass of {base}, and there is none. Define or import it first.")
    return found


def config_for(model: Any, record: Mapping[str, Any]) -> Any:
    """Return the model's config, as the user's own subclass if it was trained with one."""
    name = (record.get("own_code") or {}).get("config")
    return build(imported(name, name_of(ModelConfig)), record["model"]) if name else model.network.config


def rebuild(model: Any, record: Mapping[str, Any], path: Path) -> None:
    """Replace the built-in network of a model that has no weights yet by its variant, and likewise in its parts."""
    for name, part in model.parts.items():
        rebuild(part, record.get(name, {}), path)
    own = record.get("own_code")
    if not own:
        return
    if "module" in own:
        module = imported(own["module"], "lmtrain.core.module.TaskModule")
        with as_user_error(f"{own['module']} cannot build the network of {path}", "Restore that code.", TypeError):
            model.network = module.around(model, config=config_for(model, record), **own["arguments"]).network
    missing = set(own["layers"]) - {name_of(type(layer)) for layer in model.network.modules()}
    if missing:
        raise UserError(
            f"{path} was trained with the layer {min(missing)}, which its code does not build. "
            "Put that layer in place in the __init__ of your module's subclass."
        )
