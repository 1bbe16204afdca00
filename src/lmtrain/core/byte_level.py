"""What our byte-level tokenizers share: how text is cut into words, BPE training, and their stored form."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from lmtrain.errors import as_user_error

END = "<|endoftext|>"
# Like GPT-2's words, but with their combining marks, and bounded: BPE is quadratic in a word, and DNA has no spaces.
BOUNDED_WORDS = r"[ ']?[\p{L}\p{M}]{1,24}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,24}|\s{1,24}(?!\S)|\s"
# Qwen3.5's rule. Unlike GPT-2's, it keeps a word's combining marks with it, as Hindi and Thai need.
MARKED_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def untrained(model: models.Model) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = _words_of(BOUNDED_WORDS)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def standard_words(texts: Iterable[str]) -> pre_tokenizers.PreTokenizer:
    """Return a rule for words that llama.cpp knows: GPT-2's, unless the texts are rich in combining marks."""
    kinds = Counter(unicodedata.category(character)[0] for text in texts for character in text[:256])
    if kinds["M"] <= kinds.total() / 100:
        return pre_tokenizers.ByteLevel(add_prefix_space=False)
    return _words_of(MARKED_WORDS)


def _words_of(pattern: str) -> pre_tokenizers.PreTokenizer:
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])


def train_bpe(
    texts: Iterable[str], vocab_size: int, min_frequency: int, words: pre_tokenizers.PreTokenizer | None = None
) -> Tokenizer:
    """Train a BPE that has every byte, so that no text is unknown to it. Token 0 is `END`."""
    tokenizer = untrained(models.BPE())
    if words is not None:  # training still needs a bound on a word
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.Split(Regex(".{1,72}"), "isolated")])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    if words is not None:
        tokenizer.pre_tokenizer = words
    return tokenizer


def is_ours(definition: str) -> bool:
    """Whether lmtrain trained the tokenizer of this `tokenizer.json`, and no other tool has resized it."""
    return json.dumps(BOUNDED_WORDS) in definition and "<|unused " not in definition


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
