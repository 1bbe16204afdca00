"""Market candles (K-lines), and the Kronos tokenizer and predictor."""

import pkgutil
from typing import TYPE_CHECKING, Any

from lmtrain.kline.candles import read_candles
from lmtrain.kline.candles.sources import sample_path
from lmtrain.kline.predictor_config import PredictorConfig
from lmtrain.kline.tokenizer_config import TokenizerConfig

if TYPE_CHECKING:
    from lmtrain.kline.predictor_network import KlinePredictor
    from lmtrain.kline.tokenizer_network import KlineTokenizer

__all__ = ["KlinePredictor", "KlineTokenizer", "PredictorConfig", "TokenizerConfig", "read_candles", "sample_path"]

_NETWORKS = {"KlinePredictor": "predictor_network", "KlineTokenizer": "tokenizer_network"}


def __getattr__(name: str) -> Any:
    """Import a network only when it is asked for, because reading candles needs no torch."""
    if name not in _NETWORKS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_NETWORKS[name]}:{name}")
