"""How closely a whole process keeps to `minutes=`, with an empty cache, and what it scores.

python benchmarks minutes OUT MINUTES [MINUTES ...] --settings experiment=NAME [name=value ...]
"""

import argparse
import os
from pathlib import Path
from unittest import mock

from processes import report, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("minutes", type=float, nargs="+")
    parser.add_argument("--settings", nargs="+", required=True, help="those of the run, with its experiment")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)  # a finished run would answer at once, and the time would mean nothing

    for minutes in arguments.minutes:
        run_dir = arguments.out / f"{minutes:g}"
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=f"{run_dir}.cache"):
            results = train(run_dir, *arguments.settings, f"minutes={minutes}")
        report(f"minutes={minutes:g}, {results['step']:,} steps: time / minutes", results["seconds"] / 60 / minutes)
        figures = {name: results[name] for name in ("parameters", "passes", "gigabytes")} | results["metrics"]
        print("  " + ", ".join(f"{name} {value:.6g}" for name, value in figures.items() if value), flush=True)


if __name__ == "__main__":
    main()
