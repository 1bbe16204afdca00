"""Which processes train a run: this one, ranks that it starts, or ranks that torchrun or SLURM started."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch.distributed as dist

from lmtrain.checks import settle
from lmtrain.core import logs, processes, ranks
from lmtrain.core.errors import Interrupted, Killed, OutOfMemory, UserError
from lmtrain.core.run_folder import PLAN, Run
from lmtrain.core.trainer import resolve_hardware
from lmtrain.experiment import Experiment
from lmtrain.stages import Request

log = logging.getLogger(__name__)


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
        with experiment.claim():
            if experiment.resumed_step is None:
                return experiment.run, experiment.summary()
            _train_first_stage(experiment, partial(launch, should_stop=should_stop))
            with _ways_on(experiment):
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
    with logs.routed(terminal=ranks.number(trainer) == 0):
        ranks.join(trainer)
        try:
            return _with_the_other_ranks(request)
        finally:
            dist.destroy_process_group()


def _with_the_other_ranks(request: Request) -> tuple[Run, str | None]:
    with ExitStack() as stack:
        run_log = stack.enter_context(logs.routed(terminal=dist.get_rank() == 0))

        def prepare() -> Experiment:
            experiment = Experiment(request)
            stack.enter_context(experiment.claim())
            return experiment

        experiment, rank = ranks.from_first(prepare), dist.get_rank()
        if not (experiment.run.path / PLAN).exists():
            raise UserError(f"This machine lacks {experiment.run}. Set a run_dir that all machines share.")
        if experiment.resumed_step is not None:
            experiment.data.check_reach()
            _train_first_stage(experiment, _with_the_other_ranks, records=rank == 0)
            run_log.open(experiment.run.path, rank)
            with _ways_on(experiment, records=rank == 0):
                experiment.training().train()
    return experiment.run, None if rank else experiment.summary()


def _train_first_stage(
    experiment: Experiment, train: Callable[[Request], tuple[Run, str | None]], records: bool = True
) -> None:
    if not experiment.first_stage:
        return
    log.info("Stage 1 of 2: the tokenizer")
    try:
        run, _ = train(experiment.first_stage)
    except Interrupted:
        if records:
            experiment.run.write_results(
                {"experiment": experiment.name, "status": "interrupted", "step": 0, "metrics": {}}
            )
        raise
    except UserError as error:
        if records:
            experiment.run.record_failure(experiment.name, error)
        raise
    experiment.build_on(run)
    log.info(f"The tokenizer's val/mse is {run.metrics['val/mse']:.4g}.\n\nStage 2 of 2: the predictor")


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
