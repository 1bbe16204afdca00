"""The default tokenizer run against its targets: time, memory, error, and a market that it never saw.

python benchmarks/kline_tokenizer.py DATA OUT, where DATA holds btcusdt_1m.csv and xshg_600977_5min.csv.
"""

import argparse
from pathlib import Path

import numpy as np
from processes import report, train

import lmtrain
from lmtrain.kline import read_candles


def default_run(name: str, out: Path, *overrides: str) -> dict[str, float]:
    results = train(out / name, "experiment=kline_tokenizer", *overrides)
    report(f"{name}: whole process, seconds", results["seconds"], 300)
    report(f"{name}: peak memory, GB", results["gigabytes"], 2)
    print("  " + ", ".join(f"{key} {value:.4g}" for key, value in results["metrics"].items()))
    return results["metrics"]


def unseen_market(run_dir: Path, path: Path) -> None:
    model, close = lmtrain.load(run_dir), read_candles(path)["close"]
    tokens = model.encode(path)
    shuffled = tokens.copy()
    shuffled[["s1", "s2"]] = np.random.default_rng(0).permutation(tokens[["s1", "s2"]])
    error, shuffled_error = ((model.decode(table)["close"] - close).abs().mean() for table in (tokens, shuffled))
    report(f"{path.stem}: error of close / its deviation", error / close.std(), 1 / 10)
    report(f"{path.stem}: error of close / that with shuffled tokens", error / shuffled_error, 1 / 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)  # a finished run would answer at once, and the time would mean nothing

    default_run("stocks", arguments.out)
    unseen_market(arguments.out / "stocks", arguments.data / "xshg_600977_5min.csv")
    metrics = default_run("btcusdt_1m", arguments.out, f"data.path={arguments.data / 'btcusdt_1m.csv'}")
    report("btcusdt_1m: val/mse", metrics["val/mse"], 0.012)
    unseen_market(arguments.out / "btcusdt_1m", arguments.data / "xshg_600977_5min.csv")


if __name__ == "__main__":
    main()
