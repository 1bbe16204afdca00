"""From a record in any usual form to a conversation."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from lmtrain.errors import UserError
from lmtrain.text.chat.messages import (
    REASONING,
    Message,
    as_json,
    field_name,
    is_false,
    is_message,
    is_messages,
    parsed,
    present_fields,
    read_messages,
    read_tools,
)

_LISTS = ("messages", "conversations", "conversation")
_HISTORIES = ("history", "chat_history")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
_TASKS = ("prompt", "instruction")
_QUESTIONS = (*_TASKS, "question", "query", "problem", "user", "human", "input")
_DETAILS = ("context",)
_COMPLETIONS = ("chosen", "preferred_output", "completion", "output", "response")
_ANSWERS = (*_COMPLETIONS, "solution", "answer", "assistant")
_VERDICTS = ("label", "kto_tag")
_MISSING = ("", "NaN", "nan", "#N/A")  # as pandas and spreadsheets save a cell without a value
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ")  # in a transcript of preferences
_PRINTED = re.compile(r"\[?\{(?=.*'(?:role|from)': '(?:user|human|assistant|gpt)')'", re.DOTALL)  # messages, by Python
_FORMS = "Give messages, conversations, prompt and completion, question and answer, or instruction, input and output."


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Any = None


def is_chat(record: Iterable[Any]) -> bool:
    """Whether a record, or one with fields of these names, is in one of the forms of a conversation."""
    names = set(map(field_name, record))
    if not names.isdisjoint(_LISTS) or {"chosen", "rejected"} <= names:
        return True
    if isinstance(record, Mapping) and _list_name(present_fields(record)):
        return True
    return not (names.isdisjoint(_QUESTIONS) or names.isdisjoint(_ANSWERS))


def wins_over_text(record: Mapping[Any, Any]) -> bool:
    """Whether a `text` beside this conversation only spells it out. Beside a question, it may be a passage instead."""
    fields = present_fields(record)
    if is_messages(parsed(fields.get(_list_name(fields)))):
        return True
    return not (fields.keys().isdisjoint(_TASKS) or fields.keys().isdisjoint(_COMPLETIONS))


def is_marked_bad(record: Any) -> bool:
    """Whether the record is an example of how not to answer, as files for KTO have them."""
    fields = present_fields(record) if isinstance(record, Mapping) else {}
    return any(is_false(fields.get(name)) for name in _VERDICTS)


def read_conversation(record: Any, where: str) -> Conversation:
    """Read a record, or a bare list of messages. `where` names it in a refusal."""
    return read_record(record, where)[0]


def read_record(record: Any, where: str) -> tuple[Conversation, list[str]]:
    """Return the conversation, and the names of the fields that are no part of it."""
    record = record if isinstance(record, Mapping) else {"messages": record}
    if not is_chat(record):
        raise UserError(f"{where} is no conversation: it has {', '.join(map(str, record)) or 'nothing'}. {_FORMS}")
    fields = _filled_fields(record)
    request = parsed(fields.get("input"))
    if "preferred_output" in fields and isinstance(request, Mapping):  # OpenAI's file of preferences
        del fields["input"]
        fields |= _filled_fields(request)
    for name in (*_LISTS, *_HISTORIES, *_QUESTIONS, *_ANSWERS):
        if isinstance(fields.get(name), str) and _PRINTED.match(fields[name]):
            raise UserError(
                f"{where} has messages in {name} as Python prints them, which is no JSON. Save the table with to_json "
                "or to_parquet."
            )

    history = _history(_take(fields, _HISTORIES), where)
    listed = _list_name(fields)
    messages = read_messages(parsed(fields.pop(listed)) if listed else _question(fields), where)
    is_answered = bool(messages) and messages[-1]["role"] == "assistant"
    if "chosen" in fields or not (listed and is_answered):
        answer = read_messages(_as_turns("assistant", _take(fields, _ANSWERS)), where)
        if answer and answer[0]["role"] in ("system", "user"):  # it repeats the whole conversation
            messages = []
        elif answer and listed and is_answered:  # the chosen answer takes the place of the last
            messages.pop()
        messages += answer
    if messages and messages[-1]["role"] == "assistant" and "reasoning_content" not in messages[-1]:
        reasoning = _take(fields, REASONING)
        if reasoning:
            messages[-1:] = read_messages([{**messages[-1], "reasoning_content": reasoning}], where)

    opening = messages[:1] if messages and messages[0]["role"] == "system" else []
    messages = opening + history + messages[len(opening) :]
    system = _take(fields, _SYSTEMS)
    if system is not None:
        turn = system if isinstance(system, Mapping) else {"content": system}  # Gemini's is a message
        messages = _with_system(messages, read_messages([{**turn, "role": "system"}], where)[0])
    tools = read_tools(_take(fields, ("tools", "functions")), where)
    if listed and fields.get("text") == as_plain_text(Conversation(messages, tools)):  # as `inspect` writes it
        del fields["text"]
    unused = [name for name, value in fields.items() if name and not _is_verdict(name, value)]
    return Conversation(messages, tools), unused


def as_plain_text(conversation: Conversation) -> str:
    lines = [f"tools: {as_json(conversation.tools)}"] if conversation.tools else []
    return "\n".join(lines + [f"{message['role']}: {text_of(message)}" for message in conversation.messages])


def text_of(message: Message) -> str:
    calls = [as_json(call["function"]) for call in message.get("tool_calls", [])]
    return "\n".join(filter(None, [message.get("reasoning_content"), message["content"], *calls]))


def _filled_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in present_fields(record).items() if not _is_blank(name, value)}


def _is_blank(name: str, value: Any) -> bool:
    """A table's `[]` is a list without messages or tools, but it is a good answer when there is nothing to extract."""
    return value in (*_MISSING, []) or (value == "[]" and name not in (*_QUESTIONS, *_ANSWERS))


def _take(fields: dict[str, Any], names: Iterable[str]) -> Any:
    """Remove the first of these fields that there is, and return its value."""
    return next((fields.pop(name) for name in names if name in fields), None)


def _is_verdict(name: str, value: Any) -> bool:
    return name in _VERDICTS and (is_false(value) or field_name(value) in ("true", "1", "1.0"))


def _list_name(fields: dict[str, Any]) -> str:
    """Name the field that holds the messages, if any does. Under an unusual name they must have a user's message."""
    usual = [name for name in _LISTS if name in fields]
    taken = (*_HISTORIES, *_QUESTIONS, *_ANSWERS, "rejected")
    others = [
        name
        for name, value in fields.items()
        if name not in taken and is_messages(value) and not {"user", "human"}.isdisjoint(map(_speaker, value))
    ]
    return next(iter(usual + others), "")


def _speaker(turn: Any) -> str:
    fields = present_fields(turn) if isinstance(turn, Mapping) else {}
    return field_name(fields.get("from", fields.get("role")))


def _question(fields: dict[str, Any]) -> list[Any]:
    """Take the turns that lead up to the answer. The parts of a question follow each other after a blank line."""
    names = [name for name in (*_QUESTIONS, *_DETAILS) if name in fields]
    if "user" in names and not {"user", *_DETAILS}.issuperset(names):  # beside a question, it says who asked
        names.remove("user")
    if {"prompt", "instruction"} <= {*names} and str(fields["instruction"]) in str(fields["prompt"]):
        names.remove("prompt")  # It is the record in a template, often with the answer.
    if not names:
        return []
    turns = _as_turns("user", fields[names[0]])
    if len(names) == 1 or turns != [{"role": "user", "content": fields[names[0]]}]:
        del fields[names[0]]
        return turns
    parts = [fields.pop(name) for name in names]
    texts = [part if isinstance(part, str) else as_json(part) for part in parts]
    return [{"role": "user", "content": "\n\n".join(dict.fromkeys(texts))}]


def _as_turns(role: str, value: Any) -> list[Any]:
    if value is None:
        return []
    turns = parsed(value)  # an answer that is JSON stays a text, unless it holds messages
    if is_messages(turns) and all(_is_turn(turn, value) for turn in turns):
        return turns
    if _is_turn(turns, value):
        return [turns]
    if isinstance(value, str) and value.startswith("\n\nHuman: "):
        _, *pieces = _SPEAKER.split(value.removesuffix("\n\nAssistant:"))
        return [{"role": name, "content": text} for name, text in zip(pieces[::2], pieces[1::2], strict=True)]
    return [{"role": role, "content": value}]


def _is_turn(turn: Any, cell: Any) -> bool:
    """An answer in JSON may well have a `role` or a `from` of its own, such as a job or an airport."""
    if not isinstance(cell, str):
        return is_message(turn)
    has_speaker = _speaker(turn) in ("system", "user", "human", "assistant", "gpt", "tool")
    return has_speaker and not {"content", "value", "tool_calls"}.isdisjoint(turn)


def _history(cell: Any, where: str) -> list[Message]:
    """Read earlier turns, which are messages or pairs of a question and its answer."""
    turns = parsed(cell) or []
    if isinstance(turns, list) and all(
        hasattr(pair, "__len__") and not isinstance(pair, str | Mapping) for pair in turns
    ):
        if any(len(pair) != 2 for pair in turns):
            raise UserError(f"{where} has a history that is not made of pairs. Give each a question and its answer.")
        roles = ("user", "assistant")
        turns = [{"role": role, "content": text} for pair in turns for role, text in zip(roles, pair, strict=True)]
    return read_messages(turns, f"The history of {where}")


def _with_system(messages: list[Message], system: Message) -> list[Message]:
    if not messages or messages[0]["role"] != "system":
        return [system, *messages]
    if system["content"].strip() not in messages[0]["content"]:
        messages[0]["content"] = f"{system['content']}\n\n{messages[0]['content']}"
    return messages
