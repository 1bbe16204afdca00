"""The symbols of files that name none: each file's own, or one for the files that continue each other."""

import re
from collections import defaultdict
from itertools import pairwise

import pandas as pd

from lmtrain.kline.candles.dates import MONTHS

_MONTH = rf"(?<![a-z])(?:{'|'.join(f'{month[:3]}(?:{month[3:]})?' for month in MONTHS)})(?![a-z])"
_YEAR = r"(?:19|20)\d\d"
_DATE = (
    rf"(?<!\d)(?:\d\d?[-_.]\d\d?[-_.]{_YEAR}|{_YEAR}(?:[-_./]?[01]?\d(?:[-_./]?[0-3]?\d(?:[-_T]?\d{{4,6}})?)?)?)(?!\d)"
)
_PART = r"\(\d+\)|(?<![a-z])(?:part|chunk|page|day|week|sheet|q)[-_ ]?\d+|(?<![^-_ ])\d{1,3}$|(?<![a-z])copy$"
_PIECE = re.compile(rf"(?:{_DATE}|{_MONTH}|{_PART})[-_. /]*", re.IGNORECASE)


def stem_of(title: str) -> str:
    """Strip dates and part numbers: `BTCUSDT-1m-2025-01-01` gives `BTCUSDT-1m`, and `AAPL (2)` gives `AAPL`."""
    return _PIECE.sub("", title).strip("-_. /")


def symbols_for(titles: list[str], candles: list[pd.DataFrame], fallback: str) -> list[str]:
    """Name each file's symbol. Files share one if their names have one stem and their candles never clash."""
    groups, symbols = defaultdict(list), list(titles)
    for number, title in enumerate(titles):
        groups[stem_of(title)].append(number)
    for stem, numbers in groups.items():
        in_order = sorted((candles[number] for number in numbers), key=lambda part: part["timestamps"].min())
        if len({titles[number] for number in numbers}) > 1 and all(map(_continues, pairwise(in_order))):
            for number in numbers:
                symbols[number] = stem or fallback
    return symbols


def _continues(pair: tuple[pd.DataFrame, pd.DataFrame]) -> bool:
    start, end = pair[1]["timestamps"].min(), min(part["timestamps"].max() for part in pair)
    if start > end:
        return True
    shared = pd.concat([part.loc[part["timestamps"].between(start, end), ["timestamps", "open"]] for part in pair])
    return len(shared.drop_duplicates(keep=False)) <= 0.05 * len(shared)  # by the open, which a later download keeps
