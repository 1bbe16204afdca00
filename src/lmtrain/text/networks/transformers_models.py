"""The architectures that Hugging Face's transformers runs for us, behind the interface of our own networks.

`TransformersModel` is any causal model that our Transformer is not, and `TransformersEncoder` is BERT or a relative.
Both use transformers' own classes, and never a model's code.

Shapes: B batch, T time, N the real tokens of a batch, D width.
"""

import inspect
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmtrain.core.settings import flatten
from lmtrain.core.weights import NoLargerThan, stored_sizes
from lmtrain.errors import UserError, as_user_error
from lmtrain.text.config import AN_ENCODER, MaskedConfig, TransformerConfig
from lmtrain.text.model_tokenizer import ModelTokenizer
from lmtrain.text.networks.transformer import Hidden, TextNetwork, is_real, real_part

_LARGEST_COUNT = 10_000  # of layers or labels, as transformers makes lists of that length before any weight
_COUNTS = ("layer", "layers", "labels")  # how the names of those settings end
_UNSAFE = ("_map", "_implementation")  # Settings that end so could name classes to import, or kernels to download.
_LOADING = {"use_safetensors": True, "dtype": torch.float32, "output_loading_info": True}
# Each architecture's layers from states to logits are named by one of these.
_HEADS = (["cls"], ["lm_head"], ["vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"])


def causal_class(settings: dict[str, Any]) -> tuple[Any, Any]:
    """Return transformers' class and config for a `config.json`, or refuse a model that is no causal one of its own."""
    name = settings["model_type"]
    transformers = _library(name)
    known = transformers.CONFIG_MAPPING
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(known[name], None) if name in known else None
    if model_class is None or model_class.__name__ not in (settings.get("architectures") or [model_class.__name__]):
        raise UserError(f"It holds a {name} model{_why_not_causal(transformers, settings)}")
    return model_class, their_config(settings)


def _why_not_causal(transformers: Any, settings: dict[str, Any]) -> str:
    causal = "a causal language model, such as HuggingFaceTB/SmolLM2-135M-Instruct"
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        return f" that this transformers lacks, and a model's own code is never run. Upgrade it, or name {causal}."
    config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
    if config_class in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return ", which also takes images, and lmtrain runs models of text alone. Name a text-only one of its family."
    if config_class in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return (
            f", and lmtrain opens no pretrained encoder-decoder. Fine-tune {causal}, on prompts and completions, or "
            "train a translator from nothing with experiment=seq2seq."
        )
    if config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return f", which is an encoder that lmtrain does not open. Name {AN_ENCODER}."
    return f" that does not generate text. Name {causal}."


def require_safetensors(folder: Path) -> None:
    if not any(folder.glob("*.safetensors")):
        pickles = sorted(folder.glob("pytorch_model*.bin"))
        found = f"its weights in {pickles[0].name}" if pickles else "no weights in safetensors"
        raise UserError(
            f"{folder} has {found}, and lmtrain reads only safetensors, since a .bin file can hold code. If you trust "
            "the model, open it in transformers and write it again with save_pretrained."
        )


def _as_loaded(config: Any, model: Any) -> Any:
    """Untie the embeddings in both configs if the stored head differs from them, so that a copy keeps both."""
    head = model.get_output_embeddings()
    is_tied = head is None or head.weight is model.get_input_embeddings().weight
    if is_tied or not getattr(model.config, "tie_word_embeddings", False):
        return config
    model.config.tie_word_embeddings = False
    return replace(config, transformers=json.dumps(json.loads(config.transformers) | {"tie_word_embeddings": False}))


def their_config(settings: dict[str, Any]) -> Any:
    """Return transformers' config for a `config.json`, in float32 and without the settings that could run code."""
    name = settings["model_type"]
    for key, value in flatten(settings).items():
        if key.endswith(_COUNTS) and isinstance(value, int) and value > _LARGEST_COUNT:
            raise UserError(
                f"Its config asks for over {_LARGEST_COUNT:,} layers or labels. Use the config of its weights."
            )
    safe = {key: value for key, value in settings.items() if not key.startswith("_") and not key.endswith(_UNSAFE)}
    known = _library(name).CONFIG_MAPPING
    with as_user_error(f"Transformers refuses the config of this {name} model", "Download it again."):
        return known[name].from_dict(safe | {"dtype": "float32", "torch_dtype": None})


def refuse_missing(weights: Collection[str], folder: Path | None) -> None:
    if weights:
        raise UserError(f"{folder} lacks {min(weights)}. Use weights and a config that were saved together.")


def _library(name: str) -> Any:
    with as_user_error(f"A {name} model needs transformers", "Run pip install 'lmtrain[transformers]'.", ImportError):
        import transformers
    return transformers


class RowCaches:
    """Each row's tokens so far, and transformers' cache of them if the architecture has one."""

    def __init__(self) -> None:
        self.rows: dict[int, tuple[Tensor, Any]] = {}

    def clear(self, row: int) -> None:
        del self.rows[row]


class TransformersModel(TextNetwork):
    """Its states are the logits themselves, because architectures differ in what they do around their last layer."""

    def __init__(self, config: TransformerConfig, vocab_size: int, folder: Path | None = None) -> None:
        super().__init__(config, vocab_size)
        model_class, settings = causal_class(json.loads(str(config.transformers)) | {"vocab_size": vocab_size})
        if folder is None:
            self.model = model_class(settings)
            return
        with as_user_error(f"Cannot read the weights in {folder}", "Copy or download the model again."):
            self.model, report = model_class.from_pretrained(folder, config=settings, **_LOADING)
        refuse_missing(report["missing_keys"], folder)
        self.config = _as_loaded(config, self.model)

    def hidden(self, tokens_BT: Tensor, lengths_B: Tensor, caches: Any = None) -> Hidden:
        if caches is None:  # the padding is on the right, where no real token looks
            mask_BT = torch.ones_like(tokens_BT)
            return Hidden(real_part(self.model(tokens_BT, attention_mask=mask_BT, use_cache=False).logits, lengths_B))
        rows = [(row, tokens_BT[row, :length]) for row, length in enumerate(lengths_B.tolist()) if length]
        return Hidden(torch.cat([self._extend(caches[0], row, new_T) for row, new_T in rows]))

    def _extend(self, caches: RowCaches, row: int, new_T: Tensor) -> Tensor:
        old_T, cache = caches.rows.get(row, (new_T[:0], None))
        all_1T = torch.cat([old_T, new_T])[None]
        # Architectures differ in what they call their cache.
        name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        options = {"attention_mask": torch.ones_like(all_1T), name: cache, "use_cache": True}
        output = self.model(all_1T if cache is None else new_T[None], **options)
        caches.rows[row] = all_1T[0], getattr(output, name, None)
        return output.logits[0, -len(new_T) :]

    def logits(self, states_ND: Tensor) -> Tensor:
        return states_ND.float()

    def token_layers(self) -> list[nn.Module]:
        return [self.model.get_input_embeddings(), self.model.get_output_embeddings()]

    def unshared_layers(self) -> list[nn.Module]:
        """Return the blocks, which in every architecture are the list of layers that has the most weights."""
        lists = [part for part in self.model.modules() if isinstance(part, nn.ModuleList)]
        blocks = max(lists, key=_weights_in)
        return list(blocks)

    def new_caches(self, rows: int, capacity: int) -> Any:
        return {0: RowCaches()}

    def recompute_activations(self, past_bytes: float = 0) -> None:
        if not past_bytes:  # transformers recomputes every block or none
            self.model.gradient_checkpointing_enable({"use_reentrant": False})


def _weights_in(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def build_encoder(head: str, config: MaskedConfig, folder: Path | None = None, **settings: Any) -> tuple[Any, set[str]]:
    """Build the architecture with transformers' head of that name. Return it, and the weights that the folder lacks."""
    theirs = their_config(json.loads(str(config.transformers)) | settings)
    import transformers  # `their_config` has made sure that it is installed

    model_class = getattr(transformers, f"AutoModelFor{head}")
    if folder is None:
        model, missing = model_class.from_config(theirs), set()
    else:
        require_safetensors(folder)
        unreadable = as_user_error(f"Cannot read the weights in {folder}", "Copy or download the model again.")
        with _quiet(), torch.random.fork_rng([]), unreadable:
            torch.default_generator.manual_seed(0)  # a missing head must be the same each time, or no run could resume
            with NoLargerThan(stored_sizes(folder), folder):
                model, report = model_class.from_pretrained(folder, config=theirs, **_LOADING)
        missing = set(report["missing_keys"])
        refuse_missing([name for name in missing if name.startswith(f"{model.base_model_prefix}.")], folder)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = config.dropout
    return model, missing


def save_encoder(model: Any, folder: Path) -> None:
    with _quiet():
        model.save_pretrained(folder)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the progress bars, and the report on a head that is new, which is as we mean it to be."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def attention_mask(tokens_BT: Tensor, lengths_B: Tensor) -> Tensor:
    return is_real(tokens_BT, lengths_B).long()


class TransformersEncoder(TextNetwork):
    """A masked language model that takes tokens as ours does: with no start token, and `vocab_size` as the mask."""

    tokenizer: ModelTokenizer  # for its special tokens. The caller sets it.

    def __init__(self, config: MaskedConfig, vocab_size: int, folder: Path | None = None) -> None:
        super().__init__(config, vocab_size)
        self.model, missing = build_encoder("MaskedLM", config, folder)
        self.config = _as_loaded(config, self.model)
        self.has_trained_head = not missing
        self._head = next(names for names in _HEADS if hasattr(self.model, names[0]))

    def hidden(self, tokens_BT: Tensor, lengths_B: Tensor, caches: Any = None) -> Hidden:
        start, end, mask = self.tokenizer.start, self.tokenizer.end, self.tokenizer.mask
        # The encoder expects its own mask token, and each row between its start and end tokens.
        lacks_end_B = tokens_BT.gather(1, lengths_B[:, None] - 1)[:, 0] != end
        tokens_BT = tokens_BT.masked_fill(tokens_BT == self.vocab_size, mask)
        tokens_BT = F.pad(tokens_BT, (0, 1)).scatter(1, lengths_B[:, None], end)
        tokens_BT = torch.cat([tokens_BT.new_tensor(start).expand(len(tokens_BT), -1), tokens_BT], 1)
        mask_BT = attention_mask(tokens_BT, len(start) + lengths_B + lacks_end_B)
        states_BTD = self.model.base_model(tokens_BT, attention_mask=mask_BT).last_hidden_state
        return Hidden(real_part(states_BTD[:, len(start) :], lengths_B))

    def logits(self, states_ND: Tensor) -> Tensor:
        for name in self._head:
            states_ND = getattr(self.model, name)(states_ND)
        return states_ND.float()

    def unshared_layers(self) -> list[nn.Module]:
        raise UserError("trainer.strategy=fsdp does not take a pretrained encoder. Leave it out: devices then run DDP.")
