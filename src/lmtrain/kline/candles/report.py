"""What `lmtrain inspect` prints."""

import numpy as np
import pandas as pd

from lmtrain.kline.candles.cleaning import period
from lmtrain.kline.candles.names import COLUMNS
from lmtrain.kline.candles.reader import Reading

_MOST_SYMBOLS = 20
_UNITS = {"year": 365 * 86_400, "month": 30 * 86_400, "week": 7 * 86_400, "day": 86_400, "hour": 3600, "minute": 60}


def describe(reading: Reading) -> str:
    candles, findings = reading.candles, reading.findings
    lines = _sheets(reading.sheets)
    by_symbol = candles.groupby("symbol", sort=False)["timestamps"]
    rows = [
        {
            "symbol": symbol,
            "candles": f"{len(times):,}",
            "period": _period(times),
            "from": times.iloc[0],
            "to": times.iloc[-1],
        }
        for _, (symbol, times) in zip(range(_MOST_SYMBOLS), by_symbol, strict=False)
    ]
    lines += [pd.DataFrame(rows).astype(str).to_string(index=False)]
    if by_symbol.ngroups > _MOST_SYMBOLS:
        lines += [f"and {by_symbol.ngroups - _MOST_SYMBOLS:,} more symbols"]
    zone = candles["timestamps"].dt.tz
    times = f"in {zone}" if zone else "as written"
    lines += ["", f"Candles: {len(candles):,}. Rows dropped: {findings.dropped:,}. Times are {times}."]
    lines += [f"Warning: {line}" for line in findings.lines()]
    return "\n".join("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in line) for line in lines)


def _sheets(sheets: list[dict]) -> list[str]:
    """Describe how each sheet was read. Those that were read alike share a description."""
    alike: dict[tuple, dict[str, None]] = {}
    for sheet in sheets:
        columns = [f"  {role:11}<- {sheet['origins'][role]}" for role in COLUMNS]
        columns += [f"  not used: {', '.join(sheet['unused'])[:300]}"] * bool(sheet["unused"])
        alike.setdefault((sheet["form"], *columns), {})[sheet["name"]] = None
    lines = []
    for (form, *columns), (first, *others) in alike.items():
        lines += [f"{first}{f' and {len(others):,} more' * bool(others)}: {form}", *columns, ""]
    return lines


def _period(times: pd.Series) -> str:
    step = period(times.array.asi8, np.ones(len(times) - 1, bool))
    return "" if step is None else period_in_words(step)


def period_in_words(microseconds: int) -> str:
    seconds = microseconds / 1e6
    unit, length = next((item for item in _UNITS.items() if seconds >= 0.92 * item[1]), ("second", 1))
    count = round(seconds / length) if length >= _UNITS["month"] else round(seconds / length, 3)
    return f"{count:g} {unit}{'s' * (count != 1)}"
