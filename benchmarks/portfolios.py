"""Updates, joint paths, future times and large panels.

python benchmarks portfolios DATA OUT [--only updates|correlations|seeds|dates|panels], where DATA holds the candle
files of docs/performance.md.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from made_up import random_walks
from processes import report, train, verb

import lmtrain
from lmtrain.kline import read_candles
from lmtrain.kline.forecasting.portfolio import RECENT
from lmtrain.kline.forecasting.times import next_times

KINDS = ("kline_forecaster", "kline_predictor")


def older_model(data: Path, out: Path, kind: str, name: str) -> tuple[Path, dict]:
    """Train on the first 70% of a file's dates, once."""
    candles, run = read_candles(data / f"{name}.csv"), out / f"{kind}-{name}"
    candles[candles["timestamps"] <= candles["timestamps"].quantile(0.7)].to_csv(out / f"{name}.csv", index=False)
    return run, train(run, f"experiment={kind}", f"data.path={out / name}.csv")


def updates(data: Path, out: Path) -> None:
    """Update with the next 15% of the dates, and score on the last 15%."""
    for kind in KINDS:
        for name in ("fx_daily", "xauusd_1h"):
            (run, results), candles = older_model(data, out, kind, name), read_candles(data / f"{name}.csv")
            newer, model = out / f"{name}.newer.csv", out / f"{kind}-{name}-updated"
            candles[candles["timestamps"] <= candles["timestamps"].quantile(0.85)].to_csv(newer, index=False)
            seconds = verb(out, "update", run, newer, "-o", model)["seconds"]
            print(f"{kind}, {name}: the run took {results['seconds']:.0f} s, and the update {seconds:.0f} s")
            report("  the update's share of the run's time", seconds / results["seconds"])
            metrics = lmtrain.load(model).evaluate(candles)
            report("  coverage of the 90% band", metrics["coverage"])
            print(f"  pinball / HAR's {metrics['rivals']['har']['pinball_ratio']:.4f}")


def correlations(data: Path, out: Path) -> None:
    candles = read_candles(data / "fx_daily.csv")
    closes = candles.pivot(index="timestamps", columns="symbol", values="close")
    real = closes.pct_change().tail(RECENT).corr("spearman")
    for kind in KINDS:
        model = lmtrain.load(older_model(data, out, kind, "fx_daily")[0])
        for step, paths in enumerate(model.predict(candles, 10).paths.groupby("timestamps"), 1):
            sampled = paths[1].pivot(index="path", columns="symbol", values="close").corr("spearman")
            if step in (1, 10):
                errors = abs(sampled - real).to_numpy()[np.triu_indices(len(real), 1)]
                report(f"{kind}: error of the rank correlations at step {step}", errors.mean())
        breaches = model.evaluate(candles, weights=dict.fromkeys(closes, 1 / len(real)))["portfolio"]
        print(f"  equal weights lost more than their value at risk: {breaches | {'by_step': '...'}}")


def seeds(data: Path, out: Path) -> None:
    candles = read_candles(data / "fx_daily.csv")
    weights = dict.fromkeys(candles["symbol"].unique(), 1 / candles["symbol"].nunique())
    for kind in KINDS:
        model = lmtrain.load(older_model(data, out, kind, "fx_daily")[0])
        risks = [model.forecast(candles, 1, weights=weights, seed=seed)["value_at_risk_01"][0] for seed in range(10)]
        report(f"{kind}: the largest value at risk of ten seeds over the smallest", max(risks) / min(risks))


def dates(data: Path) -> None:
    """Cut each symbol at random places, and compare the next ten times with those that followed."""
    for name in ("us_stocks_daily.csv.gz", "fx_daily.csv", "xauusd_1h.csv", "btcusdt_1m.csv", "xshg_600977_5min.csv"):
        symbols = read_candles(data / name).groupby("symbol")["timestamps"]
        rng = np.random.default_rng(0)
        right = []
        for _, stamps in symbols:
            times = pd.DatetimeIndex(stamps)
            cuts = rng.integers(300, len(times) - 10, 2400 // symbols.ngroups)
            right += [(next_times(times[:cut], 10) == times[cut : cut + 10]).all() for cut in cuts]
        report(f"{name}: the share of cuts with all ten times right", np.mean(right))


def panels(out: Path) -> None:
    measured = {}
    for symbols in (50, 500):
        path, run = random_walks(out / f"{symbols}.csv", 2500, symbols, period="B"), out / f"panel{symbols}"
        measured[symbols] = {
            "train": train(run, "experiment=kline_forecaster", f"data.path={path}"),
            "forecast": verb(out, "forecast", run, path, "-o", out / "forecast.csv"),
            "update": verb(out, "update", run, path, "-o", out / f"panel{symbols}-updated"),
            "backtest": verb(out, "backtest", run, "--top", 10),
            "features": verb(out, "features", run, path, "-o", out / "features.parquet"),
        }
    for job, large in measured[500].items():
        for unit in ("seconds", "gigabytes"):
            small = measured[50][job][unit]
            report(f"{job}: {small:.3g} to {large[unit]:.3g} {unit}, a factor of", large[unit] / small)
    report("forecasting 500 symbols, seconds", measured[500]["forecast"]["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--only", choices=["updates", "correlations", "seeds", "dates", "panels"])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    if arguments.only in (None, "updates"):
        updates(arguments.data, arguments.out)
    if arguments.only in (None, "correlations"):
        correlations(arguments.data, arguments.out)
    if arguments.only in (None, "seeds"):
        seeds(arguments.data, arguments.out)
    if arguments.only in (None, "dates"):
        dates(arguments.data)
    if arguments.only in (None, "panels"):
        panels(arguments.out)


if __name__ == "__main__":
    main()
