"""The run folder: its lock, what it says about the run, and the step from which the run resumes."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from lmtrain.config.resume import ELSEWHERE
from lmtrain.config.settings import Section
from lmtrain.core.stored import (
    BEST_CHECKPOINT,
    BEST_MODEL,
    LAST_CHECKPOINT,
    RUN_FILE,
    WEIGHTS_FILE,
    read_checkpoint,
    read_record,
    read_versioned,
)
from lmtrain.core.upgrade import FORMAT_VERSION
from lmtrain.errors import Interrupted, UserError
from lmtrain.files.writing import (
    atomic_write,
    clear_temporaries,
    locked,
    read_json,
    warn_if_unwritten,
    write_json,
    write_text,
)
from lmtrain.loading import load_model

log = logging.getLogger(__name__)

RESULTS = "results.json"
_CONTENTS = ("config.yaml", RESULTS, "history.csv", "train.log", "checkpoints", BEST_MODEL, "pictures")


@dataclass(frozen=True)
class Run:
    """A run folder, as `lmtrain.train` returns it. It can stand wherever a path can, as in `lmtrain.load(run)`.

    Attributes:
        path: The folder.
        summary: The report that the run printed at its end.
    """

    path: Path
    summary: str = field(default="", compare=False, repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def results(self) -> dict[str, Any]:
        """The content of `results.json`; empty until the run first ends."""
        return read_versioned(self.path / RESULTS)

    @property
    def metrics(self) -> dict[str, float]:
        """The best checkpoint's scores on each held-out split, under names such as `val/loss`."""
        return self.results.get("metrics", {})

    @property
    def is_complete(self) -> bool:
        return self.results.get("status") in ("finished", "stopped_early")

    @property
    def last_checkpoint(self) -> Path | None:
        path = self.path / LAST_CHECKPOINT
        return path if path.exists() else None

    def stored_plan(self) -> dict[str, Any]:
        """Return the content of `run.json`, or nothing while the folder holds no work that another run could harm."""
        plan = read_versioned(self.path / RUN_FILE)
        taken = [name for name in _CONTENTS if (self.path / name).exists()]
        if not plan and taken:
            if taken == [RESULTS] and "format_version" in read_json(self.path / RESULTS) and not self.is_complete:
                return {}  # a sweep's job that was refused
            raise UserError(
                f"{self} is not a run folder, and a run would overwrite its {taken[0]}. Set another run_dir."
            )
        return plan if self.is_complete or self.last_checkpoint or (self.path / BEST_CHECKPOINT).exists() else {}

    def write_results(self, results: dict[str, Any]) -> None:
        write_json(self.path / RESULTS, results | {"format_version": FORMAT_VERSION})

    def record_ending(self, experiment: str | None, error: BaseException) -> None:
        """Mark the run as interrupted or failed, and keep what its results already say."""
        ending = (
            {"status": "interrupted"} if isinstance(error, Interrupted) else {"status": "failed", "error": str(error)}
        )
        with suppress(UserError):  # the disk may be what failed
            if not self.is_complete:
                known = {name: value for name, value in self.results.items() if name != "error"}
                self.write_results({"experiment": experiment, "step": 0, "metrics": {}} | known | ending)

    def refuse_changes(self, changes: list[str]) -> None:
        if changes:
            raise UserError(f"{self} holds another run: {'; '.join(changes)}.\n{ELSEWHERE}")

    @contextmanager
    def claim(self, plan: dict[str, Any], stored: dict[str, Any], config: Section) -> Iterator[int | None]:
        """Lock the folder and write the plan that follows the `stored` one.

        It yields the step at which training starts, or None if the run is complete.
        """
        extends = bool(stored) and plan["steps"] > stored["steps"]
        if self.is_complete and not extends:
            log.info("This run is already complete. A larger budget with its run_dir extends it.")
            self._note_moved_source(plan["settings"].get("init_from"), stored)
            yield None
            return
        with locked(self.path):
            if self.stored_plan() != stored:
                raise UserError(f"Another process has just trained in {self}. Give the command again.")
            step = self._latest_step()
            for folder in (self.path, *(self.path / name for name in ("checkpoints", BEST_MODEL, "pictures"))):
                clear_temporaries(folder)
            if self.is_complete:  # first, so that no crash leaves the larger budget marked as spent
                self.write_results(self.results | {"status": "interrupted"})
            write_json(self.path / RUN_FILE, plan | {"format_version": FORMAT_VERSION})
            with warn_if_unwritten():
                write_text(self.path / "config.yaml", OmegaConf.to_yaml(config.to_dict()))
            yield step

    def _note_moved_source(self, init_from: str | None, stored: dict[str, Any]) -> None:
        """Record the new place of the model in `init_from`, since a checkpoint of adapters opens only with it."""
        if init_from == stored["settings"].get("init_from"):
            return
        try:
            load_model(self.path)
        except UserError:
            settings = stored["settings"] | {"init_from": init_from}
            with warn_if_unwritten():
                write_json(self.path / RUN_FILE, stored | {"settings": settings, "format_version": FORMAT_VERSION})

    def repair_export(self, config_dir: Path | None) -> None:
        """Write a complete run's `best_model/` again, if it is missing, unfinished or of another step than the best."""
        folder, results = self.path / BEST_MODEL, self.results
        with suppress(UserError):  # a damaged record is written again too
            step = read_record(folder).get("outcome", {}).get("step")
            if step == results["best_step"] and all((folder / name).exists() for name in ("config.json", WEIGHTS_FILE)):
                return
        if (self.path / BEST_CHECKPOINT).exists():
            log.info(f"Writing {folder} again, as it does not hold the best checkpoint")
            model = load_model(self.path, config_dir)
            model.outcome = {"experiment": results["experiment"], "step": results["best_step"]} | self.metrics
            model.export(folder, overwrite=True)

    def _latest_step(self) -> int:
        """Make `last.ckpt` the latest checkpoint that holds all that an exact resume needs, and return its step."""
        best, last = self.path / BEST_CHECKPOINT, self.path / LAST_CHECKPOINT
        best_step, remedy = 0, "Delete it, and the same command starts anew."
        if best.exists() or (last.exists() and (self.path / "history.csv").exists()):  # it has validated
            saved = read_checkpoint(best, f"Restore it, or start a new run with init_from={last}.")
            if "optimizer_states" in saved:  # a module's `light_best` goes without them
                best_step = saved["global_step"]
                remedy = f"Delete it, and the same command resumes from {best}, at step {best_step:,}."
            else:
                remedy = f"Restore it, or start a new run with init_from={best}."
            del saved
        if self.is_complete and not best_step and not last.exists():
            raise UserError(f"{self} has no checkpoint left to resume from.\n{ELSEWHERE}")
        last_step = read_checkpoint(last, remedy)["global_step"] if last.exists() else 0
        if best_step > last_step:
            with best.open("rb") as original, atomic_write(last) as copy:
                shutil.copyfileobj(original, copy)
        return max(best_step, last_step)
