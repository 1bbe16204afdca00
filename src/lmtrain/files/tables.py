"""Writing a table so that it is safe to open in a spreadsheet."""

import sys
from pathlib import Path

import pandas as pd

from lmtrain.files.writing import FORMULA_START, atomic_write


def write_table(table: pd.DataFrame, path: Path | None) -> None:
    """Write the table as CSV, to the file or to standard output."""
    texts = table[table.columns.intersection(["symbol", "text"])]
    table = table.assign(
        **{str(name): cells.mask(cells.str.match(FORMULA_START), "'" + cells) for name, cells in texts.items()}
    )
    if path is None:
        table.to_csv(sys.stdout, index=False)
        return
    with atomic_write(path) as file:
        table.to_csv(file, index=False, compression="gzip" if path.suffix.lower() == ".gz" else None)
