"""Any causal architecture that our Transformer is not, run by transformers' own class and never by a model's code.

Shapes: B batch, T time, N the real tokens of a batch, V vocabulary.
"""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lmtrain.core.settings import flatten
from lmtrain.errors import UserError, as_user_error
from lmtrain.text.config import TransformerConfig
from lmtrain.text.networks.transformer import Hidden, TextNetwork, real_part

_MOST = 10_000  # transformers makes lists of this length before any weight


def causal_class(settings: dict[str, Any]) -> tuple[Any, Any]:
    """Return transformers' class and config for a `config.json`, or refuse a model that is no causal one of its own."""
    name = settings["model_type"]
    transformers = _library(name)
    known = transformers.CONFIG_MAPPING
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(known[name], None) if name in known else None
    if kind is None or kind.__name__ not in (settings.get("architectures") or [kind.__name__]):
        raise UserError(
            f"It holds a {name} model that is not one of transformers' own causal language models, and a model's own "
            "code is never run. Name one such as HuggingFaceTB/SmolLM2-135M-Instruct or gpt2."
        )
    return kind, their_config(settings)


def their_config(settings: dict[str, Any]) -> Any:
    name, counts = settings["model_type"], flatten(settings).items()
    if any(re.search("(layers?|labels)$", key) and isinstance(count, int) and count > _MOST for key, count in counts):
        raise UserError(f"Its config asks for over {_MOST:,} layers or labels. Use the config of its weights.")
    # These settings could name kernels to download, or classes to import.
    safe = {key: value for key, value in settings.items() if key[0] != "_" and not key.endswith(("_map", "ntation"))}
    known = _library(name).CONFIG_MAPPING
    with as_user_error(f"Transformers refuses the config of this {name} model", "Download it again."):
        return known[name].from_dict(safe | {"dtype": "float32", "torch_dtype": None})


def _library(name: str) -> Any:
    with as_user_error(f"A {name} model needs transformers", "Run pip install 'lmtrain[transformers]'.", ImportError):
        import transformers
    return transformers


class Pasts:
    """Each row's tokens so far, and transformers' cache of them if the architecture has one."""

    def __init__(self) -> None:
        self.rows: dict[int, tuple[Tensor, Any]] = {}

    def clear(self, row: int) -> None:
        del self.rows[row]


class BorrowedNetwork(TextNetwork):
    """Its states are the logits themselves, because architectures differ in what they do around their last layer."""

    def __init__(self, config: TransformerConfig, vocab_size: int, folder: Path | None = None) -> None:
        super().__init__(config, vocab_size)
        kind, settings = causal_class(json.loads(str(config.transformers)) | {"vocab_size": vocab_size})
        if folder is None:
            self.model = kind(settings)
            return
        with as_user_error(f"Cannot read the weights in {folder}", "Copy or download the model again."):
            options = {"use_safetensors": True, "dtype": torch.float32, "output_loading_info": True}
            self.model, report = kind.from_pretrained(folder, config=settings, **options)
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{folder} lacks {missing[0]}. Use weights and a config that were saved together.")

    def hidden(self, tokens_BT: Tensor, lengths_B: Tensor, caches: Any = None) -> Hidden:
        if caches is None:  # the padding is on the right, where no real token looks
            mask_BT = torch.ones_like(tokens_BT)
            return Hidden(real_part(self.model(tokens_BT, attention_mask=mask_BT, use_cache=False).logits, lengths_B))
        rows = [(row, tokens_BT[row, :length]) for row, length in enumerate(lengths_B.tolist()) if length]
        return Hidden(torch.cat([self._extend(caches[0], row, new_T) for row, new_T in rows]))

    def _extend(self, pasts: Pasts, row: int, new_T: Tensor) -> Tensor:
        old_T, cache = pasts.rows.get(row, (new_T[:0], None))
        all_1T = torch.cat([old_T, new_T])[None]
        name = (
            "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        )  # renamed in 5.x
        options = {"attention_mask": torch.ones_like(all_1T), name: cache, "use_cache": True}
        output = self.model(all_1T if cache is None else new_T[None], **options)
        pasts.rows[row] = all_1T[0], getattr(output, name, None)
        return output.logits[0, -len(new_T) :]

    def logits(self, states_ND: Tensor) -> Tensor:
        return states_ND.float()

    def token_layers(self) -> list[nn.Module]:
        return [self.model.get_input_embeddings(), self.model.get_output_embeddings()]

    def unshared_layers(self) -> list[nn.Module]:
        return [*max((part for part in self.model.modules() if isinstance(part, nn.ModuleList)), key=_weights_in)]

    def new_caches(self, rows: int, capacity: int) -> Any:
        return {0: Pasts()}

    def recompute_activations(self, past_bytes: float = 0) -> None:
        if not past_bytes:  # transformers recomputes every block or none
            self.model.gradient_checkpointing_enable({"use_reentrant": False})


def _weights_in(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
