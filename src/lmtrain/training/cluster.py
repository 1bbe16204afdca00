"""Which launcher started this process, if any, and how many ranks the run has."""

import os

import torch.distributed as dist
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy

from lmtrain.config.settings import Section
from lmtrain.config.trainer import count_ranks, devices_per_node
from lmtrain.core.lightning_internals import WithoutLauncher
from lmtrain.errors import UserError


class ReplicatedStrategy(WithoutLauncher, DDPStrategy):
    """DDP for ranks that are already running."""

    def __init__(self) -> None:
        # Looking for unused parameters also keeps DDP from regrouping the gradients after its first step. That
        # would change the order of their sums, and make a resume inexact on three ranks or more.
        super().__init__(find_unused_parameters=True, broadcast_buffers=False)


def cluster_environment(trainer: Section) -> ClusterEnvironment:
    """Detect torchrun or SLURM, and refuse a launcher whose counts disagree with the settings."""
    if TorchElasticEnvironment.detect():
        started, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
        _check_count(trainer, "torchrun", started, per_node)
        return TorchElasticEnvironment()
    # A batch script has SLURM's variables too, and is one process, whatever it has asked for.
    started = int(os.environ.get("SLURM_NTASKS", 1))
    if started > 1 and SLURMEnvironment.detect() and (count_ranks(trainer) > 1 or "SLURM_STEP_ID" in os.environ):
        if "SLURM_NTASKS_PER_NODE" not in os.environ:
            raise UserError("Ask SLURM for --nodes and --ntasks-per-node, in place of --ntasks.")
        _check_count(trainer, "SLURM", started, int(os.environ["SLURM_NTASKS_PER_NODE"]))
        return SLURMEnvironment(auto_requeue=False)
    if trainer["num_nodes"] > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        raise UserError(
            f"trainer.num_nodes={trainer['num_nodes']} needs a process on each machine. Start them with torchrun "
            "or srun, or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each."
        )
    return LightningEnvironment()


def _check_count(trainer: Section, launcher: str, started: int, per_node: int) -> None:
    if (per_node, started) != (devices_per_node(trainer), count_ranks(trainer)):
        raise UserError(
            f"{launcher} started {started} processes, {per_node} on each machine. "
            f"Set trainer.devices={per_node} trainer.num_nodes={started // per_node} to match."
        )


def is_lost_contact(error: BaseException) -> bool:
    """Whether the error means that another rank is gone. gloo raises a bare RuntimeError for that."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))
