"""From messages as any API or data set writes them to one form, which is the one that chat templates read.

A message has a `role` and a `content` that is a text. The assistant's may also have `tool_calls`, each with its
`arguments` as an object; its `reasoning_content`; and a `weight` of 0 if it is not to be learnt.
"""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lmtrain.errors import UserError, brief
from lmtrain.files.text import check_characters

Message = dict[str, Any]

REASONING = ("reasoning_content", "reasoning", "thinking")
_CONTENT = ("value", "content", "parts", "text", "message")
_LEARN_FLAGS = ("train", "training", "loss", "label")
_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "prompter": "user"}
_ROLES |= dict.fromkeys(("gpt", "bot", "model", "ai", *_CALL_ROLES), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool")


def field_name(name: Any) -> str:
    return str(name).strip().casefold()


def present_fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the fields that have a value, by their plain names. pandas writes NaN for a missing one."""
    return {
        field_name(name): value.tolist() if hasattr(value, "tolist") else value
        for name, value in record.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def parsed(cell: Any) -> Any:
    """A table's cell holds a list or an object as JSON."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(cell)
    return cell


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and not {"role", "from"}.isdisjoint(map(field_name, value))


def is_messages(value: Any) -> bool:
    """Whether the value is a bare list of messages."""
    return isinstance(value, list) and bool(value) and is_message(value[0])


def is_false(value: Any) -> bool:
    """Whether a flag says no, as JSON or a table's cell may spell it."""
    return field_name(value) in ("false", "0", "0.0")


def read_messages(turns: Any, where: str) -> list[Message]:
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, Mapping) for turn in turns):
        raise UserError(f"{where} holds {brief(turns)}, and not a list of messages with a role and a content.")
    # Arrow gives every object in a column the same keys, so a call gets the other tools' arguments as nulls. Where
    # messages differ in their keys that has not happened, and a null was meant.
    is_padded = len({frozenset(turn) for turn in turns}) == 1
    messages: list[Message] = []
    for turn in turns:
        for message in _messages_in(_plain(turn, drops_nulls=is_padded), where):
            if messages and _is_further_call(messages[-1], message):
                _join(messages[-1], message)
            else:
                messages.append(message)
    return messages


def _is_further_call(before: Message, message: Message) -> bool:
    """Whether the message only adds calls to the turn before it. What is learnt never joins what is not."""
    is_alike = before["role"] == "assistant" and (before.get("weight") == 0) == (message.get("weight") == 0)
    return is_alike and "tool_calls" in message and not message["content"]


def _join(turn: Message, calls: Message) -> None:
    turn["tool_calls"] = turn.get("tool_calls", []) + calls["tool_calls"]
    thoughts = [message["reasoning_content"] for message in (turn, calls) if "reasoning_content" in message]
    if thoughts:
        turn["reasoning_content"] = "\n".join(thoughts)


def read_tools(cell: Any, where: str) -> list[dict[str, Any]] | None:
    """Return the tools as OpenAI describes them, each with a `type` and a `function`."""
    tools = parsed(cell) if isinstance(cell, str) else _plain(cell, drops_nulls=True)
    if not tools:
        return None
    if isinstance(tools, Mapping):
        tools = tools.get("tools", [tools])
    described = []
    for tool in map(parsed, tools if isinstance(tools, list) else [tools]):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise UserError(f"{where} has the tool {brief(tool)}. Give a list of objects, each with a name.")
        function = {name: part for name, part in function.items() if name != "type"}
        schema = function.pop("input_schema", function.get("parameters"))
        if schema is not None:
            function["parameters"] = parsed(schema)
        described.append({"type": "function", "function": function})
    check_characters(as_json(described), where)
    return described


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _plain(value: Any, drops_nulls: bool) -> Any:
    """Turn the arrays of a DataFrame into lists."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(part, drops_nulls) for name, part in value.items() if part is not None or not drops_nulls}
    return [_plain(part, drops_nulls) for part in value] if isinstance(value, list | tuple) else value


def _messages_in(turn: Mapping[str, Any], where: str) -> list[Message]:
    """Return the turn's message, after the results of tools that are among its parts."""
    message = present_fields(turn)
    if not is_message(message):
        raise UserError(f"{where} has the message {brief(turn)}, which has no role. Give each a role and a content.")
    written_role = field_name(message.pop("from", message.get("role"))).replace("-", "_")
    if written_role not in _ROLES:
        raise UserError(f"{where} has a message with the role {written_role}. Use system, user, assistant or tool.")
    role = _ROLES[written_role]
    key = next((key for key in _CONTENT if key in message), "content")
    content: Any = message.get(key) if key == "content" else message.pop(key)
    calls = _as_list(parsed(message.pop("tool_calls", None))) + _as_list(parsed(message.pop("function_call", None)))
    reasoning = [str(thought) for name in REASONING if (thought := message.pop(name, None))][:1]
    # Bare strings are items, such as the cities that a tool found. Joined like parts, they would run together.
    is_items = key != "parts" and isinstance(content, list) and all(isinstance(part, str) for part in content)
    results = []

    if written_role in _CALL_ROLES and not calls:
        thought, closing, call = content.rpartition("</think>") if isinstance(content, str) else ("", "", content)
        calls = _as_list(parsed(call))
        content = thought + closing
    elif role == "tool" and isinstance(content, Mapping | list) and (is_items or not _are_texts(content)):
        content = as_json(content)
    elif is_items and len(content) > 1:
        raise UserError(f"{where} has the list {brief(content)} for one message. Join its texts, or choose one.")
    elif isinstance(content, list):
        texts = []
        for part in content:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind == "tool_use":
                calls.append(part)
            elif kind == "tool_result":
                result = {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content", "")}
                results += _messages_in(result, where)
            elif kind in REASONING:
                reasoning.append(str(part.get(kind) or _text_of(part) or ""))
            elif _are_texts([part]):
                texts.append(_text_of(part))
            else:
                raise UserError(f"{where} has a message whose content is {brief(part)}. Only text can be learnt.")
        content = "".join(map(str, texts))
        if results and not content:
            return results
    if content is None and role == "assistant":
        content = ""
    if not isinstance(content, str | int | float):
        raise UserError(f"{where} has a message whose content is {brief(content)}. Give each one a text.")

    message |= {"role": role, "content": check_characters(str(content), where)}
    if any(reasoning):
        message["reasoning_content"] = check_characters("\n".join(reasoning), where)
    if calls:
        message["tool_calls"] = [_read_call(call, where) for call in calls]
    if role != "assistant" and (calls or any(reasoning)):
        raise UserError(f"{where} has tool_calls or reasoning in a message of the {role}. Give them to the assistant.")
    flags = [message.pop(name) for name in _LEARN_FLAGS if name in message]
    if any(map(is_false, [*flags, message.get("weight")])):
        message["weight"] = 0
    return [*results, message]


def _as_list(value: Any) -> list[Any]:
    if not value:
        return []
    return list(value) if isinstance(value, list) else [value]


def _are_texts(parts: Any) -> bool:
    return isinstance(parts, list) and bool(parts) and all(_text_of(part) is not None for part in parts)


def _text_of(part: Any) -> Any:
    """Return the text of a part of a content, or None if it is something else, such as an image."""
    if not isinstance(part, Mapping):
        return part if isinstance(part, str) else None
    fields = present_fields(part)
    if "type" not in fields:
        return fields.get("text") if len(fields) == 1 else None
    if not str(fields["type"]).endswith("text"):
        return None
    return next((fields[key] for key in _CONTENT if isinstance(fields.get(key), str | int | float)), None)


def _read_call(call: Any, where: str) -> dict[str, Any]:
    call = parsed(call)
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
        raise UserError(f"{where} has the tool call {brief(call)}. Give it as JSON, with a name and its arguments.")
    given: Any = next((function[key] for key in ("arguments", "parameters", "input", "args") if function.get(key)), {})
    arguments = parsed(parsed(given))  # OpenAI writes them as a text, which some converters then encode again
    if not isinstance(arguments, Mapping):
        raise UserError(
            f"{where} calls {function['name']} with the arguments {brief(given)}, which are no JSON object."
        )
    read = {"name": function["name"], "arguments": json.loads(check_characters(as_json(arguments), where))}
    identity = {"id": str(call["id"])} if call.get("id") else {}
    return identity | {"type": "function", "function": read}
