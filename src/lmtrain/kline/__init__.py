"""Market candles (K-lines), and the Kronos tokenizer."""

from lmtrain.kline.reader import read_candles
from lmtrain.kline.tokenizer import KlineTokenizer
from lmtrain.kline.tokenizer_config import TokenizerConfig

__all__ = ["KlineTokenizer", "TokenizerConfig", "read_candles"]
