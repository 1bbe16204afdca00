"""Market candles (K-lines), and the Kronos tokenizer."""

import pkgutil
from typing import TYPE_CHECKING, Any

from lmtrain.kline.candles import read_candles
from lmtrain.kline.tokenizer_config import TokenizerConfig

if TYPE_CHECKING:
    from lmtrain.kline.tokenizer import KlineTokenizer

__all__ = ["KlineTokenizer", "TokenizerConfig", "read_candles"]

_NETWORKS = {"KlineTokenizer": "tokenizer"}


def __getattr__(name: str) -> Any:
    """A network is imported when it is asked for, because reading candles needs no torch."""
    if name not in _NETWORKS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_NETWORKS[name]}:{name}")
