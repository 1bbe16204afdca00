"""From sentences to batches: each language's vocabulary of subwords or words, and a corpus as tokens.

The tokens of a whole corpus lie in one array for each side, and indexing them gives a padded batch.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple, Self
from unicodedata import normalize

import numpy as np
import torch
from tokenizers import Tokenizer, models, trainers
from torch import Tensor

from lmtrain.core import byte_level
from lmtrain.translation.corpus.pairs import Pairs, collapse_spaces
from lmtrain.translation.corpus.sides import REMEDY

log = logging.getLogger(__name__)


Unit = Literal["subwords", "words"]
END = 0  # it also starts a target, and pads
PLACEHOLDERS = "".join(map(chr, range(0xE000, 0xE008)))  # of private use, for the spans that are copied
_UNKNOWN = "Ġ<unk>"  # with its space in front, as bytes spell it
_TRAINING_CHARACTERS = 10_000_000  # bounds the time and memory of learning subwords
_UNKNOWN_COST = 4  # tokens, about what subwords would need for a word
_CLEARLY_CHEAPER = 0.8


class Vocabulary(byte_level.StoredTokenizer):
    def __init__(self, definition: str) -> None:
        super().__init__(definition)
        self.size: int = self._backend.get_vocab_size()
        self.unknown: int | None = self._backend.token_to_id(_UNKNOWN)
        self.placeholders: list[int] = [token for token in map(self._backend.token_to_id, PLACEHOLDERS) if token]

    def with_placeholders(self) -> Self:
        backend = Tokenizer.from_str(self.definition)
        backend.add_tokens(list(PLACEHOLDERS))
        return type(self)(backend.to_str())

    @classmethod
    def train(cls, sentences: Sequence[str], unit: Unit, size: int, min_frequency: int) -> Self:
        if unit == "subwords":
            spread = sentences[:: 1 + sum(map(len, sentences)) // _TRAINING_CHARACTERS]
            return cls(byte_level.train_bpe(map(_prepared, spread), size, min_frequency).to_str())
        tokenizer = byte_level.untrained(models.WordLevel(unk_token=_UNKNOWN))
        trainer = trainers.WordLevelTrainer(
            vocab_size=size, min_frequency=min_frequency, special_tokens=[byte_level.END, _UNKNOWN], show_progress=False
        )
        tokenizer.train_from_iterator(map(_prepared, sentences), trainer)
        return cls(tokenizer.to_str())

    def encode(self, sentences: Iterable[str]) -> list[list[int]]:
        """Tokenize each sentence, and add the end token."""
        encodings = self._backend.encode_batch_fast(list(map(_prepared, sentences)), add_special_tokens=False)
        return [[*encoding.ids, END] for encoding in encodings]

    def decode(self, tokens: Iterable[int]) -> str:
        return collapse_spaces(
            self._backend.decode([token for token in tokens if token != END], skip_special_tokens=False)
        )

    def spell(self, tokens: Iterable[int]) -> list[str]:
        return [self.decode([token]) if token != END else "<end>" for token in tokens]

    def encoding_cost(self, sentences: Iterable[str]) -> int:
        """Count the tokens, with an unknown word as several. Another language's text costs more."""
        return sum(
            _UNKNOWN_COST if token == self.unknown else 1 for tokens in self.encode(sentences) for token in tokens
        )


class Vocabularies(NamedTuple):
    source: Vocabulary
    target: Vocabulary

    @property
    def sizes(self) -> tuple[int, int]:
        return self.source.size, self.target.size

    def direction_of(self, pairs: Pairs) -> int:
        """Return 1 if the pairs clearly suit these vocabularies, -1 if they do when swapped, and otherwise 0."""
        sources, targets = pairs.sources[:200], pairs.targets[:200]
        as_given = self.source.encoding_cost(sources) + self.target.encoding_cost(targets)
        swapped = self.source.encoding_cost(targets) + self.target.encoding_cost(sources)
        if as_given < _CLEARLY_CHEAPER * swapped:
            return 1
        return -1 if swapped < _CLEARLY_CHEAPER * as_given else 0

    def warn_if_swapped(self, pairs: Pairs) -> None:
        if self.direction_of(pairs) < 0:
            log.warning(
                f"{pairs.origin} is read as {pairs.direction}, but suits this model better the other way round. "
                f"{REMEDY}."
            )


def _prepared(sentence: str) -> str:
    return " " + normalize("NFC", sentence)  # with the space, a first word has the same tokens as elsewhere


class Padded(NamedTuple):
    tokens: Tensor  # (batch, time)
    lengths: Tensor

    @property
    def real(self) -> Tensor:
        """True where there is no padding."""
        return torch.arange(self.tokens.size(1), device=self.tokens.device) < self.lengths[:, None]

    def to(self, device: torch.device) -> "Padded":
        return Padded(self.tokens.to(device), self.lengths.to(device))


@dataclass
class Sentences:
    """The tokens of many sentences, end to end in one array, which takes a tenth of the memory of lists."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> Self:
        return cls._joined([np.fromiter(chain.from_iterable(rows), np.int32)], [len(row) for row in rows])

    @classmethod
    def encode(cls, texts: Sequence[str], vocabulary: Vocabulary, at_once: int = 10_000) -> Self:
        parts = [cls.of(vocabulary.encode(texts[start : start + at_once])) for start in range(0, len(texts), at_once)]
        return cls._joined([part.tokens for part in parts], np.concatenate([part.lengths for part in parts]))

    @classmethod
    def _joined(cls, tokens: list[np.ndarray], lengths: Sequence[int] | np.ndarray) -> Self:
        return cls(np.concatenate(tokens), np.cumsum(lengths) - lengths, np.asarray(lengths))

    def only(self, kept: np.ndarray) -> "Sentences":
        return Sentences(self.tokens, self.starts[kept], self.lengths[kept])

    def __getitem__(self, indices: np.ndarray) -> Padded:
        lengths = self.lengths[indices]
        time = np.arange(lengths.max())
        tokens = self.tokens.take(self.starts[indices, None] + time, mode="clip")
        return Padded(torch.from_numpy(np.where(time < lengths[:, None], tokens, END)).long(), torch.tensor(lengths))


@dataclass
class TokenPairs:
    sources: Sentences
    targets: Sentences

    @classmethod
    def encode(cls, sources: Sequence[str], targets: Sequence[str], vocabularies: Vocabularies) -> Self:
        return cls(Sentences.encode(sources, vocabularies.source), Sentences.encode(targets, vocabularies.target))

    def __len__(self) -> int:
        return len(self.sources.lengths)

    def __getitem__(self, indices: np.ndarray) -> tuple[Padded, Padded]:
        if not len(indices):  # a step had fewer pairs than parts; this part still has to run, and weighs nothing
            indices = np.zeros(1, int)
        return self.sources[indices], self.targets[indices]

    @property
    def lengths(self) -> np.ndarray:
        return np.maximum(self.sources.lengths, self.targets.lengths)
