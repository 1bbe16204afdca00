"""Candle files as people have them, read into one clean table.

A source gives `sheets` of cells (`sources`). A sheet's first rows give its `header`, and then its `layout`, by the
`names` of its columns, the user's `hints`, and values that move like `closes`. The cells below are a `table`, whose
numbers and `times` make a `series`. The `reader` joins those, and `cleaning` sorts them, takes out bad `ticks`, does
the `adjusting` for splits, and reports what looks wrong.
"""

from lmtrain.kline.candles.hints import Hints
from lmtrain.kline.candles.names import CHANNELS, COLUMNS, PRICES
from lmtrain.kline.candles.reader import read, read_candles
from lmtrain.kline.candles.sources import Source

__all__ = ["CHANNELS", "COLUMNS", "PRICES", "Hints", "Source", "read", "read_candles"]
