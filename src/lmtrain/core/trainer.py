"""Lightning's Trainer, set up for one long epoch of exactly known steps."""

import math
from typing import Annotated, Any, Literal

import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from pydantic import Field

from lmtrain.core import hardware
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
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
}
_BUILT_HERE = ("val_check_interval", "callbacks", "logger", "plugins", "default_root_dir")
_AGAINST_THE_BUDGET = ("min_epochs", "min_steps", "max_time", "fast_dev_run", "overfit_batches", "barebones")


def trainer_setting_names() -> list[str]:
    """Lightning's arguments that are the user's to set."""
    taken = (*_FIXED, *_BUILT_HERE, *_AGAINST_THE_BUDGET)
    return [name for name in parameters(Trainer) if name not in taken and not name.startswith("limit_")]


def resolve_hardware(
    max_steps: Count | None = None,
    accelerator: Literal["auto", "cpu", "cuda", "gpu", "mps"] = "auto",
    devices: Devices = 1,
    num_nodes: Count = 1,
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
    return {"accelerator": device_type, "devices": devices, "precision": precision}


def parts_per_step(settings: dict[str, Any]) -> int:
    """The micro-batches of one optimiser step, over all ranks."""
    devices = settings["devices"] if isinstance(settings["devices"], int) else len(settings["devices"])
    return devices * settings["num_nodes"] * settings["accumulate_grad_batches"]


def steps_for(epochs: float, examples: int, per_step: float) -> int:
    return max(1, math.ceil(round(epochs * examples / per_step, 6)))  # or rounding in `per_step` could add a step


def build_trainer(settings: dict[str, Any], eval_every: int, callbacks: list[Callback], logger: Logger) -> Trainer:
    try:
        return Trainer(
            **settings,
            **_FIXED,
            val_check_interval=eval_every * settings["accumulate_grad_batches"],  # it counts micro-batches
            callbacks=callbacks,
            logger=logger,
            plugins=[AtomicCheckpointIO()],
        )
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"Lightning refuses the trainer settings: {first_line(error)}") from error
