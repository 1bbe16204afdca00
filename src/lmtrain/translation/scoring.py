"""BLEU and chrF, from sacrebleu, on cased and detokenised text."""

import re
from collections.abc import Sequence
from typing import Literal

from sacrebleu.metrics import BLEU, CHRF

from lmtrain.errors import as_user_error

# sacrebleu's tokenisers that download nothing.
BleuTokenizer = Literal["13a", "intl", "zh", "char", "ja-mecab", "ko-mecab", "none"]
BASELINE = "copying the source"

_HAN = re.compile("[\u3400-\u9fff]")
_OTHERS_WITHOUT_SPACES = re.compile("[\u3040-\u30ff\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]")  # kana, Thai to Khmer


def tokenizer_for(sentences: Sequence[str]) -> BleuTokenizer:
    """Choose BLEU's tokeniser. The usual one would take a sentence of a script without spaces for one word."""
    text = "".join(sentences[:: 1 + len(sentences) // 1000])
    if len(_OTHERS_WITHOUT_SPACES.findall(text)) > len(text) / 10:
        return "char"
    return "zh" if len(_HAN.findall(text)) > len(text) / 5 else "13a"


class Scorer:
    def __init__(self, tokenizer: BleuTokenizer) -> None:
        remedy = f"Install sacrebleu[{tokenizer[:2]}], or use data.bleu_tokenizer=char."
        with as_user_error(f"data.bleu_tokenizer={tokenizer} cannot start", remedy, RuntimeError):
            self._metrics = {"bleu": BLEU(tokenize=tokenizer, force=True), "chrf": CHRF()}

    def __call__(self, sources: Sequence[str], outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        return {
            prefix + name: metric.corpus_score(texts, [references]).score
            for prefix, texts in (("", outputs), ("baseline_", sources))
            for name, metric in self._metrics.items()
        }

    def signature(self) -> dict[str, str]:
        self(["a"], ["a"], ["a"])  # sacrebleu counts the references while it scores
        return {name: str(metric.get_signature()) for name, metric in self._metrics.items()}
