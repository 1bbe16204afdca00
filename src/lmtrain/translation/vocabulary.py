"""One language's tokens: subwords, or words."""

import logging
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Self
from unicodedata import normalize

from tokenizers import Tokenizer, models, trainers

from lmtrain.core import byte_level
from lmtrain.translation.corpus.pairs import Pairs, collapse_spaces
from lmtrain.translation.corpus.sides import REMEDY

log = logging.getLogger(__name__)

Unit = Literal["subwords", "words"]
END = 0  # it also starts a target, and pads
PLACEHOLDERS = "".join(map(chr, range(0xE000, 0xE008)))  # of private use, for the spans that are copied
_UNKNOWN = "Ġ<unk>"  # with its space in front, as bytes spell it
_TRAINING_CHARACTERS = 10_000_000  # bounds the time and memory of learning subwords


class Vocabulary(byte_level.StoredTokenizer):
    def __init__(self, definition: str) -> None:
        super().__init__(definition)
        self.size: int = self._backend.get_vocab_size()
        self.unknown: int | None = self._backend.token_to_id(_UNKNOWN)
        self.placeholders: list[int] = [token for token in map(self._backend.token_to_id, PLACEHOLDERS) if token]

    def with_placeholders(self) -> Self:
        backend = Tokenizer.from_str(self.definition)
        backend.add_tokens([*PLACEHOLDERS])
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
        return sum(4 if token == self.unknown else 1 for tokens in self.encode(sentences) for token in tokens)


class Vocabularies(NamedTuple):
    source: Vocabulary
    target: Vocabulary

    @property
    def sizes(self) -> tuple[int, int]:
        return self.source.size, self.target.size

    def direction_of(self, pairs: Pairs) -> int:
        """Return 1 if the pairs clearly suit these vocabularies, -1 if they do when swapped, and otherwise 0."""
        sides = pairs.sources[:200], pairs.targets[:200]
        as_given, swapped = (sum(map(Vocabulary.encoding_cost, self, order)) for order in (sides, sides[::-1]))
        return (as_given < 0.8 * swapped) - (swapped < 0.8 * as_given)

    def warn_if_swapped(self, pairs: Pairs) -> None:
        if self.direction_of(pairs) < 0:
            log.warning(
                f"{pairs.origin} is read as {pairs.direction}, but suits this model better the other way round. "
                f"{REMEDY}."
            )


def _prepared(sentence: str) -> str:
    return " " + normalize("NFC", sentence)  # with the space, a first word has the same tokens as elsewhere
