"""What every trained language model can do: be stored, be opened, and score text.

It also holds the way that a model of text, the classifier too, opens the texts that its methods are given.
"""

import copy
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, Self, TypedDict

import torch

from lmtrain.core.batches import scoring_batches
from lmtrain.core.byte_level import read_definition
from lmtrain.core.settings import build
from lmtrain.core.stored import BEST_MODEL, RUN_FILE, WEIGHTS_FILE, TrainedModel, locate, read_versioned
from lmtrain.core.weights import NoLargerThan, Weights, load_weights, weights_fingerprint, write_safetensors
from lmtrain.errors import UserError, as_user_error
from lmtrain.files.text import split_at
from lmtrain.files.writing import write_json, write_text
from lmtrain.loading import load_model
from lmtrain.text import tokenizer
from lmtrain.text.chat.token_files import conversations_of, describe_notes, write_chats
from lmtrain.text.config import ClassicConfig, MaskedConfig, RecursiveConfig, TextConfig, TransformerConfig
from lmtrain.text.corpus import sources
from lmtrain.text.corpus.prepare import Corpus, LineFilter, PreparedCorpus, documents_of
from lmtrain.text.corpus.token_files import Spool, write_tokens
from lmtrain.text.examples import Examples, Masked, Scorer, on_device, scoring_batch_size
from lmtrain.text.formats import transformers_folder
from lmtrain.text.model_tokenizer import ModelTokenizer, open_tokenizer
from lmtrain.text.networks.lora import Lora, add_adapters, merged_weights
from lmtrain.text.networks.recursions import MixtureOfRecursions
from lmtrain.text.networks.transformer import (
    ClassicTransformer,
    MaskedTransformer,
    TextNetwork,
    Transformer,
)
from lmtrain.text.networks.transformers_models import TransformersEncoder, TransformersModel
from lmtrain.text.tokenizer import TextTokenizer

log = logging.getLogger(__name__)

BASELINE = "guessing by token frequency alone (a unigram model)"
_FOREIGN_CONTEXT = 2048  # the most that a model of transformers is scored with, as a longer one takes gigabytes
INHERITED = "init_from"  # what a fine-tune records as its `tokenizer` setting
_NETWORKS: dict[type[TextConfig], Any] = {
    TransformerConfig: Transformer,
    MaskedConfig: MaskedTransformer,
    RecursiveConfig: MixtureOfRecursions,
    ClassicConfig: ClassicTransformer,
}


class TableOptions(TypedDict, total=False):
    """The keywords that say how a method reads its texts."""

    encoding: str
    text_column: str | None


def text_column_of(data: dict[str, Any], given: str | None) -> str:
    """Return the column that was given, or else the one of training. Another tool's model has recorded none."""
    return given or data.get("text_column") or "text"


def open_texts(
    source: Any,
    data: dict[str, Any],
    *,
    keeps_blanks: bool = False,
    keeps_records: bool = False,
    encoding: str | None = None,
    text_column: str | None = None,
) -> sources.Source:
    """Open what a method is given. `data` is the model's record of its training data."""
    column = text_column_of(data, text_column)
    return sources.source_of(source, encoding, column, keeps_blanks=keeps_blanks, keeps_records=keeps_records)


def rows_of_text(source: sources.Source) -> list[str]:
    """Return a text for each row of a table, or for each line of a text file."""
    documents = source.documents()
    if source.is_one_text:
        return list(split_at("\n", next(documents)))
    return ["".join(pieces) for pieces in documents]


def network_for(config: TextConfig, vocabulary: TextTokenizer) -> TextNetwork:
    if isinstance(config, MaskedConfig) and config.transformers:
        assert isinstance(vocabulary, ModelTokenizer)
        network = TransformersEncoder(config, vocabulary.size)
        network.tokenizer = vocabulary
        return network
    return new_network(config, vocabulary.size)


def new_network(config: TextConfig, vocab_size: int) -> TextNetwork:
    if isinstance(config, TransformerConfig) and config.transformers:
        return TransformersModel(config, vocab_size)
    nearest = next(base for base in type(config).__mro__ if base in _NETWORKS)  # the config may be a user's subclass
    return _NETWORKS[nearest](config, vocab_size)


class TrainedTextModel(TrainedModel):
    network: TextNetwork
    takes_16_bits = True

    def __init__(self, network: TextNetwork, tokenizer: TextTokenizer, data: dict[str, Any]) -> None:
        super().__init__(network, data)
        self.kind = network.config.kind
        self.tokenizer = tokenizer
        self.context: int = data["context"]

    @property
    def positions(self) -> int:
        """The most tokens that it reads at once. A fine-tune on shorter samples keeps a pretrained model's reach."""
        return max(self.context, self.tokenizer.positions or 0)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        config = next(config for config in _NETWORKS if config.kind == record["kind"])
        vocabulary = open_tokenizer(record["tokenizer"], record.get("conventions"))
        return cls(network_for(build(config, record["model"]), vocabulary), vocabulary, record["data"])

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], path: Path) -> Self:
        """A LoRA checkpoint holds only adapters, which are merged into the weights of its base model."""
        if "base" not in checkpoint:
            return super().from_checkpoint(checkpoint, path)
        base = _open_base(checkpoint["base"], path)
        with as_user_error(f"{path} does not describe a model", "Restore it from a copy."):
            lora = build(Lora, checkpoint["lora"])
        model = cls.build_for(checkpoint, path, base.network.parameters())
        adapted = copy.deepcopy(model.network)
        with NoLargerThan([weight.numel() for weight in checkpoint["state_dict"].values()], path):
            add_adapters(adapted, lora)
        adapters = {name.removeprefix("network."): weight for name, weight in checkpoint["state_dict"].items()}
        load_weights(adapted, base.weights_for(model.network, model.tokenizer) | adapters, path)
        model.network.eval().load_state_dict(merged_weights(adapted))
        return model

    @classmethod
    def check_folder(cls, folder: Path) -> None:
        if transformers_folder.is_theirs(folder):
            transformers_folder.read_config(folder)

    @classmethod
    def from_folder(cls, folder: Path, record: dict[str, Any]) -> Self:
        if not transformers_folder.is_theirs(folder):
            return super().from_folder(folder, record | {"tokenizer": read_definition(folder / tokenizer.FILE)})
        config, size = transformers_folder.read_config(folder)
        network = transformers_folder.read_network(folder, config, size)  # first, as it checks the size
        if "data" in record and not record.get("conventions"):  # We trained it, and tokenizer.json says all.
            vocabulary = TextTokenizer.of_model(folder / tokenizer.FILE, size)
        else:
            vocabulary = transformers_folder.read_tokenizer(folder, size)
        data = {"context": min(vocabulary.positions or _FOREIGN_CONTEXT, _FOREIGN_CONTEXT), "mode": "packed"}
        return cls(network, vocabulary, record.get("data") or data)

    def weights_for(self, network: TextNetwork, vocabulary: TextTokenizer) -> Weights:
        """Return the weights for a network whose vocabulary may also have ChatML's two tokens, in new or spare rows.

        The end of a turn starts as the end of a text, which lets even a frozen embedding learn to stop.
        """
        weights = self.network.state_dict()
        added = vocabulary.tokens_beyond(self.tokenizer)
        if not added:
            return weights
        by_token = {weight for layer in network.token_layers() for weight in layer.parameters()}
        for name, wanted in network.named_parameters(remove_duplicate=False):
            old = weights.get(name)
            if old is None or old.ndim == 0:
                continue
            has_row_per_token = wanted in by_token or len(old) == self.tokenizer.size < len(wanted)
            if has_row_per_token:
                new = torch.cat([old, old.new_zeros(len(wanted) - len(old), *old.shape[1:])])
                for token in added:
                    new[token] = old[self.tokenizer.end] if token == vocabulary.end else old.mean(0)
                weights[name] = new
        return weights

    def vocabulary_record(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.definition}

    def record(self) -> dict[str, Any]:
        return super().record() | ({"conventions": self.tokenizer.conventions} if self.tokenizer.conventions else {})

    def save_network(self, folder: Path) -> None:
        if type(self.network) in (Transformer, TransformersModel):
            transformers_folder.write(folder, self.network, self.tokenizer, self.context)
            return
        write_safetensors(folder / WEIGHTS_FILE, self.network.state_dict())
        write_text(folder / tokenizer.FILE, self.tokenizer.definition)
        write_json(folder / "config.json", {"kind": self.kind} | self.network_config())

    def evaluate(
        self, source: Any = None, encoding: str | None = None, text_column: str | None = None
    ) -> dict[str, Any]:
        """Measure how well the model predicts text, beside a unigram model.

        Args:
            source: A path, a list of documents or chats, a DataFrame, a Dataset, or a string of several lines. No
                line filter applies to it. By default, the test split of training, or else its validation split.
            encoding: The text encoding of the files. By default it is detected.
            text_column: The column of a table that holds the text. By default, as in training.

        Returns:
            `loss`, and `bits_per_byte` or a masked model's `accuracy`, each with its `baseline_`; the number of
            `tokens`; and the `split`. On its own held-out text, a causal model also gives `ppmd_bits_per_byte`.

        Example:
            >>> model.evaluate(["a document", "another"])["loss"]
        """
        if source is None:
            prepared = self._own_corpus()
            split = "test" if "test" in prepared.splits else "val"
            examples = Examples.of(prepared.splits[split], self.data["mode"], self.context)
            return self._score(examples) | self._rivals(prepared, examples) | {"split": split}
        found = open_texts(source, self.data, encoding=encoding, text_column=text_column)
        with TemporaryDirectory() as folder:
            if self.holds_chats(found, text_column):
                examples = self._examples_of_chats(found, Path(folder))
            else:
                examples = self._examples_of_text(found, Path(folder))
            return self._score(examples) | {"split": "file"}

    def _examples_of_chats(self, source: sources.Source, folder: Path) -> Examples:
        losses = Counter[str]()
        chats = conversations_of(source, losses)
        file = write_chats(folder / "given", chats, self.chat_tokenizer, self.positions, losses)
        if losses.total():
            log.warning(f"Conversations: {describe_notes(losses)}.")
        return Examples.of(file, "chats", self.positions)

    def _examples_of_text(self, source: sources.Source, folder: Path) -> Examples:
        mode: Any = "packed" if self.data["mode"] == "chats" else self.data["mode"]
        with TemporaryFile(dir=folder) as scratch:
            spool = Spool.write(scratch, documents_of(source, mode, LineFilter(), set(), Counter()))
            if not len(spool):
                raise UserError(f"There is no text in {source.name}. Give some to score.")
            file = write_tokens(folder / "tokens", spool, self.tokenizer)
        return Examples.of(file, mode, self.context)

    @property
    def chat_tokenizer(self) -> ModelTokenizer:
        if not (isinstance(self.tokenizer, ModelTokenizer) and self.tokenizer.template_source):
            raise UserError(
                "This model has no chat template, so it has not learnt to hold a conversation. Fine-tune it on some, "
                "with init_from= and data.path=chats.jsonl, or use generate."
            )
        return self.tokenizer

    def holds_chats(self, source: sources.Source, text_column: str | None) -> bool:
        """A model of chats takes a record for a conversation even if it has a text as well."""
        if self.data["mode"] == "chats":
            return source.holds_chats(text_column or "")
        if self.is_foreign and isinstance(self.tokenizer, ModelTokenizer) and self.tokenizer.template_source:
            return source.holds_chats(text_column)
        return source.holds_chats(text_column_of(self.data, text_column))

    def _own_corpus(self) -> PreparedCorpus:
        def prepare() -> PreparedCorpus:
            corpus = build(Corpus, self.data | {"chat_template": None})  # The tokenizer has the template.
            return corpus.prepare(None if corpus.tokenizer == "bpe" and corpus.mode != "chats" else self.tokenizer)

        return self.reread_data(prepare, lambda found: found.fingerprint)

    def _rivals(self, corpus: PreparedCorpus, held_out: Examples) -> dict[str, float]:
        """Score the rivals that need the training text."""
        return {}

    @torch.no_grad()
    def _score(self, spans: Examples) -> dict[str, Any]:
        config = self.network.config
        device = self.network.device
        examples = Masked(spans) if isinstance(config, MaskedConfig) else spans
        # Another tool's model has no counts of training tokens, so its baseline counts those of this text.
        counts = self.data.get("token_counts") or spans.tokens.counts().tolist()
        scorer = Scorer(config, self.tokenizer, counts).to(device)
        totals = scorer.zeros()
        for indices in scoring_batches(len(examples), scoring_batch_size(self.context)):
            with self.autocast():
                scorer.add(totals, self.network, on_device(examples[indices], device))
        scores = {name: score.item() for name, score in scorer.scores(totals).items()}
        return scores | {"tokens": int(totals["tokens"])}


def _open_base(base: dict[str, str], path: Path) -> TrainedTextModel:
    """Open the model that a checkpoint's adapters belong to, also if it has moved. Its fingerprint identifies it."""
    problems = []
    for location in dict.fromkeys(_places_of_base(base["location"], path.absolute())):
        try:
            if locate(location).resolve() == path.resolve():
                raise UserError("This run has taken its place.")
            model = load_model(location)
        except UserError as error:
            problems.append(f"which does not open. {error}")
            continue
        if isinstance(model, TrainedTextModel) and weights_fingerprint(model.network) == base["fingerprint"]:
            return model
        problems.append("whose weights have changed since.")
    raise UserError(
        f"{path} holds adapters for {base['location']}, {problems[0]} The run's {BEST_MODEL} folder needs no other "
        "model. If the base has moved, give the training command again, with its new place in init_from."
    )


def _places_of_base(location: str, checkpoint: Path) -> Iterator[str]:
    """Yield where the base was, where the training command last had it, and where it is if it moved with the run."""
    yield location
    with suppress(UserError, KeyError):
        yield str(read_versioned(checkpoint.parent.parent / RUN_FILE)["settings"]["init_from"])
    parts = Path(location).parts
    for first in range(1, len(parts)):
        moved = (folder.joinpath(*parts[first:]) for folder in checkpoint.parents)
        yield from (str(place) for place in moved if os.path.exists(place))  # noqa: PTH110 (it never raises)
