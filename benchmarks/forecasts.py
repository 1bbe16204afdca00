"""The default forecaster beside HAR, GARCH and Chronos-2, and on markets whose truth is known.

python benchmarks forecasts DATA OUT [--only markets|made_up] [--files FILE ...], where DATA holds xauusd_1h.csv,
btcusdt_1m.csv and fx_daily.csv. Chronos-2 is downloaded, and needs the `bench` extra; --no-chronos goes without it.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from made_up import planted_cycle, random_walks
from processes import report, train

import lmtrain
from lmtrain.kline import read_candles, sample_path
from lmtrain.kline.forecasting.futures import PINBALL_LEVELS, pinball

HORIZON = 10
CHRONOS_CONTEXT = 512


def default_run(out: Path, path: Path | None, *overrides: str) -> tuple[Path, dict]:
    run = out / (path.stem if path else "stocks")
    return run, train(run, "experiment=kline_forecaster", *([f"data.path={path}"] if path else []), *overrides)


def market(out: Path, path: Path | None, run: Path, results: dict, with_chronos: bool) -> float:
    """Report on one file, or on the sample stocks, and return the pinball loss over HAR's."""
    model, metrics, name = lmtrain.load(run), results["forecasts"], run.name
    print(f"\n{results['remark']}")
    report(f"{name}: whole process, seconds", results["seconds"])
    report(f"{name}: peak memory, GB", results["gigabytes"])
    report(f"{name}: pinball / HAR's", metrics["rivals"]["har"]["pinball_ratio"])
    report(f"{name}: pinball / GARCH's", metrics["rivals"]["garch"]["pinball_ratio"])
    report(f"{name}: coverage of the 90% band", metrics["coverage"])

    began = time.perf_counter()
    origins = model.evaluate(output=out / f"{name}.origins.csv")["origins"]
    report(f"{name}: a walk over {origins:,} origins, seconds", time.perf_counter() - began)
    candles, walk = read_candles(path or sample_path()), pd.read_csv(out / f"{name}.origins.csv")
    rows = rows_of(candles, walk[walk["step"] == 1])
    if with_chronos:
        report(f"{name}: pinball / Chronos-2's", beside_chronos(candles, walk, rows))
    print(compare_paths(model, candles, rows[:: max(1, len(rows) // 200)]).round(3).to_string())
    return metrics["rivals"]["har"]["pinball_ratio"]


def rows_of(candles: pd.DataFrame, origins: pd.DataFrame) -> np.ndarray:
    wanted = pd.MultiIndex.from_arrays([origins["symbol"], pd.to_datetime(origins["origin"])])
    return pd.MultiIndex.from_frame(candles[["symbol", "timestamps"]]).get_indexer(wanted)


def beside_chronos(candles: pd.DataFrame, walk: pd.DataFrame, rows: np.ndarray) -> float:
    """Chronos-2 reads closes, zero-shot. It is scored at the same origins, and symbols weigh as in `evaluate`."""
    from chronos import BaseChronosPipeline

    chronos = BaseChronosPipeline.from_pretrained("amazon/chronos-2", device_map="cpu")
    closes, known = torch.tensor(candles["close"].to_numpy()), candles.groupby("symbol").cumcount().to_numpy() + 1
    histories = [closes[row + 1 - min(known[row], CHRONOS_CONTEXT) : row + 1] for row in rows]
    quantiles, _ = chronos.predict_quantiles(histories, HORIZON, [*PINBALL_LEVELS], batch_size=32)
    theirs = pinball(torch.cat(quantiles).permute(2, 0, 1).numpy(), walk["outcome"].to_numpy().reshape(-1, HORIZON))
    weights = 1 / walk.groupby("symbol")["last_close"].transform("mean")
    return (walk["pinball"] * weights).sum() / (theirs.ravel() * weights).sum()


def compare_paths(model, candles: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    """Describe the sampled candles from these origins beside the real ones that followed."""
    prices, sampled = candles[["open", "high", "low", "close"]].to_numpy(), []
    for row in rows:
        history = candles[: row + 1][lambda table, row=row: table["symbol"] == candles["symbol"][row]].tail(1024)
        paths = model.predict(history, HORIZON, paths=20).paths
        sampled.append(paths[["open", "high", "low", "close"]].to_numpy().reshape(-1, HORIZON, 4) / prices[row, 3])
    real = prices[rows[:, None] + np.arange(1, HORIZON + 1)] / prices[rows, 3, None, None]
    return pd.DataFrame({"real": describe_candles(real), "paths": describe_candles(np.concatenate(sampled))}).T


def describe_candles(prices_NS4: np.ndarray) -> dict[str, float]:
    """The prices are shares of the close before the first."""
    open_, high, low, close = np.moveaxis(1e4 * np.log(prices_NS4), -1, 0)
    before = np.pad(close[:, :-1], ((0, 0), (1, 0)))
    sizes = abs(close - before)
    return {
        "gap, bp": abs(open_ - before).mean(),
        "range, bp": (high - low).mean(),
        "return, bp": sizes.mean(),
        "99th percentile / median": np.quantile(sizes, 0.99) / np.median(sizes),
        "clustering": pd.Series(sizes[:, 1:].ravel()).rank().corr(pd.Series(sizes[:, :-1].ravel()).rank()),
    }


def made_up(out: Path) -> None:
    _, results = default_run(out, planted_cycle(out / "cycle.csv"))
    report("a planted cycle: MAE / the last close's", results["forecasts"]["mae_ratio"])
    claims = 0
    for seed in range(10):
        path = random_walks(out / f"walk{seed}.csv", 6000, seed=seed)
        metrics = default_run(out, path, f"seed={seed}")[1]["forecasts"]
        verdicts = [metrics[name] for name in ("direction_verdict", "risk_verdict")]
        print(f"  walk {seed}: {verdicts}, MAE {metrics['mae_ratio']:.4f}, pinball {metrics['risk_ratio']:.4f}")
        claims += "better" in verdicts
    report("ten random walks: those with a verdict of better", claims)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--only", choices=["markets", "made_up"])
    parser.add_argument("--files", type=Path, nargs="+", help="other markets, in place of the usual four")
    parser.add_argument("--no-chronos", action="store_true")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True)
    if arguments.only != "made_up":
        usual = [*(arguments.data / f"{name}.csv" for name in ("xauusd_1h", "btcusdt_1m", "fx_daily")), None]
        # All runs come first, because a child's peak memory starts from its parent's, which Chronos-2 swells.
        runs = {path: default_run(arguments.out, path) for path in arguments.files or usual}
        ratios = [market(arguments.out, path, *run, not arguments.no_chronos) for path, run in runs.items()]
        report("on average: pinball / HAR's", np.mean(ratios))
    if arguments.only != "markets":
        made_up(arguments.out)


if __name__ == "__main__":
    main()
