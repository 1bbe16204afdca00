"""Made-up conversations, and tiny pretrained models as transformers saves them."""

import json
import random
from pathlib import Path

import torch
from texts import SOUNDS, sentences, write
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import lmtrain

# Like Llama 3's, it has a token for the start, trims the content, and ends a turn with another token than a text.
TEMPLATE = """{{ bos_token }}{% for message in messages %}
<|turn|>{{ message.role }}
{% if message.role == 'assistant' %}
{% generation %}{{ message.content | trim }}<|over|>{% endgeneration %}

{% else %}
{{ message.content | trim }}<|over|>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant
{% endif %}"""
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "initializer_range": 0.2, "max_position_embeddings": 256}


def turns(*contents):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(contents)]


def calling(name, **arguments):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def quiz(count, seed=0):
    rng = random.Random(seed)
    animals = rng.choices(list(SOUNDS), k=count)
    return [turns(f"at {rng.randrange(100)} the {animal}", f"it {SOUNDS[animal]}") for animal in animals]


def write_chats(path, chats):
    return write(path, [json.dumps(chat if isinstance(chat, dict) else {"messages": chat}) for chat in chats])


def pretrained(folder="theirs", model_type="llama", template=TEMPLATE, byte_level=True, spare=5, **settings):
    """With random weights, two end tokens, and `spare` more embeddings than tokens."""
    backend, specials = Tokenizer(models.BPE(byte_fallback=not byte_level)), ["<s>", "</s>", "<|turn|>", "<|over|>"]
    if byte_level:
        backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else ["\n", "y"]
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(sentences(200), trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    vocabulary = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    vocabulary.chat_template = template
    vocabulary.save_pretrained(folder)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256} if model_type == "gpt2" else SIZES
    ids = {"vocab_size": len(vocabulary) + spare, "bos_token_id": 0, "eos_token_id": 1}
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **ids | sizes | settings))
    for name, weight in network.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.2)
    network.generation_config.eos_token_id = [1, 3] if template else 1
    network.save_pretrained(folder)
    return Path(folder)


def train_chats(path, run_dir, *overrides):
    fixed = ["debug=smoke", "trainer.accelerator=cpu", "trainer.precision=32-true"]
    return lmtrain.train("transformer_lm", *fixed, f"data.path={path}", f"run_dir={run_dir}", *overrides)


def their_answer(network, vocabulary, messages, tokens, **options):
    inputs = vocabulary.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    made = network.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)
    return vocabulary.decode(made[0, inputs["input_ids"].size(1) :], skip_special_tokens=True)
