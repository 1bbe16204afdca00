"""What surrounds a step: Lightning, starting up, and growth with the data and the window. `speed.py` runs these."""

import copy
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from processes import report
from timing import US, compare, in_a_process, steps_beside, timed

from lmtrain.kline import read_candles

DEFAULTS = ("kline_tokenizer", "transformer_lm", "mor_lm", "seq2seq")


def _bare_loop(module) -> dict:
    """It is handed its batch, so cutting one counts as Lightning's."""
    bare = copy.copy(module)
    bare._modules = module._modules | {"network": copy.deepcopy(module.network)}
    optimizer = module.optimizer_factory(bare.network, True)

    def step(batch) -> None:
        with torch.autocast("cpu", enabled=module.trainer.precision == "bf16-mixed"):
            loss = bare.losses(batch)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(bare.network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return {"bare": step}


def lightning(data: Path, peers: Path, out: Path) -> None:
    for experiment in DEFAULTS:
        times = steps_beside(_bare_loop, 80, experiment)
        compare(f"a step of {experiment}, in a bare loop", times["bare"], times[US], 1 / 1.1)


def start_up(data: Path, peers: Path, out: Path) -> None:
    def seconds(*arguments: str) -> float:
        job = partial(subprocess.run, [sys.executable, *arguments], capture_output=True, check=True)
        return statistics.median(timed(job) for _ in range(3))

    report("lmtrain --help, seconds", seconds("-m", "lmtrain", "--help"), 0.5)
    imports = seconds("-c", "import os, torch, lightning; os._exit(0)")
    for experiment in DEFAULTS:
        cache = [f"data.cache_dir={out / experiment}.cache"] * experiment.endswith("lm")  # an empty one
        late = in_a_process(1, experiment, *cache)["first_step"] - imports
        report(f"{experiment}: first step, seconds after {imports:.1f} of imports", late, 5)


def growth(data: Path, peers: Path, out: Path) -> None:
    candles, text = read_candles(data / "btcusdt_1m.csv"), (data / "tinyshakespeare.txt").read_text()
    pd.concat([candles.assign(symbol=f"S{number}") for number in range(10)]).to_csv(out / "tenfold.csv", index=False)
    (out / "tenfold.txt").write_text(text * 10)
    for experiment, path, window in (
        ("kline_tokenizer", data / "btcusdt_1m.csv", "data.lookback=393"),
        ("transformer_lm", data / "tinyshakespeare.txt", "data.context=512"),
    ):
        cases = {"as it is": [], "10x data": [f"data.path={out / 'tenfold'}{path.suffix}"], "4x window": [window]}
        run = partial(in_a_process, 30, experiment, f"data.path={path}")
        rounds = pd.DataFrame(run(*more) | {"case": name} for _ in range(3) for name, more in cases.items())
        for name, found in rounds.groupby("case", sort=False):
            times = ", ".join(f"{seconds * 1e3:.0f}" for seconds in sorted(found["step"]))
            print(f"{experiment}, {name:9}: {times} ms a step, at most {found['GB'].max():.2f} GB", flush=True)
