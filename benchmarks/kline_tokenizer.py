"""The default tokenizer on four markets, beside k-means, on long windows, and beside upstream's own training.

python benchmarks kline_tokenizer DATA OUT [--kronos CHECKOUT] [--beside CHECKOUT]
DATA holds btcusdt_1m.csv, xauusd_1h.csv, fx_daily.csv, us_stocks_daily.csv.gz and xshg_600977_5min.csv.
"""

import argparse
import os
import statistics
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from processes import report, train
from speed_kline import Upstream

import lmtrain
from lmtrain.core.batches import evenly_spaced
from lmtrain.kline.data import KlineData
from lmtrain.kline.windows import Windows, WindowSpec

MARKETS = ("btcusdt_1m.csv", "xauusd_1h.csv", "fx_daily.csv", "us_stocks_daily.csv.gz")
SHOWN = ("mse", "kmeans_mse", "sign_kept", "return_correlation", "range_correlation", "wick_correlation", "pairs_used")
UPSTREAM_STEPS, UPSTREAM_BATCH = 100, 32


@torch.no_grad()
def mse_of(rebuild, windows: Windows, most: int) -> float:
    batches = np.array_split(evenly_spaced(len(windows), most), most // 16)
    return statistics.mean((rebuild(x) - x).square().mean().item() for x in (windows[batch] for batch in batches))


def long_over_short(run_dir: Path, path: Path) -> float:
    """Both take all held-out candles, as a daily test split alone is too short, and compute attention in full."""
    network = lmtrain.load(run_dir).network
    network.has_quantiser = False
    candles = pd.concat(KlineData(str(path)).held_out.values()).sort_values(["symbol", "timestamps"])
    long, short = (
        mse_of(lambda x: network.decode(*network.encode(x)), Windows.over(candles, spec), most)
        for spec, most in ((WindowSpec(400, 111), 256), (WindowSpec(), 1024))
    )
    return long / short


def upstream(checkout: Path, path: Path) -> None:
    windows, rng = KlineData(str(path)).windows, np.random.default_rng(0)
    peer, began = Upstream(checkout, UPSTREAM_STEPS), time.perf_counter()
    for _ in range(UPSTREAM_STEPS):
        peer.step(windows["train"][rng.integers(len(windows["train"]), size=UPSTREAM_BATCH)])
    report(f"upstream, {UPSTREAM_STEPS} steps on {path.name}: seconds", time.perf_counter() - began)
    network = peer.network.eval()
    report("  test MSE", mse_of(lambda x: network.decode(network.encode(x)), windows["test"], 1024))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--kronos", type=Path, help="a checkout of shiyu-coder/Kronos")
    parser.add_argument("--beside", type=Path, help="a checkout of another version of lmtrain, to run in turn")
    arguments = parser.parse_args()
    data, out = arguments.data, arguments.out
    out.mkdir(parents=True)

    ratios = []
    for name in MARKETS:
        settings = "experiment=kline_tokenizer", f"data.path={data / name}"
        results = train(out / name, *settings)
        scores = {score: results["metrics"][f"test/{score}"] for score in SHOWN}
        scores |= {"seconds": results["seconds"], "gigabytes": results["gigabytes"]}
        print(f"{name}: " + ", ".join(f"{score} {value:.4g}" for score, value in scores.items()))
        ratios.append(scores["mse"] / scores["kmeans_mse"])
        report("  test MSE / k-means'", ratios[-1])
        report("  MSE on windows of 512 / on those of 101", long_over_short(out / name, data / name))
        if arguments.beside:
            with mock.patch.dict(os.environ, PYTHONPATH=f"{arguments.beside}/src"):
                other = train(out / f"other_{name}", *settings)
            report("  our time / the other version's", results["seconds"] / other["seconds"])
            report("  our test MSE / the other version's", scores["mse"] / other["metrics"]["test/mse"])
    report("test MSE / k-means', geometric mean", statistics.geometric_mean(ratios))
    unseen = lmtrain.load(out / MARKETS[0]).evaluate(data / "xshg_600977_5min.csv")
    print(f"Bitcoin's model on a Shanghai share: mse {unseen['mse']:.4g}, kmeans_mse {unseen['kmeans_mse']:.4g}")
    if arguments.kronos:
        upstream(arguments.kronos, data / MARKETS[0])


if __name__ == "__main__":
    main()
