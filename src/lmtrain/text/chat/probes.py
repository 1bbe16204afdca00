"""What a conversation can ask of a template, and for each such feature a small conversation that tries it.

A probe's texts are words that no template has, so a search for them shows what was left out.
"""

import re
from itertools import pairwise
from typing import Any

from lmtrain.text.chat.conversations import Conversation
from lmtrain.text.chat.messages import Message, as_json

REMEDY = "In training, data.chat_template= names another."

SYSTEM, QUESTION, ANSWER, THOUGHT, RESULT = "Qsystem", "Qquestion", "Qanswer", "Qthought", "Qresult"
NAME, KEY, VALUE, LANDMARK = "Qname", "Qkey", "Qvalue", "Qlandmark"


def tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {KEY: {"type": "string", "description": "a"}}, "required": [KEY]}
    return {"type": "function", "function": {"name": name, "description": "Qpurpose", "parameters": parameters}}


def call(*values: str, content: str = "") -> Message:
    calls = [{"type": "function", "function": {"name": NAME, "arguments": {KEY: value}}} for value in values]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


QUESTION_MESSAGE, RESULT_MESSAGE = said("user", QUESTION), said("tool", RESULT)
_ANSWER, _LAST = said("assistant", ANSWER), said("assistant", "Qlast")
_THINKING = {"reasoning_content": THOUGHT}

PLAIN, TOOLS, CALLS = "answers that end in a special token", "tools", "tool calls"
SYSTEM_MESSAGES, _LATER_SYSTEM, _EARLIER = "system messages", "system messages after the first", "earlier turns"
_SEVERAL_CALLS, _TEXT_IN_CALLS, _RESULTS = "several tool calls at once", "text beside a tool call", "results of tools"
REASONING, _REASONING_IN_CALLS = "reasoning", "reasoning before a tool call"
PROBES = {
    PLAIN: Conversation([QUESTION_MESSAGE, _ANSWER]),
    _EARLIER: Conversation([QUESTION_MESSAGE, _ANSWER, said("user", "Qagain"), _LAST]),
    SYSTEM_MESSAGES: Conversation([said("system", SYSTEM), QUESTION_MESSAGE, _ANSWER]),
    _LATER_SYSTEM: Conversation([QUESTION_MESSAGE, _ANSWER, said("system", SYSTEM), said("user", "Qagain"), _LAST]),
    TOOLS: Conversation([QUESTION_MESSAGE, _ANSWER], [tool(NAME)]),
    CALLS: Conversation([QUESTION_MESSAGE, call(VALUE)]),
    _SEVERAL_CALLS: Conversation([QUESTION_MESSAGE, call(VALUE, "Qother")]),
    _TEXT_IN_CALLS: Conversation([QUESTION_MESSAGE, call(VALUE, content=ANSWER)]),
    _RESULTS: Conversation([QUESTION_MESSAGE, call(VALUE), RESULT_MESSAGE, _ANSWER]),
    REASONING: Conversation([QUESTION_MESSAGE, _ANSWER | _THINKING]),
    _REASONING_IN_CALLS: Conversation([QUESTION_MESSAGE, call(VALUE) | _THINKING]),
}
IN_PROMPTS = (SYSTEM_MESSAGES, _LATER_SYSTEM, TOOLS, _RESULTS)


def features_of(conversation: Conversation) -> set[str]:
    messages = conversation.messages
    features = {PLAIN, TOOLS} if conversation.tools else {PLAIN}
    for before, message in pairwise([{"role": None}, *messages]):
        calls = len(message.get("tool_calls", []))
        is_system = message["role"] in ("system", "developer")
        has_reasoning = "reasoning_content" in message or message["content"].lstrip().startswith("<think>")
        found = {
            _EARLIER: before["role"] == "assistant" and message["role"] == "user",
            SYSTEM_MESSAGES: is_system,
            _LATER_SYSTEM: is_system and before["role"] is not None,
            CALLS: calls > 0,
            _SEVERAL_CALLS: calls > 1,
            _TEXT_IN_CALLS: calls > 0 and bool(message["content"].rpartition("</think>")[2].strip()),
            _RESULTS: message["role"] == "tool",
            REASONING: has_reasoning and message["role"] == "assistant",
            _REASONING_IN_CALLS: has_reasoning and calls > 0,
        }
        features |= {feature for feature, is_there in found.items() if is_there}
    return features


def words_of(value: Any) -> list[str]:
    return re.findall(r"Q[a-z]+", as_json(value))


def are_shown(probe: Conversation, prompt: str, answer: str) -> bool:
    """A template that was given an object where it expects a text writes it as Python does, which does not count."""
    if f"{{'{KEY}'" in answer or "{'type'" in prompt + answer:
        return False
    *earlier, last = probe.messages
    return is_prompt_whole(Conversation(earlier, probe.tools), prompt) and all(
        word in answer for word in words_of(last)
    )


def is_prompt_whole(asked: Conversation, prompt: str) -> bool:
    return all(word in prompt for word in words_of(asked))
