"""A trained translator and its verbs: what `lmtrain.load` returns for one."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmtrain.core.byte_level import read_definition
from lmtrain.core.settings import Count, NonNegative, build, checked
from lmtrain.core.stored import TrainedModel, scored_on
from lmtrain.errors import UserError
from lmtrain.files.text import check_characters
from lmtrain.files.writing import write_text
from lmtrain.translation.batches import Sentences, TokenPairs, by_length
from lmtrain.translation.config import TranslatorConfig
from lmtrain.translation.corpus import sources
from lmtrain.translation.corpus.pairs import Pairs, collapse_spaces, fingerprint
from lmtrain.translation.corpus.sides import Sides
from lmtrain.translation.corpus.splits import Corpus
from lmtrain.translation.network import Translator
from lmtrain.translation.scoring import BASELINE, Scorer
from lmtrain.translation.search import beam_search
from lmtrain.translation.vocabulary import END, Vocabularies, Vocabulary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

BEAM, LENGTH_PENALTY = 5, 1.0
MAX_BEAM = 256
LINES_AT_ONCE = 2048
_HYPOTHESES_AT_ONCE, _TOKENS_AT_ONCE = 1024, 4096
_FILES = ("source_tokenizer.json", "target_tokenizer.json")
_SENTENCE_END = re.compile(r"(?<=[.!?]) |(?<=[\u3002\uff01\uff1f\u0964])")


class TrainedTranslator(TrainedModel):
    """A translator. Its verbs are `translate`, `stream`, `attention` and `evaluate`."""

    kind = TranslatorConfig.kind
    network: Translator

    def __init__(self, network: Translator, vocabularies: Vocabularies, data: dict[str, Any]) -> None:
        super().__init__(network, data)
        self.vocabularies = vocabularies

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        vocabularies = Vocabularies(*map(Vocabulary, record["tokenizers"]))
        return cls(
            Translator(build(TranslatorConfig, record["model"]), *vocabularies.sizes), vocabularies, record["data"]
        )

    @classmethod
    def from_folder(cls, folder: Path, record: dict[str, Any]) -> Self:
        return super().from_folder(folder, record | {"tokenizers": [read_definition(folder / name) for name in _FILES]})

    def save_network(self, folder: Path) -> None:
        super().save_network(folder)
        for name, vocabulary in zip(_FILES, self.vocabularies, strict=True):
            write_text(folder / name, vocabulary.definition)

    @overload
    def translate(self, text: str, beam: int = ..., length_penalty: float = ...) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def translate(self, text: Iterable[str], beam: int = ..., length_penalty: float = ...) -> list[str]: ...
    def translate(
        self, text: str | Iterable[str], beam: int = BEAM, length_penalty: float = LENGTH_PENALTY
    ) -> str | list[str]:
        """Translate a string line by line, or each of a list of sentences.

        Args:
            text: A string, or any iterable of strings.
            beam: The hypotheses kept for each sentence, up to 256. 1 is greedy.
            length_penalty: The power of the length that divides a hypothesis's log-probability. More favours longer.

        Returns:
            A string for a string, and otherwise a list with a translation for each sentence.

        Example:
            >>> model.translate("Ein Hund rennt.")
        """
        if hasattr(text, "columns") or hasattr(text, "column_names") or isinstance(text, Mapping):
            raise UserError("translate takes a string or a list of them, not a table. Give it one column.")
        translations = self.stream(text.split("\n") if isinstance(text, str) else text, beam, length_penalty)
        return "\n".join(translations) if isinstance(text, str) else list(translations)

    def stream(
        self,
        lines: Iterable[str],
        beam: Count = BEAM,
        length_penalty: NonNegative = LENGTH_PENALTY,
        at_once: int = LINES_AT_ONCE,
    ) -> Iterator[str]:
        """Translate lines as they are read, without holding them all in memory.

        Args:
            lines: Any iterable of strings.
            beam, length_penalty: As in `translate`.
            at_once: How many lines to read before translating them.

        Returns:
            An iterator with a translation for each line.

        Example:
            >>> for line in model.stream(open("news.de")):
            ...     print(line)
        """
        options = checked(self.stream, {"beam": beam, "length_penalty": length_penalty})
        if options["beam"] > MAX_BEAM or options["length_penalty"] > 10:
            raise UserError(f"The beam can be at most {MAX_BEAM}, and the length penalty 10. Lower them.")
        numbered = enumerate(lines, 1)
        while block := list(islice(numbered, at_once)):
            parts = [self._parts(line, number) for number, line in block]
            outputs = iter(self._search([*chain.from_iterable(parts)], **options))
            yield from (self.vocabularies.target.decode(chain(*islice(outputs, len(line)))) for line in parts)

    def _parts(self, line: str, number: int) -> list[list[int]]:
        """Tokenize a line. One longer than any in training is split into sentences, and those into pieces."""
        if not isinstance(line, str):
            raise UserError(f"Line {number:,} is {line!r}, which is not text. Give strings alone.")
        vocabulary, longest = self.vocabularies.source, self.data["longest_source"]
        line = collapse_spaces(check_characters(line, f"Line {number:,}"))
        if len((whole := vocabulary.encode([line]))[0]) <= longest:
            return whole if line else []
        sentences = vocabulary.encode(filter(None, map(collapse_spaces, _SENTENCE_END.split(line))))
        pieces = (np.array_split(tokens[:-1], -(-len(tokens) // longest)) for tokens in sentences)
        return [[*piece, END] for piece in chain.from_iterable(pieces)]

    @torch.no_grad()
    def _search(self, rows: list[list[int]], beam: int, length_penalty: float) -> list[list[int]]:
        sentences, outputs = Sentences.of(rows), dict[int, list[int]]()
        for indices in by_length(sentences.lengths, _TOKENS_AT_ONCE, _HYPOTHESES_AT_ONCE // beam):
            source = sentences[indices].to(self.network.device)
            limits = (source.lengths * self.data["stretch"]).long() + 10
            found = beam_search(self.network.decoding(source), limits, beam, length_penalty)
            outputs |= zip(indices.tolist(), found, strict=True)
        return [outputs[index] for index in range(len(rows))]

    @torch.no_grad()
    def attention(self, sentence: str) -> tuple[list[str], list[str], Tensor]:
        """Translate a sentence, and show where the decoder looked.

        Args:
            sentence: One sentence in the source language.

        Returns:
            The source's tokens, the translation's tokens, and the attention weights as (translation, source).

        Example:
            >>> source, target, weights = model.attention("Ein Hund rennt.")
        """
        if not self.network.config.attention or not collapse_spaces(sentence):
            raise UserError("An attention map needs a model with attention, and a sentence. One of them is missing.")
        rows = self._parts(sentence, 1)[:1]
        output = [*self._search(rows, BEAM, LENGTH_PENALTY)[0], END]
        batch = (Sentences.of(side)[np.arange(1)].to(self.network.device) for side in (rows, [output]))
        source, target = self.vocabularies
        return source.spell(rows[0]), target.spell(output), self.network.attention_map(*batch)[0].cpu()

    def attention_figure(self, sentence: str) -> "Figure":
        """Draw the weights of `attention`.

        Args:
            sentence: One sentence in the source language.

        Returns:
            A matplotlib figure.

        Example:
            >>> model.attention_figure("Ein Hund rennt.").savefig("attention.png")
        """
        from lmtrain.translation import pictures  # matplotlib is slow to import

        return pictures.attention_map(*self.attention(sentence))

    @torch.no_grad()
    def nats(self, sentences: Sequence[str], references: Sequence[str]) -> tuple[float, int]:
        """Return the summed loss of the references, without smoothing, and the number of their tokens."""
        pairs, total = TokenPairs.encode(sentences, references, self.vocabularies), 0.0
        for indices in by_length(pairs.lengths, _TOKENS_AT_ONCE):
            logits, targets = self.network.predict(*(side.to(self.network.device) for side in pairs[indices]))
            total += F.cross_entropy(logits, targets, reduction="sum").item()
        return total, int(pairs.targets.lengths.sum())

    def evaluate(
        self,
        source: Any = None,
        source_lang: str | int | None = None,
        target_lang: str | int | None = None,
        encoding: str = "utf-8",
        beam: int = BEAM,
    ) -> dict[str, Any]:
        """Score the translations against references, beside copying the source.

        Args:
            source: A path, a DataFrame, a Dataset, or a list of (source, reference) pairs. By default, the test split
                of training, or else its validation split.
            source_lang, target_lang: The sides, each as a suffix, a column, a key or a number from 1.
            encoding: The text encoding of the files.
            beam: As in `translate`.

        Returns:
            `loss`, and `bleu` and `chrf` with their `baseline_`; sacrebleu's `signature`; and the `split`.

        Example:
            >>> model.evaluate([("Ein Hund rennt.", "A dog runs.")])["bleu"]
        """
        if source is None:
            split, pairs = self._held_out()
        else:
            source_lang, target_lang = (None if side is None else str(side) for side in (source_lang, target_lang))
            sides = Sides(source_lang, target_lang, self.data["languages"])
            split, pairs = "file", sources.to_score(source, sides, encoding)
            log.info(f"Scoring {pairs.origin}, {pairs.direction}; {pairs.blank:,} dropped for a blank side")
            self.vocabularies.warn_if_swapped(pairs)
        scorer, (nats, tokens) = Scorer(self.data["bleu_tokenizer"]), self.nats(pairs.sources, pairs.targets)
        scores = scorer(pairs.sources, self.translate(pairs.sources, beam), pairs.targets)
        about = {"signature": scorer.signature(), "beam": beam, "pairs": len(pairs), "split": split}
        return {"loss": nats / tokens} | scores | about

    def _held_out(self) -> tuple[str, Pairs]:
        corpus = build(Corpus, self.data)
        splits = self.reread_data(lambda: corpus.read(self.data["languages"])[0], fingerprint)
        split = "test" if "test" in splits else "val"
        return split, splits[split]

    def describe(self, metrics: dict[str, Any]) -> str:
        scored = scored_on(metrics, "this corpus")
        return (
            f"On {scored} ({metrics['pairs']:,} pairs) the model scores {metrics['bleu']:.1f} BLEU and "
            f"{metrics['chrf']:.1f} chrF, beside {metrics['baseline_bleu']:.1f} and {metrics['baseline_chrf']:.1f} "
            f"for {BASELINE}."
        )
