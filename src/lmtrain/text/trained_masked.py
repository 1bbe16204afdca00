"""A trained masked language model: what `lmtrain.load` returns for one. It fills masks and embeds texts."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from lmtrain.core.stored import scored_on
from lmtrain.errors import UserError
from lmtrain.text.config import AN_ENCODER, MaskedConfig, has_labels, is_encoder_config
from lmtrain.text.embedding import Embedding
from lmtrain.text.formats import transformers_folder
from lmtrain.text.networks.transformers_models import TransformersEncoder
from lmtrain.text.trained import BASELINE, TrainedTextModel

log = logging.getLogger(__name__)

MASK = "<mask>"
_FOREIGN_CONTEXT = 256  # where sentence-transformers cuts a text for its small models


class TrainedMaskedModel(Embedding, TrainedTextModel):
    """A masked language model. Its methods are `fill`, `candidates`, `embed` and `evaluate`."""

    published: ClassVar = {"transformer_mlm": AN_ENCODER}

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return is_encoder_config(config) and not has_labels(config)

    @classmethod
    def check_folder(cls, folder: Path) -> None:
        if transformers_folder.is_theirs(folder):
            transformers_folder.read_encoder_config(folder, MaskedConfig)

    @classmethod
    def from_folder(cls, folder: Path, record: dict[str, Any]) -> Self:
        if not transformers_folder.is_theirs(folder):
            return super().from_folder(folder, record)
        config, size = transformers_folder.read_encoder_config(folder, MaskedConfig)
        network = TransformersEncoder(config, size, folder).eval()  # first, as it checks the size
        vocabulary = transformers_folder.read_tokenizer(folder, size)
        network.tokenizer = vocabulary
        data = {"context": min(vocabulary.encoder_positions - 2, _FOREIGN_CONTEXT), "mode": "packed"}
        return cls(network, vocabulary, record.get("data") or data)

    def save_network(self, folder: Path) -> None:
        network = self.network
        if isinstance(network, TransformersEncoder):
            transformers_folder.write_encoder(
                folder, network.model, network.tokenizer, network.tokenizer.encoder_positions
            )
        else:
            super().save_network(folder)

    @property
    def positions(self) -> int:
        if isinstance(self.network, TransformersEncoder):
            return self.network.tokenizer.encoder_positions - 2  # which go to the start and the end token
        return super().positions

    def fill(self, text: str) -> str:
        """Put the likeliest token in place of each `<mask>`.

        Args:
            text: A text with at least one `<mask>`, each of which stands for one token.

        Returns:
            The filled text.

        Example:
            >>> model.fill("to be or <mask> to be")
        """
        filled, *rest = text.split(MASK)
        for candidates, after in zip(self.candidates(text, top=1), rest, strict=True):
            likeliest, _ = candidates[0]
            filled += likeliest + after
        return filled

    @torch.no_grad()
    def candidates(self, text: str, top: int = 5) -> list[list[tuple[str, float]]]:
        """List the likeliest tokens for each `<mask>`.

        Args:
            text: A text with at least one `<mask>`.
            top: How many tokens to list for each.

        Returns:
            For each mask, the tokens with their probabilities among those that could stand there.

        Example:
            >>> model.candidates("to be or <mask> to be", top=3)
        """
        if MASK not in text:
            raise UserError(f'The text has no {MASK}. Put one where a token is missing, as in "to be or {MASK} to be".')
        if isinstance(self.network, TransformersEncoder) and not self.network.has_trained_head:
            log.warning(
                "This encoder came without the layer that fills masks. Teach it with experiment=transformer_mlm."
            )
        texts = [_whole_text(spelling) for spelling in self.tokenizer.token_bytes]
        words = [spelling[1:] if spelling.startswith(" ") else "" for spelling in texts]

        *befores, ending = text.split(MASK)
        tokens, masks = [], []
        for before in befores:
            # A BPE keeps a word's space in its token, so the mask takes the space in, and must give it back.
            takes_space = before.endswith(" ") and any(words)
            tokens += self.tokenizer.encode(before[:-1] if takes_space else before)
            masks.append((len(tokens), words if takes_space else texts))
            tokens.append(self.tokenizer.size)  # the mask token
        tokens += self.tokenizer.encode(ending)
        if self.data["mode"] != "packed":
            tokens.append(self.tokenizer.end)
        return [self._likeliest(tokens, place, choices, top) for place, choices in masks]

    def describe(self, metrics: dict[str, Any]) -> str:
        return (
            f"On {scored_on(metrics, 'this text')} the model finds {metrics['accuracy']:.1%} of "
            f"{metrics['tokens']:,} masked tokens, beside {metrics['baseline_accuracy']:.1%} for {BASELINE}."
        )

    def _likeliest(self, tokens: list[int], place: int, choices: list[str], top: int) -> list[tuple[str, float]]:
        start = max(0, min(place - self.context // 2, len(tokens) - self.context))
        window = torch.tensor([tokens[start : start + self.context]], device=self.network.device)
        allowed = [token for token, choice in enumerate(choices) if choice]
        with self.autocast():
            logits = self.network(window)[0, place - start, allowed]
        probabilities, picks = logits.softmax(-1).topk(min(top, len(allowed)))
        return [
            (choices[allowed[pick]], probability)
            for pick, probability in zip(picks.tolist(), probabilities.tolist(), strict=True)
        ]


def _whole_text(spelling: bytes) -> str:
    """Decode a token's bytes, or return nothing if they hold only part of a character."""
    text = spelling.decode(errors="ignore")
    return text if text.encode() == spelling else ""
