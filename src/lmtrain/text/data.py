"""The LightningDataModules for text."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from lmtrain.core.data import TaskData
from lmtrain.core.errors import UserError
from lmtrain.core.settings import Count, Natural, ShareBelowOne
from lmtrain.core.stored import TrainedModel
from lmtrain.text.corpus import Corpus, Prepared
from lmtrain.text.examples import UNSCORED, Examples, Masked, scoring_batch_size
from lmtrain.text.tokenizer import TextTokenizer
from lmtrain.text.trained import TrainedTextModel

log = logging.getLogger(__name__)


@dataclass(eq=False)
class TextData(Corpus, TaskData):
    """Prepares its text when first asked, by which time `follow` may have given it a model's tokenizer."""

    unit = "samples"
    varies_by_pass = True

    batch_size: Count = 16
    val_limit: Count = 128
    workers: Natural = 0
    seed: int = 0

    def __post_init__(self) -> None:
        TaskData.__init__(
            self, self.batch_size, scoring_batch_size(self.context), self.val_limit, self.workers, self.seed
        )
        self._inherited: TextTokenizer | None = None

    def follow(self, source: TrainedModel) -> None:
        assert isinstance(source, TrainedTextModel)
        if self.tokenizer != "bpe":
            log.warning(f"A fine-tune keeps its model's tokenizer, so data.tokenizer={self.tokenizer} is not used.")
        self._inherited, self.tokenizer = source.tokenizer, "init_from"

    @cached_property
    def prepared(self) -> Prepared:
        prepared = self.prepare(self._inherited)
        if self.mode == "packed" and (tokens := len(prepared.splits["train"])) <= self.context:
            raise UserError(
                f"The training text is {tokens:,} tokens long, which does not fill data.context={self.context}. "
                "Give more text, or lower data.context."
            )
        return prepared

    @cached_property
    def spans(self) -> dict[str, Examples]:
        if self.mode == "packed":
            files = self.prepared.splits
            return {split: Examples.blocks(file, self.context, split == "train") for split, file in files.items()}
        return {split: Examples.rows(file, self.context) for split, file in self.prepared.splits.items()}

    @property
    def splits(self) -> dict[str, Any]:
        return self.spans

    def for_module(self) -> dict[str, Any]:
        return {"tokenizer": self.prepared.tokenizer, "token_counts": self.prepared.token_counts}

    def weigh(self, indices: np.ndarray) -> int:
        return int((self.splits["train"][indices].targets != UNSCORED).sum())

    def record(self) -> dict[str, Any]:
        return self.settings() | {"fingerprint": self.prepared.fingerprint, "token_counts": self.prepared.token_counts}

    def describe(self) -> list[str]:
        prepared = self.prepared
        lines = [f"Data: {prepared.origins['train']}"]
        for split, examples in self.spans.items():
            tokens = len(examples.tokens)
            line = f"  {split:5} {tokens:13,} tokens in {len(examples):,} {self.mode.replace('packed', 'blocks')}"
            if (cut := tokens - examples.lengths.sum()) > 0:
                line += f"; {cut / tokens:.1%} of them are past the context, and cut off"
            lines.append(
                line + (f", from {prepared.origins[split]}" if split in prepared.origins.keys() - {"train"} else "")
            )
        if self.mode == "lines":
            lines.append(f"  Lines dropped: {self.filter.report(prepared.dropped, self.context)}")
        origin = {"bpe": "a BPE of the training split", "init_from": "the model's own"}.get(
            self.tokenizer, self.tokenizer
        )
        bytes_a_token = np.average(prepared.tokenizer.byte_counts(), weights=prepared.token_counts)
        return [
            *lines,
            f"Tokenizer: {origin}; {prepared.tokenizer.size:,} tokens, {bytes_a_token:.2f} bytes a token",
            f"Token cache: {prepared.folder}",
        ]


@dataclass(eq=False)
class MaskedTextData(TextData):
    mask_ratio: Annotated[ShareBelowOne, Field(gt=0)] = 0.3  # in training; scores always hide the usual 15%

    @property
    def splits(self) -> dict[str, Any]:
        held_out = {split: Masked(examples) for split, examples in self.spans.items()}
        return held_out | {"train": Masked(self.spans["train"], self.mask_ratio, self.seed)}
