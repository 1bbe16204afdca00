"""Which processes train a run: this one, ranks that it starts, or ranks that torchrun or SLURM started."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch.distributed as dist

from lmtrain.checks import settle
from lmtrain.core import logs, processes, ranks
from lmtrain.core.errors import Interrupted, Killed, OutOfMemory, UserError
from lmtrain.core.run_folder import PLAN, Run
from lmtrain.core.trainer import resolve_hardware
from lmtrain.experiment import Experiment, Request


def launch(request: Request, should_stop: Callable[[], bool] = lambda: False) -> tuple[Run, str | None]:
    """Train to the end. Gives the run, and its summary if this process is the one to print it."""
    settle(request.settings, request.typed)
    trainer = request.settings["trainer"] | resolve_hardware(**request.settings["trainer"])
    if request.swept is not None and (trainer["num_nodes"] > 1 or ranks.started_by_launcher(trainer)):
        raise UserError("A sweep starts each job's ranks itself, on one machine. Leave out torchrun, srun and nodes.")
    if ranks.started_by_launcher(trainer):
        return _as_one_rank(request, trainer)
    if trainer["num_nodes"] > 1:
        return processes.run(partial(_as_one_rank, request, trainer), ranks.devices_per_node(trainer))

    with logs.routed() as run_log:
        experiment = Experiment(request)
        with experiment.claim(), _ways_on(experiment):
            if experiment.resumed_step is not None:
                run_log.open(experiment.run.path, rank=0)
                if ranks.count(trainer) == 1 and request.swept is None:
                    experiment.training().train()
                else:  # in a sweep too, which must outlive a job that the system kills
                    processes.run(partial(_train_in_child, experiment), ranks.count(trainer), should_stop)
    return experiment.run, experiment.summary()


def _train_in_child(experiment: Experiment) -> None:
    rank = processes.local_rank()
    with logs.routed(terminal=rank == 0) as run_log:
        run_log.open(experiment.run.path, rank)
        experiment.training().train()


def _as_one_rank(request: Request, trainer: dict) -> tuple[Run, str | None]:
    with ExitStack() as stack:
        run_log = stack.enter_context(logs.routed(terminal=ranks.number(trainer) == 0))
        ranks.join(trainer)
        stack.callback(dist.destroy_process_group)

        def prepare() -> Experiment:
            experiment = Experiment(request)
            stack.enter_context(experiment.claim())
            return experiment

        experiment, rank = ranks.from_first(prepare), dist.get_rank()
        if not (experiment.run.path / PLAN).exists():
            raise UserError(f"This machine lacks {experiment.run}. Set a run_dir that all machines share.")
        if experiment.resumed_step is not None:
            experiment.data.check_reach()
            run_log.open(experiment.run.path, rank)
            with _ways_on(experiment, records=rank == 0):
                experiment.training().train()
    return experiment.run, None if rank else experiment.summary()


@contextmanager
def _ways_on(experiment: Experiment, records: bool = True) -> Iterator[None]:
    """Add to a run's bad ending what the user can do next."""
    try:
        yield
    except Interrupted as stop:
        raise Interrupted(
            f"{str(stop) or 'Interrupted.'} The same command continues the run in {experiment.run}"
        ) from None
    except UserError as cause:
        error = cause
        if isinstance(cause, OutOfMemory):
            error = OutOfMemory(f"{cause} {experiment.memory_advice()}")
        elif isinstance(cause, Killed):
            error = Killed(
                f"{cause} The same command continues from the last checkpoint.\n"
                f"It may have run out of memory. {experiment.memory_advice()}"
            )
        if records:  # the rank that failed may not have been the first, or not have lived to say so
            experiment.run.record_failure(experiment.name, error)
        raise error from cause.__cause__
