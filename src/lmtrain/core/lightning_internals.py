"""All that we do with Lightning's private names and its loops' state. Check this file when Lightning is upgraded.

Lightning has no public setting for any of it, which is why pyproject.toml holds it to one minor version.
"""

import inspect
import sys
from copy import deepcopy
from dataclasses import fields, is_dataclass
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.utilities.parsing import collect_init_args


class WithoutLauncher:
    """A mixin for a strategy whose ranks are all running before a Trainer fits."""

    def _configure_launcher(self) -> None:
        """Start no launcher."""


def constructor_arguments(built: Any, base: type) -> dict[str, Any]:
    """Return the arguments with which an object is being built, as `save_hyperparameters` finds them.

    Call it from the `__init__` of `base`. Lightning's method would also copy each argument, a corpus too.
    """
    if is_dataclass(built):
        return {field.name: getattr(built, field.name) for field in fields(built) if field.init}
    return collect_init_args(inspect.currentframe().f_back, [], (base,))[-1]  # type: ignore[arg-type, union-attr]


def set_hyperparameters(module: LightningModule, values: dict[str, Any]) -> None:
    """Do as `save_hyperparameters(values)`, which fails if an argument of the module is a NumPy array."""
    module._set_hparams(values)
    vars(module).update(_hparams_initial=deepcopy(module.hparams), _log_hyperparams=True)


def training_source(trainer: Trainer) -> Any:
    """Return the loader that `fit` was given. The Trainer shows it only after the module is set up."""
    return trainer.fit_loop._data_source.instance


def keep_signal_handlers(trainer: Trainer) -> None:
    """Stop Lightning from handling SIGTERM. It would exit with status 0, unsaved, and can hang DDP."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def validate_after_this_batch(trainer: Trainer, is_due: bool) -> None:
    """Lightning's interval counts micro-batches, which drift from the steps when an epoch ends in mid-accumulation."""
    trainer.val_check_batch = 1 if is_due else sys.maxsize


def stop_loader_workers(trainer: Trainer) -> None:
    """After an error in validation, Lightning leaves the training loader's workers running."""
    trainer.fit_loop.teardown()


def resume_after(checkpoint: dict[str, Any], micro_batches: int) -> None:
    """Set the checkpoint's counters so that the one long epoch goes on after this many micro-batches."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    progress |= {"total": _counts(micro_batches), "current": _counts(micro_batches), "is_last_batch": False}


def close_finished_epoch(checkpoint: dict[str, Any]) -> None:
    """Go on in the next epoch, where Lightning would add a batch to the last, and step its schedulers again."""
    loop = checkpoint["loops"]["fit_loop"]
    progress = loop["epoch_loop.batch_progress"]
    if progress["is_last_batch"]:
        progress |= {"total": _counts(progress["total"]["ready"]), "current": _counts(0), "is_last_batch": False}
        epochs = loop["epoch_progress"]["total"]["ready"]
        loop["epoch_progress"] = {"total": _counts(epochs), "current": _counts(epochs)}


def _counts(done: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), done)
