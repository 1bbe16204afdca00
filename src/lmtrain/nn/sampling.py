"""Choosing a token from logits. Shapes: B batch, V vocabulary."""

import torch
from torch import Tensor


def sample(
    logits_BV: Tensor,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    generator: torch.Generator | None = None,
    uniform_B: Tensor | None = None,
) -> Tensor:
    """Sample a token for each row. Temperature 0 takes the likeliest, and `top_p` applies after `top_k`.

    Numbers from 0 to 1 can stand in for the generator, so that a row's token does not depend on its batch.
    """
    if temperature == 0:
        return logits_BV.argmax(-1)
    # With the largest at 0, no temperature is small enough to overflow.
    scaled_BV = (logits_BV - logits_BV.amax(-1, keepdim=True)) / max(temperature, 1e-30)
    if top_k is None and top_p >= 1:
        return _draw(scaled_BV.softmax(-1), generator, uniform_B)
    scaled, tokens = scaled_BV.topk(min(top_k or scaled_BV.size(-1), scaled_BV.size(-1)))
    probabilities = scaled.softmax(-1)
    probabilities = probabilities.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, 0)
    return tokens.gather(-1, _draw(probabilities, generator, uniform_B)[:, None])[:, 0]


def _draw(weights_BV: Tensor, generator: torch.Generator | None, uniform_B: Tensor | None) -> Tensor:
    """Sample by the inverse CDF. `multinomial` would draw a number for every token, and wait for the device."""
    if uniform_B is None:
        uniform_B = torch.rand(len(weights_BV), generator=generator, device=(generator or weights_BV).device)
        uniform_B = uniform_B.to(weights_BV.device)
    totals_BV = weights_BV.cumsum(-1)
    drawn_B1 = torch.searchsorted(totals_BV, uniform_B[:, None].clamp(min=1e-30) * totals_BV[:, -1:])
    return drawn_B1[:, 0].clamp(max=weights_BV.size(1) - 1)  # a diverged network's NaN would fall past the end
