"""Continuing a batch of prompts, token by token."""

import codecs
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from lmtrain.text.networks.transformer import TextNetwork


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
    windows, device = {row: prompt[-context:] for row, prompt in enumerate(prompts)}, network.device
    caches = network.new_caches(len(prompts), min(context, max(map(len, prompts)) + steps))
    cached = dict.fromkeys(windows, 0)  # how much of each window
    for _ in range(steps):
        unread = [windows[row][cached[row] :] if row in windows else [] for row in range(len(prompts))]
        longest = max(lengths := list(map(len, unread)))
        tokens_BT = torch.tensor([tokens + [0] * (longest - len(tokens)) for tokens in unread], device=device)
        lengths_B = torch.tensor(lengths, device=device)
        with autocast():  # for each step by itself, as the caller's code runs between them
            states_ND = network.hidden(tokens_BT, lengths_B, caches).states_ND
            if longest > 1:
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
        if not (windows := {row: windows[row] for row in new if row not in stopped}):
            return
        for row, window in windows.items():
            cached[row] = 0 if caches is None else len(window)
            window.append(new[row])
            if len(window) > context:
                windows[row], cached[row] = window[-(context // 2) :], 0
                for cache in (caches or {}).values():
                    cache.clear(row)


class Continuation:
    """One row's text as its tokens come. It holds back half a character, and what may be the start of a stop."""

    def __init__(self, stops: Collection[str]) -> None:
        self.is_stopped = False
        self._stops, self._held, self._decoder = stops, "", codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, spelling: bytes, final: bool = False) -> str:
        """Return the text that is now certain."""
        text = "" if self.is_stopped else self._held + self._decoder.decode(spelling, final)
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.is_stopped = True
            return text[: min(places)]
        unsure = (place for place in range(len(text)) if any(stop.startswith(text[place:]) for stop in self._stops))
        sure = len(text) if final else next(unsure, len(text))
        self._held = text[sure:]
        return text[:sure]
