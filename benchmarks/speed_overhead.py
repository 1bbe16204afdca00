"""What surrounds the training: starting up, and sharing the cores with another program. `speed.py` runs these."""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from processes import report, train
from timing import in_turn, steps_a_second


def _python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, check=True)


def _beyond(imports: str, jobs: dict) -> None:
    times = in_turn({imports: partial(_python, "-c", imports), **jobs}, 3)
    report(f"{imports}, seconds", statistics.median(times[imports]))
    for name in jobs:
        report(f"  {name}, seconds more", np.median(np.subtract(times[name], times[imports])))


def start_up(data: Path, peers: Path, out: Path) -> None:
    """Whole processes, on the samples. The verbs get networks of the default size."""

    def smoke(experiment: str) -> None:
        _python("-m", "lmtrain.run", f"experiment={experiment}", "debug=smoke", f"run_dir={mkdtemp(dir=out)}")

    experiments = "kline_forecaster", "kline_tokenizer", "transformer_lm", "seq2seq"
    _beyond("import torch, lightning", {f"{name} with debug=smoke": partial(smoke, name) for name in experiments})

    candles, sentence = out / "short.csv", out / "short.de"
    candles.write_text("".join((data / "btcusdt_1m.csv").read_text().splitlines(keepends=True)[:600]))
    sentence.write_text("Ein Hund läuft über die Wiese.\n", "utf-8")
    verbs = {}
    for name, experiment, path, *given in (
        ("forecast", "kline_forecaster", "btcusdt_1m.csv", candles),
        ("generate", "transformer_lm", "tinyshakespeare.txt", "ROMEO:"),
        ("translate", "seq2seq", "multi30k", sentence),
    ):
        settings = [
            f"data.path={data / path}",
            "trainer.max_steps=60",
            *["data.source_lang=de"] * (name == "translate"),
        ]
        train(out / name, f"experiment={experiment}", *settings)
        verbs[name] = partial(_python, "-m", "lmtrain", name, out / name, *given)
    _beyond("import torch", verbs)


@contextmanager
def _busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            yield
        finally:
            other.kill()


def busy_core(data: Path, peers: Path, out: Path) -> None:
    """Setting OMP_PROC_BIND, even to its default, tells lmtrain to leave the threads where they are."""
    ways = {"lmtrain": {}, "threads left alone": {"OMP_PROC_BIND": "false"}, "one thread": {"OMP_NUM_THREADS": "1"}}
    rates = {}
    for load, context in [("quiet", nullcontext), ("busy", _busy_core)] * 3:
        with context():
            for way, environment in ways.items():
                rates.setdefault((load, way), []).append(steps_a_second(45, "transformer_lm", os.environ | environment))
    for (load, way), found in rates.items():
        print(f"transformer_lm, {load}, {way}: {', '.join(f'{rate:.1f}' for rate in sorted(found))} steps a second")
