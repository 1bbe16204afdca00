"""A person's candles as one clean table."""

import logging

import numpy as np
import pandas as pd

from lmtrain.core.errors import UserError
from lmtrain.kline.tables import Source, Table, read_tables

log = logging.getLogger(__name__)

PRICES = ["open", "high", "low", "close"]
CHANNELS = [*PRICES, "volume", "amount"]
COLUMNS = ["symbol", "timestamps", *CHANNELS]


def read_candles(path: Source) -> pd.DataFrame:
    """The candles of a file, folder, glob or DataFrame, with `COLUMNS`: symbol by symbol, oldest first."""
    return read_numbered(path).reset_index(drop=True)


def read_numbered(source: Source) -> pd.DataFrame:
    """The same table, indexed by each candle's place in the source."""
    tables = read_tables(source)
    candles = pd.concat([_candles(table) for table in tables], keys=[table.name for table in tables])
    if candles.empty:
        raise UserError(f"{tables[0].name} holds no candles. It needs a header, then one candle a row.")
    if candles["timestamps"].dtype.kind != "M":
        raise UserError(
            f"Some files of {source} have times with a UTC offset, and some without. Give all one, or none."
        )
    candles = _without_repeats(candles)
    candles = candles.droplevel(0) if len(tables) == 1 else candles.reset_index(drop=True)
    return candles.iloc[np.lexsort((candles["timestamps"].astype("int64"), pd.factorize(candles["symbol"])[0]))]


def _candles(table: Table) -> pd.DataFrame:
    table.require(
        ["timestamps", *PRICES],
        f"Name them in a comma-separated first row: {','.join(COLUMNS)} (symbol, volume and amount may be absent).",
    )
    candles = pd.DataFrame({name: table.numbers(name) for name in CHANNELS if name in table.cells})
    for name in ("volume", "amount"):
        if name in candles and candles[name].isna().all():
            del candles[name]
    if (blank := candles[PRICES].isna().all(axis=1)).any():
        log.warning(f"{table.name}: dropped {blank.sum():,} rows without prices, the first at row {blank.idxmax()}.")
        candles, table.cells = candles[~blank], table.cells[~blank]
    for name in candles.columns:
        table.refuse(candles[name].isna(), name, "is blank. Fill it in or remove the row")
    oddities = {
        "high below low": candles["high"] < candles["low"],
        "a price of 0 or less": (candles[PRICES] <= 0).any(axis=1),
    }
    for oddity, rows in oddities.items():
        if rows.any():
            log.warning(f"{table.name}: kept {rows.sum():,} rows with {oddity}, the first at row {rows.idxmax()}.")

    if "volume" not in candles:  # Kronos's rules for the missing channels
        candles["volume"] = candles["amount"] = 0.0
        if unused := [name for name in table.cells.columns if name not in ("symbol", "timestamps", *PRICES, "")]:
            log.warning(f"{table.name} gives no volume, so volume and amount are 0. Not used: {', '.join(unused)}.")
    elif "amount" not in candles:
        candles["amount"] = candles["volume"] * candles[PRICES].mean(axis=1)
    return candles.assign(symbol=table.symbols(), timestamps=table.times())[COLUMNS]


def _without_repeats(candles: pd.DataFrame) -> pd.DataFrame:
    """Drop exact repeats, and refuse two different candles at one time. The index holds (file, row)."""
    key = ["symbol", "timestamps"]
    if not candles.duplicated(key).any():
        return candles
    distinct = candles.drop_duplicates()
    if (clashes := distinct[distinct.duplicated(key, keep=False)].sort_values(key, kind="stable")).size:
        places = " and ".join(f"{name}, row {row}" for name, row in clashes.index[:2])
        raise UserError(
            f"{places} are different candles of {clashes['symbol'].iloc[0]} at {clashes['timestamps'].iloc[0]}. "
            "Remove one. If the file holds several symbols, add a symbol column; if the time of day has a column "
            "of its own, join it to the date."
        )
    log.warning(f"Dropped {len(candles) - len(distinct):,} rows that repeat an earlier one exactly.")
    return distinct
