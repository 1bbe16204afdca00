"""The folders of Hugging Face's transformers, for a Llama or a Qwen3. Its names and unfused matrices stop here."""

from pathlib import Path
from typing import Any

import torch

from lmtrain.core.settings import checked
from lmtrain.core.stored import WEIGHTS_FILE
from lmtrain.core.weights import (
    Weights,
    check_weights,
    read_safetensors,
    split_weights,
    stack_weights,
    write_safetensors,
)
from lmtrain.errors import UserError
from lmtrain.files.writing import read_json, write_json, write_text
from lmtrain.text import tokenizer
from lmtrain.text.config import TransformerConfig
from lmtrain.text.networks.transformer import Transformer
from lmtrain.text.tokenizer import TextTokenizer

_CLASSES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_SETTINGS = {
    "hidden_size": "width",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_size",
    "intermediate_size": "ff_width",
    "rms_norm_eps": "norm_eps",
    "rope_theta": "rope_theta",
    "tie_word_embeddings": "tie_embeddings",
}
_DEFAULTS = {"num_key_value_heads": None, "head_dim": None, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False}
# Each of our layers, and those of transformers that are stacked in it.
_OUTER_LAYERS = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
_BLOCK_LAYERS = {
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.q_norm": ["self_attn.q_norm"],
    "attention.k_norm": ["self_attn.k_norm"],
    "attention.out": ["self_attn.o_proj"],
    "ff_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


def write(folder: Path, network: Transformer, vocabulary: TextTokenizer, context: int) -> None:
    config, end = network.config, vocabulary.end
    model_type = "qwen3" if config.qk_norm else "llama"
    settings = {"architectures": [_CLASSES[model_type]], "model_type": model_type, "dtype": "float32"} | _FIXED
    settings |= {theirs: config.sizes[ours] for theirs, ours in _SETTINGS.items()}
    settings |= {"vocab_size": vocabulary.size, "max_position_embeddings": context}
    write_json(folder / "config.json", settings | {"bos_token_id": end, "eos_token_id": end})
    write_safetensors(folder / WEIGHTS_FILE, _their_weights(network))
    write_text(folder / tokenizer.FILE, vocabulary.definition)
    ends = dict.fromkeys(("bos_token", "eos_token", "pad_token"), vocabulary.end_name)
    options = {"split_special_tokens": True, "clean_up_tokenization_spaces": False, "model_max_length": context}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"} | ends | options)


def read(folder: Path) -> tuple[Transformer, TextTokenizer]:
    settings = read_json(folder / "config.json")
    try:
        config, size = _config_of(settings), int(settings["vocab_size"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / 'config.json'} has no usable {error}. Copy or download it again.") from error
    except UserError as error:
        raise UserError(f"{folder} cannot be used: {error}") from None
    vocabulary = TextTokenizer.of_model(folder / tokenizer.FILE, size)
    files = [folder / WEIGHTS_FILE]
    if not files[0].exists():
        files = sorted(folder.glob("model-*.safetensors")) or files
    stored = {name: weight for file in files for name, weight in read_safetensors(file).items() if "rotary" not in name}
    if config.tie_embeddings:
        stored.pop("lm_head.weight", None)
    with torch.device("meta"):
        network = Transformer(config, size)
    check_weights(stored, _their_weights(network), files[0])
    network.load_state_dict(stack_weights(stored, _names, network.state_dict()), assign=True)
    return network.float().eval(), vocabulary


def _config_of(settings: dict[str, Any]) -> TransformerConfig:
    if settings["model_type"] not in _CLASSES:
        raise UserError(f"it holds a {settings['model_type']} model. Name a {' or '.join(_CLASSES)} model.")
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    settings = _DEFAULTS | {"rope_theta": rope.get("rope_theta", 10_000.0)} | settings
    found = _FIXED | settings | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}
    for name, value in (_FIXED | {"rope_type": "default"}).items():
        if found[name] != value:
            raise UserError(f"it has {name}={found[name]}, and lmtrain has only {value}. Name another model.")
    ours = {ours: settings[theirs] for theirs, ours in _SETTINGS.items()}
    return TransformerConfig(**checked(TransformerConfig, ours), qk_norm=settings["model_type"] == "qwen3")


def _their_weights(network: Transformer) -> Weights:
    sizes = network.config.sizes
    qkv_rows = [sizes[heads] * sizes["head_size"] for heads in ("heads", "kv_heads", "kv_heads")]
    return split_weights(network.state_dict(), _names, {"qkv": qkv_rows})


def _names(name: str) -> list[str]:
    layer = name.removesuffix(".weight")
    if layer in _OUTER_LAYERS:
        return [f"{_OUTER_LAYERS[layer]}.weight"]
    _, number, layer = layer.split(".", 2)
    return [f"model.layers.{number}.{part}.weight" for part in _BLOCK_LAYERS[layer]]
