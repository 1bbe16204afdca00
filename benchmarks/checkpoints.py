"""What checkpoints cost: the time to resume late beside early, and their share of each default run.

python benchmarks/checkpoints.py OUT [--only resume|share]
"""

import argparse
import shutil
import statistics
from pathlib import Path

from processes import report, train

# The cheapest steps that there are, at the default intervals. Resuming is the same code for every model.
TINY = (f"--config-dir={Path(__file__).parents[1] / 'examples/spirals'}", "experiment=spirals", "eval_every=500")
DEFAULTS = ("kline_tokenizer", "kline_predictor", "transformer_lm", "transformer_mlm", "mor_lm", "seq2seq")


def resume(out: Path, rounds: int = 3) -> None:
    """A whole process that resumes, takes one step and scores it. The two starting points take turns."""
    seconds = {100: [], 100_000: []}
    for step in seconds:
        train(out / f"step{step}", *TINY, f"trainer.max_steps={step}")
    for step in [*seconds] * rounds:
        copy = shutil.copytree(out / f"step{step}", out / "resumed")
        seconds[step].append(train(copy, *TINY, f"trainer.max_steps={step + 1}")["seconds"])
        shutil.rmtree(copy)
    for step, times in seconds.items():
        print(f"from step {step:,}: median {statistics.median(times):.2f} s, {min(times):.2f} to {max(times):.2f}")


def share(out: Path) -> None:
    for experiment in DEFAULTS:
        results = train(out / experiment, f"experiment={experiment}")
        saving, training = results["checkpoint_seconds"], results["train_seconds"]
        report(f"{experiment}: {saving:.2f} s of saving in {training:.0f} s, per cent", 100 * saving / training, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the runs; finished ones are kept")
    parser.add_argument("--only", choices=["resume", "share"])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for measure in (resume, share):
        if arguments.only in (None, measure.__name__):
            measure(arguments.out)


if __name__ == "__main__":
    main()
