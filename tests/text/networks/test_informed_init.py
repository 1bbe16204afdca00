import numpy as np
import pytest
import torch
import torch.nn.functional as F
from samples import weights
from texts import train_text

import lmtrain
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


class OwnEmbeddings(LanguageModule):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.network.embed.weight.data.fill_(0.5)


def test_a_subclass_keeps_the_weights_that_it_sets(text_file):
    run = train_text("transformer_lm", text_file, "run", f"module={__name__}.OwnEmbeddings", "optim.lr=1e-12")
    assert lmtrain.load(run).network.embed.weight.unique().tolist() == [0.5]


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
