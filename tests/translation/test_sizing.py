from types import SimpleNamespace

import pytest

import lmtrain
from lmtrain.translation.sizing import recipe, translator_defaults

MULTI30K, WMT = 4.3e5, 1.2e8  # tokens
USUAL = {"model.heads": 4, "model.width": 256, "model.layers": 1, "optim._target_": "lmtrain.core.optim.muon"}


def sized(flops, tokens, given=None, source=None):
    return recipe(flops, tokens, USUAL | (given or {}) | {"given": list(given or {})}, source)


def test_the_rule_gives_the_long_recipe_for_its_compute():
    found = sized(6.7e13, MULTI30K)
    long = {"model.width": 256, "data.batch_tokens": 2000, "model.dropout": 0.25, "optim.lr": 1e-2}
    assert {name: found[name] for name in long} == pytest.approx(long, rel=0.1)


def test_more_compute_widens_the_network_only_if_the_corpus_is_large():
    large, small = sized(2e16, WMT), sized(2e16, MULTI30K)
    assert (large["model.width"], large["model.layers"], large["model.dropout"]) == (960, 2, 0)
    assert (small["model.width"], small["model.dropout"], small["epoch_limit"]) == (256, 0.3, 30)


def test_what_the_user_or_the_model_has_goes_into_the_other_settings():
    assert sized(4e13, MULTI30K, {"model.width": 128})["model.dropout"] > sized(4e13, MULTI30K)["model.dropout"]
    assert sized(4e13, MULTI30K, {"model.heads": 3})["model.width"] % 3 == 0
    assert "optim.lr" not in sized(4e13, MULTI30K, {"optim._target_": "lmtrain.core.optim.adamw"})
    model = SimpleNamespace(vocabularies=SimpleNamespace(target=SimpleNamespace(size=4000)))
    assert sized(2e16, WMT, source=model).keys().isdisjoint({"model.width", "data.vocab_size", "optim.lr"})
    assert not translator_defaults({"flops": 4e13, "model.attention": False}, None)


def test_a_run_under_flops_is_sized():
    run = lmtrain.train("seq2seq", "flops=2e9", "data.held_out_pairs=4", "trainer.accelerator=cpu", "run_dir=run")
    assert lmtrain.load(run).network.config.width == 64
