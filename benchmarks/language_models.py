"""The default language-model runs against their targets, each as a whole process with an empty token cache.

python benchmarks/language_models.py tinyshakespeare.txt OUT
"""

import argparse
from pathlib import Path

from processes import report, train

BITS_PER_BYTE = {"transformer_lm": 2.15, "mor_lm": 2.20, "transformer_mlm": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)

    for experiment, target in BITS_PER_BYTE.items():
        data = f"data.path={arguments.text}", f"data.cache_dir={arguments.out / experiment}.cache"
        results = train(arguments.out / experiment, f"experiment={experiment}", *data)
        report(f"{experiment}: whole process, seconds", results["seconds"], 300)
        if target:
            report(f"{experiment}: val/bits_per_byte", results["metrics"]["val/bits_per_byte"], target)
        figures = {name: results[name] for name in ("parameters", "step", "gigabytes")} | results["metrics"]
        print("  " + ", ".join(f"{name} {value:.6g}" for name, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
