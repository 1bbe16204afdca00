"""The LightningDataModule for translation: it learns the vocabularies and the rules for real text from the pairs."""

import logging
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from lmtrain.core.batches import LengthBatches, TrainingBatches, evenly_spaced
from lmtrain.core.data import TaskData
from lmtrain.core.settings import Count, Natural
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import UserError
from lmtrain.translation.copying import Copier
from lmtrain.translation.corpus.pairs import Pairs, fingerprint, sentence_hash
from lmtrain.translation.corpus.splits import Corpus
from lmtrain.translation.sentences import SentenceRules
from lmtrain.translation.tokens import TokenPairs, Unit, Vocabularies, Vocabulary
from lmtrain.translation.trained import LINES_AT_ONCE, BleuTokenizer, TrainedTranslator, tokenizer_for

log = logging.getLogger(__name__)

_SHOWN_CHARACTERS = 110  # of an example


@dataclass(eq=False)
class TranslationData(Corpus, TaskData):
    """Sentence pairs. Its arguments are the `data.` settings of docs/translation.md.

    It reads its corpus when first asked, by which time `reuse_preprocessing` may have given it a model's vocabularies.
    """

    unit = "pairs"

    vocabulary: Unit = "subwords"
    vocab_size: Annotated[Count, Field(ge=257, le=2**20)] = 4000  # of each side
    min_frequency: Count = 2
    max_length: Annotated[Count, Field(ge=2)] = 128  # tokens on either side of a training pair
    batch_tokens: Count | None = 1000  # with padding; None: `batch_size` pairs of any lengths
    batch_size: Count = 512
    bleu_tokenizer: Literal["auto"] | BleuTokenizer = "auto"
    val_limit: Count = 500
    workers: Natural = 0
    seed: int = 0
    copy: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        TaskData.__init__(self, self.batch_size, LINES_AT_ONCE, self.val_limit, self.workers, self.seed)
        self._source: TrainedTranslator | None = None

    def reuse_preprocessing(self, source: TrainedModel) -> None:
        assert isinstance(source, TrainedTranslator)
        self._source = source
        self.vocabularies.warn_if_swapped(self.pairs["train"])

    @cached_property
    def _corpus(self) -> tuple[dict[str, Pairs], list[str]]:
        return self.read(self._source.data["languages"] if self._source else ())

    @property
    def pairs(self) -> dict[str, Pairs]:
        return self._corpus[0]

    @cached_property
    def vocabularies(self) -> Vocabularies:
        if self._source:
            return self._source.vocabularies
        sides = self.pairs["train"].sources, self.pairs["train"].targets
        trained = [Vocabulary.train(side, self.vocabulary, self.vocab_size, self.min_frequency) for side in sides]
        if self.copy and self.vocabulary == "subwords":
            trained = [vocabulary.with_placeholders() for vocabulary in trained]
        return Vocabularies(*trained)

    @cached_property
    def copier(self) -> Copier | None:
        """A fine-tune copies if its model does, because the placeholders are part of the vocabularies."""
        if not self.vocabularies.source.placeholders:
            return None
        train = self.pairs["train"]
        return Copier.learn(train.sources, train.targets, self._source.copier if self._source else None)

    @cached_property
    def tokens(self) -> TokenPairs:
        """The training pairs that are short enough."""
        train = self.pairs["train"]
        self._refuse_opposite_splits()
        sources, targets = train.sources, train.targets
        if self.copier:
            hidden = [self.copier.hide_in_pair(*pair) for pair in zip(sources, targets, strict=True)]
            sources = [source for source, _ in hidden]
            targets = [target for _, target in hidden]
        tokens = TokenPairs.encode(sources, targets, self.vocabularies)
        kept = tokens.lengths <= self.max_length
        if not kept.any():
            raise UserError(
                f"Every training pair has over data.max_length={self.max_length} tokens on a side; the shortest has "
                f"{tokens.lengths.min():,}. Raise it, or put one sentence on each line."
            )
        if kept.mean() < 0.9:
            log.warning(f"data.max_length={self.max_length} drops {1 - kept.mean():.0%} of the training pairs.")
        return TokenPairs(tokens.sources.only(kept), tokens.targets.only(kept))

    def _refuse_opposite_splits(self) -> None:
        direction = self.vocabularies.direction_of(self.pairs["train"])
        for split, pairs in self.pairs.items():
            if split != "train" and pairs.origin and self.vocabularies.direction_of(pairs) * direction < 0:
                raise UserError(
                    f"{pairs.origin}, read as {pairs.direction}, runs the other way from the training pairs. "
                    "Give its sides the same names, or the same order, as theirs."
                )

    @property
    def splits(self) -> dict[str, Any]:
        """The splits. The held-out ones stay text, to be scored as `translate` would translate them."""
        return self.pairs | {"train": self.tokens}

    def batch_sizes(self) -> dict[str, int]:
        return super().batch_sizes() | ({"data.batch_tokens": self.batch_tokens} if self.batch_tokens else {})

    def training_batches(self, **plan: Any) -> TrainingBatches:
        if self.batch_tokens is None:
            return super().training_batches(**plan)
        return LengthBatches(**plan, lengths=self.tokens.lengths, batch_tokens=self.batch_tokens)

    def tokens_per_example(self) -> float:
        return float(self.tokens.sources.lengths.mean() + self.tokens.targets.lengths.mean())

    def weigh(self, indices: np.ndarray) -> int:
        return int(self.tokens.targets.lengths[indices].sum())

    def for_module(self) -> dict[str, Any]:
        return {
            "vocabularies": self.vocabularies,
            "target_counts": np.bincount(self.tokens.targets.tokens, minlength=self.vocabularies.target.size),
            "bleu_tokenizer": self.record()["bleu_tokenizer"],
        }

    def record(self) -> dict[str, Any]:
        return self._record

    @cached_property
    def _record(self) -> dict[str, Any]:
        sources, targets = self.tokens.sources.lengths, self.tokens.targets.lengths
        bounds = {
            "longest_source": max(32, int(sources.max())),  # `translate` divides a longer line
            "stretch": max(1.5, float(np.quantile(targets / sources, 0.99))),  # tokens out for each one in, at most
        }
        rules = SentenceRules.learn(self.pairs["train"].sources)
        if self._source:
            bounds = {name: max(bound, self._source.data[name]) for name, bound in bounds.items()}
            rules = rules.joined_with(self._source.sentence_rules)
        auto = tokenizer_for(self.pairs["train"].targets)
        return {
            **self.settings_of(Corpus),
            **bounds,
            "sentences": asdict(rules),
            **({"copying": asdict(self.copier)} if self.copier else {}),
            "languages": self._corpus[1],
            "bleu_tokenizer": auto if self.bleu_tokenizer == "auto" else self.bleu_tokenizer,
            "fingerprint": fingerprint(self.pairs),
        }

    def describe(self) -> list[str]:
        train = self.pairs["train"]
        source_size, target_size = self.vocabularies.sizes
        sources, targets = train[evenly_spaced(len(train), 3)]
        origin = "the model's own" if self._source else f"{self.vocabulary} of the training split"
        seen = {sentence_hash(source) for source in train.sources}
        return [
            f"Data: {train.origin}",
            f"Direction: {train.direction} (data.source_lang and data.target_lang choose it)",
            *(f"  {_short(source)}\n    -> {_short(target)}" for source, target in zip(sources, targets, strict=True)),
            *(self._describe_split(split, seen) for split in self.pairs),
            f"Vocabularies: {origin}; {source_size:,} source and {target_size:,} target tokens",
        ]

    def _describe_split(self, split: str, training_sources: set[bytes]) -> str:
        pairs = self.pairs[split]
        facts = [f"  {split:5} {len(self.splits[split]):9,} pairs"]
        if split != "train" and pairs.origin:
            facts.append(f"from {pairs.origin} ({pairs.direction})")
            leaked = sum(sentence_hash(source) in training_sources for source in pairs.sources)
            if leaked:
                facts.append(f"{leaked:,} with a source that is also in training")
        if pairs.blank:
            facts.append(f"{pairs.blank:,} dropped for a blank side")
        if pairs.leaked:
            facts.append(f"{pairs.leaked:,} dropped because a held-out split has their source")
        too_long = len(pairs) - len(self.splits[split])
        if too_long:
            facts.append(f"{too_long:,} dropped for over {self.max_length} tokens")
        return ", ".join(facts)


def _short(sentence: str) -> str:
    shown = "".join(letter if letter.isprintable() else " " for letter in sentence[:_SHOWN_CHARACTERS])
    return f"{shown}..." if len(sentence) > _SHOWN_CHARACTERS else shown
