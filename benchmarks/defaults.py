"""The default runs of the language models and the translator, each as a whole process.

python benchmarks defaults DATA OUT [--beside CHECKOUT] [--only EXPERIMENT ...]
DATA holds tinyshakespeare.txt and multi30k/.
"""

import argparse
import os
from pathlib import Path
from unittest import mock

from processes import report, train

TEXT, PAIRS = ("data.path={}/tinyshakespeare.txt",), ("data.path={}/multi30k", "data.source_lang=de")
RUNS = {"seq2seq": PAIRS}
RUNS |= dict.fromkeys(("transformer_lm", "mor_lm", "transformer_mlm"), TEXT)


def default_run(experiment: str, data: Path, run_dir: Path, **environment: str) -> float:
    """With an empty cache. Returns its seconds."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=f"{run_dir}.cache", **environment):
        results = train(run_dir, f"experiment={experiment}", *(setting.format(data) for setting in RUNS[experiment]))
    figures = {name: results[name] for name in ("seconds", "gigabytes", "parameters", "step")} | results["metrics"]
    print(f"{run_dir.name}: " + ", ".join(f"{name} {value:.6g}" for name, value in figures.items()), flush=True)
    return results["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--beside", type=Path, help="a checkout of another version of lmtrain, to run in turn")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=[*RUNS])
    arguments = parser.parse_args()
    data, out = arguments.data, arguments.out
    out.mkdir(parents=True)  # a finished run would answer at once, and the time would mean nothing

    for experiment in arguments.only:
        ours = default_run(experiment, data, out / experiment)
        if arguments.beside:
            theirs = default_run(experiment, data, out / f"other_{experiment}", PYTHONPATH=f"{arguments.beside}/src")
            report("  our time / the other version's", ours / theirs)


if __name__ == "__main__":
    main()
