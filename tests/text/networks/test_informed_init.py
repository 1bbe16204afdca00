import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning import Trainer
from samples import weights
from texts import train_text

import lmtrain
from lmtrain.core.optim import adamw
from lmtrain.core.schedules import constant
from lmtrain.text.config import ClassicConfig, RecursiveConfig, TransformerConfig
from lmtrain.text.data import TextData
from lmtrain.text.modules import LanguageModule
from lmtrain.text.networks.informed_init import inform
from lmtrain.text.trained import new_network


def informed(config, vocab_size, tokens):
    torch.manual_seed(0)
    network = new_network(config, vocab_size)
    before = network.embed.weight.detach().clone()
    inform(network, torch.as_tensor(tokens))
    return network, before


@pytest.mark.parametrize("kind", [TransformerConfig, RecursiveConfig, ClassicConfig])
def test_tokens_with_like_neighbours_start_close_and_unseen_ones_stay_random(kind):
    """Sentences are a subject from 0 to 9, a verb from 10 to 19, and an object from 20 to 29."""
    tokens = (np.random.default_rng(0).integers(10, size=(5000, 3)) + np.array([0, 10, 20])).ravel()
    network, before = informed(kind(width=32, heads=2), 40, tokens)
    directions = F.normalize(network.embed.weight[:30])
    likeness, roles = directions @ directions.T, torch.arange(30) // 10
    assert likeness[roles == roles[:, None]].min() > 0.8 > likeness[roles != roles[:, None]].max()
    assert len(directions.unique(dim=0)) == 30
    assert torch.equal(network.embed.weight[30:], before[30:])


@pytest.mark.parametrize("tokens", [[3], [3, 3], [0, 1, 2], [*range(3000)] * 2])
def test_any_text_gives_finite_weights(tokens):
    network, _ = informed(TransformerConfig(width=16, heads=2), 3000, tokens)
    assert all(weight.isfinite().all() for weight in network.parameters())


def test_each_query_starts_like_the_key_that_it_shares():
    network, _ = informed(TransformerConfig(width=64, heads=4, kv_heads=2), 8, [*range(8)] * 9)
    heads = F.normalize(network.blocks[0].attention.qkv.weight.view(8, -1))
    expected = 0.95 * torch.tensor([[1, 0], [1, 0], [0, 1], [0, 1]])
    torch.testing.assert_close(heads[:4] @ heads[4:6].T, expected, rtol=0, atol=0.1)


def test_a_run_learns_sooner_and_a_fine_tune_keeps_its_models_weights(text_file):
    steps = "trainer.max_steps=20", "eval_every=20"
    runs = [
        train_text("transformer_lm", text_file, init, f"model.init={init}", *steps) for init in ("informed", "random")
    ]
    assert runs[0].metrics["val/loss"] < runs[1].metrics["val/loss"] - 0.1
    tuned = train_text("transformer_lm", text_file, "tuned", f"init_from={runs[0]}", "optim.lr=1e-12")
    torch.testing.assert_close(weights(tuned), weights(runs[0], "best"))


class Rebuilt(LanguageModule):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.network.build_layers()


def starts_informed(network):
    queries, keys, _ = network.blocks[0].attention.qkv.weight.flatten().chunk(3)
    return F.cosine_similarity(queries, keys, 0) > 0.8


def test_a_subclass_that_rebuilds_its_layers_starts_informed_too(text_file):
    run = train_text("transformer_lm", text_file, "run", f"module={__name__}.Rebuilt", "optim.lr=1e-12")
    assert starts_informed(lmtrain.load(run, config_dir=".").network)


def test_a_plain_trainer_informs_new_weights_once_and_never_loaded_ones(text_file):
    data = TextData(path=str(text_file), vocab_size=300, context=24)

    def fit(module):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
        Trainer(max_steps=1, accelerator="cpu", **quiet).fit(module, data)
        return copy.deepcopy(module.state_dict())

    config = TransformerConfig(width=16, heads=2, init="informed")
    new, loaded = (LanguageModule(config, adamw(1e-12), constant(), **data.for_module()) for _ in range(2))
    drawn = copy.deepcopy(new.state_dict())
    informed = fit(new)
    assert starts_informed(new.network)
    assert not torch.allclose(informed["network.embed.weight"], drawn["network.embed.weight"], atol=0.01)
    torch.testing.assert_close(fit(new), informed)
    loaded.load_state_dict(drawn)
    torch.testing.assert_close(fit(loaded), drawn)


def test_init_std_draws_every_matrix(text_file):
    run = train_text("transformer_lm", text_file, "run", "model.init_std=0.01", "optim.lr=1e-12")
    assert lmtrain.load(run).network.embed.weight.std().item() == pytest.approx(0.01, rel=0.1)


def test_a_long_text_is_sampled_from_end_to_end(tmp_path):
    (tmp_path / "long.txt").write_text("".join(letter * 99 + "\n" for letter in "abcd" for _ in range(2000)))
    data = TextData(path="long.txt", tokenizer="bytes", val_ratio=0.01)
    assert len(data.sample_of_tokens(10**7)) == len(data.prepared.splits["train"]) + 1
    sample = data.sample_of_tokens(1 << 18)
    assert len(sample) == 1 << 18
    assert set(data.prepared.tokenizer.decode(sample[1:].tolist())) == set("abcd\n")
