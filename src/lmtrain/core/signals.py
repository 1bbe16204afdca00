"""Deferring Ctrl-C and other stop signals until the run can save."""

import inspect
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from lmtrain.errors import Interrupted

# SLURM warns with the signal that `--signal` names: USR1 by custom, and USR2 under submitit.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


@contextmanager
def deferred(on_signal: Callable[[], object] = lambda: None) -> Iterator[list[int]]:
    """Collect the signals in a list, for the block to act on. It ends in `Interrupted` if any came.

    Handlers that were set before, such as submitit's requeue, get their signals once the block is over.
    """
    received: list[int] = []

    def collect(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:  # a second Ctrl-C does not wait
            raise Interrupted
        received.append(number)
        on_signal()

    can_listen = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, collect) for number in STOP_SIGNALS if can_listen}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for number, handler in before.items():
            if number in received and callable(handler):
                with suppress(KeyboardInterrupt):  # it would replace `Interrupted`, which says how to resume
                    handler(number, inspect.currentframe())
    if received:
        raise Interrupted


def tie_worker_to_parent(worker: int) -> None:
    """Make a loader's worker ignore stop signals, and exit with its parent.

    Terminals and SLURM signal every process, but the workers must last until the step is over.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    if parent:
        exit_after(parent.join)


def exit_after(wait_for_parent: Callable[[], object]) -> None:
    """Exit this process once its parent has. An orphan would keep writing to the run folder, or keep its lock."""

    def watch() -> None:
        with suppress(OSError):  # what it watched went with the parent
            wait_for_parent()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
