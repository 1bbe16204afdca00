"""The rival of the causal language models: PPMd, the text compressor of 7-Zip and of zip files.

Its score is what held-out text adds to the compressed training text. It has no limit on its context, and unlike a
network it goes on learning as it reads the held-out text.
"""

from dataclasses import dataclass

import numpy as np
import pyppmd

from lmtrain.text.corpus.prepare import PreparedCorpus
from lmtrain.text.examples import Examples

MEGABYTES = 8.0  # of training text by default, which take about three seconds
_ORDER, _MEMORY = 6, 1 << 30
_SPANS_AT_ONCE = 1024
_SECONDS_A_MEGABYTE = 0.3


@dataclass(frozen=True)
class Ppmd:
    """PPMd on a corpus. Of a training split over `megabytes` long, it reads passages from all over it."""

    corpus: PreparedCorpus
    megabytes: float = MEGABYTES

    @property
    def share(self) -> float:
        """The part of the training text that it reads."""
        return min(1.0, self.megabytes * 1e6 / self.corpus.training_bytes)

    def bits_per_byte(self, examples: Examples, indices: np.ndarray) -> float:
        """Score the tokens that these held-out examples predict."""
        spellings = [spelling or b"\n" for spelling in self.corpus.tokenizer.token_bytes]  # an end token is one byte

        def spell(tokens: np.ndarray) -> bytes:
            return b"".join(map(spellings.__getitem__, tokens.tolist()))

        encoder = pyppmd.Ppmd8Encoder(_ORDER, _MEMORY)
        train = self.corpus.splits["train"]
        for run in train.runs(round(self.share * len(train))):
            encoder.encode(spell(run))
        read = written = 0
        for first in range(0, len(indices), _SPANS_AT_ONCE):
            targets = examples[indices[first : first + _SPANS_AT_ONCE]].targets.numpy()
            text = spell(targets[targets >= 0])
            read += len(text)
            written += len(encoder.encode(text))
        return 8 * written / read

    def seconds(self) -> float:
        """Estimate the time that a split takes."""
        return _SECONDS_A_MEGABYTE * self.share * self.corpus.training_bytes / 1e6

    def verdict(self, model_bits: float, own_bits: float) -> str:
        """Say who wins."""
        result = (
            "ties with" if abs(model_bits / own_bits - 1) < 0.002 else "beats" if model_bits < own_bits else "loses to"
        )
        sentence = f"The model {result} the compressor PPMd, which needs {own_bits:.4g} bits a byte"
        if self.share == 1:
            return f"{sentence}."
        return (
            f"{sentence} after {self.megabytes:g} of the {self.corpus.training_bytes / 1e6:,.1f} MB of training text. "
            "It does better with more: raise data.ppmd_megabytes."
        )
