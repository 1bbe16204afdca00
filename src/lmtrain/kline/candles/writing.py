"""Giving rows back in the order of their source."""

import pandas as pd

from lmtrain.kline.candles.sources import Source


def with_source_index(rows: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Put rows back in their source's order, and under its labels if it is a DataFrame."""
    rows = rows.sort_index(kind="stable")
    return rows.set_axis(source.index[rows.index]) if isinstance(source, pd.DataFrame) else rows.reset_index(drop=True)
