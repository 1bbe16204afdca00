"""What every trained text model can do: be stored, be opened, and score text."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, Self

import torch

from lmtrain.core.batches import scoring_batches
from lmtrain.core.errors import UserError, first_line
from lmtrain.core.files import read_json, write_json, write_text
from lmtrain.core.settings import build, checked
from lmtrain.core.stored import WEIGHTS_FILE, TrainedModel, load_weights, read_safetensors, scored_on, write_safetensors
from lmtrain.text import readers, sources, tokenizer, transformers_format
from lmtrain.text.config import ClassicConfig, MaskedConfig, RecursiveConfig, TextConfig, TransformerConfig
from lmtrain.text.corpus import Corpus, Prepared, documents_of
from lmtrain.text.examples import Batch, Examples, Masked, scoring_batch_size
from lmtrain.text.line_filter import LineFilter
from lmtrain.text.recursions import MixtureOfRecursions
from lmtrain.text.spool import Spool
from lmtrain.text.token_files import write_tokens
from lmtrain.text.tokenizer import TextTokenizer
from lmtrain.text.transformer import ClassicTransformer, MaskedTransformer, TextNetwork, Transformer

log = logging.getLogger(__name__)

BASELINE = "guessing by token frequency alone (a unigram model)"
_FOREIGN_CONTEXT = 2048  # the most that a model of transformers is given, as a longer one takes gigabytes
# Our own recipe, Muon at a high rate, makes a pretrained model worse, and at its size costs most of a step.
_FOR_PRETRAINED = {"_target_": "lmtrain.core.optim.adamw", "lr": 1e-4, "betas": [0.9, 0.99], "weight_decay": 0.0}
_NETWORKS: dict[type[TextConfig], Any] = {
    TransformerConfig: Transformer,
    MaskedConfig: MaskedTransformer,
    RecursiveConfig: MixtureOfRecursions,
    ClassicConfig: ClassicTransformer,
}


def new_network(config: TextConfig, vocab_size: int) -> TextNetwork:
    return _NETWORKS[type(config)](config, vocab_size)


class TrainedTextModel(TrainedModel):
    network: TextNetwork

    def __init__(self, network: TextNetwork, tokenizer: TextTokenizer, data: dict[str, Any]) -> None:
        super().__init__(network, data)
        self.kind = network.config.kind
        self.tokenizer = tokenizer
        self.context: int = data["context"]

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path) -> Self:
        model = cls._untrained(
            checkpoint["kind"], checkpoint["model"], checkpoint["tokenizer"], checkpoint["data"], path
        )
        load_weights(model.network, checkpoint["state_dict"], path)
        return model

    @classmethod
    def from_folder(cls, folder: Path, data: dict[str, Any]) -> Self:
        settings, path = read_json(folder / "config.json"), folder / tokenizer.FILE
        if "model_type" in settings:
            context = min(settings.get("max_position_embeddings", _FOREIGN_CONTEXT), _FOREIGN_CONTEXT)
            return cls(*transformers_format.read(folder), data or {"context": context, "mode": "packed"})
        if not path.is_file():
            raise UserError(f"{path} is missing. Restore it from a copy.")
        definition = path.read_text("utf-8", errors="replace")
        model = cls._untrained(settings.pop("kind", None), settings, definition, data, folder)
        load_weights(model.network, read_safetensors(folder / WEIGHTS_FILE), folder / WEIGHTS_FILE)
        return model

    @classmethod
    def _untrained(cls, kind: str, settings: dict[str, Any], definition: str, data: dict[str, Any], path: Path) -> Self:
        try:
            config = {config.kind: config for config in _NETWORKS}[kind]
            vocabulary = TextTokenizer(definition)
            network = new_network(config(**checked(config, settings)), vocabulary.size)
            return cls(network.eval(), vocabulary, data)
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise UserError(
                f"{path} does not describe a model: {first_line(error)}. Restore it from a copy."
            ) from error

    def save_network(self, folder: Path) -> None:
        if type(self.network) is Transformer:
            transformers_format.write(folder, self.network, self.tokenizer, self.context)
            return
        write_safetensors(folder / WEIGHTS_FILE, self.network.state_dict())
        write_text(folder / tokenizer.FILE, self.tokenizer.definition)
        write_json(folder / "config.json", {"kind": self.kind} | self.network_config())

    def network_config(self) -> dict[str, Any]:
        return asdict(self.network.config)

    def inherited_settings(self) -> dict[str, dict[str, Any]]:
        if "fingerprint" not in self.data:
            return {"model": self.network.config.sizes, "optim": _FOR_PRETRAINED}
        return {"model": self.network.config.sizes, "data": {"context": self.context, "mode": self.data["mode"]}}

    def evaluate(self, source: Any = None, encoding: str = "utf-8", text_column: str | None = None) -> dict[str, Any]:
        """On a path, a list of documents, a table, or a string of several lines. No filter applies to those."""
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
        def prepare() -> Prepared:
            corpus = build(Corpus, {setting.name: self.data[setting.name] for setting in fields(Corpus)})
            return corpus.prepare(None if corpus.tokenizer == "bpe" else self.tokenizer)

        prepared = self.read_again(prepare, lambda found: found.fingerprint)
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


def scored_text(metrics: dict[str, Any]) -> str:
    return scored_on(metrics, "this text")


def _source(source: Any, encoding: str, column: str) -> sources.Source:
    if isinstance(source, str) and (
        "\n" in source or max(map(len, os.fsencode(source).split(b"/"))) > 255
    ):  # no path is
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
