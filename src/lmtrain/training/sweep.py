"""Many runs in one folder. Hydra chooses and launches the jobs; this names them, and outlives those that fail."""

import math
import re
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from lmtrain.config.overrides import groups, quote
from lmtrain.core import signals
from lmtrain.core.stored import RUN_FILE
from lmtrain.errors import Interrupted, UserError
from lmtrain.files.digests import digest
from lmtrain.files.paths import user_path
from lmtrain.files.writing import clear_temporaries, locked, read_json, warn_if_unwritten, write_json, write_text
from lmtrain.training.run_folder import Run

if TYPE_CHECKING:
    from lmtrain.config.settings import Request

TABLE = "sweep.csv"
# Hydra composes every job before it starts one, so a wrong `optim=adam,adamm` would end the whole sweep.
# Under this prefix the choice is a plain value, which each job turns back.
_POSTPONED = "++postponed."
_MOST_NAME_BYTES = 160


@dataclass(frozen=True)
class Sweep:
    """A sweep's folder and arguments. A launcher may run a job anywhere, so jobs report to the sweep through files."""

    folder: Path
    arguments: list[str]

    @classmethod
    def of(cls, arguments: list[str]) -> "Sweep":
        """Build a sweep from the command line's arguments, as `for_hydra` gives them."""
        given = [override for override in _parse(arguments) if override.key_or_group == "run_dir"]
        folder = _value(given[-1]) if given else None
        return cls(user_path(folder or Path("runs", "sweep", digest(sorted(arguments)))), arguments)

    def for_hydra(self) -> list[str]:
        several_choices = rf"\+?({'|'.join(groups())})=([\w./-]*,[\w.,/-]*)"
        arguments = [re.sub(f"^{several_choices}$", rf"{_POSTPONED}\1=\2", argument) for argument in self.arguments]
        return [*arguments, f"hydra.sweep.dir={quote(str(self.folder))}"]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the folder while Hydra runs the jobs, and end with their table."""
        if (self.folder / RUN_FILE).exists():
            raise UserError(f"{self.folder} holds a single run. Give the sweep another run_dir.")
        with locked(self.folder):
            clear_temporaries(self.folder)
            shutil.rmtree(self._job_records, ignore_errors=True)
            self._job_records.mkdir()
            try:
                with signals.deferred(self._stop_file.touch):
                    yield
            except Interrupted:
                raise Interrupted(f"Interrupted. The same command continues the sweep in {self.folder}") from None
            finally:
                jobs = sorted(map(read_json, self._job_records.glob("*.json")), key=lambda job: job["number"])
                shutil.rmtree(self._job_records, ignore_errors=True)
                if jobs:
                    self._report(jobs)
        unfinished = sum("error" in job for job in jobs)
        if unfinished:
            raise UserError(f"{unfinished} of {len(jobs)} jobs did not finish. The same command tries them again.")

    def run_job(
        self, number: int, overrides: list[str], params: list[str], compose: Callable[[list[str]], "Request"]
    ) -> float:
        """Train one job, and return its score for a search to minimise. `params` are those that a preset sweeps."""
        from lmtrain.training import ranking  # late, so that a wrong name is refused before Lightning loads
        from lmtrain.training.train import launch

        overrides = [override.removeprefix(_POSTPONED) for override in overrides]
        swept = self._swept(overrides, params)
        run = Run(self.folder / job_name(swept))
        job: dict[str, Any] = {"number": number, "folder": run.path.name, "settings": swept}
        try:
            if self._stop_file.exists():
                raise Interrupted
            print(f"\nJob {number + 1}: {run.path.name}", file=sys.stderr)
            request = compose([*overrides, f"++run_dir={quote(str(run))}"])
            if request.values.get("dry_run"):
                raise UserError("dry_run=true shows one run. Leave out -m, and give one job's settings.")
            launch(replace(request, swept=swept), self._stop_file.exists)
            job |= run.results
        except Interrupted:
            job |= {"status": "interrupted", "error": "Interrupted."}
        except Exception as error:
            print(f"Error: {error}" if isinstance(error, UserError) else traceback.format_exc(), file=sys.stderr)
            job |= {"status": "failed", "error": " ".join(str(error).split()) or repr(error)}
            if not run.path.exists() or {path.name for path in run.path.iterdir()} == {"results.json"}:
                run.record_ending(swept.get("experiment"), error)
        write_json(self._job_records / f"{number}.json", job)
        return math.inf if "error" in job else ranking.cost(job)

    def _swept(self, overrides: list[str], params: list[str]) -> dict[str, Any]:
        asked = {override.key_or_group: override for override in _parse([*params, *self.arguments])}
        names = [name for name, override in asked.items() if override.is_sweep_override()]
        values = {override.key_or_group: _value(override) for override in _parse(overrides)}
        return {name: values[name] for name in sorted(names)}

    def _report(self, jobs: list[dict[str, Any]]) -> None:
        from lmtrain.training import ranking  # pandas is slow to import

        table = ranking.table(jobs)
        print(f"{ranking.for_screen(table)}\nTable:  {self.folder / TABLE}")
        with warn_if_unwritten():
            write_text(self.folder / TABLE, ranking.to_csv(table))

    @property
    def _job_records(self) -> Path:
        return self.folder / ".jobs"

    @property
    def _stop_file(self) -> Path:
        return self._job_records / "stop"


def job_name(swept: dict[str, Any]) -> str:
    """Name a job's folder, as `optim.lr=0.001,seed=2`. A name that has to be shortened or escaped gets a digest."""
    name = ",".join(f"{setting}={value}" for setting, value in swept.items()) or "job"
    fitting = re.sub(r"[^\w.,=+-]", "_", name).encode()[:_MOST_NAME_BYTES].decode(errors="ignore")
    return name if fitting == name else f"{fitting}-{digest(name)}"


def _parse(arguments: list[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides([text for text in arguments if "=" in text and text[0] != "-"])


def _value(override: Override) -> Any:
    value = override.value()
    return value.replace("\\${", "${") if isinstance(value, str) else value
