"""Conversations on disk: their tokens end to end, where each ends, and which tokens are the assistant's."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from lmtrain.errors import UserError, first_few
from lmtrain.text.chat.conversations import Conversation, read_conversation
from lmtrain.text.corpus.sources import Source
from lmtrain.text.corpus.token_files import TokenFile
from lmtrain.text.model_tokenizer import ModelTokenizer

Located = Iterable[tuple[str, Conversation]]  # each after the words that locate it in a message

_MOST_HELD_OUT = 1000  # conversations, which a large model takes minutes to score
_FEWEST_QUESTIONS = 20  # different ones. With fewer, as when all begin with a greeting, they cannot decide the split.


def conversations_of(source: Source) -> Iterator[tuple[str, Conversation]]:
    chats, text = source.chats_and_text()
    if chats and text:
        raise UserError(
            f"There are conversations in {first_few(chats, 3)}, and plain text in {first_few(text, 3)}. Name only the "
            "conversations, or train with data.mode=packed, which reads them all as plain text, without a chat "
            "template."
        )
    return ((where, read_conversation(record, where)) for where, record in source.records())


def deal_out(source: Source, ratios: dict[str, float]) -> np.ndarray:
    """Return each conversation's split.

    Such files are often sorted by topic, so a digest of the first question chooses. That also keeps repeats together.
    """
    questions = (
        next((message["content"] for message in chat.messages if message["role"] == "user"), "")
        for _, chat in conversations_of(source)
    )
    digests = np.array([zlib.crc32(question.encode()) for question in questions])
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


def write_chats(path: Path, chats: Located, tokenizer: ModelTokenizer, context: int, losses: Counter[str]) -> TokenFile:
    """Write the conversations that have an answer within the context, and count the others in `losses`."""
    token_file = TokenFile(path, tokenizer.size, tokenizer.end, has_mask=True)
    ends = [0]
    with path.open("wb") as file, token_file.mask_path.open("wb") as mask:
        file.write(np.array([tokenizer.end], token_file.dtype).data)  # so that an end means what it does for text
        mask.write(b"\0")
        for where, chat in chats:
            if not any(message["role"] == "assistant" for message in chat.messages):
                losses["dropped for having no answer"] += 1
                continue
            tokens, is_answer = tokenizer.encode_answers(chat, where)
            whole = _length_to_last_answer(is_answer)
            kept = _length_to_last_answer(is_answer[: context + 1])
            if not kept:
                within = f" within data.context={context}" if whole else ""
                losses[f"dropped for having no answer{within}"] += 1
                continue
            losses[f"cut at data.context={context}"] += int(kept < whole)
            file.write(tokens[:kept].astype(token_file.dtype).data)
            mask.write(is_answer[:kept].data)
            ends.append(ends[-1] + kept)
    token_file.write_ends(ends)
    if len(ends) == 1:
        raise UserError(f"No conversation of the {path.stem} split is left: {describe_losses(losses)}.")
    return token_file


def _length_to_last_answer(is_answer: np.ndarray) -> int:
    return np.flatnonzero(is_answer).max(initial=-1) + 1


def describe_losses(losses: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {cause}" for cause, count in losses.items() if count) or "none cut or dropped"
