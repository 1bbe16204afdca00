"""What sentence-transformers keeps beside an encoder: its prompts, length limit, pooling and Dense layers.

The files stay whole among the tokenizer's conventions, so they follow the encoder into checkpoints and exports. Nothing
trains a Dense layer, so its file is kept there too, in base64. A class that a file names is looked up, never imported.

Shapes: B batch, T time, D width.
"""

import base64
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from lmtrain.errors import UserError, as_user_error, brief
from lmtrain.files.writing import read_json, write_text
from lmtrain.text.tokenizer import TextTokenizer

CONVENTION = "sentence_transformers"
_MODULES, _ENCODER, _PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_FILE_NAME = re.compile(r"(\w+/)?\w+\.(json|safetensors)", re.ASCII)  # so that no name leads out of the folder
# The flags of earlier releases, in the order in which their vectors are joined.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": torch.clone,
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Sigmoid": torch.sigmoid,
}
_CANNOT_FOLLOW = "lmtrain cannot follow this encoder's files for sentence-transformers"
_REMEDY = "Name another encoder, or embed with sentence-transformers."


def read_files(folder: Path, longest: int) -> dict[str, Any]:
    """Return the files by their names. `longest` is the length limit if they state none."""
    if not (folder / _MODULES).exists():
        return {}
    with as_user_error(f"Cannot read {folder / _MODULES}", "Copy or download the model again."):
        modules = json.loads((folder / _MODULES).read_bytes())
        names = [f"{module['path']}/{name}" for module in modules for name in ("config.json", "model.safetensors")]
    files = {_MODULES: modules}
    for name in (_ENCODER, _PROMPTS, *names):
        path = folder / name
        if _FILE_NAME.fullmatch(name) and path.is_file():
            files[name] = read_json(path) if path.suffix == ".json" else base64.b64encode(path.read_bytes()).decode()
    encoder = files.setdefault(_ENCODER, {})
    encoder["max_seq_length"] = encoder.get("max_seq_length") or longest
    return files


class SentenceModules:
    """How a text becomes a vector. For an encoder without these files, that is the plain mean of its states."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._files: dict[str, Any] = (tokenizer.conventions or {}).get(CONVENTION, {})
        self._settings = self._files.get(_ENCODER, {}) | self._files.get(_PROMPTS, {})
        self.longest: int | None = self._settings.get("max_seq_length")  # in tokens, with the start and the end

    def write(self, folder: Path) -> None:
        for name, content in self._files.items():
            if not _FILE_NAME.fullmatch(name):
                continue
            path = folder / name
            path.parent.mkdir(exist_ok=True)
            if path.suffix == ".json":
                write_text(path, json.dumps(content, indent=2))
            else:
                path.write_bytes(base64.b64decode(content))

    def prompt(self, name: str | None = None) -> str:
        """Return the words that go before each text: those of this name, or else the default ones, if any."""
        prompts = self._settings.get("prompts") or {}
        name = name or self._settings.get("default_prompt_name")
        if name and name not in prompts:
            raise UserError(f"This model has no prompt named {name}. It has {', '.join(prompts) or 'none'}.")
        return prompts.get(name) or ""

    def prepare(self, texts: Sequence[str], prompt_name: str | None = None) -> list[str]:
        """Return the texts as the encoder expects them."""
        prompt = self.prompt(prompt_name)
        if self._settings.get("do_lower_case"):
            return [(prompt + text).lower() for text in texts]
        return [prompt + text for text in texts]

    def vectors(self, states_BTD: Tensor, real_BT: Tensor, prompt_tokens: int = 0) -> Tensor:
        """Pool the last states, and run the later modules. `prompt_tokens` counts the start token too."""
        vectors = states_BTD.float()
        with as_user_error(_CANNOT_FOLLOW, _REMEDY, LookupError, TypeError, ValueError, safetensors.SafetensorError):
            for kind, settings, weights in self._modules:
                if kind == "Pooling":
                    pooled_BT = real_BT.clone()
                    if not settings.get("include_prompt", True):
                        pooled_BT[:, :prompt_tokens] = False
                    vectors = torch.cat([_pool(mode, vectors, pooled_BT) for mode in _pooling_modes(settings)], 1)
                elif kind == "Dense":
                    vectors = _dense(vectors, settings, {name: weight.to(vectors) for name, weight in weights.items()})
                else:
                    vectors = F.normalize(vectors, dim=-1)
        return vectors[:, : self._settings.get("truncate_dim")]

    @cached_property
    def _modules(self) -> list[tuple[str, dict[str, Any], dict[str, Tensor]]]:
        """The kind, settings and weights of each module after the encoder."""
        if not self._files:
            return [("Pooling", {}, {})]
        modules: list[tuple[str, dict[str, Any], dict[str, Tensor]]] = []
        for module in self._files[_MODULES][1:]:
            kind = module["type"].rpartition(".")[2]
            is_known = kind in ("Dense", "Normalize") if modules else kind == "Pooling"
            if not (is_known and module["type"].startswith("sentence_transformers.")):
                raise ValueError(f"they have the module {module['type']}")
            needed = {"Pooling": "config.json", "Dense": "model.safetensors"}.get(kind)
            if needed and f"{module['path']}/{needed}" not in self._files:
                raise ValueError(f"{module['path']}/{needed} is missing")
            stored = self._files.get(f"{module['path']}/model.safetensors")
            weights = safetensors.torch.load(base64.b64decode(stored)) if stored else {}
            modules.append((kind, self._files.get(f"{module['path']}/config.json", {}), weights))
        if not modules:
            raise ValueError("they name no pooling")
        return modules


def _pooling_modes(settings: dict[str, Any]) -> list[str]:
    modes = settings.get("pooling_mode") or [mode for mode, flag in _POOLING_FLAGS.items() if settings.get(flag)]
    return [modes] if isinstance(modes, str) else modes or ["mean"]


def _pool(mode: str, states_BTD: Tensor, pooled_BT: Tensor) -> Tensor:
    if mode not in _POOLING_FLAGS:
        raise ValueError(f"they ask for the pooling {brief(mode)}")
    if mode == "max":
        return states_BTD.masked_fill(~pooled_BT[..., None], -torch.inf).amax(1)
    weights_BT = pooled_BT.float()
    if mode == "cls":
        weights_BT = weights_BT * (pooled_BT.cumsum(1) == 1)
    elif mode == "lasttoken":
        weights_BT = weights_BT * (pooled_BT.cumsum(1) == pooled_BT.sum(1, keepdim=True))
    elif mode == "weightedmean":
        weights_BT = weights_BT * torch.ones_like(weights_BT).cumsum(1)
    total_B1 = weights_BT.sum(1, keepdim=True).clamp(min=1)
    if mode == "mean_sqrt_len_tokens":
        total_B1 = total_B1.sqrt()
    return (states_BTD * weights_BT[..., None]).sum(1) / total_B1


def _dense(vectors_BD: Tensor, settings: dict[str, Any], weights: dict[str, Tensor]) -> Tensor:
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise ValueError(f"they ask for the activation {activation}")
    if weights["linear.weight"].size(-1) != vectors_BD.size(-1):
        raise ValueError("a Dense module has another width than its input")
    result = _ACTIVATIONS[activation](F.linear(vectors_BD, weights["linear.weight"], weights.get("linear.bias")))
    if not settings.get("use_residual"):
        return result
    return result + (F.linear(vectors_BD, weights["residual.weight"]) if "residual.weight" in weights else vectors_BD)
