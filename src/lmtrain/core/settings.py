"""From settings to objects. Each setting is checked against the signature that receives it, so that its name and
its range are written once.
"""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import wraps
from typing import Annotated, Any, ClassVar, ParamSpec, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError

from lmtrain.errors import UserError, as_user_error


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would take it for 0 or 1
        raise ValueError("input should be a number")
    return value


_NUMBER = BeforeValidator(_no_boolean)
Count = Annotated[int, Field(ge=1), _NUMBER]  # a whole number from 1
Natural = Annotated[int, Field(ge=0, lt=2**32), _NUMBER]  # a whole number from 0
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Share = Annotated[float, Field(ge=0, le=1), _NUMBER]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]

_RULES = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, arbitrary_types_allowed=True)

T = TypeVar("T")
P = ParamSpec("P")


def parameters(target: Callable[..., Any]) -> dict[str, Any]:
    """Return the annotation of each argument that the target takes by name."""
    try:
        signature = inspect.signature(target, eval_str=True)
    except NameError:  # a user's annotation names a type that is imported for type checkers alone
        signature = inspect.signature(target)
    return {
        name: Any
        if parameter.annotation is parameter.empty or isinstance(parameter.annotation, str)
        else parameter.annotation
        for name, parameter in signature.parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def setting_names(target: Callable[..., Any], prefix: str = "") -> set[str]:
    """Return the dotted names that the target takes. An argument that is a dataclass is a section of its own."""
    names = set()
    for name, annotation in parameters(target).items():
        if isinstance(annotation, type) and is_dataclass(annotation):
            names |= setting_names(annotation, f"{prefix}{name}.")
        else:
            names.add(prefix + name)
    return names


def checked(target: Callable[..., Any], values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert each value to the type of the target's argument of that name, and refuse one that is out of range.

    Values that the target does not name pass unchanged.
    """
    annotations, result = parameters(target), dict(values)
    for name, value in values.items():
        if name not in annotations:
            continue
        if is_dataclass(annotations[name]) and isinstance(value, Mapping):
            result[name] = checked(annotations[name], value, f"{prefix}{name}.")
            continue
        try:
            with suppress(PydanticUserError):  # pydantic cannot check every type that a user's code may name
                result[name] = TypeAdapter(annotations[name], config=_RULES).validate_python(value)
        except ValidationError as error:
            reasons = dict.fromkeys(problem["msg"].removeprefix("Value error, ").lower() for problem in error.errors())
            raise UserError(f"{prefix}{name}={value} is not allowed: {'; or '.join(reasons)}.") from None
    return result


def build(target: Callable[..., T], values: Mapping[str, Any]) -> T:
    """Call the target with those of the values that it takes, after checking them."""
    return call(target, {name: values[name] for name in parameters(target) if name in values})


def call(target: Callable[..., T], values: Mapping[str, Any]) -> T:
    """Call the target with the checked values. An argument that is a dataclass is built from its own section."""
    annotations, arguments = parameters(target), checked(target, values)
    for name, value in arguments.items():
        if is_dataclass(annotations.get(name)) and isinstance(value, Mapping):
            arguments[name] = call(annotations[name], value)
    return target(**arguments)


def keeps_settings(function: Callable[P, T]) -> Callable[P, T]:
    """Let the factory that a function returns tell, in `settings`, the section that would make it again."""

    @wraps(function)
    def make(*arguments: P.args, **keywords: P.kwargs) -> T:
        bound = inspect.signature(function).bind(*arguments, **keywords)
        bound.apply_defaults()
        factory = function(*arguments, **keywords)
        vars(factory)["settings"] = {"_target_": f"{function.__module__}.{function.__name__}", **bound.arguments}
        return factory

    return make


def is_plain(value: Any) -> bool:
    """Whether the value can be stored as JSON, and so in a checkpoint that is read without running code."""
    if isinstance(value, dict | list | tuple):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (str, int, float, bool, type(None))


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings under their dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


class ModelConfig:
    """A frozen dataclass of a network's settings extends this. Its fields are the experiment's `model.` settings."""

    kind: ClassVar[str]  # the task's name in `lmtrain.tasks`
    training_only: ClassVar[tuple[str, ...]] = ()  # the settings that a fine-tune may change
    code_settings: ClassVar[tuple[str, ...]] = ()  # those that name a class of the user's own

    @property
    def own_code(self) -> list[str]:
        """The names of the user's classes that the network is built from."""
        return [getattr(self, name) for name in self.code_settings if getattr(self, name)]

    @property
    def sizes(self) -> dict[str, Any]:
        """The settings that a set of weights belongs to, with each default worked out."""
        return {name: value for name, value in vars(self).items() if name not in self.training_only}


def check_heads(width: int, heads: int) -> None:
    if width % (2 * heads):
        raise UserError(
            f"model.width={width} does not split into model.heads={heads} heads of an even size, "
            f"which rotary positions need. Use a multiple of {2 * heads}."
        )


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


def targets_in(settings: Any) -> set[str]:
    """Return all that these settings would import: their `module`, and each `_target_` at any depth."""
    has_module = isinstance(settings, Mapping) and "module" in settings
    return _nested_targets(settings) | ({str(settings["module"])} if has_module else set())


def _nested_targets(value: Any) -> set[str]:
    if isinstance(value, list | tuple):
        return {target for item in value for target in _nested_targets(item)}
    if not isinstance(value, Mapping):
        return set()
    own = {str(value["_target_"])} if "_target_" in value else set()
    return own | _nested_targets(list(value.values()))
