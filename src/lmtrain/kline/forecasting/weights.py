"""A portfolio's weights, from a file or from Python."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from lmtrain.errors import UserError, suggestion
from lmtrain.files.paths import StrPath
from lmtrain.kline.candles import Hints
from lmtrain.kline.candles.names import role_of
from lmtrain.kline.candles.sheets import FrameSheet, Sheet
from lmtrain.kline.candles.sources import open_sheets
from lmtrain.kline.candles.table import Table

Weights = StrPath | Mapping[str, float] | pd.Series | pd.DataFrame

_MOST_LEVERAGE = 20
_FORM = "Give a row for each symbol, as in EURUSD,0.25."


def read_weights(given: Weights, known: Iterable[str], encoding: str | None = None) -> pd.Series:
    """Return each symbol's share of the capital. A negative one is short, and what they leave of 1 is cash."""
    if isinstance(given, Mapping | pd.Series):
        given = pd.DataFrame(list(given.items()), columns=["symbol", "weight"])
    if isinstance(given, pd.DataFrame):
        table = _two_columns(FrameSheet("The weights", "a table", given))
    else:
        table, *others = (_two_columns(found.sheet) for found in open_sheets(given, Hints(encoding=encoding)))
        if others:
            raise UserError(f"{given} holds several tables. Give the weights a file of their own.")
    symbol, weight = map(int, table.cells.columns)
    table = table.filtered(~((table.text(symbol) == "") & table.blank(weight)))
    symbols = table.symbols(symbol)
    weights = table.text(weight).map(_share).astype(float)
    known = set(known)
    table.refuse(weights.isna(), weight, "is not a weight. Write a share, as 0.25 or 25%")
    table.refuse(symbols.duplicated(), symbol, "comes twice. Give it one weight")
    for name in symbols:
        if name not in known:
            raise UserError(f"{table.name}: there are no candles of {name} to forecast.{suggestion(name, known)}")
    gross = weights.abs().sum()
    if not 0 < gross <= _MOST_LEVERAGE:
        raise UserError(f"{table.name}: the weights come to {gross:g} times the capital. Write shares, as 0.25 or 25%.")
    return weights.set_axis(symbols)[lambda shares: shares != 0]


def _two_columns(sheet: Sheet) -> Table:
    """Find the symbols and the weights, by a header that names them or as the only two columns."""
    for number, row in enumerate(sheet.head):
        filled = [col for col, cell in enumerate(row) if cell]
        symbols = [col for col in filled if role_of(row[col]) == "symbol"]
        weights = [col for col in filled if "weight" in row[col].lower()]
        if symbols and len(weights) == 1 and sheet.head[number + 1 :]:
            return sheet.table(number + 1, row, [symbols[0], weights[0]], [])
        if len(filled) == 2 and _share(row[filled[1]]) is not None:
            return sheet.table(number, [""] * len(row), filled, [])
    raise UserError(f"{sheet.name} holds no columns named symbol and weight, nor just those two. {_FORM}")


def _share(cell: Any) -> float | None:
    text = re.sub(r"\s", "", str(cell)).replace(",", ".").replace("\u2212", "-")  # a share has no thousands to mark
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return share if math.isfinite(share) else None
