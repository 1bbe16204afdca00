"""One rank's share of a run: it fits the plan to the time if it has to, trains, scores, and says how that ended."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from lmtrain.config.settings import BaseModels, Settings
from lmtrain.core import hardware, signals
from lmtrain.core.data import TaskData
from lmtrain.errors import Interrupted, LostRank, OutOfMemory, UserError
from lmtrain.training.build import build_module
from lmtrain.training.cluster import is_lost_contact
from lmtrain.training.contention import sharing_cores
from lmtrain.training.failures import is_out_of_memory
from lmtrain.training.logs import LOG_ONLY
from lmtrain.training.loop import Loop
from lmtrain.training.plan import Plan
from lmtrain.training.rehearsal import rehearse
from lmtrain.training.run_folder import Run
from lmtrain.training.timing import fit_to_time

log = logging.getLogger(__name__)


def fit(settings: Settings, plan: Plan, models: BaseModels, data: TaskData, first_step: int) -> None:
    """Train from `first_step` to the end of the plan, and write the results however the run ends."""
    # Under a launcher, this rank got the data before the plan was made.
    data.batches_per_step = plan.batching.batches_per_step(data.batch_size)
    gc.collect()  # the plan's module is in a cycle with its Trainer, and may hold gigabytes
    module = build_module(settings, models, data)
    if not first_step and not settings["init_from"]:
        module.start_from_data()
    with on_the_devices(plan) as received:
        if plan.awaits_timing:  # as late as can be, so that all that came before is on the clock and not a guess
            plan = _fitted_to_time(settings, plan, models, data, received)
        models.source = None  # its weights are copied, and it may take gigabytes
        _train_and_score(Loop(settings, plan, module, first_step), received)


@contextmanager
def on_the_devices(plan: Plan) -> Iterator[list[int]]:
    """Set the machine up for training. It yields the list to which a signal to stop is added."""
    device = plan.config["trainer.accelerator"]
    with signals.deferred() as received, hardware.tf32(device == "cuda"), sharing_cores(device == "cpu"):
        yield received


def _fitted_to_time(settings: Settings, plan: Plan, models: BaseModels, data: TaskData, received: list[int]) -> Plan:
    """Time the run on all ranks. The first one decides the steps, and stores them."""
    try:
        pace = rehearse(settings, plan, models, data, received)
    except Exception as error:
        raise explain(error, 0, plan.run) from error.__cause__
    timings = [fit_to_time(pace, settings, plan, data)]
    is_shared = dist.is_initialized() and dist.get_world_size() > 1
    if is_shared:
        dist.broadcast_object_list(timings)
    plan = plan.with_timing(timings[0])
    if not is_shared or dist.get_rank() == 0:
        plan.store()
    return plan


def _train_and_score(loop: Loop, received: list[int]) -> None:
    loop.checkpoints.signals = received
    try:
        loop.train()
        loop.write_results(loop.outcome() | {"metrics": loop.score_best()} | loop.module.notes())
        loop.trainer.strategy.barrier()  # so that every rank finds the results
    except Interrupted:
        loop.write_results({"status": "interrupted"})
        raise Interrupted(f"Interrupted at step {loop.trainer.global_step:,}.") from None
    except Exception as error:
        log.exception("The run failed.", extra=LOG_ONLY)
        explained = explain(error, loop.trainer.global_step, loop.run)
        with suppress(UserError):  # the disk may be what failed
            if not loop.run.is_complete:
                loop.write_results({"status": "failed", "error": str(explained)})
        raise explained from error.__cause__
    finally:
        loop.close_loggers()


def explain(error: Exception, step: int, run: Run) -> Exception:
    if is_out_of_memory(error):
        return OutOfMemory(f"Out of memory after step {step:,}.")
    if is_lost_contact(error):
        return LostRank()
    if isinstance(error, OSError):
        return UserError(f"Cannot use {error.filename or run}: {error.strerror or error}. Check the disk.")
    return error
