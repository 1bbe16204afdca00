"""Tables in and out: CSV text to typed columns, with errors that name the row, and back."""

import os
import sys
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from lmtrain.core.errors import UserError, first_line
from lmtrain.core.files import FORMULA_START, StrPath, atomic_write, find_files

Source = StrPath | pd.DataFrame
SUFFIXES = (".csv", ".csv.gz")

_BLANKS = ("", "null", "NULL", "nan", "NaN", "NA", "N/A", "#N/A")
_SPELLINGS = {"ticker": "symbol", "date": "timestamps", "datetime": "timestamps", "timestamp": "timestamps"}


@dataclass
class Table:
    """One file or DataFrame. The index holds the row numbers that a user would see."""

    name: str
    default_symbol: str
    cells: pd.DataFrame

    def require(self, columns: list[str], remedy: str) -> None:
        if missing := [column for column in columns if column not in self.cells]:
            found = ", ".join(self.cells.columns[:20])[:200]
            raise UserError(f"{self.name} has no column {', '.join(missing)}. Its columns are: {found}. {remedy}")

    def symbols(self) -> pd.Series:
        if "symbol" not in self.cells:
            return pd.Series(self.default_symbol, self.cells.index)
        symbols = self._column("symbol").fillna("").astype(str).str.strip()
        self.refuse(symbols == "", "symbol", "is blank. Fill it in, or remove the column")
        return symbols.replace({name: name[1:] for name in _formulas(symbols) if name.startswith("'")})

    def numbers(self, column: str) -> pd.Series:
        """As float64, with NaN for a blank."""
        cells = self._column(column)
        if cells.dtype.kind not in "iuf":
            cells = cells.astype(str).str.strip()
            cells = cells.mask(cells.isin(_BLANKS))
        numbers = pd.to_numeric(cells, errors="coerce").astype("float64")
        problem = "is not a number. Correct it or remove the row; numbers look like 1234.5"
        self.refuse(cells.notna() & ~np.isfinite(numbers), column, problem)
        return numbers

    def times(self) -> pd.Series:
        """Times with an offset become UTC, and say so. The others stay as written."""
        cells = self._column("timestamps")
        if cells.dtype.kind == "M":
            has_offset = pd.Series(cells.dt.tz is not None, cells.index)
        else:
            cells = cells.astype(str).str.strip()
            has_offset = cells.str.contains(r":\d\d(?:\.\d+)? ?(?:Z|[+-]\d\d:?(?:\d\d)?)$", na=False)
            # Only a whole date will do: pandas would read a row number such as 2024 as a year.
            cells = cells.where(cells.str.match(r"\d{4}(?:[-/]\d\d?[-/]\d|\d{4}(?!\d))", na=False))
        times = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
        self.refuse(times.isna(), "timestamps", "is not an ISO time. Write times as 2024-01-31 or 2024-01-31 09:30:00")
        if not has_offset.any():
            return times.dt.tz_localize(None)
        self.refuse(~has_offset, "timestamps", "has no UTC offset, while other rows do. Give all rows one, or none")
        return times

    def refuse(self, bad: pd.Series, column: str, problem: str) -> None:
        if bad.any():
            row, others = bad.idxmax(), int(bad.sum()) - 1
            cell = self.cells[column].loc[bad.index[bad]].iloc[0]
            value = "" if pd.isna(cell) else str(cell)
            more = f" {others:,} more rows are like it." if others else ""
            raise UserError(f"{self.name}, row {row}: {column} {value[:40]!r} {problem}.{more}")

    def _column(self, column: str) -> pd.Series:
        if list(self.cells.columns).count(column) > 1:
            raise UserError(f"{self.name} has several columns that could be {column}. Keep one of them.")
        return self.cells[column]


def read_tables(source: Source) -> list[Table]:
    """A DataFrame, or each CSV file of a file, folder or glob, with its columns under their usual names."""
    if not isinstance(source, pd.DataFrame):
        paths = find_files(source, SUFFIXES)
        root = os.path.commonpath([path.absolute().parent for path in paths])  # AAA/data.csv is not BBB/data.csv
        names = [path.absolute().relative_to(root).as_posix().removesuffix(".gz") for path in paths]
        return [
            Table(str(path), name.removesuffix(Path(name).suffix), _read_csv(path))
            for path, name in zip(paths, names, strict=True)
        ]
    cells = source.rename(columns=_usual_name)
    if "timestamps" not in cells and isinstance(cells.index, pd.DatetimeIndex):
        cells = cells.assign(timestamps=cells.index)
    return [Table("The DataFrame", "series", cells.reset_index(drop=True))]


def with_source_index(rows: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Rows that are numbered by their place in the source, put back in its order and under a DataFrame's labels."""
    rows = rows.sort_index()
    return rows.set_axis(source.index[rows.index]) if isinstance(source, pd.DataFrame) else rows.reset_index(drop=True)


def write_table(table: pd.DataFrame, path: Path | None) -> None:
    """As CSV, to the file or to standard output."""
    table = table.assign(symbol=table["symbol"].replace({name: f"'{name}" for name in _formulas(table["symbol"])}))
    if path is None:
        table.to_csv(sys.stdout, index=False)
        return
    with atomic_write(path) as file:
        table.to_csv(file, index=False, compression=_compression(path))


def _read_csv(path: Path) -> pd.DataFrame:
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device, which can be read only once. Save it as a file first.")
    options: dict[str, Any] = {"compression": _compression(path), "keep_default_na": False, "skip_blank_lines": False}
    try:
        header = pd.read_csv(path, header=None, nrows=1, dtype=str, **options)
        names = [_usual_name(name) for name in header.iloc[0]]
        if len(names) == 1:
            raise UserError(
                f"{path} starts with {str(header.iloc[0, 0])[:60]!r}, which is no comma-separated header. "
                "Remove any title above the header, and save the file with commas between the columns."
            )
        text = [place for place, name in enumerate(names) if name in ("symbol", "timestamps")]
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # rows longer than the header
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # `numbers` names the row
            cells = pd.read_csv(
                path,
                header=0,
                names=range(len(names)),
                index_col=False,
                dtype=dict.fromkeys(text, str),  # or pandas reads the symbol 000001 as 1, and NA as missing
                na_values=[""],
                **options,
            )
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except (ValueError, OSError, EOFError, zlib.error, pd.errors.ParserWarning) as error:
        raise UserError(
            f"Cannot read {path}: {first_line(error).rstrip('.')}. "
            "It should be comma-separated text with a header in its first row, and a column for each cell."
        ) from None
    cells.columns, cells.index = pd.Index(names), cells.index + 2  # true, as blank lines were kept
    return cells.dropna(how="all")


def _compression(path: Path) -> Literal["gzip"] | None:
    return "gzip" if path.suffix.lower() == ".gz" else None


def _usual_name(name: object) -> str:
    lowered = str(name).strip().lower()
    return _SPELLINGS.get(lowered, lowered)


def _formulas(symbols: pd.Series) -> pd.Series:
    distinct = symbols.drop_duplicates()
    return distinct[distinct.str.match(FORMULA_START)]
