"""The sheets of an Excel or OpenDocument workbook."""

import zipfile
from collections.abc import Iterator
from typing import IO, Any

from lmtrain.errors import as_user_error
from lmtrain.files.archives import checked_zip
from lmtrain.files.compression import check_size

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def read_sheets(file: IO[bytes], name: object) -> Iterator[tuple[str, bool, list[list[Any]]]]:
    """Yield each sheet's name, whether there are others, and its rows of typed cells."""
    from python_calamine import CalamineError, CalamineWorkbook  # slow to import

    if zipfile.is_zipfile(file):
        check_size(name, sum(member.file_size for member in checked_zip(file, name).infolist()))
    file.seek(0)
    with as_user_error(f"Cannot read {name}", "Save it again, without a password.", CalamineError):
        book = CalamineWorkbook.from_filelike(file)
        for tab in book.sheet_names:
            sheet = book.get_sheet_by_name(tab)
            check_size(name, 8 * sheet.total_width * sheet.total_height)
            yield tab, len(book.sheet_names) > 1, sheet.to_python(skip_empty_area=False)
