"""Checks settings against the signature that receives them, so that a name and its range are written once."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from lmtrain.core.errors import UserError


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would take it for 0 or 1
        raise ValueError("input should be a number")
    return value


_NUMBER = BeforeValidator(_no_boolean)
Count = Annotated[int, Field(ge=1), _NUMBER]
Natural = Annotated[int, Field(ge=0, lt=2**32), _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Share = Annotated[float, Field(ge=0, le=1), _NUMBER]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]

_RULES = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


def parameters(target: Callable[..., Any]) -> dict[str, Any]:
    """The annotation of each argument that the target takes by name."""
    return {
        name: Any if parameter.annotation is parameter.empty else parameter.annotation
        for name, parameter in inspect.signature(target, eval_str=True).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def setting_names(target: Callable[..., Any], prefix: str = "") -> set[str]:
    """The dotted names that the target takes. An argument that is a dataclass is a section of its own."""
    names = set()
    for name, annotation in parameters(target).items():
        names |= setting_names(annotation, f"{prefix}{name}.") if _is_section(annotation) else {prefix + name}
    return names


def build(target: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    sections = {name: kind for name, kind in parameters(target).items() if _is_section(kind) and name in values}
    return target(**{**values, **{name: build(kind, values[name]) for name, kind in sections.items()}})


def _is_section(annotation: Any) -> bool:
    return is_dataclass(annotation)


def checked(target: Callable[..., Any], values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values, each converted to its argument's type. Those that the target does not name pass unchanged."""
    annotations, result = parameters(target), {}
    for name, value in values.items():
        if _is_section(annotations.get(name)):
            result[name] = checked(annotations[name], value, f"{prefix}{name}.")
            continue
        try:
            result[name] = TypeAdapter(annotations.get(name, Any), config=_RULES).validate_python(value)
        except ValidationError as error:
            reasons = dict.fromkeys(problem["msg"].removeprefix("Value error, ").lower() for problem in error.errors())
            raise UserError(f"{prefix}{name}={value} is not allowed: {'; or '.join(reasons)}.") from None
    return result


def suggestion(name: str, known: Iterable[str]) -> str:
    """Offers the nearest known name, if any is near. The last part counts most: `lr` finds `optim.lr`."""

    def likeness(candidate: str) -> float:
        whole = difflib.SequenceMatcher(None, name, candidate).ratio()
        last = difflib.SequenceMatcher(None, name.rpartition(".")[2], candidate.rpartition(".")[2]).ratio()
        return whole + 2 * last**2

    best = max(sorted(known), key=likeness)
    return f" Did you mean {best}?" if likeness(best) > 1.4 else ""


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat
