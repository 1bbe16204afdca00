"""The processes that train a run: this one, ranks that it starts, or ranks that torchrun or SLURM started."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning import Trainer

from lmtrain.config.settings import Section
from lmtrain.config.trainer import count_ranks, devices_per_node, on_this_machine
from lmtrain.core import hardware
from lmtrain.core.data import TaskData
from lmtrain.core.stored import RUN_FILE
from lmtrain.errors import Interrupted, LostRank, UserError, as_user_error
from lmtrain.training import logs, processes
from lmtrain.training.cluster import (
    ReplicatedStrategy,
    cluster_environment,
    is_lost_contact,
)
from lmtrain.training.run_folder import Run

log = logging.getLogger(__name__)


T = TypeVar("T")
_CHECK_ADDRESS = "Check MASTER_ADDR and MASTER_PORT."


@dataclass
class Ranks:
    """This process prepares the run, and then trains it, or starts the ranks that do."""

    count: int
    # A sweep must outlive a job that the system kills, so even a single rank of it gets a process of its own.
    is_sweep_job: bool = False
    should_stop: Callable[[], bool] = lambda: False
    number: int = 0  # this process's rank

    @property
    def is_first(self) -> bool:
        return self.number == 0

    def on_first(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the function on the first rank alone. Every rank gets its result, or its UserError."""
        return function(*arguments)

    def on_each(self, function: Callable[[], T], run: Run) -> T:
        """Call the function on every rank, each with a log file in the run folder. The first rank gets its result."""
        logs.write_to(run.path, self.number)
        if self.count == 1 and not self.is_sweep_job:
            return function()
        return processes.run(partial(_in_child, function, run), self.count, self.should_stop)

    @contextmanager
    def enter_on_first(self, context: AbstractContextManager[T]) -> Iterator[T]:
        """Enter the context on the first rank alone. Every rank gets its value."""
        with ExitStack() as stack:
            yield self.on_first(stack.enter_context, context)

    def check_access(self, run: Run, data: TaskData) -> None:
        """Refuse to train on a machine that cannot see the files that the first rank has written."""
        if not (run.path / RUN_FILE).exists():
            raise UserError(f"This machine lacks {run}. Set a run_dir that all machines share.")
        data.check_reach()


class LaunchedRanks(Ranks):
    """This process is one of several that all run the same code, and the first of them prepares the run."""

    def __init__(self, count: int, number: int) -> None:
        super().__init__(count, number=number)
        self.shared_error: UserError | None = None
        self._patient_group = dist.new_group(backend="gloo", timeout=timedelta(days=7))  # a corpus can take hours

    def on_first(self, function: Callable[..., T], *arguments: Any) -> T:
        result: Any = LostRank()
        try:
            if self.is_first:
                result = function(*arguments)
        except UserError as error:
            result = error
        finally:
            received = [result]
            dist.broadcast_object_list(received, group=self._patient_group)
        if isinstance(received[0], UserError):
            self.shared_error = received[0]
            raise received[0]
        return result if self.is_first else received[0]

    def on_each(self, function: Callable[[], T], run: Run) -> T:
        logs.write_to(run.path, self.number)
        return function()


def with_ranks(
    function: Callable[[Ranks], T], trainer: Section, is_sweep_job: bool, should_stop: Callable[[], bool]
) -> T:
    """Call the function with the ranks that the `trainer` settings and the launcher, if there is one, make for."""
    trainer = on_this_machine(trainer)
    is_launched = cluster_environment(trainer).creates_processes_externally and count_ranks(trainer) > 1
    if is_sweep_job and (is_launched or trainer["num_nodes"] > 1):
        raise UserError("A sweep starts each job's ranks itself, on one machine. Leave out torchrun, srun and nodes.")
    if is_launched:
        return _as_launched_rank(function, trainer)
    if trainer["num_nodes"] > 1:  # there is no launcher, so this process acts as its machine's
        return processes.run(partial(_as_launched_rank, function, trainer), devices_per_node(trainer))
    with logs.captured():
        return function(Ranks(count_ranks(trainer), is_sweep_job, should_stop))


def _as_launched_rank(function: Callable[[Ranks], T], trainer: Section) -> T:
    environment = cluster_environment(trainer)
    number = environment.node_rank() * devices_per_node(trainer) + environment.local_rank()
    devices = {name: trainer[name] for name in ("accelerator", "devices", "num_nodes")}
    with logs.captured(terminal=number == 0):
        strategy = Trainer(**devices, strategy=ReplicatedStrategy(), plugins=[environment], logger=False).strategy
        log.info(f"Waiting for all {count_ranks(trainer)} ranks to start")
        with hardware.tf32(False), as_user_error("The ranks did not meet", _CHECK_ADDRESS, dist.DistError):
            strategy.setup_environment()  # the run's Trainer will find the process group ready
        ranks = LaunchedRanks(count_ranks(trainer), dist.get_rank())
        try:
            with heartbeat():
                outcome = _outcome_of_all(function, ranks)
        except BaseException as error:
            # Closing the group would wait for peers that are waiting for this rank, and so would Lightning's exit hook.
            atexit.register(processes.exit_now, 130 if isinstance(error, Interrupted | KeyboardInterrupt) else 1)
            if is_lost_contact(error):
                raise LostRank from None
            raise
        dist.destroy_process_group()
        if isinstance(outcome, UserError):
            raise outcome
        return outcome


def _outcome_of_all(function: Callable[[Ranks], T], ranks: LaunchedRanks) -> T | UserError:
    """Return the result, or a refusal that every rank has got. Raise what this rank may have met alone."""
    try:
        return function(ranks)
    except UserError as error:
        if error is ranks.shared_error:
            return error
        raise


def _in_child(function: Callable[[], T], run: Run) -> T:
    number = int(os.environ["LOCAL_RANK"])
    with logs.captured(terminal=number == 0):
        logs.write_to(run.path, number)
        return function()


TIMEOUT_VARIABLE, TIMEOUT_SECONDS = "LMTRAIN_RANK_TIMEOUT", 60


@contextmanager
def heartbeat() -> Iterator[None]:
    """Meet the other ranks several times a second in a thread, and end this process if they stay away.

    A short timeout on the training's own collectives would not do, as the first rank may work alone for hours.
    """
    seconds = os.environ.get(TIMEOUT_VARIABLE, str(TIMEOUT_SECONDS))
    if not seconds.isdecimal() or int(seconds) == 0:
        raise UserError(f"{TIMEOUT_VARIABLE}={seconds} is not a whole number of seconds. Fix it.")
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=int(seconds)))
    is_over = threading.Event()
    has_failed = False

    def beat() -> None:
        try:
            while not has_failed:
                all_are_over = torch.tensor(int(is_over.is_set()))
                dist.all_reduce(all_are_over, dist.ReduceOp.MIN, group)
                if all_are_over:
                    return
                time.sleep(0.25)
        except RuntimeError:
            if not is_over.wait(processes.GRACE_SECONDS):  # the main thread is stuck, and cannot say so itself
                processes.leave(LostRank())

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    except BaseException:
        has_failed = True
        raise
    finally:
        is_over.set()
    thread.join()
