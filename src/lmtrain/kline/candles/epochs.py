"""Times that count from 1970, in seconds down to nanoseconds."""

import numpy as np
import pandas as pd

from lmtrain.kline.candles.table import Table

NUMBER = r"-?\d+(?:\.\d+)?(?:[eE]\+?\d+)?"
_FIRST, _LAST = 10**8, 4_102_444_800  # 1973 and 2100, in seconds: between them, the size of an epoch tells its unit


def read_epochs(table: Table, col: int, text: pd.Series) -> pd.Series:
    """Parse epochs into UTC times. Each cell has its own unit, as files that were joined may mix them."""
    table.refuse(~text.str.fullmatch(NUMBER), col, "is not an epoch, as the other times are. Correct it")
    is_whole = text.str.fullmatch(r"-?\d{1,18}|[1-8]\d{18}").all()
    values = text.astype("int64[pyarrow]" if is_whole else "float64[pyarrow]").to_numpy()
    sizes = np.abs(values)
    per_second = 1000 ** np.searchsorted([1e11, 1e14, 1e17], sizes, side="right")
    odd = (sizes / per_second < _FIRST) | (sizes / per_second > _LAST)
    if odd.sum() > 3 and not odd[sizes.argmax()]:  # a history that runs through 1970
        per_second = per_second.max()
    else:
        problem = "is no date, and no epoch from 1973 to 2100. If it is a spreadsheet's, format it as a date"
        table.refuse(odd, col, problem)
    seconds, rest = np.divmod(values, per_second)
    fraction = rest * 10**6 // per_second if is_whole else np.round(rest * 10**6 / per_second)
    microseconds = seconds.astype(np.int64) * 10**6 + fraction.astype(np.int64)
    return pd.Series(microseconds.astype("M8[us]"), text.index).dt.tz_localize("UTC")
