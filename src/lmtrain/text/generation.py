"""Continuing a batch of prompts, token by token."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lmtrain.text.networks.transformer import TextNetwork


@torch.inference_mode()
def continue_prompts(
    network: TextNetwork, prompts: list[list[int]], context: int, end: int, steps: int, pick: Callable[[Tensor], Tensor]
) -> Iterator[dict[int, int]]:
    """Yield, at each step, the new token of each row that has not yet picked `end`.

    A row that outgrows the context starts again from its latest half, so the network never meets a position that
    training did not have. Rows do so each at its own time, and so none depends on the others.
    """
    windows, device = {row: prompt[-context:] for row, prompt in enumerate(prompts)}, network.device
    caches = network.new_caches(len(prompts), min(context, max(map(len, prompts)) + steps))
    cached = dict.fromkeys(windows, 0)  # how much of each window
    for _ in range(steps):
        unread = [windows[row][cached[row] :] if row in windows else [] for row in range(len(prompts))]
        longest = max(lengths := list(map(len, unread)))
        tokens_BT = torch.tensor([tokens + [end] * (longest - len(tokens)) for tokens in unread], device=device)
        lengths_B = torch.tensor(lengths, device=device)
        states_ND = network.hidden(tokens_BT, lengths_B, caches).states_ND
        if longest > 1:
            states_ND = states_ND[lengths_B.cumsum(0)[list(windows)] - 1]
        picked = pick(network.logits(states_ND)).tolist()

        new = {row: token for row, token in zip(windows, picked, strict=True) if token != end}
        if not new:
            return
        yield new
        windows = {row: windows[row] for row in new}
        for row, window in windows.items():
            cached[row] = 0 if caches is None else len(window)
            window.append(new[row])
            if len(window) > context:
                windows[row], cached[row] = window[-(context // 2) :], 0
                for cache in (caches or {}).values():
                    cache.clear(row)
