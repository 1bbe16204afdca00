"""Writing tables of candles, in their source's order and safe to open in a spreadsheet."""

import sys
from pathlib import Path

import pandas as pd

from lmtrain.files.writing import FORMULA_START, atomic_write
from lmtrain.kline.candles.sources import Source


def with_source_index(rows: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Put rows back in their source's order, and under its labels if it is a DataFrame."""
    rows = rows.sort_index(kind="stable")
    return rows.set_axis(source.index[rows.index]) if isinstance(source, pd.DataFrame) else rows.reset_index(drop=True)


def write_table(table: pd.DataFrame, path: Path | None) -> None:
    """Write the table as CSV, to the file or to standard output."""
    symbols = table["symbol"]
    table = table.assign(symbol=symbols.mask(symbols.str.match(FORMULA_START), "'" + symbols))
    if path is None:
        table.to_csv(sys.stdout, index=False)
        return
    with atomic_write(path) as file:
        table.to_csv(file, index=False, compression="gzip" if path.suffix.lower() == ".gz" else None)
