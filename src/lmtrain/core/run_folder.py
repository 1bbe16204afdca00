"""The folder where a run lives: who may use it, and what it says about the run."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lmtrain.core.errors import UserError
from lmtrain.core.files import read_json, write_json
from lmtrain.core.stored import BEST_CHECKPOINT, BEST_MODEL, FORMAT_VERSION, LAST_CHECKPOINT, check_version

_CONTENTS = ("config.yaml", "results.json", "history.csv", "train.log", "checkpoints", BEST_MODEL, "pictures")


def default_run_dir(experiment: str, identity: dict[str, Any]) -> Path:
    return Path("runs", experiment, hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8])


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
        return self._read("results.json")

    @property
    def metrics(self) -> dict[str, float]:
        return self.results.get("metrics", {})

    @property
    def is_complete(self) -> bool:
        return self.results.get("status") in ("finished", "stopped_early")

    @property
    def last_checkpoint(self) -> Path | None:
        return path if (path := self.path / LAST_CHECKPOINT).exists() else None

    def write_results(self, results: dict[str, Any]) -> None:
        write_json(self.path / "results.json", results | {"format_version": FORMAT_VERSION})

    @contextmanager
    def claim(self, identity: dict[str, Any]) -> Iterator[None]:
        """Hold the folder for the run that these settings describe, unless it belongs to something else."""
        self._check_owner(identity)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another process is training in {self}. Wait for it, or set another run_dir.") from None
        except OSError as error:
            raise UserError(f"Cannot use {self} as a run folder: {error.strerror}. Set another run_dir.") from error
        with lock:
            if not self.is_complete:
                write_json(self.path / "run.json", {"format_version": FORMAT_VERSION, "identity": identity})
            yield

    def _check_owner(self, identity: dict[str, Any]) -> None:
        stored = self._read("run.json").get("identity")
        if stored is None:
            if taken := [name for name in _CONTENTS if (self.path / name).exists()]:
                raise UserError(
                    f"{self} is not a run folder, and a run would overwrite its {taken[0]}. Set another run_dir."
                )
        elif self.is_complete or self.last_checkpoint or (self.path / BEST_CHECKPOINT).exists():
            changes = [
                f"{name} was {stored.get(name)} and is now {identity.get(name)}"
                for name in sorted(stored.keys() | identity.keys())
                if stored.get(name) != identity.get(name)
            ]
            if changes:
                raise UserError(
                    f"{self} holds another run: {'; '.join(changes)}.\n"
                    "Set another run_dir, and name this folder in init_from to build on its model."
                )

    def _read(self, name: str) -> dict[str, Any]:
        if not (self.path / name).exists():
            return {}
        content = read_json(self.path / name)
        check_version(content, self.path / name)
        return content
