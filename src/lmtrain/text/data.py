"""The LightningDataModules for language models: they prepare a corpus, and serve its tokens as examples."""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lmtrain.core.data import TaskData
from lmtrain.core.settings import Count, Natural, Positive, ShareBelowOne
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import UserError
from lmtrain.text import ppmd
from lmtrain.text.chat.token_files import describe_notes
from lmtrain.text.corpus.prepare import Corpus, PreparedCorpus
from lmtrain.text.examples import UNSCORED, Examples, Masked, scoring_batch_size
from lmtrain.text.tokenizer import TextTokenizer
from lmtrain.text.trained import INHERITED, TrainedTextModel

log = logging.getLogger(__name__)


@dataclass(eq=False)
class TextData(Corpus, TaskData):
    """Samples of tokenized text. Its arguments are the `data.` settings of docs/text.md.

    It prepares its text when first asked, by which time `reuse_preprocessing` may have given it a model's tokenizer.
    """

    unit = "samples"
    varies_by_pass = True
    path_settings = (*TaskData.path_settings, "tokenizer", "chat_template")

    batch_size: Count = 12
    val_limit: Count = 128
    workers: Natural = 0
    seed: int = 0
    ppmd_megabytes: Positive = field(default=ppmd.MEGABYTES, kw_only=True)  # of training text, that the rival reads

    def __post_init__(self) -> None:
        TaskData.__init__(
            self, self.batch_size, scoring_batch_size(self.context), self.val_limit, self.workers, self.seed
        )
        self._inherited: TextTokenizer | None = None
        self._lineage: dict[str, bool] = {}

    def reuse_preprocessing(self, source: TrainedModel) -> None:
        assert isinstance(source, TrainedTextModel)
        if self.tokenizer != "bpe":
            log.warning(f"A fine-tune keeps its model's tokenizer, so data.tokenizer={self.tokenizer} is not used.")
        if source.network_config().get("transformers") and self.context > source.positions:
            raise UserError(f"The model in init_from has {source.positions:,} positions. Lower data.context to that.")
        self._inherited = source.tokenizer
        self.tokenizer = INHERITED
        self._lineage = {"pretrained": source.is_pretrained}

    @cached_property
    def prepared(self) -> PreparedCorpus:
        prepared = self.prepare(self._inherited)
        tokens = len(prepared.splits["train"])
        if self.mode == "packed" and tokens <= self.context:
            raise UserError(
                f"The training text is {tokens:,} tokens long, which does not fill data.context={self.context}. "
                "Give more text, or lower data.context."
            )
        return prepared

    @cached_property
    def spans(self) -> dict[str, Examples]:
        files = self.prepared.splits
        return {split: Examples.of(file, self.mode, self.context, split == "train") for split, file in files.items()}

    @property
    def splits(self) -> dict[str, Any]:
        return self.spans

    def check_reach(self) -> None:
        if not self.prepared.folder.is_dir():
            raise UserError(f"This machine lacks {self.prepared.folder}. Set a data.cache_dir that all machines share.")

    def for_module(self) -> dict[str, Any]:
        return {"tokenizer": self.prepared.tokenizer, "token_counts": self.prepared.token_counts}

    def sample_of_tokens(self, most: int) -> Tensor:
        """Return the training tokens. If there are over `most`, return runs of them from all over the text."""
        return torch.from_numpy(np.concatenate(list(self.prepared.splits["train"].runs(most))))

    def tokens_per_example(self) -> float:
        return float(self.spans["train"].lengths.mean())

    def weigh(self, indices: np.ndarray) -> int:
        return int((self.splits["train"][indices].targets != UNSCORED).sum())

    def record(self) -> dict[str, Any]:
        found = {"fingerprint": self.prepared.fingerprint, "token_counts": self.prepared.token_counts}
        return self.settings_of(Corpus) | found | {"ppmd_megabytes": self.ppmd_megabytes} | self._lineage

    def describe(self) -> list[str]:
        prepared = self.prepared
        lines = [f"Data: {prepared.origins['train']}"]
        lines += [self._describe_split(split) for split in self.spans]
        if prepared.overlap:
            lines.append(f"  Dropped from training, as a held-out split has them too: {prepared.overlap:,} bytes")
        if self.mode == "lines":
            lines.append(f"  Lines dropped: {self.filter.report(prepared.dropped)}")
        if self.mode == "chats":
            lines.append(f"  Conversations: {describe_notes(prepared.dropped)}")
        if prepared.notice:
            lines.append(f"  {prepared.notice}")

        origins = {"bpe": "a BPE of the training split", INHERITED: "the model's own"}
        origin = origins.get(self.tokenizer, self.tokenizer)
        bytes_a_token = np.average(prepared.tokenizer.byte_counts(), weights=prepared.token_counts)
        lines.append(f"Tokenizer: {origin}; {prepared.tokenizer.size:,} tokens, {bytes_a_token:.2f} bytes a token")
        lines.append(f"Token cache: {prepared.folder}")
        return lines

    def _describe_split(self, split: str) -> str:
        examples = self.spans[split]
        file = examples.tokens
        if self.mode == "chats":
            answers = f"{file.counts().sum():,} of them the assistant's"
            return f"  {split:5} {len(examples):9,} samples, {len(file):,} tokens, {answers}"
        facts = [f"  {split:5} {len(file):13,} tokens", f"{len(examples):,} samples of up to {self.context}"]
        if self.mode != "packed":
            facts.insert(1, f"{len(file.ends()) - 1:,} {self.mode}")
        cut = len(file) - examples.lengths.sum()
        if cut > 0:
            facts.append(f"which cuts off {cut / len(file):.1%} of the tokens")
        if split != "train" and split in self.prepared.origins:
            facts.append(f"from {self.prepared.origins[split]}")
        return ", ".join(facts)


@dataclass(eq=False)
class MaskedTextData(TextData):
    """The same samples with some tokens masked, for `MaskedModule`."""

    mask_ratio: Annotated[ShareBelowOne, Field(gt=0)] = 0.3  # in training; scores always hide the usual 15%

    def __post_init__(self) -> None:
        if self.mode == "chats":
            raise UserError("data.mode=chats teaches a model to answer, which needs experiment=transformer_lm.")
        super().__post_init__()

    @property
    def splits(self) -> dict[str, Any]:
        held_out = {split: Masked(examples) for split, examples in self.spans.items()}
        return held_out | {"train": Masked(self.spans["train"], self.mask_ratio, self.seed)}
