"""A trained translator: what `lmtrain.load` returns for one. It translates, shows its attention, and is scored.

The scores are sacrebleu's BLEU and chrF, on cased and detokenised text.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import torch
import torch.nn.functional as F
from sacrebleu.metrics import BLEU, CHRF
from torch import Tensor

from lmtrain.core import hardware
from lmtrain.core.batches import by_length
from lmtrain.core.byte_level import read_definition
from lmtrain.core.settings import build
from lmtrain.core.stored import TrainedModel, scored_on
from lmtrain.errors import UserError, as_user_error
from lmtrain.files.paths import StrPath
from lmtrain.files.text import check_characters
from lmtrain.files.writing import write_text
from lmtrain.translation.config import TranslatorConfig
from lmtrain.translation.copying import Copier, shown
from lmtrain.translation.corpus import sources
from lmtrain.translation.corpus.pairs import Pairs, collapse_spaces, fingerprint
from lmtrain.translation.corpus.sides import Sides
from lmtrain.translation.corpus.splits import Corpus
from lmtrain.translation.decimals import decimal_mark_of
from lmtrain.translation.network import Translator
from lmtrain.translation.search import BEAM, LENGTH_PENALTY, TOKENS_AT_ONCE, LineSearch, SearchOptions, Split
from lmtrain.translation.sentences import SentenceRules
from lmtrain.translation.tokens import END, TokenPairs, Vocabularies, Vocabulary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

# sacrebleu's tokenisers that download nothing.
BleuTokenizer = Literal["13a", "intl", "zh", "char", "ja-mecab", "ko-mecab", "none"]
BASELINE = "copying the source"
LINES_AT_ONCE = 2048

_FILES = ("source_tokenizer.json", "target_tokenizer.json")
_HAN = re.compile("[\u3400-\u9fff]")
_OTHERS_WITHOUT_SPACES = re.compile("[\u3040-\u30ff\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]")  # kana, Thai to Khmer


def tokenizer_for(sentences: Sequence[str]) -> BleuTokenizer:
    """Choose BLEU's tokeniser. The usual one would take a sentence of a script without spaces for one word."""
    text = "".join(sentences[:: 1 + len(sentences) // 1000])
    if len(_OTHERS_WITHOUT_SPACES.findall(text)) > len(text) / 10:
        return "char"
    return "zh" if len(_HAN.findall(text)) > len(text) / 5 else "13a"


class Scorer:
    """Scores translations against their references, and the untranslated sources as the baseline."""

    def __init__(self, tokenizer: BleuTokenizer) -> None:
        remedy = f"Install sacrebleu[{tokenizer[:2]}], or use data.bleu_tokenizer=char."
        with as_user_error(f"data.bleu_tokenizer={tokenizer} cannot start", remedy, RuntimeError):
            self._metrics = {"bleu": BLEU(tokenize=tokenizer, force=True), "chrf": CHRF()}

    def __call__(self, sources: Sequence[str], outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        return {
            prefix + name: metric.corpus_score(texts, [references]).score
            for prefix, texts in (("", outputs), ("baseline_", sources))
            for name, metric in self._metrics.items()
        }

    def signature(self) -> dict[str, str]:
        self(["a"], ["a"], ["a"])  # sacrebleu counts the references while it scores
        return {name: str(metric.get_signature()) for name, metric in self._metrics.items()}


class TrainedTranslator(TrainedModel):
    """A translator. Its methods are `translate`, `stream`, `n_best`, `attention` and `evaluate`."""

    kind = TranslatorConfig.kind
    network: Translator
    takes_16_bits = True

    def __init__(self, network: Translator, vocabularies: Vocabularies, data: dict[str, Any]) -> None:
        super().__init__(network, data)
        self.vocabularies = vocabularies

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        vocabularies = Vocabularies(*map(Vocabulary, record["tokenizers"]))
        network = Translator(build(TranslatorConfig, record["model"]), *vocabularies.sizes)
        return cls(network, vocabularies, record["data"])

    @classmethod
    def from_folder(cls, folder: Path, record: dict[str, Any]) -> Self:
        return super().from_folder(folder, record | {"tokenizers": [read_definition(folder / name) for name in _FILES]})

    def vocabulary_record(self) -> dict[str, Any]:
        return {"tokenizers": [vocabulary.definition for vocabulary in self.vocabularies]}

    def save_network(self, folder: Path) -> None:
        super().save_network(folder)
        for name, vocabulary in zip(_FILES, self.vocabularies, strict=True):
            write_text(folder / name, vocabulary.definition)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        with super().autocast(), hardware.tf32(False):  # or cuDNN would round the GRUs' float32
            yield

    @cached_property
    def copier(self) -> Copier | None:
        if "copying" not in self.data:
            return None
        learnt = Copier(**self.data["copying"])
        source_mark, target_mark = map(decimal_mark_of, self.data["languages"])
        return replace(
            learnt, source_mark=learnt.source_mark or source_mark, target_mark=learnt.target_mark or target_mark
        )

    @cached_property
    def sentence_rules(self) -> SentenceRules:
        return SentenceRules(**self.data["sentences"])

    @property
    def _search(self) -> LineSearch:
        longest_source, stretch = self.data["longest_source"], self.data["stretch"]
        return LineSearch(self.network, self.vocabularies, self.sentence_rules, self.copier, longest_source, stretch)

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
        beam: int = BEAM,
        length_penalty: float = LENGTH_PENALTY,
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
        options = build(SearchOptions, {"beam": beam, "length_penalty": length_penalty, "split": split})
        return (next(iter(ranked)) for ranked in self._ranked(lines, options, at_once))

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
        options = build(
            SearchOptions, {"n_best": count, "beam": beam, "length_penalty": length_penalty, "split": split}
        )
        return [list(ranked.items()) for ranked in self._ranked(_lines_of(text), options, LINES_AT_ONCE)]

    def _ranked(self, lines: Iterable[str], options: SearchOptions, at_once: int) -> Iterator[dict[str, float]]:
        """Yield each line's translations with their scores, best first."""
        cleaned = (_cleaned(line, number) for number, line in enumerate(lines, 1))
        while block := list(islice(cleaned, at_once)):
            with self.autocast():
                ranked = self._search.translate(block, options)
            yield from ranked  # outside the autocast, as the caller's code runs between the lines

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
        part = self._search.parts(_cleaned(sentence, 1), "lines")[0]
        best = self._search.search([part], BEAM, LENGTH_PENALTY)[0][0]
        source, target = part.tokens, [*best.tokens, END]
        return (
            [shown(spelling, part.spans) for spelling in self.vocabularies.source.spell(source)],
            [shown(spelling, part.spans) for spelling in self.vocabularies.target.spell(target)],
            self._search.attention(source, target),
        )

    def attention_figure(self, sentence: str) -> "Figure":
        """Draw the weights of `attention`.

        Args:
            sentence: One sentence in the source language.

        Returns:
            A matplotlib figure.

        Example:
            >>> model.attention_figure("Ein Hund rennt.").savefig("attention.png")
        """
        from matplotlib.figure import Figure  # slow to import

        source, target, weights_TS = self.attention(sentence)
        figure = Figure(figsize=(3 + 0.28 * len(source), 2 + 0.28 * len(target)), layout="constrained")
        axes = figure.subplots()
        image = axes.imshow(weights_TS, cmap="Blues", vmin=0, aspect="auto")
        axes.set_xticks(range(len(source)), source, rotation=90, parse_math=False)  # or a `$` would start a formula
        axes.set_yticks(range(len(target)), target, parse_math=False)
        axes.set(title="Attention, averaged over heads", xlabel="source", ylabel="translation")
        figure.colorbar(image)
        return figure

    @torch.no_grad()
    def nats(self, sentences: Sequence[str], references: Sequence[str]) -> tuple[float, int]:
        """Return the summed loss of the references, without smoothing, and the number of their tokens."""
        pairs = TokenPairs.encode(sentences, references, self.vocabularies)
        total = 0.0
        for indices in by_length(pairs.lengths, TOKENS_AT_ONCE):
            with self.autocast():
                logits, targets = self.network.predict(*(side.to(self.network.device) for side in pairs[indices]))
            total += F.cross_entropy(logits, targets, reduction="sum").item()
        return total, int(pairs.targets.lengths.sum())

    def evaluate(
        self,
        source: Any = None,
        source_lang: str | int | None = None,
        target_lang: str | int | None = None,
        encoding: str | None = None,
        beam: int = BEAM,
        ref: StrPath | None = None,
        split: Split = "auto",
    ) -> dict[str, Any]:
        """Score the translations against references, beside copying the source.

        Args:
            source: A path, a DataFrame, a Dataset, or a list of (source, reference) pairs. By default, the test split
                of training, or else its validation split.
            source_lang, target_lang: The sides, each as a suffix, a column, a key or a number from 1.
            encoding: The text encoding of the files. By default it is detected.
            beam, split: As in `translate`.
            ref: A file with the reference of each line of `source`, whatever the two files are called.

        Returns:
            `loss`, and `bleu` and `chrf` with their `baseline_`; sacrebleu's `signature`; and the `split`.

        Example:
            >>> model.evaluate([("Ein Hund rennt.", "A dog runs.")])["bleu"]
        """
        scored = "file"
        if ref is not None:
            pairs = sources.from_two_files(source, ref, encoding)
            self.vocabularies.warn_if_swapped(pairs)
        elif source is None:
            scored, pairs = self._held_out()
        else:
            source_lang, target_lang = (None if side is None else str(side) for side in (source_lang, target_lang))
            sides = Sides(source_lang, target_lang, self.data["languages"])
            pairs = sources.to_score(source, sides, encoding)
            log.info(f"Scoring {pairs.origin}, {pairs.direction}; {pairs.blank:,} dropped for a blank side")
            self.vocabularies.warn_if_swapped(pairs)
        scorer = Scorer(self.data["bleu_tokenizer"])
        nats, tokens = self.nats(pairs.sources, pairs.targets)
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


def _cleaned(line: object, number: int) -> str:
    if not isinstance(line, str):
        raise UserError(f"Line {number:,} is {line!r}, which is not text. Give strings alone.")
    return collapse_spaces(check_characters(line, f"Line {number:,}"))
