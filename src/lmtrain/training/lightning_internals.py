"""All that we do with Lightning's private names and its loops' state. Check this file when Lightning is upgraded.

Lightning has no public setting for any of it, which is why pyproject.toml holds it to one minor version.
"""

import sys
from typing import Any

from lightning import Trainer


class WithoutLauncher:
    """A mixin for a strategy whose ranks are all running before a Trainer fits."""

    def _configure_launcher(self) -> None:
        """Start no launcher."""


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
