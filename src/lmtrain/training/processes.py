"""Calls a function in fresh processes that live and die together: the ranks of one machine, or a sweep's job.

Lightning's launcher would run the user's whole script or sweep again in every rank, and it kills its own process
when a rank fails.

They talk through the files of a private folder. On Windows a thread that waits on standard input hangs numpy's import
(numpy issue 24290), and one process cannot send another a signal that it could save on.
"""

import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from filelock import FileLock, Timeout

from lmtrain import startup
from lmtrain.core import signals
from lmtrain.errors import Interrupted, Killed, LostRank, UserError, first_line
from lmtrain.files.output import prepare_standard_streams

GRACE_SECONDS = 10  # for the other ranks to end by themselves, once one has failed
QUIET_TORCH = {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # its C++ warnings pass our logs by, and come from every rank
_OUTCOME = "LMTRAIN_OUTCOME"  # the variable that names the file for a started process's result
_FUNCTION, _STOP, _PARENT = "function", "stop", "parent.lock"  # the parent holds the lock for as long as it lives
_POLL_SECONDS = 0.05


def run(function: Callable[[], Any], count: int, should_stop: Callable[[], bool] = lambda: False) -> Any:
    """Return what the first process returns, or raise what made any of them fail."""
    environment = _environment(count)
    with signals.deferred() as received, ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="lmtrain-", ignore_cleanup_errors=True)))
        stack.enter_context(FileLock(folder / _PARENT))
        (folder / _FUNCTION).write_bytes(pickle.dumps(function))
        files = [folder / str(rank) for rank in range(count)]
        ranks = [_start(environment | {"LOCAL_RANK": file.name, _OUTCOME: str(file)}, stack) for file in files]
        _wait(ranks, lambda: bool(received) or should_stop(), folder / _STOP)
        outcomes = [_outcome(process, file) for process, file in zip(ranks, files, strict=True)]
        failures = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
        if failures:
            raise min(failures, key=lambda failure: isinstance(failure, LostRank))  # the cause, not its echo
    return outcomes[0]


def leave(error: BaseException) -> NoReturn:
    """Report a failure and end this process at once.

    Python's exit hooks would close the process group, which under NCCL waits for peers that are waiting for this rank.
    """
    if _OUTCOME in os.environ:
        Path(os.environ[_OUTCOME]).write_bytes(pickle.dumps(error))
    else:
        print(f"Error: {error}", file=sys.stderr)
    exit_now(1)


def exit_now(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _environment(count: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with socket.create_server(("127.0.0.1", 0)) as unused:
        meeting_place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1])}
    threads = {"OMP_NUM_THREADS": str(max(1, cores // count))} if count > 1 else {}
    one_of_several_machines = "NODE_RANK" in os.environ
    environment = QUIET_TORCH | threads | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return meeting_place | environment if one_of_several_machines else environment | meeting_place


def _start(environment: dict[str, str], stack: ExitStack) -> subprocess.Popen:
    process = subprocess.Popen([sys.executable, "-m", __name__], stdin=subprocess.DEVNULL, env=environment)
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def _wait(ranks: list[subprocess.Popen], should_stop: Callable[[], bool], stop_file: Path) -> None:
    deadline = float("inf")
    while time.monotonic() < deadline:
        codes = [process.poll() for process in ranks]
        if None not in codes:
            return
        if any(codes):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if should_stop():
            stop_file.touch()
        time.sleep(_POLL_SECONDS)


def _outcome(process: subprocess.Popen, file: Path) -> Any:
    with suppress(FileNotFoundError, EOFError):
        return pickle.loads(file.read_bytes())
    if process.returncode is None:
        return LostRank()
    if file.with_name(_STOP).exists() or -process.returncode in signals.STOP_SIGNALS:  # before it began to train
        return Interrupted()
    ending = signal.strsignal(-process.returncode) if process.returncode < 0 else f"status {process.returncode}"
    return Killed(f"A training process ended without warning ({ending}).")


def _follow_parent(folder: Path) -> None:
    """Turn the parent's request to stop into a signal, and return once the parent has died."""
    lock = FileLock(folder / _PARENT)
    was_told = False
    while folder.exists():
        with suppress(Timeout), lock.acquire(blocking=False):
            break
        if not was_told and (folder / _STOP).exists():
            was_told = True
            signal.raise_signal(signal.SIGTERM)
        time.sleep(_POLL_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)


def _serve() -> None:
    """Run the function in the parent's folder, and leave its result or its error there."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes a Ctrl-C on
    os.dup2(2, 1)  # standard output is for the parent's summary alone
    prepare_standard_streams()
    startup.begin_command()
    file = Path(os.environ[_OUTCOME])
    signals.exit_after(lambda: _follow_parent(file.parent))
    try:
        function = pickle.loads(file.with_name(_FUNCTION).read_bytes())
        file.write_bytes(pickle.dumps(function()))
    except (UserError, Interrupted) as error:
        leave(error)
    except Exception as error:
        traceback.print_exc()
        leave(UserError(f"Training failed: {first_line(error)}"))


if __name__ == "__main__":
    _serve()
