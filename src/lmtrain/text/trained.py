"""What every trained text model can do: be stored, be opened, and score text."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, Self

import torch

from lmtrain.core.batches import scoring_batches
from lmtrain.core.byte_level import is_ours, read_definition
from lmtrain.core.settings import build
from lmtrain.core.stored import WEIGHTS_FILE, TrainedModel
from lmtrain.core.weights import write_safetensors
from lmtrain.errors import UserError
from lmtrain.files.writing import read_json, write_json, write_text
from lmtrain.text import tokenizer
from lmtrain.text.config import ClassicConfig, MaskedConfig, RecursiveConfig, TextConfig, TransformerConfig
from lmtrain.text.corpus import readers, sources
from lmtrain.text.corpus.line_filter import LineFilter
from lmtrain.text.corpus.prepare import Corpus, PreparedCorpus, documents_of
from lmtrain.text.corpus.spool import Spool
from lmtrain.text.corpus.token_files import write_tokens
from lmtrain.text.examples import Batch, Examples, Masked, scoring_batch_size
from lmtrain.text.formats import transformers_folder
from lmtrain.text.networks.recursions import MixtureOfRecursions
from lmtrain.text.networks.transformer import ClassicTransformer, MaskedTransformer, TextNetwork, Transformer
from lmtrain.text.tokenizer import TextTokenizer

log = logging.getLogger(__name__)

BASELINE = "guessing by token frequency alone (a unigram model)"
_FOREIGN_CONTEXT = 2048  # the most that a model of transformers is given, as a longer one takes gigabytes
INHERITED = "init_from"  # what a fine-tune records as its `tokenizer` setting
_NETWORKS: dict[type[TextConfig], Any] = {
    TransformerConfig: Transformer,
    MaskedConfig: MaskedTransformer,
    RecursiveConfig: MixtureOfRecursions,
    ClassicConfig: ClassicTransformer,
}


def new_network(config: TextConfig, vocab_size: int) -> TextNetwork:
    nearest = next(base for base in type(config).__mro__ if base in _NETWORKS)  # the config may be a user's subclass
    return _NETWORKS[nearest](config, vocab_size)


class TrainedTextModel(TrainedModel):
    network: TextNetwork

    def __init__(self, network: TextNetwork, tokenizer: TextTokenizer, data: dict[str, Any]) -> None:
        super().__init__(network, data)
        self.kind = network.config.kind
        self.tokenizer = tokenizer
        self.context: int = data["context"]

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        config = next(config for config in _NETWORKS if config.kind == record["kind"])
        vocabulary = TextTokenizer(record["tokenizer"])
        return cls(new_network(build(config, record["model"]), vocabulary.size), vocabulary, record["data"])

    @classmethod
    def from_folder(cls, folder: Path, record: dict[str, Any]) -> Self:
        settings = read_json(folder / "config.json")
        if "model_type" in settings:
            context = min(settings.get("max_position_embeddings", _FOREIGN_CONTEXT), _FOREIGN_CONTEXT)
            return cls(*transformers_folder.read(folder), record.get("data") or {"context": context, "mode": "packed"})
        return super().from_folder(folder, record | {"tokenizer": read_definition(folder / tokenizer.FILE)})

    def save_network(self, folder: Path) -> None:
        if type(self.network) is Transformer:
            transformers_folder.write(folder, self.network, self.tokenizer, self.context)
            return
        write_safetensors(folder / WEIGHTS_FILE, self.network.state_dict())
        write_text(folder / tokenizer.FILE, self.tokenizer.definition)
        write_json(folder / "config.json", {"kind": self.kind} | self.network_config())

    def inherited_settings(self) -> dict[str, dict[str, Any]]:
        data = {} if self.is_foreign else {"context": self.context, "mode": self.data["mode"]}
        return super().inherited_settings() | {"data": data}

    @property
    def is_pretrained(self) -> bool:
        # The first release did not record it. There, a fine-tune with a tokenizer that is not ours is the sign.
        by_tokenizer = self.data.get("tokenizer") == INHERITED and not is_ours(self.tokenizer.definition)
        return self.is_foreign or self.data.get("pretrained", by_tokenizer)

    def evaluate(self, source: Any = None, encoding: str = "utf-8", text_column: str | None = None) -> dict[str, Any]:
        """Measure how well the model predicts text, beside a unigram model.

        Args:
            source: A path, a list of documents, a DataFrame, a Dataset, or a string of several lines. No line filter
                applies to it. By default, the test split of training, or else its validation split.
            encoding: The text encoding of the files.
            text_column: The column of a table that holds the text. By default, as in training.

        Returns:
            `loss`, and `bits_per_byte` or a masked model's `accuracy`, each with its `baseline_`; the number of
            `tokens`; and the `split`.

        Example:
            >>> model.evaluate(["a document", "another"])["loss"]
        """
        if source is None:
            split, examples = self._held_out()
            return self._score(examples) | {"split": split}
        mode, found = self.data["mode"], _source(source, encoding, text_column or self.data.get("text_column", "text"))
        with TemporaryDirectory() as folder, TemporaryFile(dir=folder) as scratch:
            spool = Spool.write(scratch, documents_of(found, mode, LineFilter(), set(), Counter()))
            if not len(spool):
                raise UserError(f"There is no text in {found.name}. Give some to score.")
            file = write_tokens(Path(folder, "tokens"), spool, self.tokenizer)
            return self._score(Examples.of(file, mode, self.context)) | {"split": "file"}

    def _held_out(self) -> tuple[str, Examples]:
        def prepare() -> PreparedCorpus:
            corpus = build(Corpus, self.data)
            return corpus.prepare(None if corpus.tokenizer == "bpe" else self.tokenizer)

        prepared = self.reread_data(prepare, lambda found: found.fingerprint)
        split = "test" if "test" in prepared.splits else "val"
        return split, Examples.of(prepared.splits[split], self.data["mode"], self.context)

    @torch.no_grad()
    def _score(self, spans: Examples) -> dict[str, Any]:
        from lmtrain.text.scoring import TextScores  # torchmetrics is slow to import

        config, device = self.network.config, self.network.device
        examples = Masked(spans) if isinstance(config, MaskedConfig) else spans
        counts = self.data.get("token_counts") or spans.tokens.counts().tolist()  # the text's own, for want of others
        metric = TextScores(config, self.tokenizer, counts).to(device)
        for indices in scoring_batches(len(examples), scoring_batch_size(self.context)):
            metric.update(self.network, Batch(*(part.to(device) for part in examples[indices])))
        return {name: value.item() for name, value in metric.compute().items()} | {"tokens": int(metric.tokens)}


def _source(source: Any, encoding: str, column: str) -> sources.Source:
    longest_name = max(map(len, os.fsencode(source).split(b"/"))) if isinstance(source, str) else 0
    if isinstance(source, str) and ("\n" in source or longest_name > 255):  # so it cannot be a path
        return sources.from_texts("the string", [source])
    if isinstance(source, str | os.PathLike):
        parts = sources.from_path(source, column, encoding)
        found = parts.get("test") or parts.get("val") or parts["train"]
        if len(parts) > 1:
            log.info(f"Scoring {found.name}")
        return found
    columns = (
        source if isinstance(source, Mapping) else getattr(source, "columns", getattr(source, "column_names", None))
    )
    if columns is not None:  # a dict, a DataFrame or a Dataset
        source = source[readers.find_column(map(str, columns), column, "The table")]
    return sources.from_texts("the texts", list(source.dropna() if hasattr(source, "dropna") else source))
