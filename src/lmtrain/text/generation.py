"""Continuing a batch of prompts, token by token: the options of sampling, the loop, and the text that it gives.

Shapes: B prompts, R those that are still going, T time, N the tokens that a step reads, D width, V vocabulary.
"""

import codecs
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, TypedDict

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from lmtrain.core.settings import Count, Natural, NonNegative, Positive, Share
from lmtrain.nn.sampling import sample
from lmtrain.text.networks.transformer import TextNetwork

PROMPTS_AT_ONCE = 64


class SamplingOptions(TypedDict, total=False):
    """The keywords of `generate`, `stream`, `chat` and `stream_chat`. `Sampling` has their defaults and ranges."""

    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None
    stop: str | Sequence[str]
    repetition_penalty: float


def _as_several(stop: Any) -> Any:
    if isinstance(stop, str):
        return (stop,)
    return stop or ()


@dataclass(frozen=True)
class Sampling:
    max_tokens: Natural = 200
    temperature: NonNegative = 0.8  # 0: always the likeliest token
    top_k: Count | None = None
    top_p: Annotated[Share, Field(gt=0)] = 1.0
    seed: Natural | None = None  # None: other text each time
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_as_several)] = ()
    repetition_penalty: Positive = 1.0

    def picker(self) -> Callable[[Tensor], Tensor]:
        """Return a function from logits to tokens, with a random generator of its own."""
        generator = torch.Generator()  # the CPU's, so that a seed draws the same numbers for every device
        generator.manual_seed(generator.seed() if self.seed is None else self.seed)
        return partial(sample, temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, generator=generator)


@torch.inference_mode()
def continue_prompts(
    network: TextNetwork,
    prompts: list[list[int]],
    context: int,
    ends: Collection[int],
    steps: int,
    pick: Callable[[Tensor], Tensor],
    repetition_penalty: float = 1.0,
    stopped: Collection[int] = (),
    autocast: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Iterator[dict[int, int]]:
    """Yield, at each step, the new token of each row that has neither picked an end nor joined `stopped`.

    A row that outgrows the context starts again from its latest half, so the network never meets a position that
    training did not have. Rows do so each at its own time, and so none depends on the others.
    """
    device = network.device
    windows = {row: prompt[-context:] for row, prompt in enumerate(prompts)}  # what each open row can see
    caches = network.new_caches(len(prompts), min(context, max(map(len, prompts)) + steps))
    cached = dict.fromkeys(windows, 0)  # how many tokens of each window are in the caches
    for _ in range(steps):
        unread = [windows[row][cached[row] :] if row in windows else [] for row in range(len(prompts))]
        lengths = [len(tokens) for tokens in unread]
        longest = max(lengths)
        tokens_BT = torch.tensor([tokens + [0] * (longest - len(tokens)) for tokens in unread], device=device)
        lengths_B = torch.tensor(lengths, device=device)
        with autocast():  # for each step by itself, as the caller's code runs between them
            states_ND = network.hidden(tokens_BT, lengths_B, caches).states_ND
            if longest > 1:  # Only the last token of each row needs logits.
                states_ND = states_ND[lengths_B.cumsum(0)[list(windows)] - 1]
            logits_RV = network.logits(states_ND)
        if repetition_penalty != 1:
            for logits_V, window in zip(logits_RV, windows.values(), strict=True):
                seen = logits_V[window]
                logits_V[window] = torch.where(seen > 0, seen / repetition_penalty, seen * repetition_penalty)
        picked = pick(logits_RV).tolist()

        new = {row: token for row, token in zip(windows, picked, strict=True) if token not in ends}
        if new:
            yield new
        windows = {row: windows[row] for row in new if row not in stopped}
        if not windows:
            return
        for row, window in windows.items():
            cached[row] = 0 if caches is None else len(window)
            window.append(new[row])
            if len(window) > context:
                windows[row] = window[-(context // 2) :]
                cached[row] = 0
                for cache in (caches or {}).values():
                    cache.clear(row)


class Continuation:
    """One row's text as its tokens come. It holds back half a character, and what may be the start of a stop."""

    def __init__(self, stops: Collection[str]) -> None:
        self.is_stopped = False
        self._stops = stops
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, spelling: bytes, final: bool = False) -> str:
        """Return the text that is now certain."""
        if self.is_stopped:
            return ""
        text = self._held + self._decoder.decode(spelling, final)
        places = [text.index(stop) for stop in self._stops if stop in text]
        if places:
            self.is_stopped = True
            return text[: min(places)]
        unsure = (place for place in range(len(text)) if any(stop.startswith(text[place:]) for stop in self._stops))
        sure = len(text) if final else next(unsure, len(text))
        self._held = text[sure:]
        return text[:sure]
