"""Calls a function in fresh processes that live and die together: the ranks of one machine, or a sweep's job.

Lightning's launcher would run the user's whole script or sweep again in every rank, and it kills its own process
when a rank fails.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from tempfile import TemporaryFile
from typing import IO, Any

from lmtrain.core import signals
from lmtrain.errors import Interrupted, Killed, LostRank, UserError, first_line
from lmtrain.files.output import prepare_standard_streams

GRACE_SECONDS = 10  # for the other ranks to end by themselves, once one has failed
QUIET_TORCH = {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # its C++ warnings pass our logs by, and come from every rank


def run(function: Callable[[], Any], count: int, should_stop: Callable[[], bool] = lambda: False) -> Any:
    """Return what the first process returns, or raise what made any of them fail."""
    payload, environment = pickle.dumps(function), _environment(count)
    with signals.deferred() as received, ExitStack() as stack:
        files = [stack.enter_context(TemporaryFile()) for _ in range(count)]
        ranks = [_start(environment | {"LOCAL_RANK": str(rank)}, file, stack) for rank, file in enumerate(files)]
        for process in ranks:
            assert process.stdin
            with suppress(BrokenPipeError):  # it is dead already, which `_wait` finds
                pickle.dump(payload, process.stdin)
                process.stdin.flush()
        _wait(ranks, lambda: bool(received) or should_stop())
        outcomes = [_outcome(process, file) for process, file in zip(ranks, files, strict=True)]
        failures = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
        if failures:
            raise min(failures, key=lambda failure: isinstance(failure, LostRank))  # the cause, not its echo
    return outcomes[0]


def _environment(count: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with socket.create_server(("127.0.0.1", 0)) as unused:
        meeting_place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1])}
    threads = {"OMP_NUM_THREADS": str(max(1, cores // count))} if count > 1 else {}
    one_of_several_machines = "NODE_RANK" in os.environ
    environment = QUIET_TORCH | threads | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return meeting_place | environment if one_of_several_machines else environment | meeting_place


def _start(environment: dict[str, str], outcome: IO[bytes], stack: ExitStack) -> subprocess.Popen:
    process = subprocess.Popen([sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=outcome, env=environment)
    stack.callback(_end, process)
    return process


def _end(process: subprocess.Popen) -> None:
    process.kill()
    process.communicate()


def _wait(ranks: list[subprocess.Popen], should_stop: Callable[[], bool]) -> None:
    deadline, told = float("inf"), False
    while None in (codes := [process.poll() for process in ranks]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if not told and (told := should_stop()):
            for process in ranks:
                process.terminate()
        time.sleep(0.05)


def _outcome(process: subprocess.Popen, file: IO[bytes]) -> Any:
    file.seek(0)
    with suppress(EOFError):
        return pickle.load(file)
    if process.returncode is None:
        return LostRank()
    if -process.returncode in signals.STOP_SIGNALS:  # before it began to train
        return Interrupted()
    ending = signal.strsignal(-process.returncode) if process.returncode < 0 else f"status {process.returncode}"
    return Killed(f"A training process ended without warning ({ending}).")


def _serve() -> None:
    """Run the function that comes on standard input, and send its result or its error back on standard output."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes a Ctrl-C on as SIGTERM
    prepare_standard_streams()
    payload = pickle.load(sys.stdin.buffer)
    signals.exit_after(lambda: os.read(0, 1))  # the pipe closes however the parent ends
    with os.fdopen(os.dup(1), "wb") as channel:
        os.dup2(2, 1)
        try:
            outcome = pickle.loads(payload)()
        except (UserError, Interrupted) as error:
            outcome = error
        except Exception as error:
            traceback.print_exc()
            outcome = UserError(f"Training failed: {first_line(error)}")
        pickle.dump(outcome, channel)
    sys.exit(isinstance(outcome, BaseException))


if __name__ == "__main__":
    _serve()
