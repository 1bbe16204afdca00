"""One Mixture-of-Recursions model at several costs."""

import json

import pytest
import torch
from texts import RECURSIVE, SMALL, name_of, random_network, sentences, write
from typer.testing import CliRunner

import lmtrain
from lmtrain.cli.common import app
from lmtrain.errors import UserError
from lmtrain.text.config import RecursiveConfig

TOKENS = torch.randint(50, (16, 12), generator=torch.Generator().manual_seed(0))
LENGTHS = torch.full((16,), 12)


@pytest.mark.parametrize("config", RECURSIVE, ids=name_of)
def test_a_limit_caps_each_depth_with_and_without_a_cache(config):
    network = random_network(config)
    free = network.hidden(TOKENS, LENGTHS).depth_N
    limited = network.at_depth(2)
    whole = limited.hidden(TOKENS, LENGTHS)
    assert torch.equal(whole.depth_N, free.clamp(max=2))
    assert torch.equal(network.hidden(TOKENS, LENGTHS).depth_N, free)
    caches = limited.new_caches(*TOKENS.shape)
    steps = [limited.hidden(column[:, None], LENGTHS // 12, caches).states_ND for column in TOKENS.T]
    torch.testing.assert_close(torch.stack(steps, 1).flatten(0, 1), whole.states_ND, atol=1e-3, rtol=1e-3)


def test_the_threshold_runs_from_full_depth_to_one_recursion():
    network = random_network(RecursiveConfig(**SMALL))
    depths = [network.at_depth(threshold=one).hidden(TOKENS, LENGTHS).depth_N for one in (0, 0.3, 0.7, 1)]
    assert 4 == depths[0].min() > depths[1].float().mean() > depths[2].float().mean() > depths[3].max() == 1
    with pytest.raises(UserError, match="without a threshold"):
        random_network(RecursiveConfig(**SMALL, routing="token")).at_depth(threshold=0.2)


def test_training_spreads_rows_over_every_depth_whatever_their_batch():
    network = random_network(RecursiveConfig(**SMALL, depth_spread=1.0)).train()
    depths = network.hidden(TOKENS, LENGTHS).depth_N.view(16, 12)
    assert depths.float().mean(1).min() < 1.3
    assert depths.float().mean(1).max() == 4
    assert torch.equal(network.hidden(TOKENS[5:7], LENGTHS[5:7]).depth_N.view(2, 12), depths[5:7])


def test_an_export_never_drops_the_dial_silently(recursive_model):
    model = lmtrain.load(recursive_model)
    for depth in ({"recursions": 1}, {"threshold": 0.2}):
        with pytest.raises(UserError, match="keeps every depth"):
            model.at_depth(**depth).export("shallow")
    assert model.at_depth(4, 0.5).export("whole").is_dir()


def test_the_commands_take_the_dial(recursive_model, language_model):
    def command(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    scores = json.loads(command("evaluate", recursive_model, "--recursions", 3, "--threshold", 0))
    assert scores["mean_depth"] == 3
    shallow = lmtrain.load(recursive_model).at_depth(1)
    assert command("generate", recursive_model, "the", "--seed", 1, "--recursions", 1)[:-1] == shallow.generate(
        "the", seed=1
    )
    file = write("lines.txt", sentences(3))
    assert command("score", recursive_model, file, "--recursions", 1) != command("score", recursive_model, file)
    for model, depth, message in [
        (recursive_model, {"recursions": 5}, "has 4 recursions"),
        (recursive_model, {"threshold": 2}, "threshold=2 is not allowed"),
        (language_model, {"recursions": 1}, "same depth"),
    ]:
        with pytest.raises(UserError, match=message):
            lmtrain.load(model).at_depth(**depth)
