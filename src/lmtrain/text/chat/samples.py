"""From a conversation to samples that fit the context, and in which each of its answers is learnt once.

Each answer follows the very prompt that the model would get for it in a chat. Answers share a sample for as long as
one prompt continues the text before it. That ends when the context is full, or when the template writes earlier turns
anew, as Qwen3's does to leave out their reasoning. Only the messages of one sample are ever rendered together, so the
work grows in step with a conversation's length.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lmtrain.text.chat.conversations import Conversation
from lmtrain.text.chat.messages import Message
from lmtrain.text.chat.template import ChatTemplate


class Sample(NamedTuple):
    tokens: np.ndarray
    is_answer: np.ndarray


@dataclass
class _Draft:
    """The text of a sample so far."""

    text: str = ""
    tokens: int = 0
    answers: list[tuple[int, int]] = field(default_factory=list)  # where each starts and stops in the text

    def add(self, prompt: str, answer: str, tokens: int) -> None:
        self.text = prompt + answer
        self.tokens += tokens
        self.answers.append((len(prompt), len(self.text)))


def samples_of(
    conversation: Conversation, template: ChatTemplate, context: int, where: str, notes: Counter[str]
) -> list[Sample]:
    """Return the samples, each of up to `context` tokens and one more target. `notes` counts what is left out."""
    samples: list[Sample] = []
    for draft, is_whole in _drafts(conversation, template, context, where, notes):
        tokens, stops = template.encode(draft.text)
        is_answer = np.zeros(len(tokens), bool)
        for start, stop in draft.answers:
            is_answer[np.searchsorted(stops, start, "right") : np.searchsorted(stops, stop, "right")] = True
        samples += _windows(Sample(tokens, is_answer), context)
        if not is_whole:
            notes[f"samples that continue a chat beyond data.context={context}"] += 1
        if len(tokens) > context + 1:
            notes[f"answers that go on in further samples, being too long for data.context={context}"] += 1
    return samples


def _drafts(
    conversation: Conversation, template: ChatTemplate, context: int, where: str, notes: Counter[str]
) -> Iterator[tuple[_Draft, bool]]:
    """Yield the text of each sample, and whether it has the conversation from its start."""
    history = _History(conversation)
    start = history.opening
    draft = _Draft()
    for number in _answers_to_learn(conversation.messages, notes):
        prompt, answer = template.exchange(history.between(start, number + 1), where)
        if draft.answers and prompt.startswith(draft.text):
            tokens = template.count(prompt[len(draft.text) :] + answer)
            if draft.tokens + tokens <= context + 1:
                draft.add(prompt, answer, tokens)
                continue
        if draft.answers:
            yield draft, start == history.opening
            draft = _Draft()

        tokens = template.count(prompt + answer)
        if tokens > context + 1:
            # Earlier turns get up to half of the context, so that the sample has room for later answers too.
            room = min(context // 2, context + 1 - template.count(answer))
            start = history.first_start_within(room, start, number, template, where)
            prompt, answer = template.exchange(history.between(start, number + 1), where)
            tokens = template.count(prompt + answer)
            if template.count(prompt) > context:
                notes[f"answers left out, as their question alone is over data.context={context}"] += 1
                continue
        draft.add(prompt, answer, tokens)
    if draft.answers:
        yield draft, start == history.opening


def _answers_to_learn(messages: list[Message], notes: Counter[str]) -> Iterator[int]:
    for number, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if message.get("weight") == 0:
            notes["answers left out for their weight of 0"] += 1
        elif not (message["content"].strip() or "tool_calls" in message):
            notes["empty answers left out"] += 1
        elif number == 0:
            notes["answers left out, as nothing comes before them"] += 1
        else:
            yield number


class _History:
    """Shortens a conversation from the front. Its system messages stay, and so does the request that tools serve."""

    def __init__(self, conversation: Conversation) -> None:
        self.messages, self.tools = conversation
        roles = [message["role"] for message in self.messages]
        self.opening = next((at for at, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
        self._requests = [at for at, role in enumerate(roles) if role == "user"]
        # A prompt may start with a run of the user's messages, or with a further call in a chain of tools.
        self._starts = [
            at
            for at in range(self.opening + 1, len(roles))
            if (roles[at] == "user" and roles[at - 1] != "user")
            or (roles[at - 1] == "tool" and "tool_calls" in self.messages[at])
        ]

    def between(self, start: int, stop: int) -> Conversation:
        kept = self.messages[: self.opening]
        requests_before = bisect_left(self._requests, start)
        if requests_before and self.messages[start]["role"] != "user":
            kept.append(self.messages[self._requests[requests_before - 1]])
        return Conversation(kept + self.messages[start:stop], self.tools)

    def first_start_within(self, room: int, start: int, answer: int, template: ChatTemplate, where: str) -> int:
        """Return the first start from which the answer's prompt has at most `room` tokens, or else the last."""
        starts = [start, *self._starts[bisect_left(self._starts, start + 1) : bisect_left(self._starts, answer)]]

        def fits(start: int) -> bool:
            return template.count(template.prompt(self.between(start, answer), where)) <= room

        return starts[bisect_left(starts[:-1], True, key=fits)]


def _windows(sample: Sample, context: int) -> Iterator[Sample]:
    """Cut a sample whose answer is too long. Each further window reads half a context before what it learns."""
    done = 0
    while done < len(sample.tokens):
        start = max(0, done - max(1, context // 2))
        stop = start + context + 1
        is_answer = sample.is_answer[start:stop].copy()
        is_answer[: done - start] = False
        if is_answer.any():
            yield Sample(sample.tokens[start:stop], is_answer)
        done = stop
