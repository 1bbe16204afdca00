"""What the causal models add to building a run: defaults that follow from the data, LoRA, and recomputation."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from lmtrain.core import build
from lmtrain.core import settings as checking
from lmtrain.core.build import Values, build_data
from lmtrain.core.module import TaskModule
from lmtrain.errors import UserError
from lmtrain.text.corpus.prepare import Corpus
from lmtrain.text.data import TextData
from lmtrain.text.modules import LanguageModule
from lmtrain.text.networks.lora import Lora
from lmtrain.text.trained import TrainedTextModel

__all__ = ["Options", "build_data", "build_module", "suited_defaults"]

_CHAT_CONTEXT = 1024
_PRETRAINED_ON_CHATS = {
    "data.batch_size": 8,
    "data.val_limit": 32,
    "epoch_limit": 2,
    "eval_every": 50,
    "checkpoint_every": 100,
}
_LORA_RATE = 5e-4
# Bytes of activations. Eight long conversations would take ten gigabytes of them, even in a small pretrained model.
_KEPT_WITH_LORA, _KEPT_WITH_CHATS = 2e8, 1e9


@dataclass(frozen=True)
class Options:
    """The further top-level settings of `transformer_lm`."""

    lora: Lora = field(default_factory=Lora)
    activation_checkpointing: Literal["auto"] | bool = "auto"


def suited_defaults(values: Values, source: TrainedTextModel | None) -> dict[str, Any]:
    """Return the defaults that suit conversations and adapters, by dotted name."""
    defaults: dict[str, Any] = {}
    if checking.build(Options, values).lora.rank:
        if source is None:
            raise UserError("lora.rank adapts a model that is trained already. Name one with init_from=.")
        defaults["optim.lr"] = _LORA_RATE
    if _holds_chats(values["data"]):
        is_pretrained = source and source.is_pretrained
        context = min(_CHAT_CONTEXT, source.positions) if source and is_pretrained else _CHAT_CONTEXT
        defaults |= {"data.mode": "chats", "data.context": context} | (_PRETRAINED_ON_CHATS if is_pretrained else {})
    return defaults


def _holds_chats(data: Mapping[str, Any]) -> bool:
    with suppress(UserError):  # reading the data will raise it again, in its place
        corpus = checking.build(Corpus, data)
        has_files = corpus.path or corpus.hub
        return corpus.mode == "chats" or bool(has_files and corpus.sources()["train"].holds_chats(corpus.text_column))
    return False


def build_module(values: Values, data: TextData, parts: Values) -> TaskModule:
    module, options = build.build_module(values, data, parts), checking.build(Options, values)
    assert isinstance(module, LanguageModule)
    module.lora = options.lora
    if options.activation_checkpointing is True:
        module.network.recompute_activations()
    elif options.activation_checkpointing and (options.lora.rank or data.mode == "chats"):
        module.network.recompute_activations(_KEPT_WITH_LORA if options.lora.rank else _KEPT_WITH_CHATS)
    return module
