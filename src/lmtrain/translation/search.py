"""Finding the best translations of a line.

`beam_search` works on any batch of decodings. `LineSearch` divides real lines into parts that the network can read,
searches those, and puts each line together again.

Shapes: B sentences still open, K hypotheses of each, T tokens so far, P placeholders, V vocabulary.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lmtrain.core.batches import by_length
from lmtrain.core.settings import Count, NonNegative
from lmtrain.errors import UserError
from lmtrain.translation.casing import Casing
from lmtrain.translation.copying import Copier, restore, shown
from lmtrain.translation.network import Translator
from lmtrain.translation.sentences import SentenceRules, joined
from lmtrain.translation.tags import Tag, deal_out, size, with_tags, without_tags
from lmtrain.translation.tokens import END, Sentences, Vocabularies, Vocabulary

BEAM = 5
LENGTH_PENALTY = 1.0
TOKENS_AT_ONCE = 4096
_HYPOTHESES_AT_ONCE = 1024
_MAX_BEAM = 256
_MAX_LENGTH_PENALTY = 10
_SPARE_TOKENS = 10  # by which any translation may outgrow its source, as short sentences stretch the most

Split = Literal["auto", "sentences", "lines"]


@dataclass(frozen=True)
class SearchOptions:
    """The options that `translate`, `stream` and `n_best` share, with their ranges."""

    n_best: Count = 1
    beam: Count = BEAM
    length_penalty: NonNegative = LENGTH_PENALTY
    split: Split = "auto"

    def __post_init__(self) -> None:
        if self.width > _MAX_BEAM or self.length_penalty > _MAX_LENGTH_PENALTY:
            raise UserError(
                f"The beam can be at most {_MAX_BEAM}, and the length penalty {_MAX_LENGTH_PENALTY}. Lower them."
            )

    @property
    def width(self) -> int:
        """The hypotheses to keep for each sentence."""
        return max(self.beam, self.n_best)


class Decoding(Protocol):
    def next_log_probs(self, tokens_BK: Tensor) -> Tensor:
        """Feed each hypothesis one more token, and return the next token's log-probabilities (B, K, V)."""

    def keep(self, sentences: Tensor, parents_BK: Tensor) -> None:
        """Continue with these sentences alone, each new hypothesis from the state of its parent."""


class Hypothesis(NamedTuple):
    score: float  # the log-probability over the length to the power of the length penalty
    tokens: list[int]


def beam_search(
    decoding: Decoding, limits_B: Tensor, beam: int, length_penalty: float, count: int = 1
) -> list[list[Hypothesis]]:
    """Return each sentence's `count` best hypotheses, best first.

    Every rule looks at one sentence alone, so the others in its batch cannot change its result.
    """
    results: list[list[Hypothesis]] = [[] for _ in limits_B]
    # A sentence is settled where a search for one would have stopped, so that its best does not depend on `count`.
    settled: set[int] = set()
    numbers_B = torch.arange(len(limits_B), device=limits_B.device)
    bar_B = torch.full_like(limits_B, -math.inf, dtype=torch.float32)  # the score to beat
    tokens_BKT = limits_B.new_full((len(limits_B), 1, 1), END)
    scores_BK = torch.zeros_like(bar_B)[:, None]
    while len(numbers_B):
        length = tokens_BKT.size(2)
        totals_BKV = scores_BK[..., None] + decoding.next_log_probs(tokens_BKT[..., -1])
        if length == 1:
            totals_BKV[..., END] = -math.inf  # no translation is empty
        scores_BK, picks_BK = totals_BKV.flatten(1).topk(min(beam, totals_BKV[0].numel()))
        parents_BK, last_BK = picks_BK // totals_BKV.size(2), picks_BK % totals_BKV.size(2)
        tokens_BKT = torch.cat([tokens_BKT.take_along_dim(parents_BK[..., None], 1), last_BK[..., None]], 2)

        ended_BK = (last_BK == END) | (length >= limits_B[:, None])
        scale = length**length_penalty
        finals_BK = (scores_BK / scale).masked_fill(~ended_BK, -math.inf)
        for row, place in (finals_BK > bar_B[:, None]).nonzero().tolist():
            number = int(numbers_B[row])
            ranked = results[number]
            score = finals_BK[row, place].item()
            if number not in settled or score <= ranked[0].score:
                ranked.append(Hypothesis(score, [token for token in tokens_BKT[row, place].tolist() if token != END]))
                ranked[:] = sorted(ranked, key=lambda hypothesis: -hypothesis.score)[:count]
                bar_B[row] = ranked[-1].score if len(ranked) == count else -math.inf
        scores_BK = scores_BK.masked_fill(ended_BK, -math.inf)

        # A sentence stays open while a hypothesis would be among its best by ending now.
        hopes_B = scores_BK.amax(1) / scale
        still_open = (hopes_B > bar_B).nonzero()[:, 0]
        if count > 1:
            hopes = zip(numbers_B.tolist(), hopes_B.tolist(), strict=True)
            settled |= {number for number, hope in hopes if results[number] and hope <= results[number][0].score}
        decoding.keep(still_open, parents_BK[still_open])
        numbers_B, limits_B, bar_B, tokens_BKT, scores_BK = (
            part[still_open] for part in (numbers_B, limits_B, bar_B, tokens_BKT, scores_BK)
        )
    return [ranked or [Hypothesis(-math.inf, [])] for ranked in results]  # empty only if the weights are broken


@dataclass
class EachPlaceholderOnce:
    """A decoding in which a hypothesis cannot end before it has placed each of its sentence's placeholders once."""

    decoding: Decoding
    tokens_P: Tensor
    owed_BKP: Tensor

    def next_log_probs(self, tokens_BK: Tensor) -> Tensor:
        self.owed_BKP = self.owed_BKP & (tokens_BK[..., None] != self.tokens_P)
        log_probs_BKV = self.decoding.next_log_probs(tokens_BK)
        log_probs_BKV[..., self.tokens_P] = log_probs_BKV[..., self.tokens_P].masked_fill(~self.owed_BKP, -torch.inf)
        log_probs_BKV[..., END].masked_fill_(self.owed_BKP.any(-1), -torch.inf)
        return log_probs_BKV

    def keep(self, sentences: Tensor, parents_BK: Tensor) -> None:
        self.decoding.keep(sentences, parents_BK)
        self.owed_BKP = self.owed_BKP[sentences[:, None], parents_BK]


class Part(NamedTuple):
    """What the network reads at once."""

    tokens: list[int]
    spans: list[str]  # that its placeholders stand for
    tags: Sequence[Tag] = ()  # that were taken out of it


@dataclass
class LineSearch:
    """Translates lines of any length with a network that was trained on sentences."""

    network: Translator
    vocabularies: Vocabularies
    rules: SentenceRules
    copier: Copier | None
    longest_source: int  # in tokens, of the training pairs
    stretch: float  # the most tokens of translation for each one of the source

    def translate(self, lines: list[str], options: SearchOptions) -> list[dict[str, float]]:
        """Return each line's best translations with their scores, best first."""
        parts_by_line = [self.parts(line, options.split) for line in lines]
        parts = list(chain.from_iterable(parts_by_line))
        count = 2 * options.n_best - 1  # with some to spare, as several hypotheses may spell one text
        found = iter(self.search(parts, options.width, options.length_penalty, count))
        return [self._put_together(own, list(islice(found, len(own))), options.n_best) for own in parts_by_line]

    def parts(self, line: str, split: Split) -> list[Part]:
        """Divide a line into what the network reads at once. A sentence longer than any in training goes in pieces."""
        if not line:
            return []
        tags: list[Tag] = []
        if self.copier and self.copier.copies_markup and self.network.config.attention:
            bare, tags = without_tags(line)
            line, tags = (bare, tags) if bare else (line, [])
        prefers_whole = split == "lines" or (split == "auto" and not self.rules.are_single)
        if prefers_whole and len(self.vocabularies.source.encode([line])[0]) <= self.longest_source:
            sentences = [line]
        else:
            sentences = self.rules.split(line)
        parts = []
        for sentence in map(self._casing.usual, sentences):
            hidden = self.copier.hide(sentence) if self.copier else [(sentence, [])]
            for text, spans in hidden:
                parts += self._in_pieces(text, spans)
        if not tags:
            return parts
        sizes = [size(shown(self.vocabularies.source.decode(part.tokens), part.spans)) for part in parts]
        return [part._replace(tags=own) for part, own in zip(parts, deal_out(tags, sizes), strict=True)]

    @cached_property
    def _casing(self) -> Casing:
        return Casing(self.vocabularies.source, self.rules, self.copier or Copier())

    @torch.no_grad()
    def attention(self, source: list[int], target: list[int]) -> Tensor:
        """Return where the decoder looks as it writes the target, as (target, source)."""
        batch = (Sentences.of([side])[np.arange(1)].to(self.network.device) for side in (source, target))
        return self.network.attention_map(*batch)[0].float().cpu()

    def _in_pieces(self, text: str, spans: list[str]) -> list[Part]:
        vocabulary = self.vocabularies.source
        (tokens,) = vocabulary.encode([text])
        marks = vocabulary.placeholders[: len(spans)]
        parts = []
        for piece in np.array_split(tokens[:-1], math.ceil(len(tokens) / self.longest_source)):
            own_marks = [token for token in piece.tolist() if token in marks]
            renumbered = dict(zip(own_marks, marks, strict=False))  # Each piece starts at the first placeholder.
            own_tokens = [renumbered.get(token, token) for token in piece.tolist()]
            parts.append(Part([*own_tokens, END], [spans[marks.index(mark)] for mark in own_marks]))
        return parts

    @torch.no_grad()
    def search(self, parts: list[Part], beam: int, length_penalty: float, count: int = 1) -> list[list[Hypothesis]]:
        """Return each part's best hypotheses. Parts of like length are searched together."""
        found: dict[int, list[Hypothesis]] = {}
        marks = self.vocabularies.target.placeholders
        sentences = Sentences.of([part.tokens for part in parts])
        for indices in by_length(sentences.lengths, TOKENS_AT_ONCE, _HYPOTHESES_AT_ONCE // beam):
            source = sentences[indices].to(self.network.device)
            limits_B = (source.lengths * self.stretch).long() + _SPARE_TOKENS
            decoding: Decoding = self.network.decoding(source)
            if marks:
                spans_B = limits_B.new_tensor([len(parts[index].spans) for index in indices])
                owed_B1P = torch.arange(len(marks), device=spans_B.device) < spans_B[:, None, None]
                decoding = EachPlaceholderOnce(decoding, limits_B.new_tensor(marks), owed_B1P)
            found |= zip(indices.tolist(), beam_search(decoding, limits_B, beam, length_penalty, count), strict=True)
        for index, part in enumerate(parts):
            if part.spans:
                text = self.vocabularies.source.decode(part.tokens)
                if not any(letter.isalpha() for letter in text):  # Only the spans are there, so nothing is translated.
                    found[index] = [Hypothesis(0.0, self.vocabularies.target.encode([text])[0])]
        return [found[index] for index in range(len(parts))]

    def _put_together(self, parts: list[Part], found: list[list[Hypothesis]], count: int) -> dict[str, float]:
        """Join the hypotheses of a line's parts, and average their scores. Several ways to spell a text count once."""
        best = {"": 0.0}
        for part, hypotheses in zip(parts, found, strict=True):
            longer = []
            for score, tokens in hypotheses:
                text = self.vocabularies.target.decode(tokens)
                if part.spans:
                    text = restore(text, part.spans)
                if part.tags:
                    text = self._with_tags(text, tokens, part)
                longer += [(so_far + score / len(parts), joined(start, text)) for start, so_far in best.items()]
            scores = {text: score for score, text in sorted(longer)}  # The last of each text, its best, stays.
            best = dict(sorted(scores.items(), key=lambda entry: -entry[1])[:count])
        return best

    def _with_tags(self, translation: str, tokens: list[int], part: Part) -> str:
        def stops(vocabulary: Vocabulary, tokens: list[int]) -> np.ndarray:
            starts = (vocabulary.decode(tokens[: count + 1]) for count in range(len(tokens)))
            return np.array([size(shown(text, part.spans)) for text in starts])

        tokens = tokens or [END]
        weights = self.attention(part.tokens, tokens)[:, :-1].numpy()  # without the source's end token
        source_stops = stops(self.vocabularies.source, part.tokens[:-1])
        return with_tags(translation, list(part.tags), source_stops, stops(self.vocabularies.target, tokens), weights)
