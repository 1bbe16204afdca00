"""The errors that users see, how a library's exception becomes one, and how a mistyped name is answered."""

import difflib
import inspect
import os
import reprlib
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar, get_args

T = TypeVar("T")
P = ParamSpec("P")


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


class OutOfMemory(UserError):
    """Training ran out of memory, on the device or on the host."""


class Killed(UserError):
    """A training process died without reporting an error."""


class LostRank(UserError):
    """This rank stopped because another one failed."""

    def __str__(self) -> str:
        return "Another rank has failed or is out of reach. The same command continues from the last checkpoint."


class Interrupted(BaseException):
    """A signal stopped the run. It is not a KeyboardInterrupt, which Lightning would turn into a bare exit."""


@contextmanager
def as_user_error(problem: str, remedy: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn an exception of these kinds into a UserError that reads "problem: cause. remedy".

    With no kinds it takes any exception, for the libraries whose errors share no narrower base.
    """
    caught = kinds or (Exception,)
    try:
        yield
    except caught as error:
        cause = getattr(error, "strerror", None) or first_line(error)  # an OSError's own text repeats the path
        raise UserError(f"{problem}: {cause.rstrip('.')}. {remedy}") from error


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """End a command with the error's message and a non-zero status, instead of a traceback."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    except ValueError as error:  # any text that is read as a number can hit Python's limit on digits
        if "integer string conversion" not in str(error):
            raise
        sys.exit(
            f"Error: A number in the command or its files has over {sys.get_int_max_str_digits():,} digits. Fix it."
        )
    except (Interrupted, KeyboardInterrupt) as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        sys.exit(130)


def exit_quietly_on_ctrl_c() -> None:
    """End a command at once if Ctrl-C comes during an import.

    A KeyboardInterrupt there is swallowed by some libraries, and turned into other errors by their compiled parts.
    """

    def interrupt(number: int, frame: FrameType | None) -> None:
        codes = [caller.f_code for caller, _ in traceback.walk_stack(frame)]
        if codes[0].co_name == "<module>" or any(code.co_filename.startswith("<frozen importlib") for code in codes):
            with suppress(OSError):
                os.write(2, b"Interrupted.\n")
            os._exit(130)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job must go on ignoring it
        signal.signal(signal.SIGINT, interrupt)


def brief(value: object) -> str:
    """Show a user's value in a message, however large or deeply nested it is."""
    return reprlib.repr(value)[:60]


def first_few(names: Sequence[str], most: int) -> str:
    """List some names in a message, and count the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def refuses_unknown_options(method: Callable[P, T], aliases: Mapping[str, str] | None = None) -> Callable[P, T]:
    """Make a method answer an unknown keyword with a UserError that names the nearest. `aliases` are other names.

    Keywords that several methods share come as `**options: Unpack[SomeTypedDict]`. Each of them then shows in the
    signature, for `help()` and the command, and one that is None is left out, so that it gets its default.
    """
    signature = inspect.signature(method)
    own = [option for option in signature.parameters.values() if option.kind is not option.VAR_KEYWORD]
    shared = _shared_keywords(signature)
    signature = signature.replace(parameters=[*own, *shared.values()])
    known = signature.parameters
    names = [name for name, option in known.items() if name != "self" and option.kind is not option.VAR_POSITIONAL]
    listing = f"The options are {', '.join(name for name in names if known[name].default is not known[name].empty)}."

    @wraps(method)
    def checked_method(*arguments: Any, **options: Any) -> T:
        for alias, name in (aliases or {}).items():
            if alias in options and name in options:
                raise UserError(f"{alias} is another name for {name}. Give one of them.")
            if alias in options:
                options[name] = options.pop(alias)
        unknown = options.keys() - known
        if unknown:
            raise UserError(f"There is no option {min(unknown)}.{suggestion(min(unknown), names)} {listing}")
        given = {name: value for name, value in options.items() if value is not None or name not in shared}
        return method(*arguments, **given)

    checked_method.__signature__ = signature  # type: ignore[attr-defined]
    return checked_method


def _shared_keywords(signature: inspect.Signature) -> dict[str, inspect.Parameter]:
    """Return the keys of the TypedDict that a signature's `**options` unpacks, as optional keywords."""
    for option in signature.parameters.values():
        if option.kind is option.VAR_KEYWORD:
            (typed_dict,) = get_args(option.annotation)
            return {
                name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
                for name, annotation in typed_dict.__annotations__.items()
            }
    return {}


def suggestion(name: str, known: Iterable[str]) -> str:
    """Suggest the nearest known name, if any is near. The last part counts most, so `lr` finds `optim.lr`."""

    def likeness(candidate: str) -> float:
        whole = difflib.SequenceMatcher(None, name, candidate).ratio()
        last = difflib.SequenceMatcher(None, name.rpartition(".")[2], candidate.rpartition(".")[2]).ratio()
        return whole + 2 * last**2

    best = max(sorted(known), key=likeness)
    return f" Did you mean {best}?" if likeness(best) > 1.4 else ""
