"""The `trainer` and `early_stopping` settings: which exist, their ranges, and what `auto` means on this machine."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar, Timer
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from pydantic import Field

from lmtrain.config.settings import Request, Section
from lmtrain.core import hardware
from lmtrain.core.settings import Count, NonNegative, parameters
from lmtrain.errors import UserError

Precision = Literal["auto", "32-true", "32", 32, "bf16-mixed", "bf16", "16-mixed", "16", 16]
Devices = Count | Annotated[list[int], Field(min_length=1)] | Literal["auto", -1]

# Exact resume, the validation of step 0 and the run folder rest on these arguments of Lightning's Trainer.
FIXED: dict[str, Any] = {
    "max_epochs": -1,
    "check_val_every_n_epoch": None,
    "val_check_interval": sys.maxsize,  # never: the checkpoint callback says when
    "num_sanity_val_steps": -1,
    "enable_autolog_hparams": False,
}
OFF_UNLESS_ADDED = {
    "enable_checkpointing": Checkpoint,
    "enable_progress_bar": ProgressBar,
    "enable_model_summary": ModelSummary,
}
_BUILT_BY_US = ("use_distributed_sampler", "callbacks", "logger", "plugins", "default_root_dir")
_AGAINST_THE_BUDGET = ("min_epochs", "min_steps", "max_time", "fast_dev_run", "overfit_batches", "barebones")


@dataclass(frozen=True)
class EarlyStopping:
    patience: Count | None = None  # validations in a row without a new best
    target: float | None = None  # a value of the monitored metric


def with_max_time_as_minutes(request: Request) -> Request:
    """Take Lightning's `trainer.max_time` as another way to write `minutes`."""
    values = request.values.to_dict()
    if not isinstance(values.get("trainer"), Mapping) or "max_time" not in values["trainer"]:
        return request
    duration = values["trainer"].pop("max_time")
    names = [name for name in request.origins if name.startswith("trainer.max_time")]  # it may be {hours: 2}
    origins = {name: origin for name, origin in request.origins.items() if name not in names}
    if request.is_typed("minutes") and any(map(request.is_typed, names)):
        raise UserError("minutes and trainer.max_time mean the same. Give one of them.")
    if duration is not None and not request.is_typed("minutes"):
        try:
            values["minutes"] = Timer(duration).time_remaining() / 60  # type: ignore[operator]
        except (MisconfigurationException, AttributeError, OverflowError, TypeError):
            raise UserError(f"trainer.max_time={duration} is not DD:HH:MM:SS. Write that, or minutes=N.") from None
        origins["minutes"] = request.origin(names[-1])
    return replace(request, values=Section(values), origins=origins)


def trainer_setting_names() -> list[str]:
    """Return the arguments of Lightning's Trainer that users may set."""
    taken = (*FIXED, *OFF_UNLESS_ADDED, *_BUILT_BY_US, *_AGAINST_THE_BUDGET)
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
    """Resolve the `trainer` settings that depend on the machine. The signature gives the others their ranges."""
    device_type = {"auto": hardware.best_accelerator(), "gpu": "cuda"}.get(accelerator, accelerator)
    if device_type == "cuda" and not torch.cuda.is_available():
        raise UserError(
            f"trainer.accelerator={accelerator} needs a GPU, and torch {torch.__version__} sees none. "
            "Leave the setting out, or install a CUDA build of torch."
        )
    hardware.find_device(device_type)
    if devices in ("auto", -1):
        devices = max(1, torch.cuda.device_count()) if device_type == "cuda" else 1
    if precision == "auto":
        precision = hardware.best_precision(device_type)  # type: ignore[assignment]
        precision = "32-true" if strategy == "fsdp" and precision == "16-mixed" else precision  # it has no loss scaling
    return {"accelerator": device_type, "devices": devices, "precision": precision}


def on_this_machine(trainer: Section) -> Section:
    """Return the `trainer` settings with the accelerator, the devices and the precision resolved."""
    return trainer.updated(resolve_hardware(**trainer))


def devices_per_node(trainer: Section) -> int:
    return trainer["devices"] if isinstance(trainer["devices"], int) else len(trainer["devices"])


def count_ranks(trainer: Section) -> int:
    return devices_per_node(trainer) * trainer["num_nodes"]
