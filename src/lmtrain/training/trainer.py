"""Lightning's Trainer, set up for a run of exactly known steps."""

from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lmtrain.config.settings import Section
from lmtrain.config.trainer import FIXED, OFF_UNLESS_ADDED, count_ranks
from lmtrain.core.data import TaskData
from lmtrain.errors import as_user_error
from lmtrain.training.checkpoints import AtomicCheckpointIO
from lmtrain.training.cluster import ReplicatedStrategy, cluster_environment


def build_trainer(settings: Section, data: TaskData, callbacks: list[Callback], loggers: list[Logger]) -> Trainer:
    """Build the Trainer from the resolved `trainer` settings."""
    switches: dict[str, Any] = {
        flag: any(isinstance(one, kind) for one in callbacks) for flag, kind in OFF_UNLESS_ADDED.items()
    }
    refusals = (MisconfigurationException, TypeError, ValueError)
    with as_user_error("Lightning refuses the trainer settings", "Change them.", *refusals):
        trainer = Trainer(
            **FIXED | settings.to_dict() | switches | _distribution(settings),
            use_distributed_sampler=not data.is_one_epoch,  # our own batch order deals out to the ranks by itself
            callbacks=callbacks,
            logger=loggers,
            plugins=[AtomicCheckpointIO(), cluster_environment(settings)],
        )
    # Its handler of SIGTERM would exit with status 0, unsaved, and can hang DDP. There is no setting against it.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    return trainer


def _distribution(settings: Section) -> dict[str, Any]:
    if count_ranks(settings) == 1:
        return {"strategy": "auto"}
    if settings["strategy"] != "fsdp":
        return {"strategy": ReplicatedStrategy()}
    from lmtrain.training.sharding import ShardedStrategy  # slow to import

    # FSDP cannot gather its weights in inference mode.
    return {"strategy": ShardedStrategy(count_ranks(settings)), "inference_mode": False}
