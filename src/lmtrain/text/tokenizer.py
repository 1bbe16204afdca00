"""Byte-level tokenizers. Each token stands for known bytes, so any string comes back exactly."""

import codecs
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from tokenizers import Tokenizer

from lmtrain.core.byte_level import END, StoredTokenizer, standard_words, train_bpe
from lmtrain.core.stored import BEST_MODEL
from lmtrain.errors import UserError, as_user_error
from lmtrain.files.paths import user_path
from lmtrain.files.text import check_characters

Words = Literal["bounded", "standard"]  # the rule that cuts a text into words for the BPE

FILE = "tokenizer.json"
_OTHER_ENDS = ("<|end_of_text|>", "</s>", "<eos>", "<|im_end|>")
_PROBE = "Ab  c\t\r\n\x00e\u0301 \ufb01 漢🙂 <|endoftext|> "

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + place): byte for place, byte in enumerate(_UNPRINTABLE)}


class TextTokenizer(StoredTokenizer):
    conventions: dict[str, Any] | None = None  # those of a `ModelTokenizer`

    def __init__(self, definition: str) -> None:
        super().__init__(definition)
        vocabulary = self._backend.get_vocab()
        self.size = max(vocabulary.values()) + 1
        self.start: list[int] = []  # what goes before every prompt
        self.ends = self._find_ends()  # any of them stops generation, and the first ends each document
        self.end = self.ends[0]
        self.end_name = self._backend.id_to_token(self.end)
        self.token_bytes = [b""] * self.size
        added = self._backend.get_added_tokens_decoder()
        for name, token in vocabulary.items():
            if token not in added:
                self.token_bytes[token] = self._spell(name)
            elif not added[token].special:
                self.token_bytes[token] = name.encode()
        self._lacking = bytes(byte for letter, byte in _BYTE_OF.items() if letter not in vocabulary)

    def _find_ends(self) -> list[int]:
        return [next(end for end in map(self._backend.token_to_id, (END, *_OTHER_ENDS)) if end is not None)]

    def _spell(self, name: str) -> bytes:
        return bytes(_BYTE_OF[letter] for letter in name)

    @property
    def positions(self) -> int | None:
        """The context of the pretrained model that it came with."""
        return None

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int, min_frequency: int, words: Words = "bounded") -> Self:
        texts = list(texts)
        rule = standard_words(texts) if words == "standard" else None
        return cls(train_bpe(texts, vocab_size, min_frequency, rule).to_str())

    @classmethod
    def named(cls, name: str, words: Words = "bounded") -> Self:
        """Load `bytes`, a `tokenizer.json`, a folder or run that has one, or a hub name."""
        if name == "bytes":
            return cls.train([], vocab_size=0, min_frequency=0, words=words)
        remedy = "Use data.tokenizer=bpe, or a byte-level one such as openai-community/gpt2."
        return cls._read(_locate(name), name, None, remedy)

    @classmethod
    def of_model(cls, path: Path, size: int) -> Self:
        """Load an export's tokenizer, with exactly the tokens that its network has embeddings for."""
        tokenizer = cls._read(path, str(path), size, "Name a model that has a byte-level one, such as SmolLM2.")
        if tokenizer.size != size:
            raise UserError(
                f"{path} has {tokenizer.size:,} tokens, and the model {size:,}. Use files that belong together."
            )
        return tokenizer

    @classmethod
    def _read(cls, path: Path, name: str, size: int | None, remedy: str) -> Self:
        with as_user_error(f"Cannot read {path} as a tokenizer", f"Name a {FILE}."):
            definition = _made_lossless(json.loads(path.read_bytes()), size)
        try:
            tokenizer = cls(definition)
            probe = "".join(character for character in _PROBE if tokenizer._can_spell(character))
            if "Ab  c" in probe and tokenizer.decode(tokenizer.encode(probe)) == probe:
                return tokenizer
        except KeyError:  # a token that is not spelt in bytes
            pass
        raise UserError(f"The tokenizer {name} is not byte-level, so it cannot give every text back exactly. {remedy}")

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([check_characters(text, "The text")])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        self.check_spelling(texts, "The text")
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def check_spelling(self, texts: list[str], where: str) -> None:
        """Refuse a character that the tokenizer would drop."""
        if not self._lacking:
            return
        for text in texts:
            if not self._can_spell(text):
                stray = next(character for character in text if not self._can_spell(character))
                raise UserError(f"{where} holds {stray!a}, for which this model has no token. Remove it from the text.")

    def _can_spell(self, text: str) -> bool:
        encoded = text.encode()
        return len(encoded.translate(None, delete=self._lacking)) == len(encoded)

    def decode(self, tokens: Iterable[int]) -> str:
        return "".join(self.decode_stream(tokens))

    def decode_stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yield a string for each token, and one more. A character of several tokens comes with the last."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        yield from (decoder.decode(self.token_bytes[token]) for token in tokens)
        yield decoder.decode(b"", final=True)

    def tokens_beyond(self, other: "TextTokenizer") -> list[int]:
        """Return the tokens that were added to the other tokenizer to make this one."""
        return [token for token in self._backend.get_added_tokens_decoder() if not other._backend.id_to_token(token)]

    def byte_counts(self) -> np.ndarray:
        """Return each token's length in bytes. The end token counts as one, like the line feed it replaces."""
        return np.array([len(spelling) or 1 for spelling in self.token_bytes])


def _locate(name: str) -> Path:
    path = user_path(name)
    for candidate in (path, path / FILE, path / BEST_MODEL / FILE):
        if candidate.is_file():
            return candidate
    remedy = f"data.tokenizer takes bpe, bytes, a {FILE} or a hub name."
    if path.exists() or path.suffix == ".json":
        raise UserError(f"There is no tokenizer at {path}. {remedy}")
    from huggingface_hub import hf_hub_download  # slow to import, and seldom needed

    with as_user_error(f"{name} is not a file here, and the Hugging Face hub did not give it", remedy):
        return Path(hf_hub_download(name, FILE))


def _made_lossless(definition: dict, size: int | None) -> str:
    """Take out the steps that would change or cut a text. Add the end token and any missing bytes, or fill the size."""
    definition |= dict.fromkeys(("normalizer", "truncation", "padding", "post_processor"))
    steps = definition["pre_tokenizer"] or {}
    for step in steps.get("pretokenizers", [steps]):
        if step.get("type") == "ByteLevel":
            step["add_prefix_space"] = False
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, dict):
        for added in definition["added_tokens"]:
            added |= {"lstrip": False, "rstrip": False}
            vocabulary[added["content"]] = added["id"]  # or the new bytes would shift it
        if size is None:
            missing = [letter for letter in _BYTE_OF if letter not in vocabulary]
            vocabulary |= {letter: token for token, letter in enumerate(missing, max(vocabulary.values()) + 1)}
    backend = Tokenizer.from_str(json.dumps(definition))
    end = next((name for name in (END, *_OTHER_ENDS) if backend.token_to_id(name) is not None), END)
    backend.add_special_tokens([end])
    backend.add_special_tokens([f"<|unused {token}|>" for token in range(backend.get_vocab_size(), size or 0)])
    return backend.to_str()
