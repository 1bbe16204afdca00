"""A tokenizer with its model's conventions: special tokens that are special in a text, end tokens, a chat template.

`ModelTokenizer` gives the ids that transformers gives. `ChatTemplate` turns a conversation into tokens, and tells which
of them are the assistant's.
"""

import json
import re
from copy import deepcopy
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from tokenizers import Tokenizer, normalizers

from lmtrain.errors import UserError, as_user_error
from lmtrain.text.chat.conversations import Conversation, Message
from lmtrain.text.config import is_encoder_config
from lmtrain.text.tokenizer import TextTokenizer

if TYPE_CHECKING:
    from jinja2 import Template

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_MARK = "\ufdd0"  # a noncharacter, which Unicode keeps out of texts for just such a use
_ANSWER_TAIL = 8  # characters, which show that an answer stands where we take it to be
_PROBE = Conversation([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}])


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

    @property
    def template_source(self) -> str | None:
        source = self.conventions["settings"].get("chat_template")
        if isinstance(source, list):  # Some models have several, each with a name.
            return next((one["template"] for one in source if one["name"] == "default"), None)
        return source

    @cached_property
    def template(self) -> "ChatTemplate":
        assert self.template_source
        return ChatTemplate(self.template_source, self.definition, self.names)

    def encode_prompt(self, conversation: Conversation, where: str) -> list[int]:
        self.check_spelling([message["content"] for message in conversation.messages], where)
        return self.template.encode_prompt(conversation, where)

    def encode_answers(self, conversation: Conversation, where: str) -> tuple[np.ndarray, np.ndarray]:
        self.check_spelling([message["content"] for message in conversation.messages], where)
        return self.template.encode_answers(conversation, where)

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


def for_chats(tokenizer: TextTokenizer) -> ModelTokenizer:
    """Return a tokenizer whose end tokens include its template's end of turn. One with no template gets ChatML."""
    own = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": tokenizer.end_name}
    conventions = deepcopy(tokenizer.conventions) or {"config": {}, "generation": {}, "settings": own}
    if isinstance(tokenizer, ModelTokenizer) and tokenizer.template_source:
        turn_end = tokenizer.template.turn_end
        if turn_end in tokenizer.ends:
            return tokenizer
        definition = tokenizer.definition
        size = tokenizer.size
    else:
        backend = Tokenizer.from_str(tokenizer.definition)
        backend.add_special_tokens([TURN_START, TURN_END])
        definition = backend.to_str()
        turn_end = backend.get_vocab()[TURN_END]
        size = max(tokenizer.size, backend.get_vocab_size())
        template = "{{ bos_token }}" + CHATML if tokenizer.start else CHATML
        conventions["settings"] |= {"chat_template": template, "eos_token": TURN_END, "split_special_tokens": False}
        conventions["settings"].pop("added_tokens_decoder", None)  # transformers would trust it over the definition
    conventions["generation"]["eos_token_id"] = list(dict.fromkeys([turn_end, *tokenizer.ends]))
    conventions["config"]["eos_token_id"] = turn_end
    return ModelTokenizer(definition, conventions | {"size": size})


class ChatTemplate:
    """A Jinja template with the tokenizer of its model. `names` are its variables, such as `bos_token`.

    A message may quote a special token. So that it cannot forge a turn, a mark is put inside each such quotation. The
    tokenizer looks for special tokens first, finds none there, and then drops the mark.
    """

    def __init__(self, source: str, definition: str, names: dict[str, str]) -> None:
        self._template = _compile(source, names)

        content = json.loads(definition) | {"post_processor": None, "truncation": None, "padding": None}
        specials = [added for added in content["added_tokens"] if added["special"]]
        for added in specials:
            added["normalized"] = False
        self._backend = Tokenizer.from_str(json.dumps(content))
        steps = [normalizers.Replace(_MARK, ""), self._backend.normalizer]
        self._backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self._specials = [added["id"] for added in specials]
        self._quotation = re.compile(f"(?={'|'.join(re.escape(added['content']) for added in specials)})(.)", re.DOTALL)
        tokens, is_answer = self.encode_answers(_PROBE, "a plain conversation")
        self.turn_end = int(tokens[is_answer][-1])

    def encode_prompt(self, conversation: Conversation, where: str) -> list[int]:
        """Return the tokens that lead up to the assistant's next answer."""
        messages, tools = self._marked(conversation)
        return self._backend.encode(self._render(messages, tools, where, prompt=True)).ids

    def encode_answers(self, conversation: Conversation, where: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens, and whether each belongs to an answer. The special token that ends an answer does."""
        messages, tools = self._marked(conversation)
        text = self._render(messages, tools, where)
        encoding = self._backend.encode(text)
        tokens = np.array(encoding.ids)
        stops = np.array(encoding.offsets)[:, 1]  # where each token ends in the text
        specials = np.flatnonzero(np.isin(tokens, self._specials))
        is_answer = np.zeros(len(tokens), bool)
        for number, message in enumerate(messages):
            if message["role"] != "assistant" or number == 0 or message.get("weight") == 0:
                continue
            prompt = self._render(messages[:number], tools, where, prompt=True)
            start = len(commonprefix([text, prompt]))  # noqa: RUF071
            first = np.searchsorted(stops, start, "right")
            last = next(iter(specials[specials >= first]), None)
            if last is None or message["content"].strip()[-_ANSWER_TAIL:] not in text[start : stops[last]]:
                raise UserError(
                    f"The model's chat template does not put the answer of {where} between its prompt and a special "
                    "token, so it is unclear what to learn. Fine-tune another model."
                )
            is_answer[first : last + 1] = True
        return tokens, is_answer

    def _render(self, messages: list[Message], tools: Any, where: str, prompt: bool = False) -> str:
        with as_user_error(f"The model's chat template refuses {where}", "Change the messages to suit it."):
            return self._template.render(messages=messages, tools=tools, add_generation_prompt=prompt)

    def _marked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._marked(name): self._marked(part) for name, part in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked(part) for part in value]
        return self._quotation.sub(rf"\1{_MARK}", value) if isinstance(value, str) else value


def _compile(source: str, names: dict[str, str]) -> "Template":
    """Compile a template in Jinja's sandbox, with the options and functions that transformers gives it."""
    from jinja2 import TemplateError  # slow to import
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals |= names | {"raise_exception": raise_exception, "strftime_now": datetime.now().strftime}
    # Transformers' own `generation` block only marks the answers, so a `with` block renders the same text.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source)
    with as_user_error("The model's chat template is not valid", "Download the model again.", TemplateError):
        return sandbox.from_string(source)
