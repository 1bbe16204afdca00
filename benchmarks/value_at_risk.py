"""The forecaster's 99% value at risk, one candle ahead, beside GJR-GARCH-t and filtered historical simulation.

python benchmarks value_at_risk DATA OUT [--files FILE ...], where DATA holds us_stocks_daily.csv.gz, fx_daily.csv and
xauusd_1h.csv. Every origin of the default run's test split is scored. A run that is already in OUT is used again.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from processes import report, train

import lmtrain
from lmtrain.kline import read_candles
from lmtrain.kline.forecasting import value_at_risk

FILES = ("us_stocks_daily.csv.gz", "fx_daily.csv", "xauusd_1h.csv")
UPDATES = 60


def market(path: Path, out: Path) -> None:
    run = out / path.name.partition(".")[0]
    train(run, "experiment=kline_forecaster", f"data.path={path}")
    print(path.name, flush=True)
    model = lmtrain.load(run)
    began = time.perf_counter()
    tests = model.evaluate()["value_at_risk"]
    report("evaluate, with the report and all rivals, s", time.perf_counter() - began)
    print("\n".join(value_at_risk.describe(tests)))
    for name, tested in ({"the model": tests} | tests["rivals"]).items():
        report(f"  pinball loss of {name}, bp", 1e4 * tested["pinball"])


def daily_updates(path: Path, out: Path) -> None:
    """Train up to the crash of 2020, and update through it day by day and at once. Score both on what came after."""
    candles = pd.read_csv(path, parse_dates=["timestamp"])
    candles = candles[candles["symbol"].isin(candles["symbol"].unique()[:6]) & (candles["timestamp"] >= "2012")]
    candles[candles["timestamp"] < "2020-02-20"].to_csv(before := out / "before_the_crash.csv", index=False)
    train(out / "before_the_crash", "experiment=kline_forecaster", f"data.path={before}")
    start = daily = lmtrain.load(out / "before_the_crash").update(before)
    days = np.unique(candles["timestamp"][candles["timestamp"] >= "2020-02-20"])[:UPDATES]
    for day in days:
        daily = daily.update(candles[candles["timestamp"] <= day])
    at_once = start.update(candles[candles["timestamp"] <= days[-1]])
    after = candles[candles["timestamp"] > days[-1]]
    for name, model in (("no update", start), (f"{UPDATES} updates of a day", daily), ("one of them all", at_once)):
        table = model.forecast(candles[candles["timestamp"] <= days[-1]], 1, quantiles=[0.01])
        risk = (1 - table["close_q01"] / table["last_close"]).mean()
        report(f"{name}: mean 99% value at risk on the last day, %", 100 * risk)
        report("  and the pinball loss after it", model.evaluate(after, horizon=1)["pinball"])


def splits_from_prices(path: Path) -> None:
    """Count the splits that the reader finds once the columns that tell them are taken away."""
    table = pd.read_csv(path)
    candles = read_candles(table.drop(columns=["adjusted_close", "split_coefficient"]))
    is_found = np.log(candles["close"] / table["close"]).groupby(table["symbol"]).diff().abs() > 0.1
    is_split = table["split_coefficient"] != 1
    report(f"of {is_split.sum()} splits, found from prices and volumes", (is_found & is_split).sum())
    report("real moves taken for splits", (is_found & ~is_split).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the runs")
    parser.add_argument("--files", type=Path, nargs="+", help="other markets, in place of the usual three")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for path in arguments.files or [arguments.data / name for name in FILES]:
        market(path, arguments.out)
    if not arguments.files:
        splits_from_prices(arguments.data / FILES[0])
        daily_updates(arguments.data / FILES[0], arguments.out)


if __name__ == "__main__":
    main()
