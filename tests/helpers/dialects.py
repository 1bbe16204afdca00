"""Candles as people's files hold them."""

import csv
import gzip
import io
import zipfile
from pathlib import Path

import pandas as pd
from samples import random_candles

from lmtrain.kline import read_candles

HEADER = "timestamps,open,high,low,close,volume\n"
FIRST = "2024-01-02,10,12,9,11,100\n"

HEADERS = [
    ["symbol", "timestamps", "open", "high", "low", "close", "volume", "amount"],
    ["Ticker", "Date", "Open Price", "High Price", "Low Price", "Close/Last", "Vol.", "Turnover"],
    ["<CODE>", "<DATETIME>", "<OPEN>", "<HIGH>", "<LOW>", "<CLOSE>", "<VOL>", "<AMOUNT>"],
    ["pair", "openTime", "o", "h", "l", "c", "v", "quoteVolume"],
    ["股票代码", "日期", "开盘价(元)", "最高价(元)", "最低价(元)", "收盘价(元)", "成交量(手)", "成交额(元)"],
]
TIMES = [
    *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M", "%Y/%m/%d %H:%M", "%Y.%m.%d %H:%M:%S.000", "%d.%m.%Y %H:%M"),
    *("%m/%d/%Y %I:%M %p", "%d/%m/%y %H:%M", "%d-%b-%Y %H:%M", "%B %d, %Y %I:%M:%S%p", "%a %b %d %H:%M:%S %Y"),
    *("%Y年%m月%d日 %H时%M分", "%Y%m%d%H%M", "%Y%m%d %H%M%S", "%Y%m%d%H%M%S000", "%a, %d %b %Y %H:%M"),
    *("%Y%m%d|%H%M%S", "%d/%m/%Y|%H:%M", "%Y-%m-%d|%I:%M:%S %p"),  # in two columns
]
NUMBERS = [
    "{:.2f}".format,
    "${:,.2f}".format,
    lambda number: f"{number:.2f}".replace(".", ","),
    lambda number: f"{number:,.2f} €".translate(str.maketrans(",.", ".,")),
    lambda number: f"{number:,.2f}".translate(str.maketrans(",.", "\xa0,")),
    lambda number: f"{number:,.2f}".replace(",", "'"),
    lambda number: f"{number / 1000:.5f}K",
]


def read(text, name="acme.csv", **hints):
    Path(name).write_text(text)
    return read_candles(name, **hints)


def rounded_candles(rows=60, symbol="ACME", seed=0, start="2020-01-30", **options):
    return random_candles(rows, symbol, seed, start, **options).round(dict.fromkeys(HEADERS[0][2:], 2))


def save_in_a_random_dialect(candles, rng):
    header, spell = rng.choice(HEADERS), rng.choice(NUMBERS)
    columns = {header[0]: candles["symbol"], "Notes": pd.Series("a, b; 1", candles.index)}
    for name, pattern in zip((header[1], "Time"), rng.choice(TIMES).split("|"), strict=False):
        columns[name] = candles["timestamps"].dt.strftime(pattern)
    columns |= {name: candles[role].map(spell) for name, role in zip(header[2:], HEADERS[0][2:], strict=True)}
    table = pd.DataFrame(columns).assign(**{"": ""})
    table = table.iloc[:: rng.choice([1, -1]), rng.sample(range(table.shape[1]), table.shape[1])]
    case = rng.choice([str, str.upper, str.lower, " {} ".format])
    rows = [*rng.choice([[], [["Prices, 2020"], []], [["Source", "us"]]]), list(map(case, table)), *table.to_numpy()]
    rows.insert(rng.randrange(len(rows)), rng.choice([[], [""] * table.shape[1]]))
    text = io.StringIO()
    line_end, quoting = rng.choice(["\n", "\r\n", "\r"]), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=rng.choice(",;\t|"), lineterminator=line_end, quoting=quoting).writerows(rows)
    is_chinese = max(text.getvalue()) > "€"
    data = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "gb18030" if is_chinese else "cp1252"]))
    path = Path(rng.choice(["a.csv", "b [1].txt.gz", "c.zip"]))
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("inner/c.csv", data)
    return path
