"""Upstream Kronos's model folders. Its names, unfused matrices and layer counts stop at this file."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lmtrain.core.settings import checked
from lmtrain.core.stored import BEST_MODEL, WEIGHTS_FILE, locate
from lmtrain.core.weights import (
    Weights,
    check_weights,
    read_safetensors,
    split_weights,
    stack_weights,
    write_safetensors,
)
from lmtrain.errors import UserError
from lmtrain.files.paths import StrPath, user_path
from lmtrain.files.writing import atomic_folder, read_json, write_json
from lmtrain.kline.calendar import FIELDS
from lmtrain.kline.candles import CHANNELS
from lmtrain.kline.predictor_config import FINE_HEADS, PredictorConfig
from lmtrain.kline.tokenizer_config import KronosConfig, TokenizerConfig
from lmtrain.nn.attention import rotary_frequencies

_BITS = ("s1_bits", "s2_bits")
_BLOCK_SETTINGS = {
    "d_model": "width",
    "n_heads": "heads",
    "ff_dim": "ff_width",
    "resid_dropout_p": "dropout",
    "attn_dropout_p": "attention_dropout",
    "ffn_dropout_p": "ff_dropout",
}
_LAYER_COUNTS = {"n_enc_layers": "layers", "n_dec_layers": "decoder_layers"}  # upstream builds one block fewer
_SAME_NAMES = (*_BITS, "beta", "gamma0", "gamma", "zeta", "group_size")
_TOKENIZER_SETTINGS = _BLOCK_SETTINGS | _LAYER_COUNTS | {name: name for name in _SAME_NAMES}
_PREDICTOR_SETTINGS = _BLOCK_SETTINGS | {
    "n_layers": "layers",
    "token_dropout_p": "token_dropout",
    "learn_te": "learn_calendar",
}

# Each of our layers, and those of upstream that are stacked in it.
_LAYERS = {
    "attention_norm": ["norm1"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.out_proj"],
    "ff_norm": ["norm2"],
    "gate_up": ["ffn.w1", "ffn.w3"],
    "down": ["ffn.w2"],
    "to_latent": ["quant_embed"],
    "from_coarse": ["post_quant_embed_pre"],
    "from_full": ["post_quant_embed"],
    "coarse_embed": ["embedding.emb_s1"],
    "fine_embed": ["embedding.emb_s2"],
    "fuse": ["embedding.fusion_proj"],
    "fine_attention.query": ["dep_layer.cross_attn.q_proj"],
    "fine_attention.key_value": ["dep_layer.cross_attn.k_proj", "dep_layer.cross_attn.v_proj"],
    "fine_attention.out": ["dep_layer.cross_attn.out_proj"],
    "fine_norm": ["dep_layer.norm"],
    "coarse_head": ["head.proj_s1"],
    "fine_head": ["head.proj_s2"],
}


@dataclass(frozen=True)
class FolderFormat:
    """How upstream stores one network."""

    settings: dict[str, Any]
    layers: dict[str, list[str]]
    constants: Weights  # stored among the weights, although the settings determine them

    def read(self, folder: Path, like: Weights) -> Weights:
        """Read the folder's weights under the names of `like`. Upstream leaves a missing one random; we refuse it."""
        path = folder / WEIGHTS_FILE
        learnt = {name: weight for name, weight in read_safetensors(path).items() if name not in self.constants}
        check_weights(learnt, split_weights(like, self._names), path)
        return stack_weights(learnt, self._names, like)

    def write(self, folder: Path, weights: Weights) -> None:
        with atomic_folder(folder, "config.json") as temporary:
            write_safetensors(temporary / WEIGHTS_FILE, split_weights(weights, self._names) | self.constants)
            write_json(temporary / "config.json", self.settings)

    def _names(self, name: str) -> list[str]:
        layer, _, kind = name.rpartition(".")
        for ours, theirs in self.layers.items():
            if f".{layer}".endswith(f".{ours}"):
                return [f"{layer.removesuffix(ours)}{part}.{kind}" for part in theirs]
        return [name]


def tokenizer_format(config: TokenizerConfig) -> FolderFormat:
    group_size = math.gcd(config.group_size, config.bits)  # upstream insists that it divide the bits
    settings = {"d_in": len(CHANNELS)} | _their_settings(config, _TOKENIZER_SETTINGS) | {"group_size": group_size}
    constants = {
        "tokenizer.bsq.basis": 2 ** torch.arange(config.bits).flip(0),
        "tokenizer.bsq.group_basis": 2 ** torch.arange(group_size).flip(0),
        **_frequencies("encoder", config.layers, config),
        **_frequencies("decoder", config.sizes["decoder_layers"], config),
    }
    return FolderFormat(settings | {name: settings[name] + 1 for name in _LAYER_COUNTS}, _LAYERS, constants)


def predictor_format(config: PredictorConfig, bits: tuple[int, int]) -> FolderFormat:
    settings = dict(zip(_BITS, bits, strict=True)) | _their_settings(config, _PREDICTOR_SETTINGS)
    frozen = "" if config.learn_calendar else ".emb"
    calendar = {f"calendar.{name}": [f"time_emb.{name}_embed{frozen}"] for name in FIELDS}
    constants = {"dep_layer.cross_attn.rotary.inv_freq": rotary_frequencies(config.width // FINE_HEADS)}
    return FolderFormat(settings, _LAYERS | calendar, constants | _frequencies("transformer", config.layers, config))


def find_folder(model: StrPath) -> Path:
    best = user_path(model) / BEST_MODEL
    folder = locate(best if best.is_dir() else model)
    if folder.is_file():
        raise UserError(f"{folder} is a checkpoint, not a Kronos folder. Name its run's {BEST_MODEL}, or an export.")
    return folder


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    stored = tokenizer_format(TokenizerConfig()).settings | _read_settings(folder, "tokenizer")
    try:
        if stored["d_in"] != len(CHANNELS):
            raise UserError(f"it has d_in={stored['d_in']}. Name one of the channels {', '.join(CHANNELS)}.")
        settings = _our_settings(TokenizerConfig, stored, _TOKENIZER_SETTINGS)
        settings |= {name: max(0, (settings[name] or 0) - 1) for name in _LAYER_COUNTS.values()}
        return TokenizerConfig(**settings)
    except UserError as error:
        raise UserError(f"{folder / 'config.json'} does not describe a tokenizer: {error}") from None


def read_predictor_config(folder: Path) -> tuple[PredictorConfig, tuple[int, int]]:
    """Read a predictor's config, and the bits of its coarse and fine tokens."""
    stored = _read_settings(folder, "predictor")
    try:
        missing = [name for name in (*_BITS, *_PREDICTOR_SETTINGS) if name not in stored]
        if missing:
            raise UserError(f"it lacks {', '.join(missing)}. Copy or download the model again.")
        s1_bits, s2_bits = checked(TokenizerConfig, {name: stored[name] for name in _BITS}).values()
        return PredictorConfig(**_our_settings(PredictorConfig, stored, _PREDICTOR_SETTINGS)), (s1_bits, s2_bits)
    except UserError as error:
        raise UserError(f"{folder / 'config.json'} does not describe a predictor: {error}") from None


def _read_settings(folder: Path, wanted: str) -> dict[str, Any]:
    stored = read_json(folder / "config.json")
    if stored.keys() & {"kind", "width", "class"}:  # the keys of our other exports
        found = "model of another kind"
    elif "model_type" in stored:
        found = f"{stored['model_type']} model"
    elif "learn_te" in stored:
        found = "Kronos predictor"
    else:
        found = "Kronos tokenizer"
    if found != f"Kronos {wanted}":
        raise UserError(f"{folder} holds a {found}. Name a Kronos {wanted}'s folder, or one that lmtrain wrote.")
    return stored


def _our_settings(config_type: type, stored: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    settings = checked(config_type, {ours: stored[theirs] for theirs, ours in names.items()})
    following = [name for name in ("attention_dropout", "ff_dropout") if settings[name] == settings["dropout"]]
    return settings | dict.fromkeys(following)  # so that `model.dropout` reaches them in a fine-tune


def _their_settings(config: KronosConfig, names: dict[str, str]) -> dict[str, Any]:
    resolved = vars(config) | config.sizes | config.dropouts
    return {theirs: resolved[ours] for theirs, ours in names.items()}


def _frequencies(stack: str, layers: int, config: TokenizerConfig | PredictorConfig) -> Weights:
    head_size = config.width // config.heads
    return {f"{stack}.{block}.self_attn.rotary.inv_freq": rotary_frequencies(head_size) for block in range(layers)}
