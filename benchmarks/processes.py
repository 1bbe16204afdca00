"""Training runs and verbs as whole processes, timed from outside."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def start(run_dir: Path, *overrides: str) -> subprocess.Popen:
    return _start(_log_of(run_dir), "lmtrain.run", *overrides, f"run_dir={run_dir}")


def train(run_dir: Path, *overrides: str) -> dict:
    """The run's results, with the seconds and the peak memory of its process."""
    measured = _measure(_log_of(run_dir), "lmtrain.run", *overrides, f"run_dir={run_dir}")
    return json.loads((run_dir / "results.json").read_text()) | measured


def verb(out: Path, *arguments: object) -> dict:
    """The seconds and the peak memory of an `lmtrain` command."""
    return _measure(out / "verbs.txt", "lmtrain", *arguments)


def _log_of(run_dir: Path) -> Path:
    return run_dir.with_name(f"{run_dir.name}.txt")


def _start(log: Path, *arguments: object) -> subprocess.Popen:
    with log.open("a") as output:
        return subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=output, stderr=output)


def _measure(log: Path, *arguments: object) -> dict:
    began = time.perf_counter()
    _, status, usage = os.wait4(_start(log, *arguments).pid, 0)
    if status:
        sys.exit(log.read_text())
    return {"seconds": time.perf_counter() - began, "gigabytes": usage.ru_maxrss * 1024 / 1e9}  # Linux counts KiB


def report(name: str, value: float) -> None:
    print(f"{name:66} {value:10.4g}", flush=True)
