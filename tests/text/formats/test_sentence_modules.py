"""Encoders with the files of sentence-transformers, beside the same steps worked out in transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from texts import sentences

import lmtrain
from lmtrain import UserError

TEXTS = ["the cat purrs at 3", "dog", "the bee hums and then " * 9]
POOLED = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: torch.tensor(np.average(states, 0, range(1, len(states) + 1))).float(),
    "lasttoken": lambda states: states[-1],
}


def encoder(pooling, *more, **files):
    words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *sorted({*" ".join(sentences(99)).split()})]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained("theirs")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.2, max_position_embeddings=64, **sizes)
    transformers.BertModel(config).save_pretrained("theirs")
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, settings) in enumerate([("Pooling", pooling), *more], 1):
        modules.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        Path(f"theirs/{number}_{kind}").mkdir(exist_ok=True)
        files[f"{number}_{kind}/config"] = settings
    for name, content in (files | {"modules": modules}).items():
        Path(f"theirs/{name}.json").write_text(json.dumps(content))
    return "theirs"


@torch.no_grad()
def states_of(texts, longest=64):
    network, vocabulary = (
        kind.from_pretrained("theirs") for kind in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    return [
        network(**vocabulary(text, truncation=True, max_length=longest, return_tensors="pt"))[0][0] for text in texts
    ]


def assert_vectors(found, expected):
    np.testing.assert_allclose(found, F.normalize(torch.stack(expected)), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "modes"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, ["cls"]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, ["max", "mean"]),
        ({"pooling_mode": list(POOLED)}, POOLED),
    ],
)
def test_the_pooling_is_the_encoders_own(settings, modes):
    found = lmtrain.load(encoder(settings)).embed(TEXTS)
    assert_vectors(found, [torch.cat([POOLED[mode](states) for mode in modes]) for states in states_of(TEXTS)])


def test_prompts_dense_layers_and_the_limit_apply_also_in_an_export():
    prompts = {"prompts": {"query": "the owl ", "document": ""}, "default_prompt_name": "query"}
    folder = encoder(
        {"pooling_mode": "mean", "include_prompt": False},
        ("Dense", {"activation_function": "torch.nn.modules.activation.Tanh"}),
        ("Normalize", {}),
        config_sentence_transformers=prompts,
        sentence_bert_config={"max_seq_length": 12},
    )
    weight, bias = torch.randn(5, 16), torch.randn(5)
    save_file({"linear.weight": weight, "linear.bias": bias}, "theirs/2_Dense/model.safetensors")
    queries = [states[3:] for states in states_of([f"the owl {text}" for text in TEXTS], 12)]
    for model in map(lmtrain.load, (folder, lmtrain.load(folder).export("exported"))):
        for name, rows in ((None, queries), ("document", states_of(TEXTS, 12))):
            expected = [torch.tanh(weight @ states.mean(0) + bias) for states in rows]
            assert_vectors(model.embed(TEXTS, prompt_name=name), expected)
    with pytest.raises(UserError, match=r"no prompt named passage\. It has query, document"):
        model.embed(TEXTS, prompt_name="passage")


@pytest.mark.parametrize(("kind", "message"), [("LSTM", "module .*LSTM"), ("Dense", "model.safetensors is missing")])
def test_a_module_that_cannot_be_followed_is_refused_by_name(kind, message):
    with pytest.raises(UserError, match=message):
        lmtrain.load(encoder({}, (kind, {}))).embed(TEXTS)
