"""The forecaster's 99% value at risk, one candle ahead, beside GJR-GARCH-t and filtered historical simulation.

python benchmarks value_at_risk DATA OUT [--files FILE ...], where DATA holds us_stocks_daily.csv.gz, fx_daily.csv and
xauusd_1h.csv. Every origin of the default run's test split is scored. A run that is already in OUT is used again.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from arch import arch_model
from processes import report, train

import lmtrain
from lmtrain.kline import read_candles

LEVEL = 0.01
FITS = 4  # of GJR-GARCH to each symbol's whole past, at even distances through the test split
FILES = ("us_stocks_daily.csv.gz", "fx_daily.csv", "xauusd_1h.csv")


def gjr_garch(returns: pd.Series, origins: np.ndarray) -> np.ndarray:
    """Return the quantile of the return after each origin. The first return is that into the second candle."""
    unit = returns[: origins[0]].std()
    model = arch_model(returns.to_numpy() / unit, mean="Zero", o=1, dist="t", rescale=False)
    parts = []
    for served in np.array_split(origins, FITS):
        fitted = model.fit(last_obs=served[0], disp="off", show_warning=False)
        deviations = model.fix(fitted.params).conditional_volatility[served]
        parts.append(unit * deviations * model.distribution.ppf(LEVEL, fitted.params[-1:]))
    return np.concatenate(parts)


def filtered_simulation(returns: pd.Series, origins: np.ndarray) -> np.ndarray:
    """An EWMA's deviation, times the quantile of the last 1,000 returns over the deviation before each."""
    deviations = (returns**2).ewm(alpha=0.06).mean() ** 0.5
    quantiles = (returns / deviations.shift()).rolling(1000, min_periods=250).quantile(LEVEL)
    return (deviations * quantiles).to_numpy()[origins - 1]


def quantiles_of_all(candles: pd.DataFrame, walk: pd.DataFrame) -> pd.DataFrame:
    """Return the log return that followed each origin, the pause before it, and each contender's quantile."""
    parts = []
    for symbol, rows in walk.groupby("symbol"):
        own = candles[candles["symbol"] == symbol]
        returns = np.log(own["close"]).diff().iloc[1:].reset_index(drop=True)
        origins = pd.Index(own["timestamps"]).get_indexer(rows["origin"])
        columns = {
            "outcome": np.log(rows["outcome"] / rows["last_close"]),
            "pause": (rows["timestamps"] - rows["origin"]).dt.days,
            "lmtrain": np.log(rows["close_q01"] / rows["last_close"]),
            "GJR-GARCH-t": gjr_garch(returns, origins),
            "filtered simulation": filtered_simulation(returns, origins),
        }
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts)


def market(path: Path, out: Path) -> None:
    name = path.name.partition(".")[0]
    results = train(out / name, "experiment=kline_forecaster", f"data.path={path}")
    report(f"{name}: pinball / HAR's at horizon 10", results["forecasts"]["rivals"]["har"]["pinball_ratio"])
    lmtrain.load(out / name).evaluate(horizon=1, stride=1, output=out / f"{name}.origins.csv")
    walk = pd.read_csv(out / f"{name}.origins.csv", parse_dates=["origin", "timestamps"])
    table = quantiles_of_all(read_candles(path), walk)
    is_long = table["pause"] >= 4
    print(f"{name}: {len(table):,} origins, {is_long.sum():,} of them before a pause of four days or more")
    for contender in table.columns[2:]:
        errors = table["outcome"] - table[contender]
        pinball = np.maximum(LEVEL * errors, (LEVEL - 1) * errors).mean()
        breaches = f"breaches {(errors < 0).mean():.2%}, {(errors[is_long] < 0).sum()} of them after such a pause"
        print(f"  {contender:20} pinball loss at 1% {1e4 * pinball:.3f} bp, {breaches}")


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


if __name__ == "__main__":
    main()
