"""Writing a table in the format that its name asks for, so that it is safe to open in a spreadsheet."""

import io
import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from lmtrain.errors import UserError
from lmtrain.files.output import open_output
from lmtrain.files.paths import suffix_of
from lmtrain.files.writing import FORMULA_START

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)

_EXCEL_ROWS, _EXCEL_CHARACTERS = 2**20 - 1, 2**15 - 1
_ROWS_AT_ONCE = 10_000


def check_table_name(path: Path | None) -> None:
    if path and suffix_of(path) in (".xls", ".xlsm", ".ods", ".zip"):
        raise UserError(f"{path} cannot be written in that format. End its name in one of {', '.join(_WRITERS)}.")


def names_a_table(path: Path | None) -> bool:
    """Whether a verb that gives plain text is asked for a table."""
    check_table_name(path)
    return path is not None and suffix_of(path) in _WRITERS


def write_table(table: "DataFrame", path: Path | None) -> None:
    """Write the table as its suffix says. Standard output, and a name that says nothing, get CSV."""
    check_table_name(path)
    with open_output(path) as file:
        _WRITERS.get(suffix_of(path) if path else "", _WRITERS[".csv"])(table, file)


def write_rows(rows: Iterable[Mapping[str, Any]], path: Path | None) -> None:
    """Write records as the suffix says. Standard output, and a name that says nothing, get JSON Lines."""
    check_table_name(path)
    suffix = suffix_of(path) if path else ""
    if suffix in _WRITERS and suffix not in (".json", ".jsonl", ".ndjson"):
        import pandas as pd  # slow to import

        flat = ({name: _dumps(cell) if isinstance(cell, list) else cell for name, cell in row.items()} for row in rows)
        write_table(pd.DataFrame(flat), path)
        return
    with open_output(path) as file:
        _write_json(rows, file, is_array=suffix == ".json")


def _write_delimited(table: "DataFrame", file: IO[bytes], delimiter: str) -> None:
    from pandas.api.types import infer_dtype  # slow to import

    texts = {
        name: cells for name, cells in table.items() if infer_dtype(cells) == "string" or name in ("symbol", "text")
    }
    formulas = {name: cells.str.match(FORMULA_START, na=False) for name, cells in texts.items()}
    safe = {str(name): cells.mask(formulas[name], "'" + cells) for name, cells in texts.items()}
    if changed := sum(int(found.sum()) for name, found in formulas.items() if name != "symbol"):  # reading restores it
        log.warning(
            f"Put an apostrophe before {changed:,} text(s) that a spreadsheet would run as a formula. "
            "It stays when the file is read. To keep the texts as they are, write .jsonl or .parquet."
        )
    table.assign(**safe).to_csv(file, sep=delimiter, index=False, mode="wb")


def _write_json(rows: Iterable[Mapping[str, Any]], file: IO[bytes], is_array: bool) -> None:
    file.write(b"[\n" * is_array)
    for number, row in enumerate(rows):
        line = _dumps(row)
        file.write((f",\n{line}" if is_array and number else line if is_array else f"{line}\n").encode())
        file.flush()  # whoever reads a pipe may wait for this row before writing more
    file.write(b"\n]\n" * is_array)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda time: time.isoformat())


def _records(table: "DataFrame") -> Iterator[dict[Any, Any]]:
    """Yield rows of plain values, with None for what is missing or infinite. pandas' own JSON would round numbers."""
    for start in range(0, len(table), _ROWS_AT_ONCE):
        part = table.iloc[start : start + _ROWS_AT_ONCE]
        numbers = part.select_dtypes(["float32", "float64"])
        part = part.assign(**numbers.where(numbers.abs() < math.inf))
        yield from part.astype(object).mask(part.isna(), None).to_dict("records")


def _write_excel(table: "DataFrame", file: IO[bytes]) -> None:
    import xlsxwriter  # slow to import

    too_large = UserError(
        f"Excel holds {_EXCEL_ROWS:,} rows, and {_EXCEL_CHARACTERS:,} characters in a cell. Write .csv or .parquet."
    )
    if len(table) > _EXCEL_ROWS:
        raise too_large
    options = {"constant_memory": True, "default_date_format": "yyyy-mm-dd hh:mm:ss"}
    with xlsxwriter.Workbook(content := io.BytesIO(), options) as book:
        sheet = book.add_worksheet()
        sheet.set_column(0, len(table.columns), 19)  # a narrower one shows a time as ###
        sheet.write_row(0, 0, table.columns)
        for number, row in enumerate(_records(table), 1):
            for col, cell in enumerate(row.values()):
                if getattr(cell, "tzinfo", None) or getattr(cell, "year", 1901) <= 1900:  # Excel's dates have neither
                    cell = cell.isoformat()
                if (sheet.write_string if isinstance(cell, str) else sheet.write)(number, col, cell):
                    raise too_large
    file.write(content.getvalue())


def _write_feather(table: "DataFrame", file: IO[bytes]) -> None:
    table.reset_index(drop=True).to_feather(content := io.BytesIO())
    file.write(content.getvalue())


_WRITERS: dict[str, Callable[["DataFrame", IO[bytes]], Any]] = {
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    **dict.fromkeys((".parquet", ".pq"), lambda table, file: file.write(table.to_parquet(index=False))),
    ".json": lambda table, file: _write_json(_records(table), file, is_array=True),
    **dict.fromkeys((".jsonl", ".ndjson"), lambda table, file: _write_json(_records(table), file, is_array=False)),
    ".xlsx": _write_excel,
    **dict.fromkeys((".feather", ".arrow"), _write_feather),
}
