import os
import time
from functools import partial
from pathlib import Path

import pytest

from lmtrain import UserError
from lmtrain.errors import Interrupted
from lmtrain.training import processes

# As NCCL does, the failing rank's exit hook waits for a peer that is waiting for it.
FAILS_WITH_A_HOOK_THAT_HANGS = """
import atexit, os, time
atexit.register(time.sleep, 100)
1 / 0 if os.environ["LOCAL_RANK"] == "1" else time.sleep(100)
"""
SAVES_WHEN_TOLD = """
import pathlib, time
from lmtrain.core import signals
with signals.deferred() as received:
    pathlib.Path("ready").touch()
    while not received:
        time.sleep(0.01)
    pathlib.Path("saved").touch()
"""


def test_a_failed_rank_leaves_without_its_exit_hooks_and_the_others_are_ended(monkeypatch):
    monkeypatch.setattr(processes, "GRACE_SECONDS", 0)
    give_up = time.monotonic() + 60
    with pytest.raises(UserError, match="division by zero"):
        processes.run(
            partial(exec, FAILS_WITH_A_HOOK_THAT_HANGS),
            2,
            lambda: time.monotonic() > give_up and pytest.fail("It hangs."),
        )


def test_a_process_is_stopped_without_a_signal_from_outside_and_saves(monkeypatch):
    monkeypatch.setattr(processes.subprocess.Popen, "terminate", processes.subprocess.Popen.kill)  # as on Windows
    with pytest.raises(Interrupted):
        processes.run(partial(exec, SAVES_WHEN_TOLD), 1, Path("ready").exists)
    assert Path("saved").exists()


def test_a_process_has_no_pipe_on_its_standard_input():
    assert os.path.samestat(processes.run(partial(os.fstat, 0), 1), Path(os.devnull).stat())
