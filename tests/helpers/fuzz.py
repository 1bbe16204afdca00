"""Damaged and odd tables, from a seed. Each must give a table or a UserError.

`python tests/helpers/fuzz.py SECONDS [FIRST_SEED]` goes on for that long, and prints a seed for each other ending.
"""

import contextlib
import csv
import io
import json
import logging
import random
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from lmtrain import UserError
from lmtrain.kline import read_candles
from lmtrain.kline.candles import CHANNELS, COLUMNS
from lmtrain.kline.candles.table import Table
from lmtrain.kline.candles.times import read_times
from lmtrain.text.corpus.readers import read_documents
from lmtrain.translation.corpus.readers import read_pair_table
from lmtrain.translation.corpus.sides import Sides

TIMES = [
    *("%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S+08:00", "%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%y%m%d"),
    *("%Y%m%d", "%Y%m%d%H%M%S", "%d-%b-%Y", "%a %b %d %H:%M:%S EST %Y", "%Y年%m月%d日 %H时%M分", "%Y-%m", "%H:%M"),
    *("%Y%m%d %H:%M America/New_York", "17%j%H%M0", "17%j%H%M0000.5", "45%j.%H", "%H%M", "0.%H"),
]
PIECES = [
    *"0123456789-+:./, ;\t\"'TZe%()[]\\\n\r\0²٣\uff11\ufeff\xa0\u2028",
    *("00", "24", "60", "99", "0000", "9999", "9" * 20, "9" * 400, "1e308", "1e-320", "e99", "PM", "Feb", "UTC", "年"),
    *("+99:99", "Mars/Olympus", "America/", "下午", "K", "$", "inf", "nan"),
]
CELLS = ["", "-", ".", "null", "0", "-1", "Total", "NA", "spot", "AAPL", "0001-01-01", "9999-12-31 24:00", "true"]
NAMES = [
    *COLUMNS,
    "date",
    "time",
    "Adj Close",
    "Stock Splits",
    "close_time",
    "exchange",
    "Ticker",
    "Price",
    "AAPL",
    "C",
]
NAMES += ["tickvol", "Volume USD", "text", "source", "target", "en", "de", "7203", ""]
HINTS = {
    "columns": [
        *("time,close", "time,close,volume", "symbol=header", "close=2,close=3", "time=1,time=2", "symbol=1,symbol=2"),
        *("time,open,high,low,close", "close=1,time=1", "volume=3", "open=-,high=-,low=-", "close=-", "time=-"),
        *("symbol=-", "-,-", "-=99", "close=²", "close=", "symbol=2,close=2", "time,time,time", "amount=2,high=3"),
    ],
    "date_order": ["dmy", "mdy", "ymd"],
    "decimal": ["point", "comma"],
    "timezone": ["Asia/Tokyo", "America/New_York"],
    "adjust": [False],
}


def damaged(text, rng):
    for _ in range(rng.randint(1, 3)):
        place = rng.randint(0, len(text))
        text = text[:place] + rng.choice(["", *PIECES]) + text[place + rng.choice([0, 1, 1, 4]) :]
    return text


def some_times(rng, count):
    start = rng.choice(["2024-01-30", "2024-03-10", "1969-12-31", "2024-11-03"])
    times = pd.date_range(start, periods=count, freq=rng.choice(["min", "h", "D", "MS"]))
    return list(times.strftime(rng.choice(TIMES)))


def some_rows(rng):
    """Return a sound table of some layout, with a few of its cells, rows and columns spoilt."""
    count = rng.choice([1, 2, 3, 12, 30])
    close = [round(100 + 3 * rng.random(), 2) for _ in range(count + 1)]
    columns = [["date", *some_times(rng, count)], ["close", *close[1:]]]
    if rng.random() < 0.7:
        columns[1:1] = [["open", *close[:-1]], ["high", *[104.5] * count], ["low", *[99.5] * count]]
    for name in rng.choices(NAMES, k=rng.choice([0, 1, 1, 3])):
        words = rng.choices(rng.sample(CELLS, 2), k=count)
        cells = rng.choice([close[1:], rng.choices(range(1000), k=count), some_times(rng, count), words])
        columns.insert(rng.choice([0, 1, len(columns), len(columns)]), [name, *cells])
    rows = [list(map(str, row)) for row in zip(*columns, strict=True)]
    if rng.random() < 0.3:
        rows[:1] = [rng.choices(NAMES, k=len(columns)) for _ in range(rng.randint(0, 2))]
    for _ in range(rng.choice([0, 1, 1, 2, 6])):
        row, col = rng.choice(rows), rng.randrange(len(columns))
        cell = rng.choice([rng.choice(CELLS), rng.choice(NAMES), damaged("".join(row[col : col + 1]), rng)])
        change = rng.randrange(7)
        if change == 0:
            rows.insert(rng.randint(0, len(rows)), rng.choice([[], row[:col], [*row], [*row, cell]]))
        elif change == 1:
            for one in rows[1:]:
                one[col : col + 1] = [cell]
        else:
            row[col : col + 1] = [cell]
    return rows


def typed(cell):
    with contextlib.suppress(ValueError):
        return json.loads(cell)
    return cell or None


def saved(rows, rng):
    suffix = rng.choice([".csv", ".csv", ".csv", ".tsv", ".txt", ".json", ".jsonl"])
    if suffix.startswith(".json"):
        cells = [list(map(typed, row)) for row in rows]
        records = [dict(zip(rows[0], row, strict=False)) for row in cells[1:]]
        by_column = {name: [record.get(name) for record in records] for name in rows[0]}
        value = rng.choice([records, cells, by_column, {"data": records}, {"columns": rows[0], "data": cells[1:]}])
        text = json.dumps(value) if suffix == ".json" else "\n".join(map(json.dumps, rng.choice([records, cells])))
    else:
        written = io.StringIO()
        delimiter, quoting = rng.choice(",,;\t| "), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(written, delimiter=delimiter, quoting=quoting).writerows(rows)
        text = written.getvalue()
    content = (damaged(text, rng) if rng.random() < 0.2 else text).encode(rng.choice(["utf-8"] * 9 + ["utf-16"]))
    path = Path(f"fuzz{suffix}")
    path.write_bytes(content[: rng.randint(0, len(content))] if rng.random() < 0.05 else content)
    return path


def candles(rng):
    rows = some_rows(rng)
    hints = {name: rng.choice(values) for name, values in HINTS.items() if rng.random() < 0.15}
    if rng.random() < 0.2:
        cells = [dict(enumerate(map(typed, row))) for row in rows[1:]]
        frame = pd.DataFrame(cells, dtype=object).rename(columns=dict(enumerate(rows[0])))
        with contextlib.suppress(OverflowError):
            frame = frame.infer_objects()
        table = read_candles(frame, **hints)
    else:
        table = read_candles(saved(rows, rng), **hints)
    assert list(table) == COLUMNS and len(table) and table.notna().all(axis=None)
    assert np.isfinite(table[CHANNELS]).all(axis=None) and not table.duplicated(["symbol", "timestamps"]).any()
    assert table["timestamps"].dt.year.between(1, 9999).all()


def times(rng):
    count = rng.choice([1, 2, 5])
    cells = {col: some_times(rng, count) for col in range(rng.choice([1, 1, 2]))}
    for column in cells.values():
        for row in rng.choice([[], [0], [-1], range(count)]):
            column[row] = damaged(column[row], rng)
    table = Table("fuzz", ["date", "time"], pd.DataFrame(cells, dtype=str))
    order = rng.choice([None, None, *HINTS["date_order"]])
    found, _ = read_times(table, 0, 1 if len(cells) > 1 else None, order, keeps_dates=rng.random() < 0.5)
    assert len(found) == count and found.dt.year.between(1, 9999).all()


def texts(rng):
    rows = some_rows(rng)
    rows[0][:2] = rng.choice([["text", "label"], ["source", "target"], ["de", "en"], rows[0][:2]])
    path = saved([row[:2] for row in rows] if rng.random() < 0.5 else rows, rng)
    if rng.random() < 0.5:
        cells = [part for document in read_documents(path, "text", None) for part in document]
    else:
        cells = [side for pair in read_pair_table(path, Sides(None, None), None)[1] for side in pair]
    assert all(isinstance(cell, str) for cell in cells)


READERS = [candles, times, texts]


def is_read(reader, seed):
    """Whether the input of this seed gives a table. A library's warning, such as of an overflow, is a fault too."""
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        try:
            reader(random.Random(seed))
        except UserError:
            return False
    return True


def main(seconds, seed=0):
    logging.disable()
    end, inputs, tables, faults = time.monotonic() + seconds, 0, 0, {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        while time.monotonic() < end:
            for reader in READERS:
                inputs += 1
                try:
                    tables += is_read(reader, seed)
                except Exception as error:
                    frames = traceback.extract_tb(error.__traceback__)
                    last = next((frame for frame in reversed(frames) if "lmtrain" in frame.filename), frames[-1])
                    place = f"{Path(last.filename).name}:{last.lineno} {type(error).__name__}"
                    faults.setdefault(place, f"{reader.__name__}, seed {seed}: {place}: {str(error)[:200]}")
            seed += 1
    print(*faults.values(), f"{inputs:,} inputs up to seed {seed} gave {tables:,} tables.", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
