"""Saving candles from memory for a run, which needs a file to resume from and to be evaluated on."""

import hashlib
from collections.abc import Mapping
from typing import Any

from lmtrain.core.settings import build
from lmtrain.files.paths import cache_folder
from lmtrain.files.writing import atomic_write
from lmtrain.kline.candles import Hints, Source, read


def keep_candles(source: Source, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Write the clean table to the cache, named by its content. Return the `data.` settings that read it back."""
    hints = build(Hints, settings)
    candles = read(source, hints).log_and_get_candles()
    if hints.adjust:  # so that the model remembers to adjust what it is given
        candles = candles.assign(adj_close=candles["close"])
    content = candles.to_parquet(index=False)
    path = cache_folder() / "tables" / f"{hashlib.sha256(content).hexdigest()[:20]}.parquet"
    with atomic_write(path) as file:
        file.write(content)
    return {"path": str(path), "columns": None}
