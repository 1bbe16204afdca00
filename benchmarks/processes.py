"""Training runs as whole processes, timed from outside and set beside their targets."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def start(run_dir: Path, *overrides: str) -> subprocess.Popen:
    line = [sys.executable, "-m", "lmtrain.run", *overrides, f"run_dir={run_dir}"]
    with run_dir.with_name(f"{run_dir.name}.txt").open("a") as output:
        return subprocess.Popen(line, stdout=output, stderr=output)


def train(run_dir: Path, *overrides: str) -> dict:
    """The run's results, with the seconds and the peak memory of its process."""
    began = time.perf_counter()
    _, status, usage = os.wait4(start(run_dir, *overrides).pid, 0)
    if status:
        sys.exit(run_dir.with_name(f"{run_dir.name}.txt").read_text())
    measured = {"seconds": time.perf_counter() - began, "gigabytes": usage.ru_maxrss * 1024 / 1e9}  # Linux counts KiB
    return json.loads((run_dir / "results.json").read_text()) | measured


def report(name: str, value: float, limit: float, at_least: bool = False) -> None:
    bound, met = ("at least", value >= limit) if at_least else ("at most", value <= limit)
    print(f"{name:58} {value:10.4g}   {bound} {limit:<7.4g} {'met' if met else 'MISSED'}", flush=True)
