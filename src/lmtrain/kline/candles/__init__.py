"""Candle files as people have them, read into one clean table.

A source gives sheets of cells (`sources`, `sheets`, `delimited`). A sheet's first rows give its `header` and its
`layout`, by the `names` of its columns or else by their values (`evidence`). Its cells become `numbers`, `symbols` and
`times` (`time_columns`), and so a `series`. The `reader` joins those (`joining`), cleans them (`cleaning`), and keeps
`findings` to `report`.
"""

from lmtrain.kline.candles.hints import Hints
from lmtrain.kline.candles.names import CHANNELS, COLUMNS, PRICES
from lmtrain.kline.candles.reader import read, read_candles
from lmtrain.kline.candles.sources import Source

__all__ = ["CHANNELS", "COLUMNS", "PRICES", "Hints", "Source", "read", "read_candles"]
