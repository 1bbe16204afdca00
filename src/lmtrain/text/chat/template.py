"""From a conversation to tokens, by a model's own template, and which of them are the assistant's.

A message may quote a special token. So that it cannot forge a turn, a mark is put inside each such quotation. The
tokenizer looks for special tokens first, finds none there, and then drops the mark.
"""

import json
import re
from datetime import datetime
from os.path import commonprefix
from typing import Any, NoReturn

import numpy as np
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer, normalizers

from lmtrain.errors import UserError, as_user_error
from lmtrain.text.chat.conversations import Conversation, Message

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_MARK = "\ufdd0"  # a noncharacter, which Unicode keeps out of texts for just such a use
_PROBE = Conversation([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}])


class ChatTemplate:
    """A Jinja template with the tokenizer of its model. `names` are its variables, such as `bos_token`."""

    def __init__(self, source: str, definition: str, names: dict[str, str]) -> None:
        # These are the options and functions that transformers gives a template.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        sandbox.globals |= names | {"raise_exception": _raise, "strftime_now": datetime.now().strftime}
        source = re.sub(r"(\{%[-+]?\s*)(end)?generation\b", lambda tag: tag[1] + (f"{tag[2] or ''}with"), source)
        with as_user_error("The model's chat template is not valid", "Download the model again.", TemplateError):
            self._template = sandbox.from_string(source)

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
        tokens, stops = np.array(encoding.ids), np.array(encoding.offsets)[:, 1]
        is_answer, specials = np.zeros(len(tokens), bool), np.flatnonzero(np.isin(tokens, self._specials))
        for number, message in enumerate(messages):
            if message["role"] != "assistant" or not number or message.get("weight") == 0:
                continue
            start = len(commonprefix([text, self._render(messages[:number], tools, where, prompt=True)]))  # noqa: RUF071
            first = np.searchsorted(stops, start, "right")
            last = next(iter(specials[specials >= first]), None)
            if last is None or message["content"].strip()[-8:] not in text[start : stops[last]]:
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


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
