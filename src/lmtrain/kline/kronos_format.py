"""Upstream Kronos's model folder. Its names, unfused matrices and layer counts stop at this file."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmtrain.core.errors import UserError
from lmtrain.core.files import atomic_folder, read_json, write_json
from lmtrain.core.settings import checked
from lmtrain.core.stored import WEIGHTS_FILE, check_weights, read_safetensors, write_safetensors
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.tokenizer_config import TokenizerConfig
from lmtrain.nn.attention import rotary_frequencies

Weights = dict[str, Tensor]

_SETTINGS = {
    "d_model": "width",
    "n_heads": "heads",
    "ff_dim": "ff_width",
    "n_enc_layers": "layers",
    "n_dec_layers": "decoder_layers",
    "resid_dropout_p": "dropout",
    "attn_dropout_p": "attention_dropout",
    "ffn_dropout_p": "ff_dropout",
    **{name: name for name in ("s1_bits", "s2_bits", "beta", "gamma0", "gamma", "zeta", "group_size")},
}
_LAYER_COUNTS = ("n_enc_layers", "n_dec_layers")  # upstream builds one block fewer than these say

# Each of our layers, and those of upstream that are stacked in it.
_LAYERS = {
    "to_latent": ["quant_embed"],
    "from_coarse": ["post_quant_embed_pre"],
    "from_full": ["post_quant_embed"],
    "attention_norm": ["norm1"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.out_proj"],
    "ff_norm": ["norm2"],
    "gate_up": ["ffn.w1", "ffn.w3"],
    "down": ["ffn.w2"],
}


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    path = folder / "config.json"
    stored = read_json(path)
    if "learn_te" in stored or "model_type" in stored:
        what = "a Kronos predictor" if "learn_te" in stored else f"a {stored['model_type']} model"
        raise UserError(f"{folder} holds {what}. Name a Kronos tokenizer's folder, or one that lmtrain wrote.")
    if stored.get("d_in", len(CHANNELS)) != len(CHANNELS):
        raise UserError(f"{path} has d_in={stored['d_in']}. Name a tokenizer of the channels {', '.join(CHANNELS)}.")
    stored = _kronos_settings(TokenizerConfig()) | stored
    try:
        settings = checked(TokenizerConfig, {ours: stored[theirs] for theirs, ours in _SETTINGS.items()})
        for name in _LAYER_COUNTS:
            settings[_SETTINGS[name]] = max(0, (settings[_SETTINGS[name]] or 0) - 1)
        for name in ("attention_dropout", "ff_dropout"):
            if settings[name] == settings["dropout"]:
                settings[name] = None  # so that `model.dropout` reaches it in a fine-tune
        return TokenizerConfig(**settings)
    except UserError as error:
        raise UserError(f"{path} does not describe a tokenizer: {error}") from None


def read_weights(folder: Path, like: Weights, config: TokenizerConfig) -> Weights:
    """The folder's weights under the names of `like`. Upstream leaves a missing one random; we refuse it."""
    path = folder / WEIGHTS_FILE
    stored, constants = read_safetensors(path), _constants(config)
    check_weights({name: stored[name] for name in stored if name not in constants}, _unfused(like), path)
    return {name: torch.cat([stored[part] for part in _kronos_names(name)]) for name in like}


def write_tokenizer(folder: Path, weights: Weights, config: TokenizerConfig) -> None:
    with atomic_folder(folder, "config.json") as temporary:
        write_safetensors(temporary / WEIGHTS_FILE, _unfused(weights) | _constants(config))
        write_json(temporary / "config.json", _kronos_settings(config))


def _kronos_settings(config: TokenizerConfig) -> dict[str, Any]:
    resolved = vars(config) | config.sizes | config.dropouts | {"group_size": _group_size(config)}
    settings = {theirs: resolved[ours] for theirs, ours in _SETTINGS.items()}
    return {"d_in": len(CHANNELS)} | settings | {name: settings[name] + 1 for name in _LAYER_COUNTS}


def _group_size(config: TokenizerConfig) -> int:
    return math.gcd(config.group_size, config.bits)  # upstream insists that it divide the bits


def _kronos_names(name: str) -> list[str]:
    layer, _, kind = name.rpartition(".")
    for ours, theirs in _LAYERS.items():
        if f".{layer}".endswith(f".{ours}"):
            return [f"{layer.removesuffix(ours)}{part}.{kind}" for part in theirs]
    return [name]


def _unfused(weights: Weights) -> Weights:
    unfused: Weights = {}
    for name, weight in weights.items():
        names = _kronos_names(name)
        unfused |= {part: chunk.cpu().clone() for part, chunk in zip(names, weight.chunk(len(names)), strict=True)}
    return unfused


def _constants(config: TokenizerConfig) -> Weights:
    """What upstream stores among the weights, although the config determines it."""
    constants = {
        "tokenizer.bsq.basis": 2 ** torch.arange(config.bits).flip(0),
        "tokenizer.bsq.group_basis": 2 ** torch.arange(_group_size(config)).flip(0),
    }
    for stack, layers in (("encoder", config.layers), ("decoder", config.sizes["decoder_layers"])):
        for block in range(layers):
            constants[f"{stack}.{block}.self_attn.rotary.inv_freq"] = rotary_frequencies(config.width // config.heads)
    return constants
