"""A tokenizer with its model's conventions: special tokens that are special in a text, end tokens, a chat template."""

import json
import re
from functools import cached_property
from typing import Any

from lmtrain.errors import UserError
from lmtrain.text.chat.conversations import Conversation, as_plain_text
from lmtrain.text.chat.template import ChatTemplate
from lmtrain.text.config import is_encoder_config
from lmtrain.text.tokenizer import TextTokenizer


def open_tokenizer(definition: str, conventions: dict[str, Any] | None = None) -> TextTokenizer:
    return ModelTokenizer(definition, conventions) if conventions else TextTokenizer(definition)


class ModelTokenizer(TextTokenizer):
    """A tokenizer that gives the ids that transformers gives.

    Its `conventions` hold the network's `size` of vocabulary, and transformers' three files: `config`, `generation`
    and the tokenizer's `settings`. They are kept whole, so that an export loses nothing that we do not read.
    """

    conventions: dict[str, Any]

    def __init__(self, definition: str, conventions: dict[str, Any]) -> None:
        self.conventions = conventions
        content = json.loads(definition)
        self.is_byte_level = '"ByteLevel"' in json.dumps(content["decoder"])
        self._is_wordpiece = content["model"].get("continuing_subword_prefix") == "##"
        super().__init__(definition)
        self._backend.encode_special_tokens = bool(conventions["settings"].get("split_special_tokens"))
        self._backend.no_truncation()
        self._backend.no_padding()
        self.token_bytes += [b""] * (conventions["size"] - self.size)
        self.size = len(self.token_bytes)
        if not self.is_byte_level:
            self._lacking = b""
        marked = self._backend.encode("a")
        self.start = marked.ids[: marked.special_tokens_mask.index(0)]

    def __reduce__(self) -> tuple:
        return type(self), (self.definition, self.conventions)

    @cached_property
    def names(self) -> dict[str, str]:
        """The special tokens by their roles, such as `bos_token`."""
        roles = {role: token for role, token in self.conventions["settings"].items() if role.endswith("_token")}
        named = {role: token.get("content") if isinstance(token, dict) else token for role, token in roles.items()}
        return {role: name for role, name in named.items() if isinstance(name, str)}

    @property
    def positions(self) -> int | None:
        config = self.conventions["config"]
        return config.get("max_position_embeddings") or config.get("n_positions")

    @property
    def encoder_positions(self) -> int:
        """The most tokens that an encoder reads. RoBERTa's config counts two more, as its positions start at 2."""
        return (self.positions or 512) // 4 * 4

    @property
    def mask(self) -> int:
        token = self.first_of(self.names.get("mask_token", ""), "[MASK]", "<mask>")
        if token is None:
            raise UserError("The encoder's tokenizer has no mask token. Set mask_token in its tokenizer_config.json.")
        return token

    def first_of(self, *names: str) -> int | None:
        """Return the id of the first of these tokens that the vocabulary has."""
        return next((token for token in map(self._backend.token_to_id, names) if token is not None), None)

    def name_of(self, token: int) -> str | None:
        return self._backend.id_to_token(token)

    @property
    def template_source(self) -> str | None:
        return default_template(self.conventions["settings"])

    @cached_property
    def template(self) -> ChatTemplate:
        assert self.template_source
        return ChatTemplate(self.template_source, self.definition, self.names, self.ends)

    def encode_prompt(self, conversation: Conversation, where: str) -> list[int]:
        """Return the tokens that lead up to the assistant's next answer."""
        self.check_spelling([as_plain_text(conversation)], where)
        tokens, _ = self.template.encode(self.template.prompt(conversation, where))
        return tokens.tolist()

    def _find_ends(self) -> list[int]:
        """Return the tokens at which transformers stops generating, with the tokenizer's own first."""
        own = self._backend.token_to_id(self.names.get("eos_token", ""))
        stated = [self.conventions[file].get("eos_token_id") for file in ("generation", "config")]
        is_encoder = is_encoder_config(self.conventions["config"])
        separator = self.first_of(self.names.get("sep_token", ""), "[SEP]", "</s>") if is_encoder else None
        found = next((ends for ends in (separator, *stated, own) if ends not in (None, [])), None)
        if found is None:
            raise UserError("The model names no end token. Set eos_token_id in its config.json.")
        ends = found if isinstance(found, list) else [found]
        return sorted(ends, key=lambda end: end != own)

    def _spell(self, name: str) -> bytes:
        if self.is_byte_level:
            return super()._spell(name)
        if self._is_wordpiece:
            return (name[2:] if name.startswith("##") else f" {name}").encode()
        byte = re.fullmatch("<0x([0-9A-F]{2})>", name)  # as SentencePiece writes them
        return bytes.fromhex(byte[1]) if byte else name.replace("\u2581", " ").encode()


def default_template(settings: dict[str, Any]) -> str | None:
    """Return the template in a tokenizer's settings. Some models have several, each with a name."""
    source = settings.get("chat_template")
    if isinstance(source, list):
        return next((one["template"] for one in source if one["name"] == "default"), None)
    return source
