"""Keeping a user's text from running as a formula when a spreadsheet opens our CSV, and getting the text back."""

import re

# An apostrophe before such a cell keeps it text. One that has apostrophes already gets another, so that it reads back.
_FORMULA = re.compile(r"['\s]*[=+\-@]")
_PLAIN_NUMBER = re.compile(r"[-+]([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def escaped(text: str) -> str:
    is_formula = _FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell
