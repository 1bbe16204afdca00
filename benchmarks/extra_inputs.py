"""What events and covariates add to the forecaster: planted ones, real ones, and ones that say nothing.

python benchmarks extra_inputs DATA OUT [--only NAME ...], where DATA holds xauusd_1h.csv, us_stocks_daily.csv.gz and
vix_daily.csv. Each model is scored one candle ahead, at every origin of its test split, beside one that was trained
without the input. A run that is already in OUT is used again.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from made_up import with_volatility
from processes import report, train
from scipy.special import ndtri

import lmtrain
from lmtrain.kline.forecasting.futures import PINBALL_LEVELS

DAYS = pd.date_range("2010-01-01", periods=3000)
SYMBOLS = [f"S{number}" for number in range(8)]
SIGMA = 0.01


def walk(run: Path, *settings: str) -> tuple[pd.DataFrame, dict]:
    """Train, and return the forecasts and the metrics. Losses are shares of the last close."""
    train(run, "experiment=kline_forecaster", *settings)
    metrics = lmtrain.load(run).evaluate(horizon=1, stride=1, output=f"{run}.origins.csv")
    table = pd.read_csv(f"{run}.origins.csv", parse_dates=["timestamps"])
    return table.assign(loss=table["pinball"] / table["last_close"]), metrics


def share_of_gain(name: str, out: Path, candles: pd.DataFrame, sigmas: pd.DataFrame, setting: str) -> None:
    candles.to_csv(path := out / f"{name}.csv", index=False)
    plain, _ = walk(out / f"{name}_plain", f"data.path={path}")
    told, _ = walk(out / name, f"data.path={path}", setting)
    truth = sigmas.stack().loc[list(zip(told["timestamps"], told["symbol"], strict=True))].to_numpy()
    levels = np.array(PINBALL_LEVELS)[:, None]
    errors = (told["outcome"] / told["last_close"]).to_numpy() - np.exp(ndtri(levels) * truth)
    best = np.maximum(levels * errors, (levels - 1) * errors).mean()
    without, loss = plain["loss"].mean(), told["loss"].mean()
    report(f"planted {name}: pinball loss, with over without", loss / without)
    report(f"planted {name}: share of the gain of knowing the truth", (without - loss) / (without - best))


def planted_events(data: Path, out: Path) -> None:
    """One candle in thirty is four times the usual size."""
    is_event = pd.DataFrame(np.random.default_rng(1).random((len(DAYS), len(SYMBOLS))) < 1 / 30, DAYS, SYMBOLS)
    events = is_event.stack()[lambda flags: flags].index.to_frame(name=["time", "symbol"]).assign(event="earnings")
    events.to_csv(out / "earnings.csv", index=False)
    sigmas = SIGMA * (1 + 3 * is_event)
    share_of_gain("events", out, with_volatility(sigmas), sigmas, f"data.events={out / 'earnings.csv'}")


def planted_gauge(data: Path, out: Path) -> None:
    """Each day's volatility is drawn anew, and a column shows it a day ahead."""
    sigmas = pd.DataFrame(SIGMA * np.random.default_rng(2).lognormal(0, 0.5, (len(DAYS), len(SYMBOLS))), DAYS, SYMBOLS)
    candles = with_volatility(sigmas).assign(gauge=sigmas.shift(-1).to_numpy().T.ravel())
    share_of_gain("gauge", out, candles, sigmas, "data.covariates=[gauge]")


def gold(data: Path, out: Path) -> None:
    """The file's clock is seven hours ahead of New York's, where the jobs report comes at 8:30."""
    path = f"data.path={data / 'xauusd_1h.csv'}"
    plain, _ = walk(out / "gold_plain", path)
    reports = pd.date_range("2012-01-01", "2022-12-31", freq="WOM-1FRI") + pd.Timedelta("15h30min")
    pd.DataFrame({"time": reports, "event": "jobs"}).to_csv(out / "jobs.csv", index=False)
    told, _ = walk(out / "gold_jobs", path, f"data.events={out / 'jobs.csv'}")
    is_report = told["timestamps"].isin(reports.floor("h"))
    report("gold: hours of a jobs report", is_report.sum())
    for name, rows in (("without", plain[is_report]), ("with", told[is_report])):
        report(f"gold, {name} the event: pinball loss in them, bp", 1e4 * rows["loss"].mean())
        report("  and the 90% band's coverage", rows["outcome"].between(rows["close_q05"], rows["close_q95"]).mean())

    rng = np.random.default_rng(3)
    hours = pd.read_csv(data / "xauusd_1h.csv")["timestamps"]
    pd.DataFrame({"time": hours, "noise": rng.normal(size=len(hours))}).to_csv(out / "noise.csv", index=False)
    chance = pd.DataFrame({"time": rng.choice(hours, 600), "event": rng.choice(list("abcde"), 600)})
    chance.to_csv(out / "chance.csv", index=False)
    inputs = f"data.events={out / 'chance.csv'}", f"data.covariates_path={out / 'noise.csv'}"
    misled, _ = walk(out / "gold_noise", path, *inputs)
    report("gold: loss with noise and events at random, over without", misled["loss"].mean() / plain["loss"].mean())


def stocks(data: Path, out: Path) -> None:
    settings = f"data.path={data / 'us_stocks_daily.csv.gz'}", f"data.covariates_path={data / 'vix_daily.csv'}"
    _, metrics = walk(out / "stocks_vix", *settings)
    for name, scores in (("without", metrics["inputs"]["covariates"]), ("HAR with it", metrics["rivals"]["har"])):
        low, high = scores["pinball_ratio_interval"]
        report(f"stocks: loss with the VIX, over {name} ({low:.4f} to {high:.4f})", scores["pinball_ratio"])


def main() -> None:
    parts = {part.__name__: part for part in (planted_events, planted_gauge, gold, stocks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the runs")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        parts[name](arguments.data, arguments.out)


if __name__ == "__main__":
    main()
