"""A trained masked language model and its verbs: what `lmtrain.load` returns for one."""

from typing import Any

import torch

from lmtrain.core.errors import UserError
from lmtrain.text.trained import BASELINE, TrainedTextModel, scored_text

MASK = "<mask>"


class TrainedMaskedModel(TrainedTextModel):
    def fill(self, text: str) -> str:
        """The text with the likeliest token in place of each `<mask>`."""
        start, *rest = text.split(MASK)
        return start + "".join(best[0][0] + after for best, after in zip(self.candidates(text, 1), rest, strict=True))

    @torch.no_grad()
    def candidates(self, text: str, top: int = 5) -> list[list[tuple[str, float]]]:
        """For each `<mask>`, the likeliest tokens, with their probabilities among those that could stand there."""
        if MASK not in text:
            raise UserError(f'The text has no {MASK}. Put one where a token is missing, as in "to be or {MASK} to be".')
        spellings = [_whole_text(spelling) for spelling in self.tokenizer.spellings]
        words = [spelling[1:] if spelling.startswith(" ") else "" for spelling in spellings]

        *befores, ending = text.split(MASK)
        tokens, masks = [], []
        for before in befores:
            # A BPE keeps a word's space in its token, so the mask takes the space in, and must give it back.
            takes_space = before.endswith(" ") and any(words)
            tokens += self.tokenizer.encode(before[:-1] if takes_space else before)
            masks.append((len(tokens), words if takes_space else spellings))
            tokens.append(self.tokenizer.size)
        tokens += self.tokenizer.encode(ending) + [self.tokenizer.end] * (self.data["mode"] != "packed")
        return [self._likeliest(tokens, place, choices, top) for place, choices in masks]

    def describe(self, metrics: dict[str, Any]) -> str:
        return (
            f"On {scored_text(metrics)} the model finds {metrics['accuracy']:.1%} of {metrics['tokens']:,} masked "
            f"tokens, beside {metrics['baseline_accuracy']:.1%} for {BASELINE}."
        )

    def _likeliest(self, tokens: list[int], place: int, choices: list[str], top: int) -> list[tuple[str, float]]:
        start = max(0, min(place - self.context // 2, len(tokens) - self.context))
        window = torch.tensor([tokens[start : start + self.context]], device=self.network.device)
        allowed = [token for token, choice in enumerate(choices) if choice]
        chances, picks = self.network(window)[0, place - start, allowed].softmax(-1).topk(min(top, len(allowed)))
        return [(choices[allowed[pick]], chance) for pick, chance in zip(picks.tolist(), chances.tolist(), strict=True)]


def _whole_text(spelling: bytes) -> str:
    """Empty for a token that holds part of a character."""
    text = spelling.decode(errors="ignore")
    return text if text.encode() == spelling else ""
