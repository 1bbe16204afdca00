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
    return in_time_order(read_as_written(path)).reset_index(drop=True)


def read_as_written(source: Source) -> pd.DataFrame:
    """The same candles in the order of the source's rows."""
    tables = read_tables(source)
    candles = pd.concat([_candles(table) for table in tables], keys=[table.name for table in tables])
    if candles.empty:
        raise UserError(f"{tables[0].name} holds no candles. It needs a header, then one candle a row.")
    return _without_repeats(candles).reset_index(drop=True)


def in_time_order(candles: pd.DataFrame) -> pd.DataFrame:
    """Symbols in the order of their first row, each oldest first. Rows keep their index."""
    return candles.iloc[np.lexsort((candles["timestamps"], pd.factorize(candles["symbol"])[0]))]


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
    if (upside_down := candles["high"] < candles["low"]).any():
        log.warning(
            f"{table.name}: high is below low in {upside_down.sum():,} rows, the first row {upside_down.idxmax()}."
        )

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
