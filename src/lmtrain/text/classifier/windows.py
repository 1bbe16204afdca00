"""Reading a whole text with a network of short context: the text is cut into even windows, and their results averaged.

Shapes: N texts, W the windows of all of them, T time.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lmtrain.errors import UserError
from lmtrain.text.embedding import encode_whole, in_batches, mean_of_rows, plain
from lmtrain.text.formats.sentence_modules import SentenceModules
from lmtrain.text.tokenizer import TextTokenizer

Windows = list[np.ndarray]  # of one text, each between the start and the end token
_TEXTS_AT_ONCE = 512


def encode(
    tokenizer: TextTokenizer, texts: Sequence[str], context: int, lowercase: bool, whole: bool
) -> tuple[list[Windows], int]:
    """Return each text's windows, and how many texts are longer than one. Without `whole`, those are cut short.

    Each window starts with the prompt that the encoder's files for sentence-transformers ask for, if they have one.
    """
    texts = SentenceModules(tokenizer).prepare(plain(texts) if lowercase else texts)
    if not whole:
        rows, cut = encode_whole(tokenizer, texts, context)
        return [[row] for row in rows], cut
    prompt = prompt_length(tokenizer)
    room = context - len(tokenizer.start) - prompt - 1
    if room < 1:
        raise UserError(f"The encoder's prompt of {prompt} tokens fills data.context={context}. Raise that.")
    encoded = []
    for first in range(0, len(texts), _TEXTS_AT_ONCE):
        for tokens in tokenizer.encode_batch(list(texts[first : first + _TEXTS_AT_ONCE])):
            opening, own = [*tokenizer.start, *tokens[:prompt]], tokens[prompt:]
            count = max(1, math.ceil(len(own) / room))
            pieces = (own[len(own) * place // count : len(own) * (place + 1) // count] for place in range(count))
            encoded.append([np.array([*opening, *piece, tokenizer.end], np.int32) for piece in pieces])
    return encoded, sum(len(windows) > 1 for windows in encoded)


def prompt_length(tokenizer: TextTokenizer) -> int:
    (prompt,) = SentenceModules(tokenizer).prepare([""])
    return len(tokenizer.encode(prompt.rstrip()))  # its last space joins the text's first word


def mean_over_windows(
    run: Callable[[Tensor, Tensor], Tensor], texts: Sequence[Windows], device: torch.device
) -> Tensor:
    """Apply a function of tokens and lengths to every window, and return each text's mean."""
    results = in_batches(run, list(chain.from_iterable(texts)), device)
    return mean_of_rows(results, torch.tensor([len(windows) for windows in texts]))


def some_windows(windows_N: Tensor, most: int) -> Tensor:
    """Draw at most so many windows of each text, by their places among all. Their mean stands for the whole text."""
    places = torch.arange(int(windows_N.sum())).split(windows_N.tolist())
    return torch.cat([own if len(own) <= most else own[torch.randperm(len(own))[:most]] for own in places])
