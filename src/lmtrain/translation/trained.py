"""A trained translator and its verbs: what `lmtrain.load` returns for one."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, overload

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmtrain.core.batches import by_length
from lmtrain.core.byte_level import read_definition
from lmtrain.core.settings import Count, NonNegative, build, checked
from lmtrain.core.stored import TrainedModel, scored_on
from lmtrain.errors import UserError
from lmtrain.files.paths import StrPath
from lmtrain.files.text import check_characters
from lmtrain.files.writing import write_text
from lmtrain.translation.batches import Sentences, TokenPairs
from lmtrain.translation.config import TranslatorConfig
from lmtrain.translation.copying import Copier, EachPlaceholderOnce, restore, shown
from lmtrain.translation.corpus import sources
from lmtrain.translation.corpus.pairs import Pairs, collapse_spaces, fingerprint
from lmtrain.translation.corpus.sides import Sides
from lmtrain.translation.corpus.splits import Corpus
from lmtrain.translation.network import Translator
from lmtrain.translation.scoring import BASELINE, Scorer
from lmtrain.translation.search import Decoding, Hypothesis, beam_search
from lmtrain.translation.sentences import SentenceRules, joined
from lmtrain.translation.vocabulary import END, Vocabularies, Vocabulary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

BEAM, LENGTH_PENALTY = 5, 1.0
MAX_BEAM = 256
LINES_AT_ONCE = 2048
_HYPOTHESES_AT_ONCE, _TOKENS_AT_ONCE = 1024, 4096
_FILES = ("source_tokenizer.json", "target_tokenizer.json")

Split = Literal["auto", "sentences", "lines"]


class Part(NamedTuple):
    """What the network reads at once."""

    tokens: list[int]
    spans: list[str]  # that its placeholders stand for


class TrainedTranslator(TrainedModel):
    """A translator. Its verbs are `translate`, `stream`, `n_best`, `attention` and `evaluate`."""

    kind = TranslatorConfig.kind
    network: Translator
    takes_16_bits = True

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

    @cached_property
    def copier(self) -> Copier | None:
        return Copier(**self.data["copying"]) if "copying" in self.data else None

    @cached_property
    def sentence_rules(self) -> SentenceRules:
        return SentenceRules(**self.data.get("sentences", {}))

    @overload
    def translate(self, text: str, beam: int = ..., length_penalty: float = ..., split: Split = ...) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def translate(
        self, text: Iterable[str], beam: int = ..., length_penalty: float = ..., split: Split = ...
    ) -> list[str]: ...
    def translate(
        self, text: str | Iterable[str], beam: int = BEAM, length_penalty: float = LENGTH_PENALTY, split: Split = "auto"
    ) -> str | list[str]:
        """Translate a string line by line, or each of a list of sentences.

        Args:
            text: A string, or any iterable of strings.
            beam: The hypotheses kept for each sentence, up to 256. 1 is greedy.
            length_penalty: The power of the length that divides a hypothesis's log-probability. More favours longer.
            split: `sentences` translates each sentence of a line by itself, and `lines` the line as a whole. `auto`
                is `sentences` if the training sources were single sentences.

        Returns:
            A string for a string, and otherwise a list with a translation for each sentence.

        Example:
            >>> model.translate("Ein Hund rennt.")
        """
        translations = self.stream(_lines_of(text), beam, length_penalty, split=split)
        return "\n".join(translations) if isinstance(text, str) else list(translations)

    def stream(
        self,
        lines: Iterable[str],
        beam: Count = BEAM,
        length_penalty: NonNegative = LENGTH_PENALTY,
        at_once: int = LINES_AT_ONCE,
        split: Split = "auto",
    ) -> Iterator[str]:
        """Translate lines as they are read, without holding them all in memory.

        Args:
            lines: Any iterable of strings.
            beam, length_penalty, split: As in `translate`.
            at_once: How many lines to read before translating them.

        Returns:
            An iterator with a translation for each line.

        Example:
            >>> for line in model.stream(open("news.de")):
            ...     print(line)
        """
        ranked = self._ranked(lines, 1, beam, length_penalty, split, at_once)
        return (best for ((_, best),) in ranked)

    def n_best(
        self,
        text: str | Iterable[str],
        count: int = BEAM,
        beam: int = BEAM,
        length_penalty: float = LENGTH_PENALTY,
        split: Split = "auto",
    ) -> list[list[tuple[str, float]]]:
        """List the best translations of each line, with scores by which to find the doubtful lines.

        Args:
            text, length_penalty, split: As in `translate`.
            count: The most translations of a line.
            beam: As in `translate`, and at least `count`.

        Returns:
            For each line, its different translations and their scores, best first. A score is the mean log-probability
            of a token, so nearer 0 is surer. That of several sentences is the mean of theirs.

        Example:
            >>> doubtful = [best for (best, score), *_ in model.n_best(lines, 3) if score < -0.8]
        """
        ranked = self._ranked(_lines_of(text), count, beam, length_penalty, split, LINES_AT_ONCE)
        return [[(translation, score) for score, translation in line] for line in ranked]

    def _ranked(
        self, lines: Iterable[str], n_best: Count, beam: Count, length_penalty: NonNegative, split: Split, at_once: int
    ) -> Iterator[list[tuple[float, str]]]:
        options = {"n_best": n_best, "beam": beam, "length_penalty": length_penalty, "split": split}
        n_best, beam, length_penalty, split = map(checked(self._ranked, options).__getitem__, options)
        if (beam := max(beam, n_best)) > MAX_BEAM or length_penalty > 10:
            raise UserError(f"The beam can be at most {MAX_BEAM}, and the length penalty 10. Lower them.")
        numbered = enumerate(lines, 1)
        while block := list(islice(numbered, at_once)):
            parts = [self._parts(line, number, split) for number, line in block]
            count = 2 * n_best - 1  # with some to spare, as several may spell one text
            with self.autocast():
                found = iter(self._search([*chain.from_iterable(parts)], beam, length_penalty, count))
            for line in parts:
                yield self._best_of(line, [*islice(found, len(line))], n_best)

    def _best_of(self, parts: list[Part], found: list[list[Hypothesis]], count: int) -> list[tuple[float, str]]:
        """Put a line together from its parts' hypotheses. Several ways to spell one text count once."""
        best = {"": 0.0}
        for part, hypotheses in zip(parts, found, strict=True):
            texts = [(score / len(parts), self.vocabularies.target.decode(tokens)) for score, tokens in hypotheses]
            texts = [(score, restore(text, part.spans) if part.spans else text) for score, text in texts]
            longer = sorted((a + b, joined(start, rest)) for start, a in best.items() for b, rest in texts)
            scores = {text: score for score, text in longer}
            best = {text: scores[text] for text in sorted(scores, key=scores.__getitem__, reverse=True)[:count]}
        return [(score, text) for text, score in best.items()]

    def _parts(self, line: str, number: int, split: Split = "auto") -> list[Part]:
        """Divide a line into what the network reads at once. A sentence longer than any in training goes in pieces."""
        if not isinstance(line, str):
            raise UserError(f"Line {number:,} is {line!r}, which is not text. Give strings alone.")
        vocabulary, longest = self.vocabularies.source, self.data["longest_source"]
        line = collapse_spaces(check_characters(line, f"Line {number:,}"))
        is_whole = split == "lines" or (split == "auto" and not self.sentence_rules.are_single)
        is_whole = is_whole and len(vocabulary.encode([line])[0]) <= longest
        parts = []
        for sentence in filter(None, [line] if is_whole else self.sentence_rules.split(line)):
            for text, spans in self.copier.hide(sentence) if self.copier else [(sentence, [])]:
                (tokens,), marks = vocabulary.encode([text]), vocabulary.placeholders[: len(spans)]
                for piece in np.array_split(tokens[:-1], -(-len(tokens) // longest)):
                    own = [token for token in piece.tolist() if token in marks]
                    renamed = dict(zip(own, marks, strict=False))  # each piece numbers its placeholders from the first
                    piece_spans = [spans[marks.index(token)] for token in own]
                    parts.append(Part([*(renamed.get(token, token) for token in piece.tolist()), END], piece_spans))
        return parts

    @torch.no_grad()
    def _search(self, parts: list[Part], beam: int, length_penalty: float, count: int = 1) -> list[list[Hypothesis]]:
        outputs, marks = dict[int, list[Hypothesis]](), self.vocabularies.target.placeholders
        sentences = Sentences.of([part.tokens for part in parts])
        for indices in by_length(sentences.lengths, _TOKENS_AT_ONCE, _HYPOTHESES_AT_ONCE // beam):
            source = sentences[indices].to(self.network.device)
            limits = (source.lengths * self.data["stretch"]).long() + 10
            decoding: Decoding = self.network.decoding(source)
            if marks:
                owed = [[[mark < len(parts[index].spans) for mark in range(len(marks))]] for index in indices]
                decoding = EachPlaceholderOnce(decoding, limits.new_tensor(marks), limits.new_tensor(owed).bool())
            outputs |= zip(indices.tolist(), beam_search(decoding, limits, beam, length_penalty, count), strict=True)
        for index, part in enumerate(parts):
            if part.spans and not any(map(str.isalpha, text := self.vocabularies.source.decode(part.tokens))):
                outputs[index] = [Hypothesis(0.0, self.vocabularies.target.encode([text])[0])]  # nothing to translate
        return [outputs[index] for index in range(len(parts))]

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
        part = self._parts(sentence, 1, "lines")[0]
        sides = part.tokens, [*self._search([part], BEAM, LENGTH_PENALTY)[0][0].tokens, END]
        batch = (Sentences.of([side])[np.arange(1)].to(self.network.device) for side in sides)
        source, target = (
            [shown(spelling, part.spans) for spelling in vocabulary.spell(side)]
            for vocabulary, side in zip(self.vocabularies, sides, strict=True)
        )
        return source, target, self.network.attention_map(*batch)[0].cpu()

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
            with self.autocast():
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
        ref: StrPath | None = None,
        split: Split = "auto",
    ) -> dict[str, Any]:
        """Score the translations against references, beside copying the source.

        Args:
            source: A path, a DataFrame, a Dataset, or a list of (source, reference) pairs. By default, the test split
                of training, or else its validation split.
            source_lang, target_lang: The sides, each as a suffix, a column, a key or a number from 1.
            encoding: The text encoding of the files.
            beam, split: As in `translate`.
            ref: A file with the reference of each line of `source`, whatever the two files are called.

        Returns:
            `loss`, and `bleu` and `chrf` with their `baseline_`; sacrebleu's `signature`; and the `split`.

        Example:
            >>> model.evaluate([("Ein Hund rennt.", "A dog runs.")])["bleu"]
        """
        if ref is not None:
            scored, pairs = "file", sources.from_two_files(source, ref, encoding)
            self.vocabularies.warn_if_swapped(pairs)
        elif source is None:
            scored, pairs = self._held_out()
        else:
            source_lang, target_lang = (None if side is None else str(side) for side in (source_lang, target_lang))
            sides = Sides(source_lang, target_lang, self.data["languages"])
            scored, pairs = "file", sources.to_score(source, sides, encoding)
            log.info(f"Scoring {pairs.origin}, {pairs.direction}; {pairs.blank:,} dropped for a blank side")
            self.vocabularies.warn_if_swapped(pairs)
        scorer, (nats, tokens) = Scorer(self.data["bleu_tokenizer"]), self.nats(pairs.sources, pairs.targets)
        scores = scorer(pairs.sources, self.translate(pairs.sources, beam, split=split), pairs.targets)
        about = {"signature": scorer.signature(), "beam": beam, "pairs": len(pairs), "split": scored}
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


def _lines_of(text: str | Iterable[str]) -> Iterable[str]:
    if hasattr(text, "columns") or hasattr(text, "column_names") or isinstance(text, Mapping):
        raise UserError("translate takes a string or a list of them, not a table. Give it one column.")
    return text.split("\n") if isinstance(text, str) else text
