"""The sizes that follow from the budget and the text, the sampled softmax that they bring, and the rival."""

import random
from pathlib import Path

import hydra
import pyppmd
import pytest
import torch
import torch.nn.functional as F
from samples import weights
from texts import SMALL, random_network, sentences, train_text, write

import lmtrain
from lmtrain import run
from lmtrain.config.overrides import CONF, for_hydra
from lmtrain.config.resolve import resolve_settings
from lmtrain.text.config import RecursiveConfig, TransformerConfig
from lmtrain.text.networks.sampled_softmax import SampledSoftmax
from lmtrain.text.sizing import Job, sized, usual_flops


def resolved(*overrides, experiment="transformer_lm"):
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        request = run._compose(for_hydra([f"experiment={experiment}", "trainer.accelerator=cpu", *overrides]))
    return resolve_settings(request)[0]


def size(settings):
    return settings["model.width"] ** 2 * settings["model.layers"]


def test_compute_buys_a_larger_network_until_the_text_runs_out():
    budgets = [10.0**power for power in range(12, 20)]
    plenty, little = ([sized(Job(flops, text, {})) for flops in budgets] for text in (10**12, 10**6))
    assert list(map(size, plenty)) == sorted(set(map(size, plenty)))
    assert size(little[-1]) == size(little[2]) < size(plenty[2])
    assert little[2]["model.dropout"] > plenty[2]["model.dropout"] == 0
    assert little[2]["optim.weight_decay"] > 5 * plenty[2]["optim.weight_decay"]


def test_an_hour_on_a_large_gpu_gives_about_gpt2_and_the_default_a_gpus_worth():
    hour = sized(Job(1.2e18, 10**10, {}, on_gpu=True))
    assert 6e7 < 10 * size(hour) < 2e8
    assert hour["data.batch_size"] * hour["data.context"] <= 16384
    assert hour["sampled_softmax"] is None
    assert size(sized(Job(usual_flops(10**9, True), 10**9, {}))) > 8 * size(
        sized(Job(usual_flops(10**9, False), 10**9, {}))
    )


def test_whatever_is_given_the_rest_makes_a_network():
    rng = random.Random(0)
    options = {"width": [16, 48, 100, 1000], "heads": [1, 3, 7], "kv_heads": [2, 3]}
    for _ in range(200):
        name = rng.choice(list(options))
        given = {f"model.{name}": rng.choice(options[name])}
        recursions, ends = rng.randint(1, 5), rng.choice([0, 2])
        job = Job(
            10 ** rng.uniform(6, 20), int(10 ** rng.uniform(1, 12)), given, recursions=recursions, end_layers=ends
        )
        model = {key[6:]: value for key, value in (sized(job) | given).items() if key.startswith("model.")}
        RecursiveConfig(**model, recursions=recursions, sharing="middle_cycle" if ends else "cycle")


def test_the_user_wins_and_steps_presets_and_fine_tunes_keep_their_sizes(text_file, language_model):
    large = f"data.path={write('large.txt', sentences(1000) * 100)}"
    own = resolved(large, "flops=1e14", "model.width=64", "optim=adamw", "data.context=32")
    assert (own["model.width"], own["model.heads"], own["data.context"], own["optim.lr"]) == (64, 2, 32, 1e-3)
    assert resolved(large, "flops=1e14")["model.width"] > resolved(large, "flops=1e12")["model.width"]
    assert resolved(large)["flops"] > resolved(f"data.path={text_file}")["flops"]
    assert size(resolved(large, "trainer.max_steps=9")) == 128**2 * 3
    assert resolved(large, "flops=1e12", "model=transformer_124m")["model.width"] == 768
    assert resolved(large, "flops=1e12", experiment="transformer_lm_gpu")["model.width"] == 768
    assert resolved(large, "flops=1e14", f"init_from={language_model}")["model.width"] == 32


def test_the_sampled_softmax_has_the_whole_ones_denominator_on_average():
    network = random_network(TransformerConfig(**SMALL), 400)
    states, targets = torch.randn(1, 16).expand(30, -1), torch.arange(30)
    sampled = SampledSoftmax([1000 // (rank + 1) for rank in range(400)], 60)
    with torch.no_grad():
        whole = F.cross_entropy(network.logits(states), targets)
        losses = torch.stack([sampled(network, states, targets) for _ in range(400)])
        assert losses.std() > 0.01
        assert losses.exp().mean().log().item() == pytest.approx(whole.item(), abs=0.04)
        many = torch.arange(399)  # more targets than it has room for
        states = torch.randn(399, 16)
        assert sampled(network, states, many) == F.cross_entropy(network.logits(states), many)


def test_a_run_trains_by_the_sampled_softmax_and_is_scored_by_the_whole(text_file):
    plain, sampled = (train_text("transformer_lm", text_file, f"run{n}", f"sampled_softmax={n}") for n in ("null", 40))
    assert not torch.equal(weights(plain)["network.embed.weight"], weights(sampled)["network.embed.weight"])
    assert lmtrain.load(sampled).evaluate()["loss"] == pytest.approx(sampled.metrics["val/loss"], rel=1e-5)


def test_ppmd_scores_what_held_out_text_adds_and_the_summary_says_who_wins(text_file):
    train, val = text_file, write("val.txt", sentences(900, seed=1))
    settings = f"data.val_path={val}", "data.drop_held_out=false", "score_limit=null"
    whole = train_text("transformer_lm", train, "whole", *settings)

    def compressed(*files):
        encoder = pyppmd.Ppmd8Encoder(6, 1 << 24)
        return len(encoder.encode(b"".join(Path(file).read_bytes() for file in files)) + encoder.flush())

    bits = whole.metrics["val/ppmd_bits_per_byte"]
    assert bits == pytest.approx(8 * (compressed(train, val) - compressed(train)) / Path(val).stat().st_size, rel=0.01)
    assert f"loses to the compressor PPMd, which needs {bits:.4g} bits a byte." in whole.summary
    model = lmtrain.load(whole)
    assert model.evaluate()["ppmd_bits_per_byte"] == bits
    model.data["ppmd_megabytes"] = 0.001
    assert model.evaluate()["ppmd_bits_per_byte"] > bits
