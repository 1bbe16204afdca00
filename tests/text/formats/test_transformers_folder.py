import json
import random
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from texts import random_network, random_string, train_text
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import lmtrain
from lmtrain import UserError
from lmtrain.text.config import TransformerConfig
from lmtrain.text.trained_causal import TrainedLanguageModel

SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 6}
SIZES |= {"num_key_value_heads": 2, "initializer_range": 0.3, "max_position_embeddings": 64}


@torch.no_grad()
def assert_same_logits(ours, theirs):
    tokens = torch.randint(ours.tokenizer.size, (2, 20), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours.network(tokens), theirs.eval()(tokens).logits, atol=1e-4, rtol=1e-4)


def foreign_folder(language_model, model_type="llama", dtype=torch.float32, **settings):
    """As transformers saves one: in shards, and with more embeddings than tokens."""
    vocabulary = AutoTokenizer.from_pretrained(language_model.path / "best_model")
    config = AutoConfig.for_model(model_type, vocab_size=len(vocabulary) + 5, **SIZES | settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained("theirs", max_shard_size="20KB")
    vocabulary.save_pretrained("theirs")
    return Path("theirs")


def test_transformers_gives_an_export_the_same_tokens_logits_and_text(language_model):
    ours = lmtrain.load(language_model)
    folder = ours.export("exported")
    theirs, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(ours, theirs)
    vocabulary, rng = AutoTokenizer.from_pretrained(folder), random.Random(0)
    for text in (random_string(rng, 30) for _ in range(50)):
        assert vocabulary(text).input_ids == ours.tokenizer.encode(text)
        assert vocabulary.decode(vocabulary(text).input_ids) == text
    tokens = theirs.generate(**vocabulary("the owl", return_tensors="pt"), max_new_tokens=12, do_sample=False)
    assert vocabulary.decode(tokens[0]) == ours.generate("the owl", max_tokens=12, temperature=0)


def test_a_llama_shaped_network_is_exported_as_one(language_model):
    start = lmtrain.load(language_model)
    config = TransformerConfig(width=16, heads=4, kv_heads=2, qk_norm=False, tie_embeddings=False, rope_theta=50.0)
    ours = TrainedLanguageModel(random_network(config, start.tokenizer.size), start.tokenizer, start.data)
    theirs = AutoModelForCausalLM.from_pretrained(ours.export("exported"))
    assert type(theirs).__name__ == "LlamaForCausalLM"
    assert_same_logits(ours, theirs)
    assert_same_logits(lmtrain.load("exported"), theirs)


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True, "rope_theta": 100.0, "dtype": torch.bfloat16},
        {"model_type": "qwen3", "head_dim": 8, "rms_norm_eps": 1e-2},
    ],
)
def test_a_model_of_transformers_keeps_its_logits_and_is_fine_tuned(language_model, text_file, settings):
    folder = foreign_folder(language_model, **settings)
    assert_same_logits(lmtrain.load(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    sizes = ("model.width=24", "model.heads=6")  # or those of debug=smoke would be refused
    run = train_text("transformer_lm", text_file, "run", f"init_from={folder}", *sizes, "optim.eps=1e-7")
    optim = OmegaConf.load(run.path / "config.yaml").optim
    assert (optim._target_, optim.lr, optim.eps) == ("lmtrain.core.optim.adamw", 1e-4, 1e-7)
    assert run.results["fine_tune"]["after"] < run.results["fine_tune"]["before"]
    assert_same_logits(lmtrain.load(run), AutoModelForCausalLM.from_pretrained(run.path / "best_model"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "t5"}, "holds a t5 model"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "no usable 'factor'"),
        ({"quantization_config": {}}, "quantised"),
        ({"attention_bias": True}, "lacks model.layers.0.self_attn.k_proj.bias"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
    ],
)
def test_a_model_that_we_would_run_wrongly_is_refused(language_model, change, message):
    path = foreign_folder(language_model) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        lmtrain.load(path.parent)


def test_a_character_that_the_vocabulary_cannot_spell_is_refused_and_not_dropped(language_model):
    path = foreign_folder(language_model) / "tokenizer.json"
    definition = json.loads(path.read_text())
    definition["model"]["vocab"]["QQ"] = definition["model"]["vocab"].pop("Q")
    path.write_text(json.dumps(definition))
    with pytest.raises(UserError, match="holds 'Q'"):
        lmtrain.load(path.parent).generate("a Queen")
