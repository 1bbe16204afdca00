"""The defaults of the text models that conf/ cannot hold, as they follow from the data or from `init_from`.

Each function whose name ends in `defaults` is one task's `defaults`. It returns settings by dotted name, and a mapping
for a whole section.
"""

from contextlib import suppress
from typing import Any

from lmtrain.core.settings import Values, build
from lmtrain.core.stored import TrainedModel
from lmtrain.errors import UserError
from lmtrain.text.corpus.prepare import Corpus
from lmtrain.text.trained import TrainedTextModel

# Our own recipe, Muon at a high rate, makes a pretrained model worse, and at its size costs most of a step.
_PRETRAINED_OPTIMIZER = {"_target_": "lmtrain.core.optim.adamw", "lr": 1e-4}
_LORA_RATE = 5e-4
_ENCODER_RATE = 2e-4
_ENCODER_WIDTH = 384  # MiniLM's, for which that rate was chosen. A wider encoder needs a lower one.
_CHAT_CONTEXT = 1024
_PRETRAINED_ON_CHATS = {
    "data.batch_size": 8,
    "data.val_limit": 32,
    "epoch_limit": 2,
    "eval_every": 50,
    "checkpoint_every": 100,
}
_PRETRAINED_CLASSIFIER = {
    "model.dropout": 0.0,
    "model.mask_ratio": 0.1,
    "trainer.max_steps": 1300,
    "epoch_limit": 10,
    "eval_every": 260,
    "checkpoint_every": 260,
}


def transformer_defaults(values: Values, source: TrainedTextModel | None) -> dict[str, Any]:
    defaults: dict[str, Any] = {"data.words": "standard"}  # llama.cpp knows this way to cut text into words
    if source and source.is_pretrained:
        defaults["optim"] = _PRETRAINED_OPTIMIZER | {"betas": [0.9, 0.99], "weight_decay": 0.0}
    if values.get("lora.rank"):
        if source is None:
            raise UserError("lora.rank adapts a model that is trained already. Name one with init_from=.")
        defaults["optim.lr"] = _LORA_RATE
    return defaults | causal_defaults(values, source)


def causal_defaults(values: Values, source: TrainedTextModel | None) -> dict[str, Any]:
    if not _holds_chats(values["data"]):
        return _samples_as_in(source)
    if source and source.is_pretrained:
        return {"data.mode": "chats", "data.context": chat_context(source)} | _PRETRAINED_ON_CHATS
    return {"data.mode": "chats", "data.context": chat_context(source)}


def chat_context(source: TrainedTextModel | None) -> int:
    return min(_CHAT_CONTEXT, source.positions) if source and source.is_pretrained else _CHAT_CONTEXT


def masked_defaults(values: Values, source: TrainedTextModel | None) -> dict[str, Any]:
    defaults = _samples_as_in(source)
    if source and source.is_pretrained:
        defaults["optim"] = _PRETRAINED_OPTIMIZER
    return defaults


def classifier_defaults(values: Values, source: TrainedModel | None) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if source and source.is_pretrained:
        defaults["optim"] = _PRETRAINED_OPTIMIZER
    if source and source.network.config.transformers:
        rate = _ENCODER_RATE * min(1, _ENCODER_WIDTH / source.network.config.width) ** 2
        defaults |= {"optim.lr": rate} | _PRETRAINED_CLASSIFIER
    return defaults


def _samples_as_in(source: TrainedTextModel | None) -> dict[str, Any]:
    """A fine-tune on plain text cuts its samples as its model did."""
    if source is None or source.is_foreign or source.data["mode"] == "chats":
        return {}
    return {"data.context": source.context, "data.mode": source.data["mode"]}


def _holds_chats(data: Values) -> bool:
    with suppress(UserError):  # reading the data will raise it again, in its place
        corpus = build(Corpus, data)
        if corpus.mode == "chats":
            return True
        if corpus.path or corpus.hub:
            return corpus.sources()["train"].holds_chats(corpus.text_column)
    return False
