"""Noticing that a rank of another machine has died or is out of reach.

A short timeout on the training's own collectives would not do, as the first rank may work alone for hours.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from lmtrain.errors import LostRank, UserError
from lmtrain.training import processes

TIMEOUT_VARIABLE, TIMEOUT_SECONDS = "LMTRAIN_RANK_TIMEOUT", 60


@contextmanager
def heartbeat() -> Iterator[None]:
    """Meet the other ranks several times a second in a thread, and end this process if they stay away."""
    if not (seconds := os.environ.get(TIMEOUT_VARIABLE, str(TIMEOUT_SECONDS))).isdecimal() or not int(seconds):
        raise UserError(f"{TIMEOUT_VARIABLE}={seconds} is not a whole number of seconds. Fix it.")
    group, is_over = dist.new_group(backend="gloo", timeout=timedelta(seconds=int(seconds))), threading.Event()
    has_failed = False

    def beat() -> None:
        try:
            while not has_failed:
                dist.all_reduce(all_are_over := torch.tensor(int(is_over.is_set())), dist.ReduceOp.MIN, group)
                if all_are_over:
                    return
                time.sleep(0.25)
        except RuntimeError:
            if not is_over.wait(processes.GRACE_SECONDS):  # the main thread is stuck, and cannot say so itself
                processes.leave(LostRank())

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    except BaseException:
        has_failed = True
        raise
    finally:
        is_over.set()
    thread.join()
