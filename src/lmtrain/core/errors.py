"""The error that users see."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""


class OutOfMemory(UserError):
    pass


class Killed(UserError):
    """A training process died and left no word."""


class LostRank(UserError):
    def __str__(self) -> str:
        return "Another rank has failed or is out of reach. The same command continues from the last checkpoint."


class Interrupted(BaseException):
    """A signal stopped the run. Not a KeyboardInterrupt, which Lightning would turn into a bare exit."""


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """For entry points: end with the message and a non-zero status, not a traceback."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    except (Interrupted, KeyboardInterrupt) as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        sys.exit(130)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
