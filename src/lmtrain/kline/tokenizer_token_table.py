"""Candles of any length as a table of tokens, and back.

Each symbol is cut into windows that do not overlap; its last may be short. Every row carries its window's scaling
and its place in it, so the table can be sorted or filtered by symbol and still be decoded.
"""

import logging
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from lmtrain.core.stored import check_version
from lmtrain.core.upgrade import FORMAT_VERSION, always_added_epsilon
from lmtrain.core.weights import weights_fingerprint
from lmtrain.errors import UserError
from lmtrain.files.archives import read_errors
from lmtrain.kline.candles import CHANNELS, Hints, Source, read
from lmtrain.kline.candles.sheets import Sheet
from lmtrain.kline.candles.sources import open_sheets, with_source_index
from lmtrain.kline.candles.table import read_numbers
from lmtrain.kline.candles.times import in_timezone, read_times
from lmtrain.kline.tokenizer_network import KlineTokenizer
from lmtrain.kline.windows import EPSILON, WindowSpec, make_valid, scale_of, unscale

log = logging.getLogger(__name__)

MEANS, STDS = ([f"{name}_{statistic}" for name in CHANNELS] for statistic in ("mean", "std"))
_PLACE = ["window", "position"]


def encode(network: KlineTokenizer, spec: WindowSpec, source: Source, hints: Hints) -> pd.DataFrame:
    candles = read(source, hints).log_and_get_candles()
    window, position = np.divmod(candles.groupby("symbol", sort=False).cumcount().to_numpy(), spec.length)
    values = candles[CHANNELS].to_numpy(np.float64)
    tokens = np.empty((len(values), 2), np.int64)
    scaling = np.empty((len(values), len(MEANS + STDS)))
    clipped = 0
    for rows in _batches(position, spec):
        scaled = spec.scale(values[rows])
        clipped += int((scaled.abs() >= spec.clip).any(-1).sum())
        tokens[rows] = torch.stack(network.encode(scaled.to(network.head.weight.device)), -1).cpu().numpy()
        scaling[rows] = np.concatenate(spec.statistics(values[rows]), -1)
    if clipped:
        log.warning(
            f"{clipped:,} of {len(values):,} candles have a value over {spec.clip:g} deviations from its window's "
            "mean. Such a value is clipped, and will not come back whole."
        )
    table = candles[["symbol", "timestamps"]].assign(s1=tokens[:, 0], s2=tokens[:, 1], window=window, position=position)
    table[MEANS + STDS] = scaling
    return with_source_index(table.assign(tokenizer=_label(network), format_version=FORMAT_VERSION), source)


def decode(network: KlineTokenizer, spec: WindowSpec, source: Source, hints: Hints) -> pd.DataFrame:
    tables = (_read_tokens(network, found.sheet, hints) for found in open_sheets(source, hints))
    return pd.concat(
        [with_source_index(_decode(network, spec, tokens), source) for tokens in tables],
        ignore_index=not isinstance(source, pd.DataFrame),
    )


def _decode(network: KlineTokenizer, spec: WindowSpec, tokens: pd.DataFrame) -> pd.DataFrame:
    pairs = torch.tensor(tokens[["s1", "s2"]].to_numpy(np.int64), device=network.head.weight.device)
    scaled = np.empty((len(tokens), len(CHANNELS)))
    for rows in _batches(tokens["position"].to_numpy(), spec):
        scaled[rows] = network.decode(*pairs[rows].unbind(-1)).cpu().numpy()
    candles = tokens[["symbol", "timestamps"]].copy()
    mean, std = tokens[MEANS].to_numpy(), tokens[STDS].to_numpy()
    scale = np.where(always_added_epsilon(tokens[["format_version"]].to_numpy()), std + EPSILON, scale_of(mean, std))
    candles[CHANNELS] = make_valid(unscale(scaled, mean, std, scale))
    return candles


def _read_tokens(network: KlineTokenizer, sheet: Sheet, hints: Hints) -> pd.DataFrame:
    """Read and check the sheet's rows, and sort them into their windows."""
    texts = ["symbol", "timestamps", "tokenizer"]
    numbers = ["s1", "s2", *_PLACE, *MEANS, *STDS, "format_version"]
    rows = [[cell.lower() for cell in row] for row in sheet.head]
    remedy = "Decode a table that `lmtrain encode` wrote."
    header = next((number for number, row in enumerate(rows) if "s1" in row), 0)
    labels = rows[header] if rows else []
    missing = [name for name in (*texts[1:], *numbers) if name not in labels]
    if missing:
        raise UserError(f"{sheet.name} has no column {', '.join(missing)}. {remedy}")
    if not any(map(any, rows[header + 1 :])):
        raise UserError(f"{sheet.name} holds no tokens. {remedy}")
    at = {name: col for col, name in enumerate(labels)}  # the last of a name: a DataFrame's index comes first
    cols = [at[name] for name in numbers]
    with read_errors(sheet.name, pa.ArrowException):
        table = sheet.table(header + 1, labels, [at[name] for name in texts if name in at], cols)
    table = table.filtered(~table.empty_rows())
    tokens = read_numbers(table, cols, hints.decimal, sheet.separator).set_axis(numbers, axis=1)
    for name in numbers:
        table.refuse(tokens[name].isna(), at[name], "is blank. Encode the candles again")
    check_version({"format_version": int(tokens["format_version"].max())}, table.name)
    label = _label(network)
    other = table.text(at["tokenizer"]) != label
    table.refuse(other, at["tokenizer"], f"is not this model, {label}. Decode with the model that encoded them")
    for name, bits in (("s1", network.config.s1_bits), ("s2", network.config.s2_bits)):
        wrong = ~tokens[name].between(0, 2**bits - 1) | (tokens[name] % 1 != 0)
        table.refuse(wrong, at[name], f"is no token. Use a whole number from 0 to {2**bits - 1}")

    times, _ = read_times(table, at["timestamps"], None, hints.date_order)
    symbols = table.symbols(at["symbol"]) if "symbol" in at else hints.symbol or "series"
    tokens = tokens.assign(symbol=symbols, timestamps=in_timezone(times, hints.timezone))
    tokens = tokens.sort_values(["symbol", *_PLACE])
    out_of_place = tokens["position"] != tokens.groupby(["symbol", "window"]).cumcount()
    problem = "follows a missing or repeated row. Keep each window from its start, and decode separate encodings apart"
    table.refuse(out_of_place.sort_index(), at["position"], problem)
    return tokens


def _batches(positions: np.ndarray, spec: WindowSpec) -> Iterator[np.ndarray]:
    """Yield row numbers of shape (windows, time). Windows of one length go together, so nothing is padded."""
    starts = np.flatnonzero(positions == 0)
    lengths = np.diff(starts, append=len(positions))
    for length in np.unique(lengths):
        alike = starts[lengths == length]
        for first in range(0, len(alike), spec.inference_batch_size):
            yield alike[first : first + spec.inference_batch_size, None] + np.arange(length)


def _label(network: KlineTokenizer) -> str:
    return f"t{weights_fingerprint(network)}"  # the letter keeps a spreadsheet from reading it as a number
