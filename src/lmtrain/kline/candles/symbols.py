"""What is a symbol, and what only stands where one could: an interval, a currency, an id."""

import re

import pandas as pd

from lmtrain.kline.candles.names import name_of, words_of
from lmtrain.kline.candles.table import Table

_INTERVAL = (
    r"(?:PERIOD_)?(?:M|H|D|W|MN)\d{1,2}|\d{1,3}[ _-]?(?:s|sec|m|min|minute|h|hr|hour|d|day|w|wk|week|mo|month)s?"
)
_WORDS = "daily|weekly|monthly|hourly|minute|hour|day|true|false|USD|USDT"
_SETTING = re.compile(f"{_INTERVAL}|{_WORDS}", re.IGNORECASE)
_MINUTES = {"1", "5", "15", "30", "60", "240", "1440"}
_EXCHANGES = {"exchange", "market", "venue", "mic", "交易所", "市场"}
_PARTS = {*_EXCHANGES, "series", "class", "board", "segment", "quote", "currency", "expiry"}


def is_setting(cell: str) -> bool:
    """Whether the cell is a setting of a download, such as `H1` or `USD`."""
    return bool(_SETTING.fullmatch(cell))


def is_exchange(label: str) -> bool:
    return not _EXCHANGES.isdisjoint(words_of(label))


def is_part_of_symbol(label: str) -> bool:
    return not _PARTS.isdisjoint(words_of(label)) and {*words_of(label)} <= {*_PARTS, "id", "code", "name", "date"}


def read_symbols(table: Table, cols: list[int], is_named: bool) -> pd.Series | None:
    """Return each row's symbol, or None where one column repeats a value that is none."""
    if len(cols) > 1:
        first, *others = (table.symbols(col, may_be_blank=True) for col in cols)
        joined = first.str.cat(pd.concat(others, axis=1), sep=".").str.strip(".")
        table.refuse(joined == "", cols[0], "is blank. Fill it in")
        return joined
    symbols, label = table.symbols(cols[0]), table.labels[cols[0]]
    value, name = symbols.iloc[0], name_of(label)
    is_vague = name is None or name.rank > 1 or bool(name.qualifier)  # as Name or Asset, where Ticker is believed
    is_id = value in _MINUTES if name is None else value.isdigit() and not {"name", "coin"}.isdisjoint(words_of(label))
    is_none = not is_named and is_vague and (is_setting(value) or is_id) and (symbols == value).all()
    return None if is_none else symbols
