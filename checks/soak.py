"""Each model, killed at random instants by SIGTERM or SIGKILL, beside an unbroken run of it.

python checks/soak.py OUT [--kills N] [overrides]
"""

import argparse
import json
import logging
import random
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas as pd
import torch
from matplotlib.image import imread
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lmtrain
from lmtrain.core.stored import read_checkpoint
from lmtrain.core.weights import read_safetensors

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))  # it times its runs as they do
from processes import report, start, train

STEPS = {"kline_tokenizer": 600, "transformer_lm": 200, "transformer_mlm": 200, "mor_lm": 150, "seq2seq": 300}
STEPS |= {"kline_predictor": 400, "kline_forecaster": 600, "text_classifier": 400}
# Saves come so often that many kills land in one.
SETTINGS = ("checkpoint_every=2", "eval_every=20", "model.dropout=0.1", "trainer.accumulate_grad_batches=2")
SETTINGS += ("data.batch_size=4", "data.val_limit=32", "data.workers=1", "trainer.log_every_n_steps=1")
READERS = {
    ".ckpt": read_checkpoint,
    ".safetensors": read_safetensors,
    ".json": lambda path: json.loads(path.read_text()),
    ".yaml": OmegaConf.load,
    ".csv": pd.read_csv,
    ".png": imread,
}


def unreadable(run_dir: Path) -> int:
    """Temporary files aside, whose names start with a dot."""
    files = [
        path for path in run_dir.rglob("*") if path.suffix in READERS and "/." not in f"/{path.relative_to(run_dir)}"
    ]
    readings = [(READERS[path.suffix], path) for path in files]
    readings += [(lmtrain.load, folder) for folder in run_dir.glob("best_model")]
    failures = 0
    for read, path in readings:
        try:
            read(path)
        except Exception as error:
            failures += 1
            print(f"  {path}: {error}")
    return failures


def differences(run_dir: Path, unbroken: Path) -> list[str]:
    def facts(folder: Path) -> dict:
        results = json.loads((folder / "results.json").read_text())
        found = {name: results[name] for name in ("status", "step", "best_step", "metrics")}
        for name in ("last", "best"):
            weights = read_checkpoint(folder / f"checkpoints/{name}.ckpt")["state_dict"].values()
            found[name] = torch.cat([weight.flatten() for weight in weights]).numpy().tobytes()
        events = EventAccumulator(str(folder / "tensorboard")).Reload()
        found["curve"] = [(event.step, event.value) for event in events.Scalars("train/loss")]
        return found | {name: (folder / name).read_bytes() for name in ("history.csv", "best_model/model.safetensors")}

    theirs = facts(unbroken)
    return [name for name, fact in facts(run_dir).items() if fact != theirs[name]]


def survives(process: subprocess.Popen, seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is None


def wait_for_training(process: subprocess.Popen, run_dir: Path) -> None:
    def starts() -> int:
        return run_dir.with_name(f"{run_dir.name}.txt").read_text().count("Budget:")

    before = starts()
    while starts() == before and survives(process, 0.01):
        pass


def soak(out: Path, experiment: str, kills: int, overrides: list[str], rng: random.Random) -> None:
    def settings(run_dir: Path) -> list[str]:
        cache = [f"data.cache_dir={run_dir}.cache"] if experiment.endswith("lm") else []  # a kill may hit its making
        stage = ["tokenizer_steps=100"] if experiment == "kline_predictor" else []
        return [
            f"experiment={experiment}",
            f"trainer.max_steps={STEPS[experiment]}",
            *SETTINGS,
            *cache,
            *stage,
            *overrides,
        ]

    unbroken = out / experiment
    whole = train(unbroken, *settings(unbroken))
    sent, runs, unlike, damaged = Counter(), 0, 0, 0
    while sent.total() < kills:  # a run may end before it has had them all
        runs += 1
        run_dir = out / f"{experiment}.{runs}"
        while sent.total() < kills:
            process = start(run_dir, *settings(run_dir))
            if rng.random() < 0.2:  # as it starts up, or prepares its data
                delay = rng.uniform(0, whole["seconds"] - whole["train_seconds"])
            else:
                wait_for_training(process, run_dir)
                delay = rng.uniform(0, 3 * whole["train_seconds"] / kills)
            if not survives(process, delay):
                if process.returncode:
                    raise SystemExit(run_dir.with_name(f"{run_dir.name}.txt").read_text())
                break
            number = rng.choice([signal.SIGTERM, signal.SIGKILL])
            process.send_signal(number)
            sent[number.name] += bool(process.wait())
            damaged += unreadable(run_dir)
        train(run_dir, *settings(run_dir))
        found = differences(run_dir, unbroken)
        if found:
            unlike += 1
            print(f"  {run_dir} differs in {', '.join(found)}")
    report(f"{experiment}: of {runs} runs, unlike the unbroken one", unlike)
    report(f"  files unreadable after {sent['SIGTERM']} SIGTERM and {sent['SIGKILL']} SIGKILL", damaged)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--experiments", nargs="+", default=list(STEPS), choices=STEPS)
    arguments, overrides = parser.parse_known_args()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it reports each resume
    arguments.out.mkdir(parents=True)
    for experiment in arguments.experiments:
        soak(arguments.out, experiment, arguments.kills, overrides, random.Random(experiment))


if __name__ == "__main__":
    main()
