"""A model's Jinja template: the text of a prompt, and the text that its answer adds.

Templates differ in how they want a message spelt, and in what they silently leave out. Nothing here knows a template by
name. It renders small probes, and sees what comes out.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import pairwise, product, takewhile
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from tokenizers import Tokenizer, normalizers

from lmtrain.errors import UserError, as_user_error
from lmtrain.text.chat import probes
from lmtrain.text.chat.conversations import Conversation
from lmtrain.text.chat.messages import REASONING, Message, as_json

if TYPE_CHECKING:
    from jinja2 import Template

# Noncharacters, which Unicode keeps out of texts for just such uses.
_MARK = "\ufdd0"  # hides a special token from the tokenizer
_HIDDEN_END_OF_THOUGHT = "<\ufdd1/think>"  # and this from a template, which would cut off all before it
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_ANSWER_TAIL = 20  # characters, which show that an answer stands where we take it to be
_PIECE = 1 << 16  # characters to tokenize at once, as each takes some 150 bytes meanwhile


class _Spelling(NamedTuple):
    """How a template wants its messages."""

    content_in_parts: bool = False
    no_content_in_calls: bool = False
    arguments_as_text: bool = False
    numbered_calls: bool = False  # with ids of nine letters and digits


def pieces_of(text: str) -> Iterator[str]:
    """Cut a very long text before words, where that changes no token."""
    start = 0
    while len(text) - start > _PIECE:
        word = re.match(r"(?s:.*)\S(?= \S)", text[start : start + _PIECE])
        stop = start + (word.end() if word else _PIECE)
        yield text[start:stop]
        start = stop
    yield text[start:]


class ChatTemplate:
    """A Jinja template with the tokenizer of its model. `names` are its variables, such as `bos_token`.

    A message may quote a special token. So that it cannot forge a turn, a mark is put inside each such quotation. The
    tokenizer looks for special tokens first, finds none there, and then drops the mark.
    """

    def __init__(self, source: str, definition: str, names: dict[str, str], model_ends: list[int]) -> None:
        self.source = source
        self._template = compile_template(source, names)
        self._shown: dict[str, bool] = {}
        self._read: dict[str, bool] = {}

        content = json.loads(definition) | {"post_processor": None, "truncation": None, "padding": None}
        specials = [added for added in content["added_tokens"] if added["special"] or added["id"] in model_ends]
        for added in specials:
            added |= {"special": True, "normalized": False}
        self._backend = Tokenizer.from_str(json.dumps(content))
        steps = [normalizers.Replace(_MARK, ""), self._backend.normalizer]
        self._backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self._special_ids: dict[str, int] = {added["content"]: added["id"] for added in specials}
        self._model_ends = {name for name, token in self._special_ids.items() if token in model_ends}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._quotation = re.compile(f"(?={self._special.pattern})(.)", re.DOTALL)

    def prompt(self, conversation: Conversation, where: str) -> str:
        """Return the text that leads up to the assistant's next answer."""
        return self._render(conversation, self._spelling, where, is_prompt=True)

    def exchange(self, conversation: Conversation, where: str) -> tuple[str, str]:
        """Return the prompt of the last message, and what the model is to write then, with the token that ends it."""
        prompt, answer = self._exchange(conversation, self._spelling, where)
        last = conversation.messages[-1]
        turn_end, call_end = self._ends
        end = call_end if "tool_calls" in last else turn_end
        words = re.findall(r"\w+", _thought_and_content(last)[1][-_ANSWER_TAIL:])
        if end is None or not all(word in answer.replace(_MARK, "") for word in words):
            raise UserError(
                f"The chat template does not put the answer of {where} between its prompt and a special token, so it "
                f"is unclear what to learn. {probes.REMEDY}"
            )
        if end in answer:
            return prompt, answer[: answer.rindex(end) + len(end)]
        return prompt, answer + end  # GLM's answers end with the token that opens the next turn.

    @property
    def ends(self) -> list[int]:
        """The tokens that end an answer, and a call of a tool."""
        return [self._special_ids[end] for end in dict.fromkeys(self._ends) if end]

    @cached_property
    def markers(self) -> dict[int, bytes]:
        """The special tokens that set calls or reasoning apart within an answer, each with its spelling."""
        names = set()
        for feature in (probes.CALLS, probes.REASONING):
            with suppress(UserError):
                names.update(self._special.findall(self.exchange(probes.PROBES[feature], "a probe")[1]))
        return {self._special_ids[name]: name.encode() for name in names.difference(self._ends)}

    def shows(self, feature: str) -> bool:
        """Whether all the words of this feature's probe come out, with those of its answer before the model stops."""
        if feature not in self._shown:
            probe = probes.PROBES[feature]
            try:
                prompt, answer = self.exchange(probe, "a probe")
                stops_once = sum(answer.count(end) for end in set(self._ends) if end) == 1
                self._shown[feature] = stops_once and probes.are_shown(probe, prompt, answer)
            except UserError:
                self._shown[feature] = False
        return self._shown[feature]

    def drops_from_prompts(self, features: Collection[str]) -> list[str]:
        """Name the features that the model would never see. A chat needs no more than that of its template."""
        dropped = []
        for feature in probes.IN_PROMPTS:
            messages, tools = probes.PROBES[feature]
            asked = Conversation(messages[:-1], tools)
            with suppress(UserError):  # A template that refuses the feature says so itself.
                if feature in features and not probes.is_prompt_whole(asked, self.prompt(asked, "a probe")):
                    dropped.append(feature)
        return dropped

    def reads(self, name: str) -> bool:
        """Whether a message's field of this name comes out."""
        if name not in self._read:
            probe = Conversation(
                [message | {name: probes.LANDMARK} for message in probes.PROBES[probes.PLAIN].messages]
            )
            try:
                self._read[name] = probes.LANDMARK in "".join(self.exchange(probe, "a probe"))
            except UserError:  # It wants another kind of value there.
                self._read[name] = True
        return self._read[name]

    def encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens, and where each ends in the text."""
        tokens, stops = [], []
        start = 0
        for piece in pieces_of(text):
            encoding = self._backend.encode(piece)
            tokens.append(np.array(encoding.ids, np.int64))
            stops.append(start + np.array([stop for _, stop in encoding.offsets], np.int64))
            start += len(piece)
        return np.concatenate(tokens), np.concatenate(stops)

    def count(self, text: str) -> int:
        return sum(len(self._backend.encode_batch_fast([piece])[0]) for piece in pieces_of(text))

    def decode(self, tokens: np.ndarray) -> str:
        return self._backend.decode(tokens.tolist(), skip_special_tokens=False)

    @cached_property
    def _spelling(self) -> _Spelling:
        """The plainest one in which a call comes out as it should, or failing that a plain answer."""
        spellings = [_Spelling(*flags) for flags in product((False, True), repeat=len(_Spelling._fields))]
        for feature, spelling in product((probes.CALLS, probes.PLAIN), spellings):
            probe = probes.PROBES[feature]
            with suppress(UserError):
                prompt = self._render(Conversation(probe.messages[:-1], probe.tools), spelling, "a probe", True)
                whole = self._render(probe, spelling, "a probe")
                if probes.are_shown(probe, prompt, whole[len(commonprefix([prompt, whole])) :]):  # noqa: RUF071
                    return spelling
        return _Spelling()

    @cached_property
    def _takes_reasoning(self) -> bool:
        """Whether the template reads reasoning from a field of its own. Otherwise it goes before the content."""
        message = {"role": "assistant", "content": probes.ANSWER} | dict.fromkeys(REASONING, probes.THOUGHT)
        with suppress(UserError):
            return probes.THOUGHT in self._run([probes.QUESTION_MESSAGE, message], None, "a probe", False)
        return False

    @cached_property
    def _ends(self) -> tuple[str | None, str | None]:
        """The special tokens that end an answer and a call. Some templates have none but the next turn's first."""
        turn_end = call_end = None
        with suppress(UserError):
            plain, call = probes.PROBES[probes.PLAIN], probes.PROBES[probes.CALLS]
            after_answer = self._specials_after(plain)
            # Of several in a row, the one at which the model stops. One further on may end the whole text instead.
            in_a_row = takewhile(lambda pair: pair[0].end() == pair[1].start(), pairwise(after_answer))
            closing = [found[0] for found in (*after_answer[:1], *(second for _, second in in_a_row))]
            closing.sort(key=lambda name: name not in self._model_ends)
            turn_end = closing[0] if closing else self._next_turn_start(plain)

            after_call = [found[0] for found in self._specials_after(call)]
            if turn_end in after_call:
                call_end = turn_end
            elif closing and after_call:
                call_end = after_call[-1]
            else:
                call_end = self._next_turn_start(call)
        return turn_end, call_end

    def _specials_after(self, probe: Conversation) -> list[re.Match[str]]:
        _, answer = self._exchange(probe, self._spelling, "a probe")
        _, last_word, rest = answer.rpartition(probes.words_of(probe.messages[-1])[-1])
        return list(self._special.finditer(rest)) if last_word else []

    def _next_turn_start(self, probe: Conversation) -> str | None:
        reply = probes.RESULT_MESSAGE if "tool_calls" in probe.messages[-1] else probes.QUESTION_MESSAGE
        before = self._render(probe, self._spelling, "a probe")
        longer = self._render(Conversation([*probe.messages, reply], probe.tools), self._spelling, "a probe")
        word = probes.words_of(probe.messages[-1])[-1]
        if word not in before:
            return None
        start = self._special.match(longer.rpartition(word)[2].removeprefix(before.rpartition(word)[2]).lstrip())
        return start[0] if start else None

    def _exchange(self, conversation: Conversation, spelling: _Spelling, where: str) -> tuple[str, str]:
        """Return the prompt, and all that the last message adds to it."""
        *earlier, last = conversation.messages
        prompt = self._render(Conversation(earlier, conversation.tools), spelling, where, is_prompt=True)
        whole = self._render(conversation, spelling, where)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]

        # The template writes a prompt otherwise than the start of a whole chat. The model will get the prompt, so
        # that stands. The two are compared again from the end of the message before, which a landmark shows.
        earlier[-1] = earlier[-1] | {"content": probes.LANDMARK}
        opening, answer = (
            self._render(Conversation(messages, conversation.tools), spelling, where, is_prompt).partition(
                probes.LANDMARK
            )[2]
            for messages, is_prompt in ((earlier, True), ([*earlier, last], False))
        )
        if not answer:
            raise UserError(f"The chat template leaves out the message before an answer of {where}. {probes.REMEDY}")
        shared = len(re.sub(r"<[^<>]*\Z", "", commonprefix([opening, answer])))  # noqa: RUF071 (not half a tag)
        forced, answer = opening[shared:], answer[shared:]
        if _thought_and_content(last)[0]:  # The prompt rules out the reasoning that this answer has.
            return prompt.removesuffix(forced), answer
        if opening.rstrip().endswith("<think>") and "</think>" not in answer:  # It opens reasoning, and there is none.
            return prompt, f"\n</think>\n\n{answer}"
        return prompt, answer

    def _render(self, conversation: Conversation, spelling: _Spelling, where: str, is_prompt: bool = False) -> str:
        messages = []
        waiting: list[dict[str, Any]] = []  # the calls that have no result yet
        for number, message in enumerate(conversation.messages):
            is_answer = number == len(conversation.messages) - 1 and not is_prompt
            spelt = self._spelt(message, is_answer)
            if "tool_calls" in spelt:
                waiting = _spell_calls(spelt, number, spelling)
            elif spelt["role"] == "tool" and waiting:
                _link_result(spelt, waiting)
            if spelling.content_in_parts and spelt["content"] is not None:
                spelt["content"] = [{"type": "text", "text": spelt["content"]}]
            messages.append(spelt)
        text = self._run(messages, self._marked(conversation.tools), where, is_prompt)
        return text.replace(_HIDDEN_END_OF_THOUGHT, "</think>")

    def _spelt(self, message: Message, is_answer: bool) -> Message:
        """Return a marked copy of the message, with its role and its reasoning as the template knows them."""
        if message["role"] == "developer" and "developer" not in self.source:
            message = message | {"role": "system"}
        if message["role"] != "assistant":
            return self._marked(message)
        thought, content = _thought_and_content(message)
        spelt = self._marked({name: part for name, part in message.items() if name != "reasoning_content"})
        if self._takes_reasoning:
            spelt["content"] = self._marked(content)
            if thought:
                spelt |= dict.fromkeys(REASONING, self._marked(thought))
        elif "reasoning_content" in message:
            spelt["content"] = f"<think>\n{self._marked(thought)}\n</think>\n\n{self._marked(content)}"
        if is_answer:
            spelt["content"] = spelt["content"].replace("</think>", _HIDDEN_END_OF_THOUGHT)
        return spelt

    def _run(self, messages: list[Message], tools: Any, where: str, is_prompt: bool) -> str:
        remedy = f"Change the messages to suit it. {probes.REMEDY}"
        with as_user_error(f"The model's chat template refuses {where}", remedy):
            return self._template.render(messages=messages, tools=tools, add_generation_prompt=is_prompt)

    def _marked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._marked(name): self._marked(part) for name, part in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked(part) for part in value]
        return self._quotation.sub(rf"\1{_MARK}", value) if isinstance(value, str) else value


def _thought_and_content(message: Message) -> tuple[str, str]:
    """Reasoning has a field of its own, or stands between tags at the start of the content."""
    tagged = _THOUGHT.match(message["content"])
    if "reasoning_content" in message or not tagged:
        return message.get("reasoning_content", "").strip(), message["content"]
    return tagged[1].strip(), message["content"][tagged.end() :]


def _spell_calls(message: Message, number: int, spelling: _Spelling) -> list[dict[str, Any]]:
    """Respell a message's calls in place. Return each one's name, its id, and the id that it came with."""
    waiting = []
    for place, call in enumerate(message["tool_calls"]):
        given_id = call.get("id")
        if spelling.numbered_calls:
            call["id"] = f"c{number:05}{place:03}"
        if spelling.arguments_as_text:
            call["function"]["arguments"] = as_json(call["function"]["arguments"])
        waiting.append({"name": call["function"]["name"], "id": call.get("id"), "given_id": given_id})
    if spelling.no_content_in_calls and not message["content"]:
        message["content"] = None
    return waiting


def _link_result(message: Message, waiting: list[dict[str, Any]]) -> None:
    """Give a tool's result the name and the id of its call, which is the oldest one unless it names another."""
    call = next((call for call in waiting if call["given_id"] == message.get("tool_call_id")), waiting[0])
    waiting.remove(call)
    message.setdefault("name", call["name"])
    if call["id"]:
        message["tool_call_id"] = call["id"]


def compile_template(source: str, names: dict[str, str]) -> "Template":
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
    with as_user_error("The chat template is not valid", "Mend it, or download the model again.", TemplateError):
        return sandbox.from_string(source)
