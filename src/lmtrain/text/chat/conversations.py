"""From a record in any usual form to a conversation."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from lmtrain.errors import UserError, brief
from lmtrain.files.text import check_characters

Message = dict[str, Any]  # a `role` and a `content`, and whatever else a template may read, such as `tool_calls`

_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction")
_DETAILS = ("input", "context")
_ANSWERS = ("completion", "output", "response")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_FORMS = "Give messages, conversations, prompt and completion, or instruction, input and output."


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Any = None


def is_chat(names: Iterable[str]) -> bool:
    """Whether a record with these fields is in one of the forms of a conversation."""
    fields = set(map(_field, names))
    return not fields.isdisjoint(_LISTS) or not (fields.isdisjoint(_QUESTIONS) or fields.isdisjoint(_ANSWERS))


def is_messages(value: Any) -> bool:
    """Whether the value is a bare list of messages."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and not {"role", "from"}.isdisjoint(map(_field, first))


def read_conversation(record: Any, where: str) -> Conversation:
    """Read a record, or a bare list of messages. `where` names it in a refusal."""
    record = record if isinstance(record, Mapping) else {"messages": record}
    fields = {_field(name): value for name, value in record.items() if value is not None}
    if not is_chat(record):
        raise UserError(f"{where} is no conversation: it has {', '.join(map(str, record)) or 'nothing'}. {_FORMS}")

    def first(names: tuple[str, ...]) -> Any:
        return next((fields[name] for name in names if name in fields), "")

    turns = first(_LISTS)
    if turns:
        turns = _parsed(turns)
    else:
        question, details = first(_QUESTIONS), first(_DETAILS)
        if details != "" and not isinstance(question, list):
            question = f"{question}\n\n{details}"
        turns = _as_turns("user", question) + _as_turns("assistant", first(_ANSWERS))
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, Mapping) for turn in turns):
        raise UserError(f"{where} holds {brief(turns)}, and not a list of messages with a role and a content.")
    messages = [_message(turn, where) for turn in turns]
    if fields.get("system") and not any(message["role"] == "system" for message in messages):
        messages.insert(0, _message({"role": "system", "content": fields["system"]}, where))
    return Conversation(messages, _parsed(fields.get("tools")) or None)


def as_plain_text(conversation: Conversation) -> str:
    return "\n".join(f"{message['role']}: {message['content']}" for message in conversation.messages)


def _field(name: Any) -> str:
    return str(name).strip().casefold()


def _parsed(cell: Any) -> Any:
    """A table's cell holds a list as JSON."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(cell)
    return cell


def _as_turns(role: str, value: Any) -> list[Any]:
    turns = _parsed(value)  # an answer that is JSON stays a text, unless it holds messages
    if isinstance(turns, list) and turns and all(isinstance(turn, Mapping) and "role" in turn for turn in turns):
        return turns
    return [] if value == "" else [{"role": role, "content": value}]


def _message(turn: Mapping[str, Any], where: str) -> Message:
    message = {_field(name): value for name, value in turn.items() if value is not None}
    role = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content"))
    if _field(role) not in _ROLES:
        raise UserError(f"{where} has a message with the role {role}. Use system, user, assistant or tool.")
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str | int | float) and not (content is None and "tool_calls" in message):
        raise UserError(f"{where} has a message whose content is {brief(content)}. Give each one a text.")
    content = check_characters("" if content is None else str(content), where)
    return message | {"role": _ROLES[_field(role)], "content": content}
