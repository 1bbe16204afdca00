"""The errors that users see, and how a library's exception becomes one."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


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
    except (Interrupted, KeyboardInterrupt) as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        sys.exit(130)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
