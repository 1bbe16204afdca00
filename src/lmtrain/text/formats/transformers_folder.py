"""Reading and writing the model folders of Hugging Face's transformers.

A Llama, a Qwen2 or a Qwen3 becomes our own Transformer, and transformers' names and unfused matrices stop here. Any
other causal model, and every encoder, stays in transformers' own class.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from tokenizers import AddedToken, Tokenizer

from lmtrain.core.byte_level import read_definition
from lmtrain.core.settings import checked
from lmtrain.core.stored import WEIGHTS_FILE
from lmtrain.core.weights import (
    NoLargerThan,
    Weights,
    check_weights,
    read_safetensors,
    split_weights,
    stack_weights,
    stored_sizes,
    write_safetensors,
)
from lmtrain.errors import UserError, as_user_error
from lmtrain.files.writing import read_json, write_json, write_text
from lmtrain.text import tokenizer
from lmtrain.text.config import MaskedConfig, TransformerConfig
from lmtrain.text.formats import sentence_modules
from lmtrain.text.model_tokenizer import ModelTokenizer
from lmtrain.text.networks.lora import merged_weights
from lmtrain.text.networks.transformer import TextNetwork, Transformer
from lmtrain.text.networks.transformers_models import (
    TransformersModel,
    causal_class,
    require_safetensors,
    save_encoder,
    their_config,
)
from lmtrain.text.tokenizer import TextTokenizer

EncoderConfig = TypeVar("EncoderConfig", bound=MaskedConfig)

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
# Their names for our settings. Every architecture has the sizes.
_SIZES = {"hidden_size": "width", "num_hidden_layers": "layers", "num_attention_heads": "heads"}
_SETTINGS = _SIZES | {
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_size",
    "intermediate_size": "ff_width",
    "rms_norm_eps": "norm_eps",
    "rope_theta": "rope_theta",
    "tie_word_embeddings": "tie_embeddings",
}
_DEFAULTS = {"num_key_value_heads": None, "head_dim": None, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False}
_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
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


def is_theirs(folder: Path) -> bool:
    return "model_type" in read_json(folder / "config.json")


def write(folder: Path, network: TextNetwork, vocabulary: TextTokenizer, context: int) -> None:
    """A pretrained model gets back the files that it came with, but for the type and the number of its weights."""
    files = vocabulary.conventions or _own_conventions(vocabulary, context)
    if isinstance(network, TransformersModel):
        network.model.save_pretrained(folder, state_dict=merged_weights(network.model))
    else:
        write_safetensors(folder / WEIGHTS_FILE, their_weights(network))
    config = files["config"] if "model_type" in files["config"] else _settings_of(network.config) | files["config"]
    config = {name: value for name, value in config.items() if name not in ("torch_dtype", "auto_map")}
    if context > (vocabulary.positions or 0) and not isinstance(network, TransformersModel):
        config["max_position_embeddings"] = context
    if not _is_tied(network) and config.get("tie_word_embeddings", isinstance(network, TransformersModel)):
        config["tie_word_embeddings"] = False
    write_json(folder / "config.json", config | {"dtype": "float32", "vocab_size": vocabulary.size})
    if files["generation"]:
        write_json(folder / "generation_config.json", files["generation"])
    write_text(folder / tokenizer.FILE, vocabulary.definition)
    write_json(folder / "tokenizer_config.json", _plain_settings(files["settings"], config, vocabulary))
    template = files["settings"].get("chat_template")
    if isinstance(template, str):
        write_text(folder / "chat_template.jinja", template)


def _is_tied(network: Any) -> bool:
    if isinstance(network, TransformersModel):
        return getattr(network.model.config, "tie_word_embeddings", False)
    return network.config.tie_embeddings


def _plain_settings(settings: dict[str, Any], config: dict[str, Any], vocabulary: TextTokenizer) -> dict[str, Any]:
    """Name the class that follows tokenizer.json. A model's own class would build its steps anew, as it sees fit.

    That class has no tokens by default, so those at the start and the end are spelt out.
    """
    start = config.get("bos_token_id")
    ends = {"eos_token": vocabulary.end_name}
    if isinstance(vocabulary, ModelTokenizer) and isinstance(start, int) and start >= 0 and vocabulary.name_of(start):
        ends["bos_token"] = vocabulary.name_of(start)
    kept = {name: value for name, value in settings.items() if name != "auto_map"}
    return ends | kept | {"tokenizer_class": "PreTrainedTokenizerFast"}


def write_encoder(folder: Path, model: Any, vocabulary: ModelTokenizer, longest: int) -> None:
    """`longest` is the number of tokens at which their tokenizer is to cut a text."""
    save_encoder(model, folder)
    write_text(folder / tokenizer.FILE, vocabulary.definition)
    write_json(folder / "tokenizer_config.json", vocabulary.conventions["settings"] | {"model_max_length": longest})
    sentence_modules.SentenceModules(vocabulary).write(folder)


def _own_conventions(vocabulary: TextTokenizer, context: int) -> dict[str, Any]:
    ends = dict.fromkeys(("bos_token", "eos_token", "pad_token"), vocabulary.end_name)
    options = {"split_special_tokens": True, "clean_up_tokenization_spaces": False, "model_max_length": context}
    return {
        "config": dict.fromkeys(("bos_token_id", "eos_token_id"), vocabulary.end),
        "generation": {},
        "settings": {"tokenizer_class": "PreTrainedTokenizerFast"} | ends | options,
    }


def model_type_of(config: Any) -> str:
    if config.qk_norm:
        return "qwen3"
    return "qwen2" if config.qkv_bias else "llama"


def _settings_of(config: Any) -> dict[str, Any]:
    settings = {"architectures": [_CLASSES[model_type_of(config)]], "model_type": model_type_of(config)} | _FIXED
    if config.rope_scaling:
        scaling = zip(_SCALING, (*config.rope_scaling[:3], int(config.rope_scaling[3])), strict=True)
        settings["rope_scaling"] = {"rope_type": "llama3", **dict(scaling)}
    return settings | {"bos_token_id": None} | {theirs: config.sizes[ours] for theirs, ours in _SETTINGS.items()}


def read_config(folder: Path) -> tuple[TransformerConfig, int]:
    """Return the network's settings and its size of vocabulary, or refuse the model. It needs no weights."""
    settings = read_json(folder / "config.json")
    try:
        config = _config_of(settings)
        size = int(settings["vocab_size"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / 'config.json'} has no usable {error}. Copy or download it again.") from error
    except UserError as error:
        raise UserError(f"{folder} cannot be used. {error}") from None
    _require_tokenizer(folder)
    return config, size


def read_encoder_config(folder: Path, config_class: type[EncoderConfig]) -> tuple[EncoderConfig, int]:
    """Do as `read_config` does, for BERT and its relatives."""
    settings = read_json(folder / "config.json")
    theirs = their_config(settings)
    _require_tokenizer(folder)
    sizes = {ours: getattr(theirs, name) for name, ours in _SIZES.items()}
    return config_class(**sizes, transformers=json.dumps(settings)), theirs.vocab_size


def _require_tokenizer(folder: Path) -> None:
    if not (folder / tokenizer.FILE).exists():
        raise UserError(f"{folder} has no {tokenizer.FILE}. Save its tokenizer again with transformers.")


def read_tokenizer(folder: Path, size: int) -> ModelTokenizer:
    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    settings = optional("special_tokens_map.json") | optional("tokenizer_config.json")
    template = folder / "chat_template.jinja"
    if template.exists():
        settings["chat_template"] = read_definition(template)
    conventions = {"config": optional("config.json"), "generation": optional("generation_config.json")}
    definition = read_definition(folder / tokenizer.FILE)
    with as_user_error(f"Cannot use the tokenizer in {folder}", "Copy or download the model again."):
        definition = _with_listed_tokens(definition, settings, optional("added_tokens.json"), size)
        vocabulary = ModelTokenizer(definition, conventions | {"settings": settings, "size": size})
    if vocabulary.size > size:
        raise UserError(
            f"{folder} has {vocabulary.size:,} tokens for {size:,} embeddings. Use files that belong together."
        )
    longest = min(settings.get("model_max_length") or vocabulary.encoder_positions, vocabulary.encoder_positions)
    files = sentence_modules.read_files(folder, longest)
    if files:
        vocabulary.conventions[sentence_modules.CONVENTION] = files
    return vocabulary


def _with_listed_tokens(definition: str, settings: dict[str, Any], older: dict[str, int], size: int) -> str:
    """Add the tokens that only the other files list, in transformers' order, as far as there are embeddings."""
    backend = Tokenizer.from_str(definition)
    before = backend.get_added_tokens_decoder()
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = [token for role, token in settings.items() if role.endswith("_token") and isinstance(token, str | dict)]
    named += extra.values() if isinstance(extra, dict) else extra
    special = [token if isinstance(token, dict) else {"content": token} for token in named]
    special_names = {token["content"] for token in special}
    numbered = settings.get("added_tokens_decoder") or {number: {"content": name} for name, number in older.items()}
    listed = [numbered[number] for number in sorted(numbered, key=int)]

    known = {token.content for token in before.values()}
    for token in listed + special:
        name = token["content"]
        has_embedding = backend.token_to_id(name) is not None or backend.get_vocab_size() < size
        if name and name not in known and has_embedding:
            flags = {flag: token[flag] for flag in ("lstrip", "rstrip", "single_word", "normalized") if flag in token}
            backend.add_tokens([AddedToken(name, special=token.get("special") or name in special_names, **flags)])
            known.add(name)
    return definition if len(known) == len(before) else backend.to_str()


def read_network(folder: Path, config: TransformerConfig, size: int) -> TextNetwork:
    require_safetensors(folder)
    if config.transformers:
        with NoLargerThan(stored_sizes(folder), folder):
            return TransformersModel(config, size, folder).eval()
    files = [folder / WEIGHTS_FILE]
    if not files[0].exists():
        files = sorted(folder.glob("model-*.safetensors")) or files
    stored = {name: weight for file in files for name, weight in read_safetensors(file).items() if "rotary" not in name}
    if config.tie_embeddings and "lm_head.weight" in stored:
        head = stored["lm_head.weight"]
        if torch.equal(head, stored.setdefault("model.embed_tokens.weight", head)):
            del stored["lm_head.weight"]
        else:  # The weights count for more than the config, as they do in transformers.
            config = replace(config, tie_embeddings=False)
    with NoLargerThan(stored_sizes(folder), folder), torch.device("meta"):
        network = Transformer(config, size)
    check_weights(stored, their_weights(network), files[0])
    network.load_state_dict(stack_weights(stored, _names, network.state_dict()), assign=True)
    return network.float().eval()


def _config_of(settings: dict[str, Any]) -> TransformerConfig:
    if "quantization_config" in settings:
        raise UserError("Its weights are quantised. Name the model that it was made from.")
    model_type = settings["model_type"]
    if "vocab_size" not in settings and any(name.endswith("_config") for name in settings):
        raise UserError(
            f"It holds a {model_type} model, which also takes images or sound, and lmtrain runs models of text alone. "
            "Name the text-only model of its family."
        )
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    is_ours = all(settings.get(name, value) == value for name, value in _FIXED.items())
    is_causal = _CLASSES.get(model_type) in (settings.get("architectures") or _CLASSES.values())
    if not (is_ours and is_causal and rope_type in ("default", "llama3")):
        _, theirs = causal_class(settings)
        sizes = {ours: getattr(theirs, name, 1) for name, ours in _SIZES.items()}
        return TransformerConfig(**sizes, transformers=json.dumps(settings))  # type: ignore[arg-type]
    settings = _DEFAULTS | settings | {"rope_theta": rope.get("rope_theta", settings.get("rope_theta", 10_000.0))}
    ours = {ours: settings[theirs] for theirs, ours in _SETTINGS.items()}
    ours["rope_scaling"] = [rope[name] for name in _SCALING] if rope_type == "llama3" else None
    return TransformerConfig(
        **checked(TransformerConfig, ours), qk_norm=model_type == "qwen3", qkv_bias=model_type == "qwen2"
    )


def their_weights(network: TextNetwork) -> Weights:
    sizes = network.config.sizes
    qkv_rows = [sizes[heads] * sizes["head_size"] for heads in ("heads", "kv_heads", "kv_heads")]
    return split_weights(merged_weights(network), _names, {"qkv": qkv_rows})


def _names(name: str) -> list[str]:
    """Return the names of transformers' weights that are stacked in one of ours."""
    layer, _, part = name.rpartition(".")
    if layer in _OUTER_LAYERS:
        return [f"{_OUTER_LAYERS[layer]}.{part}"]
    _, number, layer = layer.split(".", 2)
    return [f"model.layers.{number}.{theirs}.{part}" for theirs in _BLOCK_LAYERS[layer]]
