"""Who started this process, and how it meets the other ranks."""

import logging
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy

from lmtrain.core.errors import LostRank, UserError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")


class Replicated(DDPStrategy):
    def __init__(self) -> None:
        # Looking for unused parameters also keeps DDP from regrouping the gradients after its first step. That
        # would change the order of their sums, and make a resume inexact on three ranks or more.
        super().__init__(find_unused_parameters=True, broadcast_buffers=False)

    def _configure_launcher(self) -> None:
        """None: the ranks are all running before a Trainer fits."""


def devices_per_node(settings: dict[str, Any]) -> int:
    return settings["devices"] if isinstance(settings["devices"], int) else len(settings["devices"])


def count(settings: dict[str, Any]) -> int:
    return devices_per_node(settings) * settings["num_nodes"]


def cluster(settings: dict[str, Any]) -> ClusterEnvironment:
    if TorchElasticEnvironment.detect():
        started, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
        _check_count(settings, "torchrun", started, per_node)
        return TorchElasticEnvironment()
    # A batch script has SLURM's variables too, and is one process, whatever it has asked for.
    started = int(os.environ.get("SLURM_NTASKS", 1))
    if started > 1 and SLURMEnvironment.detect() and (count(settings) > 1 or "SLURM_STEP_ID" in os.environ):
        if "SLURM_NTASKS_PER_NODE" not in os.environ:
            raise UserError("Ask SLURM for --nodes and --ntasks-per-node, in place of --ntasks.")
        _check_count(settings, "SLURM", started, int(os.environ["SLURM_NTASKS_PER_NODE"]))
        return SLURMEnvironment(auto_requeue=False)
    if settings["num_nodes"] > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        raise UserError(
            f"trainer.num_nodes={settings['num_nodes']} needs a process on each machine. Start them with torchrun "
            "or srun, or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each."
        )
    return LightningEnvironment()


def started_by_launcher(settings: dict[str, Any]) -> bool:
    """Whether this process is one of several ranks already."""
    return cluster(settings).creates_processes_externally and count(settings) > 1


def number(settings: dict[str, Any]) -> int:
    environment = cluster(settings)
    return environment.node_rank() * devices_per_node(settings) + environment.local_rank()


def _check_count(settings: dict[str, Any], launcher: str, started: int, per_node: int) -> None:
    if (per_node, started) != (devices_per_node(settings), count(settings)):
        raise UserError(
            f"{launcher} started {started} processes, {per_node} on each machine. "
            f"Set trainer.devices={per_node} trainer.num_nodes={started // per_node} to match."
        )


def join(settings: dict[str, Any]) -> None:
    """Wait for the other ranks. The Trainer will find the group ready."""
    hardware = {name: settings[name] for name in ("accelerator", "devices", "num_nodes")}
    strategy = Trainer(**hardware, strategy=Replicated(), plugins=[cluster(settings)], logger=False).strategy
    if strategy.is_global_zero:
        log.info(f"Waiting for all {count(settings)} ranks to start")
    try:
        strategy.setup_environment()
    except dist.DistError as error:
        raise UserError(f"The ranks did not meet: {first_line(error)}\nCheck MASTER_ADDR and MASTER_PORT.") from error


def from_first(make: Callable[[], T]) -> T:
    """Rank 0 calls `make`, and every rank gets its result or its refusal."""
    patient = dist.new_group(backend="gloo", timeout=timedelta(days=7))  # preparing a corpus can take hours
    made: Any = LostRank()
    try:
        if dist.get_rank() == 0:
            made = make()
    except UserError as error:
        made = error
    finally:
        dist.broadcast_object_list(shared := [made], group=patient)
    if isinstance(shared[0], UserError):
        raise shared[0]
    return shared[0] if dist.get_rank() else made


def lost_contact(error: BaseException) -> bool:
    """gloo raises a bare RuntimeError when a peer is gone."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))
