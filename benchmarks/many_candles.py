"""Reading millions of clean candles, beside `pandas.read_csv` with parsed dates.

python benchmarks many_candles OUT
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from processes import report

READERS = {
    "pandas": ("import pandas", "pandas.read_csv(sys.argv[1], parse_dates=['timestamps'])"),
    "lmtrain": ("from lmtrain.kline import read_candles", "read_candles(sys.argv[1])"),
}
# The peak of the process's own memory: `ru_maxrss` would count what its parent held.
TIMED = """import re, sys, time; {}; began = time.perf_counter(); {}
print(time.perf_counter() - began, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""


def write_candles(path: Path, rows: int, symbols: int = 10) -> None:
    rng, length = np.random.default_rng(0), rows // symbols
    for number in range(symbols):
        prices = 500 * np.exp(rng.normal(0, 0.0005, length + 1).cumsum())
        open_, close, volume = prices[:-1], prices[1:], rng.lognormal(8, 1, length).round()
        table = {"symbol": f"S{number}", "timestamps": pd.date_range("2020-01-01", periods=length, freq="min")}
        table |= {"open": open_, "high": np.maximum(open_, close) * 1.0002, "low": np.minimum(open_, close) * 0.9998}
        table |= {"close": close, "volume": volume, "amount": volume * close}
        pd.DataFrame(table).round(dict.fromkeys([*table][2:], 3)).to_csv(path, mode="a", header=not number, index=False)


def read(name: str, path: Path) -> tuple[float, float]:
    """Seconds and GB, in a process of its own."""
    seconds, kibibytes = subprocess.check_output([sys.executable, "-c", TIMED.format(*READERS[name]), path]).split()
    return float(seconds), int(kibibytes) * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the files")
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    for rows in (500_000, 1_500_000, 5_000_000):
        if not (path := out / f"{rows}.csv").exists():
            write_candles(path, rows)
        rounds = [{name: read(name, path) for name in READERS} for _ in range(3)]
        theirs, ours = (statistics.median(one[name][0] for one in rounds) for name in READERS)
        report(f"{rows:,} rows: {ours:.2f} s over pandas's {theirs:.2f} s", ours / theirs)
        report("  peak memory, GB", max(one["lmtrain"][1] for one in rounds))


if __name__ == "__main__":
    main()
