"""What makes a command start and end sooner. A program that imports lmtrain keeps its own settings."""

import atexit
import gc
import time

BEGAN = time.monotonic()  # a command imports this file first
_USUAL, _RARE = gc.get_threshold()[0], 200_000


def begin_command() -> None:
    """Call it before torch is imported. The collector would visit the libraries' million objects again and again."""
    gc.set_threshold(_RARE)
    atexit.register(gc.freeze)


def begin_training() -> None:
    """Collect garbage as usual from here on, because a cycle may hold a batch."""
    if gc.get_threshold()[0] == _RARE:
        gc.set_threshold(_USUAL)
