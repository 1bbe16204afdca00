"""The GGUF file that llama.cpp and Ollama run, for a Llama, a Qwen2 or a Qwen3."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
from tokenizers import Tokenizer

from lmtrain.core import own_code
from lmtrain.core.byte_level import BOUNDED_WORDS, MARKED_WORDS
from lmtrain.errors import UserError
from lmtrain.files.output import open_output
from lmtrain.nn.attention import rotary_frequencies
from lmtrain.text.chat.conversations import Conversation
from lmtrain.text.formats.transformers_folder import model_type_of, their_weights
from lmtrain.text.model_tokenizer import ModelTokenizer
from lmtrain.text.networks.transformer import TextNetwork, Transformer
from lmtrain.text.tokenizer import TextTokenizer

log = logging.getLogger(__name__)

Dtype = Literal["f32", "f16", "q8_0"]

_FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}
_Q8_BLOCK = 32  # weights that share a scale
_QWEN2_WORDS = MARKED_WORDS.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
# llama.cpp stores no rule for cutting text into words. It knows some by name, and these are their steps.
_WORD_RULES = {
    ("GPT-2",): "gpt-2",
    ("digits", "GPT-2"): "smollm",
    (_QWEN2_WORDS,): "qwen2",
    (MARKED_WORDS,): "qwen35",
    (_QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "whole words"): "llama-bpe",
}
_CONVERTER = (
    "Export a folder instead. If it came from a published model, llama.cpp's convert_hf_to_gguf.py may take it."
)


def write(
    path: Path,
    network: TextNetwork,
    tokenizer: TextTokenizer,
    context: int,
    start: list[int],
    favours_chat: bool,
    dtype: Dtype,
) -> list[int]:
    """Write the model. `start` holds the tokens that go before each plain prompt. Return those that llama.cpp adds.

    llama.cpp starts chats and plain prompts alike. Where ours differ, `favours_chat` says which it is to get right.
    """
    own_code.refuse_in(network, "llama.cpp")
    if type(network) is not Transformer:
        raise UserError(f"GGUF is written for the Transformer alone: a Llama, a Qwen2 or a Qwen3. {_CONVERTER}")
    with open_output(path) as file:
        writer = gguf.GGUFWriter(file.name, model_type_of(network.config))
        _add_tokenizer(writer, tokenizer)
        added = _add_start(writer, tokenizer, start, favours_chat)
        _add_sizes(writer, network, context)
        writer.add_name(path.stem)
        writer.add_file_type(_FILE_TYPES[dtype])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for name, weight in _tensors(network).items():
            kind = _stored_type(weight, dtype)
            writer.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
    return added


def _stored_type(weight: np.ndarray, dtype: Dtype) -> gguf.GGMLQuantizationType:
    if weight.ndim == 1:  # Norms and biases stay exact.
        return gguf.GGMLQuantizationType.F32
    if dtype == "q8_0" and weight.shape[1] % _Q8_BLOCK:  # It needs rows of whole blocks.
        return gguf.GGMLQuantizationType.F16
    return gguf.GGMLQuantizationType[dtype.upper()]


def _add_sizes(writer: gguf.GGUFWriter, network: Transformer, context: int) -> None:
    sizes = network.config.sizes
    writer.add_vocab_size(network.vocab_size)
    writer.add_context_length(context)
    writer.add_embedding_length(sizes["width"])
    writer.add_block_count(sizes["layers"])
    writer.add_feed_forward_length(sizes["ff_width"])
    writer.add_head_count(sizes["heads"])
    writer.add_head_count_kv(sizes["kv_heads"])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(sizes["head_size"])
    writer.add_rope_freq_base(sizes["rope_theta"])
    writer.add_layer_norm_rms_eps(sizes["norm_eps"])


def _tensors(network: Transformer) -> dict[str, np.ndarray]:
    config = network.config
    head_size = config.sizes["head_size"]
    model_type = model_type_of(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[model_type.upper()], config.layers)
    tensors = {}
    for name, weight in their_weights(network).items():
        if model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its Llama turns neighbouring channels together, and ours those half a head apart.
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        tensors[str(names.get_name(name, (".weight", ".bias")))] = weight.cpu().contiguous().numpy()
    if config.rope_scaling and model_type != "llama":
        raise UserError("llama.cpp scales rotary positions this way for a Llama alone. Export a folder instead.")
    if config.rope_scaling:
        plain = rotary_frequencies(head_size, None, config.rope_theta, None)
        scaled = rotary_frequencies(head_size, None, config.rope_theta, config.rope_scaling)
        tensors["rope_freqs.weight"] = (plain / scaled).numpy()
    return tensors


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: TextTokenizer) -> None:
    definition = json.loads(Tokenizer.from_str(tokenizer.definition).to_str())  # in today's form, whatever wrote it
    writer.add_tokenizer_model("gpt2")  # its name for any byte-level BPE
    writer.add_tokenizer_pre(_word_rule(definition))
    tokens = {token: (f"[PAD{token}]", gguf.TokenType.UNUSED) for token in range(tokenizer.size)}
    tokens |= {token: (name, gguf.TokenType.NORMAL) for name, token in definition["model"]["vocab"].items()}
    for added in definition["added_tokens"]:
        tokens[added["id"]] = added["content"], gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    writer.add_token_list([name for name, _ in tokens.values()])
    writer.add_token_types([kind for _, kind in tokens.values()])
    never_met = [[str(tokenizer.end_name)] * 2]  # llama.cpp refuses a BPE without merges
    writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"] or never_met])

    places_for_ends = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, end in zip(places_for_ends, tokenizer.ends, strict=False):
        add(end)


def _add_start(writer: gguf.GGUFWriter, tokenizer: TextTokenizer, start: list[int], favours_chat: bool) -> list[int]:
    """Add the start token and the template, to which llama.cpp gives the file's own `bos_token` and `eos_token`."""
    bos = start[0] if start else tokenizer.end
    if isinstance(tokenizer, ModelTokenizer) and tokenizer.template_source:
        template = tokenizer.template_source
        if start and _chat_start(tokenizer) not in (None, bos):
            if favours_chat:
                start = []
            effect = "a plain prompt gets no start token" if favours_chat else "a chat gets an extra start token"
            log.warning(
                "This model starts chats and plain prompts with different tokens, and llama.cpp cannot. There, "
                f"{effect}, so its text may differ."
            )
        named = {role: tokenizer.first_of(tokenizer.names.get(role, "")) for role in ("bos_token", "eos_token")}
        if not start and named["bos_token"] is not None:
            bos = named["bos_token"]
        for role, stored in (("bos_token", bos), ("eos_token", tokenizer.end)):
            if role in template and named[role] != stored:
                name = json.dumps(tokenizer.names.get(role, ""), ensure_ascii=False)
                template = f"{{% set {role} = {name} %}}\n{template}"
        writer.add_chat_template(template)
    writer.add_bos_token_id(bos)
    writer.add_add_bos_token(bool(start))
    return start[:1]


def _chat_start(tokenizer: ModelTokenizer) -> int | None:
    with suppress(UserError):  # llama.cpp may still run a template that we cannot
        return tokenizer.encode_prompt(Conversation([{"role": "user", "content": "a"}]), "a question")[0]
    return None


def _word_rule(definition: dict[str, Any]) -> str:
    """Return llama.cpp's name for the way that this tokenizer cuts text into words, or refuse the tokenizer."""
    pre_tokenizer = definition["pre_tokenizer"] or {}
    steps = []
    for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        if step.get("type") == "ByteLevel" and not step["add_prefix_space"]:
            if step["use_regex"]:
                steps.append("GPT-2")
        elif step.get("individual_digits"):
            steps.append("digits")
        else:
            steps.append(step.get("pattern", {}).get("Regex"))
    if definition["model"].get("ignore_merges"):
        steps.append("whole words")
    rule = tuple(steps)
    normaliser = (definition["normalizer"] or {"type": "NFC"})["type"]  # typed text is in NFC already
    if BOUNDED_WORDS in rule:
        raise UserError(
            "This model cuts text into words by a rule that llama.cpp does not know (data.words=bounded), so it would "
            "get other tokens there. Train it again from scratch with data.words=standard, or export a folder."
        )
    if rule not in _WORD_RULES or definition["model"]["type"] != "BPE" or normaliser != "NFC":
        raise UserError(f"This tokenizer is no byte-level BPE that we can match with one of llama.cpp's. {_CONVERTER}")
    return _WORD_RULES[rule]
