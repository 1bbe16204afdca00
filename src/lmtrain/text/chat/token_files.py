"""Conversations on disk: their tokens end to end, where each ends, and which tokens are the assistant's."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from lmtrain.errors import UserError, first_few
from lmtrain.files.records import Records
from lmtrain.text.chat.conversations import Conversation, as_plain_text, is_marked_bad, read_record
from lmtrain.text.chat.probes import PROBES, REMEDY, features_of
from lmtrain.text.chat.samples import Sample, samples_of
from lmtrain.text.corpus.sources import Source
from lmtrain.text.corpus.token_files import TokenFile
from lmtrain.text.model_tokenizer import ModelTokenizer

Located = Iterable[tuple[str, Conversation]]  # each after the words that locate it in a message

_MOST_NAMED = 12  # fields, in a note
_MESSAGE_FIELDS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "weight"}
_MOST_HELD_OUT = 1000  # conversations, which a large model takes minutes to score
_FEWEST_QUESTIONS = 20  # different ones. With fewer, as when all begin with a greeting, they cannot decide the split.


def records_of(source: Source) -> Records:
    chats, text = source.chats_and_text()
    if chats and text:
        raise UserError(
            f"There are conversations in {first_few(chats, 3)}, and plain text in {first_few(text, 3)}. Name only the "
            "conversations, or train with data.mode=packed, which reads them all as plain text, without a chat "
            "template."
        )
    return source.records()


def conversations_of(source: Source, notes: Counter[str] | None = None) -> Iterator[tuple[str, Conversation]]:
    """Yield the conversations that are to be learnt, and count in `notes` what their records hold besides."""
    notes = Counter() if notes is None else notes
    for where, record in records_of(source):
        if is_marked_bad(record):
            notes["left out for their label, which marks the answer as bad"] += 1
            continue
        conversation, unused = read_record(record, where)
        if "rejected" in unused:
            unused.remove("rejected")
            notes["rejected answers left out"] += 1
        if unused:
            notes[f"with fields that are not learnt ({first_few(unused, _MOST_NAMED)})"] += 1
        yield where, conversation


def features_in(sources: Iterable[Source], notes: Counter[str] | None = None) -> set[str]:
    """Return all that the conversations ask of a template."""
    return {
        feature for source in sources for _, chat in conversations_of(source, notes) for feature in features_of(chat)
    }


def deal_out(source: Source, ratios: dict[str, float]) -> np.ndarray:
    """Return each conversation's split.

    Such files are often sorted by topic, so a digest of the first question chooses. That also keeps repeats together.
    """
    questions = (
        next((message["content"] for message in chat.messages if message["role"] == "user"), "")
        for _, chat in conversations_of(source)
    )
    digests = np.array([zlib.crc32(question.encode()) for question in questions])
    if not len(digests):
        raise UserError(f"Every answer in {source.name} has a label that marks it as bad. Give good ones to learn.")
    if len(np.unique(digests)) < _FEWEST_QUESTIONS:
        digests = np.array([zlib.crc32(repr(chat).encode()) for _, chat in conversations_of(source)])
    splits = np.full(len(digests), "train")
    for split, ratio in ratios.items():
        wanted = min(max(1, round(ratio * len(digests))), _MOST_HELD_OUT)
        splits[np.isin(digests, np.sort(digests[splits == "train"])[:wanted])] = split
        if not ratio or "train" not in splits:
            raise UserError(
                f"data.{split}_ratio={ratio:g} of {len(digests):,} conversations in {source.name} leaves none to "
                f"score, or none to train on. Give more different ones, another ratio, or data.{split}_path."
            )
    return splits


def samples_to_learn(
    chat: Conversation, tokenizer: ModelTokenizer, context: int, where: str, notes: Counter[str]
) -> list[Sample]:
    """Return a conversation's samples, or refuse one that the tokenizer or its template would lose a part of."""
    if not any(message["role"] == "assistant" for message in chat.messages):
        notes["dropped for having no answer"] += 1
        return []
    template = tokenizer.template
    tokenizer.check_spelling([as_plain_text(chat)], where)
    features = features_of(chat)
    lacking = [feature for feature in PROBES if feature in features and not template.shows(feature)]
    if lacking:
        raise UserError(f"The model's chat template cannot show {', '.join(lacking)}, as {where} has. {REMEDY}")
    others = {name for message in chat.messages if message["role"] != "tool" for name in message} - _MESSAGE_FIELDS
    unread = sorted(name for name in others if not template.reads(name))
    if unread:
        notes[f"whose messages have fields that are not learnt ({first_few(unread, _MOST_NAMED)})"] += 1
    return samples_of(chat, template, context, where, notes)


def write_chats(path: Path, chats: Located, tokenizer: ModelTokenizer, context: int, notes: Counter[str]) -> TokenFile:
    """Write the conversations' samples, and count in `notes` what is left out."""
    token_file = TokenFile(path, tokenizer.size, tokenizer.end, has_mask=True)
    ends = [0]
    with path.open("wb") as file, token_file.mask_path.open("wb") as mask:
        file.write(np.array([tokenizer.end], token_file.dtype).data)  # so that an end means what it does for text
        mask.write(b"\0")
        for where, chat in chats:
            for tokens, is_answer in samples_to_learn(chat, tokenizer, context, where, notes):
                file.write(tokens.astype(token_file.dtype).data)
                mask.write(is_answer.data)
                ends.append(ends[-1] + len(tokens))
    token_file.write_ends(ends)
    if len(ends) == 1:
        raise UserError(f"No conversation of the {path.stem} split is left: {describe_notes(notes)}.")
    return token_file


def describe_notes(notes: dict[str, int]) -> str:
    return "; ".join(f"{count:,} {note}" for note, count in notes.items() if count) or "none cut or dropped"
