"""The default predictor run on three markets and a planted cycle, and its speed beside upstream.

python benchmarks kline_predictor DATA OUT [--kronos KRONOS] [--only runs|speed], where DATA holds btcusdt_1m.csv,
xauusd_1h.csv and fx_daily.csv, and KRONOS is a checkout of shiyu-coder/Kronos. Upstream needs einops and tqdm.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from made_up import AMPLITUDE, planted_cycle
from processes import report, train

import lmtrain
from lmtrain.core.batches import evenly_spaced
from lmtrain.kline import KlinePredictor, KlineTokenizer, PredictorConfig, TokenizerConfig, read_candles
from lmtrain.kline.candles import CHANNELS


def default_run(out: Path, path: Path) -> dict:
    name = path.stem
    results = train(out / name, "experiment=kline_predictor", f"data.path={path}")
    report(f"{name}: whole process, seconds", results["seconds"])
    report(f"{name}: peak memory, GB", results["gigabytes"])
    model = lmtrain.load(out / name)
    metrics = model.evaluate(horizon=10, output=out / f"{name}.origins.csv")
    print(f"  {model.describe(metrics)}\n  {results['metrics']}\n  {results['calibration']}")
    return metrics


def first_steps(folder: Path, path: Path, kronos: Path, origins: int = 200) -> None:
    """Upstream's own `KronosPredictor` on our export, as its README calls it, from the last tenth of the candles."""
    sys.path.insert(0, str(kronos))
    import model as upstream

    networks = upstream.Kronos.from_pretrained(folder), upstream.KronosTokenizer.from_pretrained(folder / "tokenizer")
    predictor = upstream.KronosPredictor(*(network.eval() for network in networks), device="cpu", max_context=512)
    candles = read_candles(path)
    times = candles["timestamps"]
    rows = np.flatnonzero((times > times.quantile(0.9)) & (candles.groupby("symbol").cumcount() >= 512))
    torch.manual_seed(0)
    for lookback in (400, 511):
        moves = []
        for row in rows[evenly_spaced(len(rows), origins)]:
            history = candles[row - lookback : row]
            step = predictor.predict(history[CHANNELS], history["timestamps"], times[row : row + 1], 1, verbose=False)
            closes = np.array([step["close"].iloc[0], candles["close"][row]])
            moves.append(abs(closes - history["close"].iloc[-1]) / history["close"].diff().std())
        (sampled, real), medians = (np.array(moves) < 3).mean(0), np.median(moves, 0).round(2)
        print(f"  lookback {lookback}: within 3 deviations {sampled:.1%}, real {real:.1%}; medians {medians}")


def runs(data: Path, out: Path, kronos: Path | None) -> None:
    for name in ("btcusdt_1m", "xauusd_1h", "fx_daily"):
        metrics = default_run(out, data / f"{name}.csv")
        report(f"{name}: coverage of the 90% band", metrics["coverage"])
        report(f"{name}: CRPS / the random walk's", metrics["crps_ratio"])
        if kronos:
            first_steps(out / name / "best_model", data / f"{name}.csv", kronos)
    report("cycle: MAE / the last close's", default_run(out, planted_cycle(out / "cycle.csv"))["mae_ratio"])
    width = pd.read_csv(out / "cycle.origins.csv").eval("close_q95 - close_q05").mean()
    print(f"cycle: the 90% band is {width:.2f} wide, and the cycle {2 * AMPLITUDE:g}")


def speed(data: Path, out: Path, kronos: Path, rounds: int = 2) -> None:
    """The published small size with random weights, which cost as much as trained ones. Both are in float32."""
    sys.path.insert(0, str(kronos))
    import model as upstream

    KlineTokenizer(TokenizerConfig()).save_pretrained(out / "tokenizer")
    KlinePredictor(PredictorConfig()).save_pretrained(out / "small")
    networks = (
        upstream.Kronos.from_pretrained(out / "small"),
        upstream.KronosTokenizer.from_pretrained(out / "tokenizer"),
    )
    theirs = upstream.KronosPredictor(*(network.eval() for network in networks), device="cpu", max_context=512)
    ours, candles = lmtrain.load(out / "small", out / "tokenizer"), read_candles(data / "btcusdt_1m.csv")[:424]
    history, times = candles[:400], candles["timestamps"]
    jobs = {
        "upstream": lambda: theirs.predict(
            history[CHANNELS], times[:400], times[400:], 24, sample_count=8, verbose=False
        ),
        "lmtrain": lambda: ours.forecast(history, 24, paths=8, top_p=0.9),
    }
    seconds = {name: [] for name in jobs}
    for name in [*jobs] * rounds:
        began = time.perf_counter()
        jobs[name]()
        seconds[name].append(time.perf_counter() - began)
    print({name: np.round(values, 2).tolist() for name, values in seconds.items()})
    ratio = statistics.median(seconds["upstream"]) / statistics.median(seconds["lmtrain"])
    report("a forecast: times as fast as upstream", ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--kronos", type=Path)
    parser.add_argument("--only", choices=["runs", "speed"])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    if arguments.only != "speed":
        runs(arguments.data, arguments.out, arguments.kronos)
    if arguments.only != "runs" and arguments.kronos:
        speed(arguments.data, arguments.out, arguments.kronos)


if __name__ == "__main__":
    main()
