"""Keeping the CPU's threads at work while other programs take some of the cores.

The threads meet after every operation, and spin until all have come. So one that shares its core with another program
stalls them all. Fewer threads would round sums differently, and the weights would depend on the machine's load. Instead
the same threads move to the cores that are free, and there sleep while they wait.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

_LOOK_EVERY = 0.25  # seconds
_BUSY = 0.3  # the share of a core that other programs must take


@contextmanager
def sharing_cores(on_cpu: bool = True) -> Iterator[None]:
    """Watch the load from a thread. It needs Linux and GNU OpenMP, which torch's wheels for Linux have."""
    can_move = hasattr(os, "sched_setaffinity") and hasattr(ctypes.CDLL(None), "GOMP_parallel")
    is_placed = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"} & {*os.environ}
    if not (on_cpu and can_move and torch.get_num_threads() > 1) or is_placed:
        yield
        return
    is_over = threading.Event()
    watcher = threading.Thread(target=_watch, args=(torch.get_num_threads(), is_over), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()


def count_free(idle: float, own: float, cores: int) -> int:
    """Return how many cores other programs leave, from the cores' idle time and our own use, both in cores."""
    return max(1, min(cores, int(idle + own + _BUSY)))


def _watch(threads: int, is_over: threading.Event) -> None:
    cores, kept = os.sched_getaffinity(0), None
    with suppress(OSError), ExitStack() as crowded:  # a sandbox may hide /proc, or forbid moving a thread
        before = _clocks(cores)
        while not is_over.wait(_LOOK_EVERY):
            now = _clocks(cores)
            idle, own = ((now[clock] - before[clock]) / (now[0] - before[0]) for clock in (1, 2))
            before, free = now, count_free(idle, own, len(cores))
            wanted = free if free < min(threads, len(cores)) else None
            if wanted != kept or (kept and idle > 1 - _BUSY):  # the second: we share a core while another is idle
                crowded.close()
                kept = None if kept else wanted
                if kept:
                    crowded.enter_context(_on_fewer(cores, kept))


def _clocks(cores: set[int]) -> tuple[float, float, float]:
    """Return the time, the idle time of the cores, and this process's CPU time."""
    names = {f"cpu{core}" for core in cores}
    rows = [line.split() for line in Path("/proc/stat").read_text("ascii").splitlines()]
    ticks = sum(int(row[column]) for row in rows if row[0] in names for column in (4, 5, 8))  # idle, iowait, steal
    return time.monotonic(), ticks / os.sysconf("SC_CLK_TCK"), time.process_time()


@contextmanager
def _on_fewer(cores: set[int], count: int) -> Iterator[None]:
    """Keep to some of the cores, and wait without spinning. The kernel moves the other programs to the rest."""
    libc, is_over = ctypes.CDLL(None), threading.Event()

    def hold_idle_team() -> None:
        # GNU OpenMP reads its spin count once, but all but stops spinning while it has more threads than cores.
        libc.GOMP_parallel(libc.getpid, None, len(cores) + 1, 0)
        is_over.wait()

    current = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[36])  # the main thread's core
    threading.Thread(target=hold_idle_team, daemon=True).start()
    try:
        _move_to({*sorted(cores, key=lambda core: (core < current, core))[:count]})
        yield
    finally:
        is_over.set()
        _move_to(cores)


def _move_to(cores: set[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):  # it has just ended
            os.sched_setaffinity(int(thread.name), cores)
