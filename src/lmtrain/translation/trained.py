"""A trained translator and its verbs: what `lmtrain.load` returns for one."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmtrain.core.errors import UserError, first_line
from lmtrain.core.files import read_json, write_json, write_text
from lmtrain.core.settings import Count, NonNegative, checked
from lmtrain.core.stored import WEIGHTS_FILE, TrainedModel, load_weights, read_safetensors, scored_on, write_safetensors
from lmtrain.core.text_files import whole_characters
from lmtrain.translation import sources
from lmtrain.translation.batches import Sentences, TokenPairs, by_length
from lmtrain.translation.config import TranslatorConfig
from lmtrain.translation.corpus import Corpus
from lmtrain.translation.network import Translator
from lmtrain.translation.pairs import Pairs, fingerprint, tidy
from lmtrain.translation.scoring import BASELINE, Scorer
from lmtrain.translation.search import beam_search
from lmtrain.translation.sides import Sides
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
    kind = TranslatorConfig.kind
    network: Translator

    def __init__(self, network: Translator, vocabularies: Vocabularies, data: dict[str, Any]) -> None:
        super().__init__(network, data)
        self.vocabularies = vocabularies

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path) -> Self:
        model = cls._untrained(checkpoint["model"], checkpoint["tokenizers"], checkpoint["data"], path)
        load_weights(model.network, checkpoint["state_dict"], path)
        return model

    @classmethod
    def from_folder(cls, folder: Path, data: dict[str, Any]) -> Self:
        definitions = ((folder / name).read_text("utf-8") for name in _FILES)
        model = cls._untrained(read_json(folder / "config.json"), definitions, data, folder)
        load_weights(model.network, read_safetensors(folder / WEIGHTS_FILE), folder / WEIGHTS_FILE)
        return model

    @classmethod
    def _untrained(cls, settings: dict[str, Any], definitions: Iterable[str], data: dict[str, Any], path: Path) -> Self:
        try:
            vocabularies = Vocabularies(*map(Vocabulary, definitions))
            network = Translator(TranslatorConfig(**checked(TranslatorConfig, settings)), *vocabularies.sizes)
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise UserError(
                f"{path} does not describe a model: {first_line(error)}. Restore it from a copy."
            ) from error
        return cls(network.eval(), vocabularies, data)

    def save_network(self, folder: Path) -> None:
        write_safetensors(folder / WEIGHTS_FILE, self.network.state_dict())
        for name, vocabulary in zip(_FILES, self.vocabularies, strict=True):
            write_text(folder / name, vocabulary.definition)
        write_json(folder / "config.json", self.network_config())

    def network_config(self) -> dict[str, Any]:
        return asdict(self.network.config)

    def inherited_settings(self) -> dict[str, dict[str, Any]]:
        return {"model": self.network.config.sizes}

    @overload
    def translate(self, text: str, beam: int = ..., length_penalty: float = ...) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def translate(self, text: Iterable[str], beam: int = ..., length_penalty: float = ...) -> list[str]: ...
    def translate(
        self, text: str | Iterable[str], beam: int = BEAM, length_penalty: float = LENGTH_PENALTY
    ) -> str | list[str]:
        """A string line by line, or a translation for each of several."""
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
        """A translation for each line, reading so many at once."""
        options = checked(self.stream, {"beam": beam, "length_penalty": length_penalty})
        if options["beam"] > MAX_BEAM or options["length_penalty"] > 10:
            raise UserError(f"The beam can be at most {MAX_BEAM}, and the length penalty 10. Lower them.")
        numbered = enumerate(lines, 1)
        while block := list(islice(numbered, at_once)):
            parts = [self._parts(line, number) for number, line in block]
            outputs = iter(self._search([*chain.from_iterable(parts)], **options))
            yield from (self.vocabularies.target.decode(chain(*islice(outputs, len(line)))) for line in parts)

    def _parts(self, line: str, number: int) -> list[list[int]]:
        """A line longer than any in training goes sentence by sentence, and such a sentence piece by piece."""
        if not isinstance(line, str):
            raise UserError(f"Line {number:,} is {line!r}, which is not text. Give strings alone.")
        vocabulary, longest = self.vocabularies.source, self.data["longest_source"]
        line = tidy(whole_characters(line, f"Line {number:,}"))
        if len((whole := vocabulary.encode([line]))[0]) <= longest:
            return whole if line else []
        sentences = vocabulary.encode(filter(None, map(tidy, _SENTENCE_END.split(line))))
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
        """The tokens of a sentence and of its translation, and how much each of the second looked at the first."""
        if not self.network.config.attention or not tidy(sentence):
            raise UserError("An attention map needs a model with attention, and a sentence. One of them is missing.")
        rows = self._parts(sentence, 1)[:1]
        output = [*self._search(rows, BEAM, LENGTH_PENALTY)[0], END]
        batch = (Sentences.of(side)[np.arange(1)].to(self.network.device) for side in (rows, [output]))
        source, target = self.vocabularies
        return source.spell(rows[0]), target.spell(output), self.network.attention_map(*batch)[0].cpu()

    def attention_figure(self, sentence: str) -> "Figure":
        from lmtrain.translation import pictures  # matplotlib is slow to import

        return pictures.attention_map(*self.attention(sentence))

    @torch.no_grad()
    def nats(self, sentences: Sequence[str], references: Sequence[str]) -> tuple[float, int]:
        """The summed loss of the references, without smoothing, and the number of their tokens."""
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
        """On a path, a DataFrame, a Dataset, or a list of pairs."""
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
        corpus = Corpus(**{setting.name: self.data[setting.name] for setting in fields(Corpus)})
        splits = self.read_again(lambda: corpus.read(self.data["languages"])[0], fingerprint)
        split = "test" if "test" in splits else "val"
        return split, splits[split]

    def describe(self, metrics: dict[str, Any]) -> str:
        scored = scored_on(metrics, "this corpus")
        return (
            f"On {scored} ({metrics['pairs']:,} pairs) the model scores {metrics['bleu']:.1f} BLEU and "
            f"{metrics['chrf']:.1f} chrF, beside {metrics['baseline_bleu']:.1f} and {metrics['baseline_chrf']:.1f} "
            f"for {BASELINE}."
        )
