"""What our byte-level tokenizers share: how text is cut into words, BPE training, and their stored form."""

import json
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from lmtrain.errors import as_user_error

END = "<|endoftext|>"
# Like GPT-2's words, but with their combining marks, and bounded: BPE is quadratic in a word, and DNA has no spaces.
_WORDS = r"[ ']?[\p{L}\p{M}]{1,24}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,24}|\s{1,24}(?!\S)|\s"


def untrained(model: models.Model) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def train_bpe(texts: Iterable[str], vocab_size: int, min_frequency: int) -> Tokenizer:
    """Train a BPE that has every byte, so that no text is unknown to it. Token 0 is `END`."""
    tokenizer = untrained(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def is_ours(definition: str) -> bool:
    """Whether lmtrain trained the tokenizer of this `tokenizer.json`, and no other tool has resized it."""
    return json.dumps(_WORDS) in definition and "<|unused " not in definition


def read_definition(path: Path) -> str:
    with as_user_error(f"Cannot read {path}", "Restore it from a copy.", OSError, UnicodeError):
        return path.read_text("utf-8")


class StoredTokenizer:
    """A tokenizer that keeps the content of its `tokenizer.json`, and reads special tokens in a text as text."""

    def __init__(self, definition: str) -> None:
        self.definition = definition
        self._backend = Tokenizer.from_str(definition)
        self._backend.encode_special_tokens = True

    def __reduce__(self) -> tuple:
        return type(self), (self.definition,)  # the backend's own pickle forgets `encode_special_tokens`
