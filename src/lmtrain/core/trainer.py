"""Lightning's Trainer, set up for one long epoch of exactly known steps."""

from typing import Annotated, Any, Literal

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from pydantic import Field

from lmtrain.core import hardware, ranks
from lmtrain.core.checkpoints import AtomicCheckpointIO
from lmtrain.core.errors import UserError, first_line
from lmtrain.core.settings import Count, NonNegative, parameters

Precision = Literal["auto", "32-true", "32", 32, "bf16-mixed", "bf16", "16-mixed", "16", 16]
Devices = Count | Annotated[list[int], Field(min_length=1)] | Literal["auto", -1]

# What exact resume, the step-0 validation and the run folder rest on.
_FIXED: dict[str, Any] = {
    "max_epochs": -1,
    "check_val_every_n_epoch": None,
    "num_sanity_val_steps": -1,
    "use_distributed_sampler": False,
    "enable_autolog_hparams": False,
}
_OFF_UNLESS_ADDED = {
    "enable_checkpointing": Checkpoint,
    "enable_progress_bar": ProgressBar,
    "enable_model_summary": ModelSummary,
}
_BUILT_HERE = ("val_check_interval", "callbacks", "logger", "plugins", "default_root_dir")
_AGAINST_THE_BUDGET = ("min_epochs", "min_steps", "max_time", "fast_dev_run", "overfit_batches", "barebones")


def trainer_setting_names() -> list[str]:
    """Lightning's arguments that are the user's to set."""
    taken = (*_FIXED, *_OFF_UNLESS_ADDED, *_BUILT_HERE, *_AGAINST_THE_BUDGET)
    return [name for name in parameters(Trainer) if name not in taken and not name.startswith("limit_")]


def resolve_hardware(
    max_steps: Count | None = None,
    accelerator: Literal["auto", "cpu", "cuda", "gpu", "mps"] = "auto",
    devices: Devices = 1,
    num_nodes: Count = 1,
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true", "fsdp"] = "auto",
    precision: Precision = "auto",
    accumulate_grad_batches: Count = 1,
    gradient_clip_val: NonNegative | None = None,
    log_every_n_steps: Count = 10,
    deterministic: bool | Literal["warn"] | None = None,
    gradient_clip_algorithm: Literal["norm", "value"] | None = None,
    **others: Any,
) -> dict[str, Any]:
    """The `trainer` settings that depend on the machine. The signature also gives the others their ranges."""
    device_type = {"auto": hardware.best_accelerator(), "gpu": "cuda"}.get(accelerator, accelerator)
    if device_type == "cuda" and not torch.cuda.is_available():
        raise UserError(
            f"trainer.accelerator={accelerator} needs a GPU, and torch {torch.__version__} sees none. "
            "Leave the setting out, or install a CUDA build of torch."
        )
    if devices in ("auto", -1):
        devices = max(1, torch.cuda.device_count()) if device_type == "cuda" else 1
    if precision == "auto":
        precision = hardware.best_precision(device_type)  # type: ignore[assignment]
        precision = "32-true" if strategy == "fsdp" and precision == "16-mixed" else precision  # it has no loss scaling
    return {"accelerator": device_type, "devices": devices, "precision": precision}


def build_trainer(
    settings: dict[str, Any], eval_every: int, callbacks: list[Callback], loggers: list[Logger]
) -> Trainer:
    settings = settings | {
        flag: any(isinstance(one, kind) for one in callbacks) for flag, kind in _OFF_UNLESS_ADDED.items()
    }
    try:
        trainer = Trainer(
            **settings | _distribution(settings) | _FIXED,
            val_check_interval=eval_every * settings["accumulate_grad_batches"],  # it counts micro-batches
            callbacks=callbacks,
            logger=loggers,
            plugins=[AtomicCheckpointIO(), ranks.cluster(settings)],
        )
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"Lightning refuses the trainer settings: {first_line(error)}") from error
    # Its handler of SIGTERM would exit with status 0, unsaved, and can hang DDP. There is no setting against it.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    return trainer


def _distribution(settings: dict[str, Any]) -> dict[str, Any]:
    if ranks.count(settings) == 1:
        return {"strategy": "auto"}
    if settings["strategy"] != "fsdp":
        return {"strategy": ranks.Replicated()}
    from lmtrain.core.sharding import Sharded  # slow to import

    return {"strategy": Sharded(ranks.count(settings)), "inference_mode": False}  # under which FSDP cannot gather
