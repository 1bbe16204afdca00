"""Which column is which, where only the values can tell."""

from itertools import permutations

import numpy as np
import pandas as pd

from lmtrain.errors import UserError
from lmtrain.kline.candles.hints import setting
from lmtrain.kline.candles.layout import RoleColumns
from lmtrain.kline.candles.table import Table

_ROWS = 5000  # are evidence enough
_NEARLY_ALL = 0.95


def infer_roles(
    table: Table, numbers: pd.DataFrame, keys: pd.DataFrame, known: RoleColumns, undecided: list[int]
) -> RoleColumns:
    """Infer the roles of the undecided columns from their values. `keys` holds each row's symbol and time."""
    rows = keys.iloc[:_ROWS].sort_values(list(keys.columns)).index
    numbers, named = numbers.loc[rows], "close" in known
    if not named:
        known = known | _prices(table, numbers[undecided], keys.loc[rows, "symbol"])
    others = [col for col in undecided if col not in known.values()]
    volumes = [known["volume"]] if "volume" in known else others
    low, high = numbers[known["low"]], numbers[known["high"]]
    for volume, amount in ((volume, amount) for volume in volumes for amount in others if amount != volume):
        price = (numbers[amount] / numbers[volume]).dropna()
        if len(price) and price.between(0.99 * low[price.index], 1.01 * high[price.index]).mean() >= _NEARLY_ALL:
            return {"volume": volume, "amount": amount} | known
    others = [col for col in others if numbers[col].any() and not _counts_up(numbers[col])]
    others = [col for col in others if (numbers[col] < 0).mean() < 0.1]  # a change in price is often negative
    if "volume" in known or not others:
        return known
    if len(others) > 1:  # an average price is no volume
        others = [col for col in others if numbers[col].between(low, high).mean() < _NEARLY_ALL] or others
    # As crypto exchanges write it: an epoch, the prices, a volume in fractions of a coin, and a count of trades.
    is_whole = [bool((numbers[col].dropna() % 1 == 0).all()) for col in others]
    if is_whole == [False, True] and not named and keys["timestamps"].dt.tz is not None:
        others = others[1:] if _moves_with(numbers[others[0]], low) else others[:1]
    if len(others) == 1 and not _moves_with(numbers[others[0]], low):
        return known | {"volume": others[0]}
    remedy = setting("columns", f"volume={others[0] + 1}")
    candidates = " or ".join(map(table.label, others))
    raise UserError(f"{table.name} does not show whether {candidates} is the volume. Say which is: {remedy}.")


def _prices(table: Table, numbers: pd.DataFrame, symbols: pd.Series) -> RoleColumns:
    """Find four adjacent columns in which high and low bound the others, and the open is near the previous close."""
    cols, fitting, gaps = list(numbers.columns[:50]), [], []
    follows = (symbols == symbols.shift()).to_numpy()[1:]
    for start in range(len(cols) - 3):
        four = numbers[cols[start : start + 4]]
        four = four.where((four != 0).sum(axis=1) > 1)  # a halt shows nothing
        whole, top, bottom = four.notna().all(axis=1), four.max(axis=1), four.min(axis=1)
        if not (top / bottom).abs().median() < 2:
            continue
        for open_, high, low, close in permutations(map(int, four.columns)):
            if ((four[high] == top) & (four[low] == bottom))[whole].mean() >= _NEARLY_ALL:
                opens, closes = four[open_].to_numpy(), four[close].to_numpy()
                gap, other_way = np.abs(opens[1:] - closes[:-1])[follows], np.abs(closes[1:] - opens[:-1])[follows]
                wins, losses = (gap < other_way).sum(), (gap > other_way).sum()
                if wins - losses > 2 * np.sqrt(wins + losses):  # beyond what a coin would do
                    fitting.append({"open": open_, "high": high, "low": low, "close": close})
                    gaps.append(np.nanmean(gap))
    # An average price after the four fits in place of one of them, but less closely.
    if not fitting or min(gaps[1:], default=np.inf) <= gaps[0]:
        raise UserError(
            f"{table.name} has no header that names the prices, and their values show no evident order. "
            f"Add a header, or list the columns, as in {setting('columns', 'time,open,high,low,close,-,volume')}."
        )
    return fitting[0]


def _counts_up(column: pd.Series) -> bool:
    """Whether the column keeps rising, as a row number or a candle's closing time does."""
    return len(column) > 9 and bool((column.diff() > 0).mean() >= _NEARLY_ALL or (column.diff() == -1).mean() > 0.5)


def _moves_with(column: pd.Series, price: pd.Series) -> bool:
    """Whether the column follows the price, as an adjusted close or an average price does."""
    return min(column.nunique(), price.nunique()) > 9 and column.corr(price) > 0.9
