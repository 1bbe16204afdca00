"""Every experiment in each precision, compiled and not, then a run that is stopped and resumed. Meant for a GPU.

python benchmarks/precisions.py OUT [--steps N] [--jobs N] [overrides]
"""

import argparse
import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from processes import start, train

from lmtrain.config.overrides import choices


def measure(out: Path, experiment: str, precision: str, compiled: bool, overrides: list[str]) -> str:
    name = f"{experiment} {precision} {'compiled' if compiled else 'eager'}"
    settings = f"experiment={experiment}", f"trainer.precision={precision}", f"compile={compiled}"
    if experiment == "transformer_lm_classic":
        settings += ("data.hub=null",)  # the sample text, in place of a download
    results = train(out / name, *settings, *overrides)
    score = results["metrics"][results["monitor"]]
    return f"{name:46} {results['monitor']} {score:.4f}  {results['train_seconds']:5.1f} s of training"


def resume(out: Path, precision: str, overrides: list[str]) -> str:
    settings = "experiment=kline_tokenizer", f"trainer.precision={precision}", "trainer.deterministic=true"
    settings += ("model.dropout=0.1", "checkpoint_every=50", *overrides)
    broken, unbroken = out / f"resumed {precision}", out / f"unbroken {precision}"
    process = start(broken, *settings)
    while process.poll() is None and not (broken / "checkpoints/last.ckpt").exists():
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    process.wait()
    stopped_at = last_checkpoint(broken)["global_step"]
    for run_dir in (broken, unbroken):
        train(run_dir, *settings)
    ours, reference = (last_checkpoint(run_dir)["state_dict"] for run_dir in (broken, unbroken))
    gap = max((ours[name] - reference[name]).abs().max() for name in ours)
    return f"{precision}, stopped at step {stopped_at} and resumed: weights differ from an unbroken run's by {gap:g}"


def last_checkpoint(run_dir: Path) -> dict:
    return torch.load(run_dir / "checkpoints/last.ckpt", map_location="cpu", weights_only=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once; more than one makes the times meaningless")
    arguments, overrides = parser.parse_known_args()
    arguments.out.mkdir(parents=True)
    overrides.append(f"trainer.max_steps={arguments.steps}")

    grid = itertools.product(choices("experiment"), ("32-true", "bf16-mixed", "16-mixed"), (False, True))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        jobs = [pool.submit(resume, arguments.out, precision, overrides) for precision in ("bf16-mixed", "16-mixed")]
        jobs += [pool.submit(measure, arguments.out, *cell, overrides) for cell in grid]
        for job in jobs:
            print(job.exception() or job.result(), flush=True)


if __name__ == "__main__":
    main()
