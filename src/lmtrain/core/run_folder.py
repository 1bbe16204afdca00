"""The folder where a run lives: who may use it, what it says about the run, and where the run goes on from."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmtrain.core.errors import UserError
from lmtrain.core.files import atomic_write, clear_temporaries, locked, read_json, write_json
from lmtrain.core.stored import (
    BEST_CHECKPOINT,
    BEST_MODEL,
    FORMAT_VERSION,
    LAST_CHECKPOINT,
    check_version,
    read_checkpoint,
)

RESULTS, PLAN = "results.json", "run.json"
_CONTENTS = ("config.yaml", RESULTS, "history.csv", "train.log", "checkpoints", BEST_MODEL, "pictures")
_ELSEWHERE = "Set another run_dir, and name this folder in init_from to build on its model."


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]


@dataclass(frozen=True)
class Run:
    """A run folder. It can stand wherever a path can, as in `lmtrain.load(lmtrain.train(...))`."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def results(self) -> dict[str, Any]:
        """The content of `results.json`; empty until the run first ends."""
        return self._read(RESULTS)

    @property
    def metrics(self) -> dict[str, float]:
        return self.results.get("metrics", {})

    @property
    def is_complete(self) -> bool:
        return self.results.get("status") in ("finished", "stopped_early")

    @property
    def last_checkpoint(self) -> Path | None:
        return path if (path := self.path / LAST_CHECKPOINT).exists() else None

    @property
    def plan(self) -> dict[str, Any]:
        """The content of `run.json`; empty while the folder holds nothing that another run could harm."""
        plan = self._read(PLAN)
        if not plan and (taken := [name for name in _CONTENTS if (self.path / name).exists()]):
            if taken == [RESULTS] and "format_version" in read_json(self.path / RESULTS) and not self.is_complete:
                return {}  # a sweep's job that was refused
            raise UserError(
                f"{self} is not a run folder, and a run would overwrite its {taken[0]}. Set another run_dir."
            )
        return plan if self.is_complete or self.last_checkpoint or (self.path / BEST_CHECKPOINT).exists() else {}

    def write_results(self, results: dict[str, Any]) -> None:
        write_json(self.path / RESULTS, results | {"format_version": FORMAT_VERSION})

    def record_failure(self, experiment: str | None, error: Exception) -> None:
        with suppress(UserError):  # the disk may be what failed
            if not self.is_complete:
                known: dict[str, Any] = {"experiment": experiment, "metrics": {}} | self.results
                self.write_results(known | {"status": "failed", "error": str(error)})

    def refuse_changes(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        changes = [
            f"{name} was {before.get(name)} and is now {now.get(name)}"
            for name in sorted(before | now)
            if before.get(name) != now.get(name)
        ]
        if changes:
            raise UserError(f"{self} holds another run: {'; '.join(changes)}.\n{_ELSEWHERE}")

    @contextmanager
    def claim(self, plan: dict[str, Any], before: dict[str, Any]) -> Iterator[int | None]:
        """Hold the folder, for a plan that follows the one `before`. Gives the step to go on from, unless complete."""
        extends = bool(before) and plan["steps"] > before["steps"]
        if self.is_complete and not extends:
            yield None
            return
        with locked(self.path):
            if self.plan != before:
                raise UserError(f"Another process has just trained in {self}. Give the command again.")
            step = self._latest_step()
            for folder in (self.path, *(self.path / name for name in ("checkpoints", BEST_MODEL, "pictures"))):
                clear_temporaries(folder)
            if self.is_complete:  # first, so that no crash leaves the larger budget marked as spent
                self.write_results(self.results | {"status": "interrupted"})
            write_json(self.path / PLAN, plan | {"format_version": FORMAT_VERSION})
            yield step

    def _latest_step(self) -> int:
        """Make `last.ckpt` the later of the two checkpoints. Either holds all that an exact resume needs."""
        best, last = self.path / BEST_CHECKPOINT, self.path / LAST_CHECKPOINT
        if not best.exists() and not last.exists():
            if self.is_complete:
                raise UserError(f"{self} has no checkpoint left to go on from.\n{_ELSEWHERE}")
            return 0
        best_step = read_checkpoint(best, f"Restore it, or start a new run with init_from={last}.")["global_step"]
        remedy = f"Delete it, and the same command goes on from {best}, at step {best_step:,}."
        last_step = read_checkpoint(last, remedy)["global_step"] if last.exists() else 0
        if best_step > last_step:
            with best.open("rb") as original, atomic_write(last) as copy:
                shutil.copyfileobj(original, copy)
        return max(best_step, last_step)

    def _read(self, name: str) -> dict[str, Any]:
        if not (self.path / name).exists():
            return {}
        content = read_json(self.path / name)
        check_version(content, self.path / name)
        return content
