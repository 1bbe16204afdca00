from dataclasses import replace

import pytest
import torch
from texts import CACHED, CAUSAL, RECURSIVE, SMALL, name_of, random_network
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lmtrain.nn.attention import Scope, attend
from lmtrain.text.config import MaskedConfig, RecursiveConfig, TransformerConfig
from lmtrain.text.trained import new_network

TOKENS = torch.randint(50, (3, 24), generator=torch.Generator().manual_seed(1))
FULL, RAGGED = torch.tensor([24, 24, 24]), torch.tensor([24, 1, 11])
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.mark.parametrize("config", CAUSAL, ids=name_of)
def test_a_later_token_never_changes_an_earlier_logit(config):
    network = random_network(config)
    for place in (1, 9, 23):
        changed = torch.cat([TOKENS[:, :place], (TOKENS[:, place:] + 7) % 50], 1)
        before, after = network(TOKENS), network(changed)
        torch.testing.assert_close(after[:, :place], before[:, :place], **CLOSE)
        assert not torch.allclose(after[:, place], before[:, place], atol=1e-2)


def test_the_masked_network_sees_both_sides():
    network, changed = random_network(MaskedConfig(**SMALL)), TOKENS.index_fill(1, torch.tensor(23), 50)
    assert not torch.allclose(network(TOKENS)[:, 0], network(changed)[:, 0], atol=1e-3)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("config", [*CAUSAL, MaskedConfig(**SMALL)], ids=name_of)
def test_a_row_depends_on_neither_its_padding_nor_its_batch(config, training):
    network = random_network(config).train(training)
    alone = [
        network.hidden(row[None, :length], length[None]).states_ND for row, length in zip(TOKENS, RAGGED, strict=True)
    ]
    torch.testing.assert_close(network.hidden(TOKENS, RAGGED).states_ND, torch.cat(alone), **CLOSE)


@pytest.mark.parametrize("config", CACHED, ids=name_of)
@torch.no_grad()
def test_cached_decoding_equals_the_full_pass(config):
    network, rng = random_network(config), torch.Generator().manual_seed(0)
    expected, caches, done = network(TOKENS), network.new_caches(3, 24), torch.zeros(3, dtype=torch.long)
    while (done < 24).any():
        lengths = torch.randint(4, (3,), generator=rng).minimum(24 - done)  # rows go at their own pace, and may rest
        if lengths.any():
            chunk = TOKENS.gather(1, (done[:, None] + torch.arange(3)).clamp(max=23))
            wanted = torch.cat([expected[row, done[row] : done[row] + lengths[row]] for row in range(3)])
            torch.testing.assert_close(
                network.logits(network.hidden(chunk, lengths, caches).states_ND), wanted, **CLOSE
            )
            done += lengths


class MaskingScope(Scope):
    """Computes every token, and hides the keys of those that have left."""

    def __init__(self, taking, first_keys):
        self.taking, self.first_keys = taking, first_keys

    def attend(self, layer, q, k, v):
        mask = torch.ones(24, 24, dtype=torch.bool).tril()
        if self.first_keys is None:
            return attend(q, k, v, 0.0, mask & self.taking[:, None, None] | torch.eye(24, dtype=torch.bool), False)
        return attend(q, *self.first_keys.setdefault(layer, (k, v)), 0.0, mask, False)


def masking_reference(network):
    """The method as the paper states it, on whole rows."""
    config, rotation = network.config, network.rotation(torch.arange(24))
    x, routes, first_keys = network.embed(TOKENS), [], {} if config.cache == "shared" else None
    for block in network.first:
        x = block(x, rotation)
    start = torch.nn.functional.rms_norm(x, (16,))

    def route(r):
        if config.routing == "token":
            gate, choice = network.router.scorer(start).softmax(-1).max(-1)
            return choice >= r, gate
        score = network.router.scorers[r](torch.nn.functional.rms_norm(x, (16,)))[..., 0]
        if r == 0:
            return torch.ones(3, 24, dtype=torch.bool), score.sigmoid()
        candidates = score.masked_fill(~routes[-1][0], -torch.inf)
        bar = candidates.topk(24 * (3 - r) // 3).values[:, -1:] if network.training else 0
        return candidates >= bar, score.sigmoid()

    a, b = network.shared
    steps = (
        [(r, [a, b]) for r in range(3)] if "cycle" in config.sharing else [(r, [f]) for f in (a, b) for r in range(3)]
    )
    for r, blocks in steps:
        if r == len(routes):
            routes.append(route(r))
        (taking, gate), y = routes[r], x
        for block in blocks:
            y = block(y, rotation, MaskingScope(taking, first_keys))
        x = x + (taking * gate * config.gate_scale)[..., None] * (y - x)
    for block in network.last:
        x = block(x, rotation)
    return x.flatten(0, 1), sum(taking.flatten().long() for taking, _ in routes)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("config", RECURSIVE, ids=name_of)
def test_skipping_tokens_equals_masking_them_in_value_and_gradient(config, training):
    network = random_network(config).train(training)
    hidden, (states, depths) = network.hidden(TOKENS, FULL), masking_reference(network)
    assert depths.unique().tolist() == [1, 2, 3]
    assert hidden.depth_N.equal(depths)
    torch.testing.assert_close(hidden.states_ND, states, **CLOSE)
    weights = [*network.shared.parameters(), *network.router.parameters()]
    ours, theirs = (torch.autograd.grad(x.square().mean(), weights) for x in (hidden.states_ND, states))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def flops(network, *arguments):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter, torch.no_grad():
        network.hidden(*arguments)
    return counter.get_total_flops()


@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize("cache", ["per_recursion", "shared"])
def test_counted_flops_fall_as_tokens_leave_early(cache, decoding):
    network, counted = random_network(RecursiveConfig(**SMALL, sharing="cycle", layers=4, cache=cache)), []
    rows = TOKENS.reshape(-1, 1) if decoding else TOKENS
    for bias in (100, 0, -100):
        for scorer in network.router.scorers[1:]:
            torch.nn.init.constant_(scorer.bias, bias)
        caches = network.new_caches(len(rows), 24) if decoding else None
        counted.append(flops(network, rows, torch.full((len(rows),), rows.size(1)), caches))
    assert counted[0] > 1.2 * counted[1] > 1.2**2 * counted[2]
    assert counted[2] / counted[0] == pytest.approx(1 / 4, abs=0.06)


def test_training_runs_only_the_share_of_tokens_that_each_recursion_may_take():
    recursive = random_network(RecursiveConfig(**SMALL, layers=6, recursions=4)).train()
    plain = random_network(TransformerConfig(**SMALL, layers=6))
    assert recursive.hidden(TOKENS, FULL).depth_N.view(3, 24).sum(1).tolist() == [24 + 18 + 12 + 6] * 3
    assert flops(recursive, TOKENS, FULL) / flops(plain, TOKENS, FULL) == pytest.approx(4.5 / 6, abs=0.04)


@torch.no_grad()
def test_each_recursion_caches_only_its_own_tokens_unless_they_share():
    for cache, kept in (("per_recursion", 4), ("shared", 1)):
        network = random_network(RecursiveConfig(**SMALL, cache=cache))
        depths = network.hidden(TOKENS, FULL, caches := network.new_caches(3, 24)).depth_N.view(3, 24)
        assert [c.lengths_B.tolist() for c in caches.values()] == [(depths > r).sum(1).tolist() for r in range(kept)]


@pytest.mark.parametrize(("routing", "expected"), [("expert", 1 + (1 + 0.75 + 0.5) / 2), ("token", 2.5)])
def test_the_compute_penalty_is_its_weight_times_the_expected_depth(routing, expected):
    config, penalties = RecursiveConfig(**SMALL, routing=routing), []
    for weight in (0.0, 0.1):
        network = random_network(replace(config, compute_penalty=weight)).train()
        for parameter in network.router.parameters():
            torch.nn.init.zeros_(parameter)
        penalties.append(network.hidden(TOKENS, FULL).penalty)
    assert (penalties[1] - penalties[0]).item() == pytest.approx(0.1 * expected)


@pytest.mark.parametrize("config", [*RECURSIVE[:4], RecursiveConfig(**SMALL, recursions=1)], ids=name_of)
def test_every_weight_gets_a_gradient_even_from_one_token(config):
    network = random_network(config).train()
    hidden = network.hidden(TOKENS[:1, :1], torch.tensor([1]))
    (network.logits(hidden.states_ND).sum() + hidden.penalty).backward()
    assert [name for name, weight in network.named_parameters() if weight.grad is None] == []


def test_the_default_has_under_60_percent_of_a_plain_transformers_weights():
    def size(config):
        return sum(weight.numel() for name, weight in new_network(config, 50).named_parameters() if "embed" not in name)

    assert size(RecursiveConfig()) < 0.6 * size(TransformerConfig(layers=RecursiveConfig().sizes["layers"]))


def test_recomputing_more_blocks_saves_fewer_tensors_and_changes_no_gradient():
    def backward(past_bytes):
        network, saved = random_network(TransformerConfig(width=16, heads=2, dropout=0.1)).train(), []
        network.recompute_activations(past_bytes)
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one.numel()) or one, lambda one: one):
            network(torch.arange(20).view(2, 10)).square().sum().backward()
        return sum(saved), torch.cat([weight.grad.flatten() for weight in network.parameters()])

    sizes, gradients = zip(*map(backward, (0, 20_000, 1e9)), strict=True)
    assert sizes[0] < sizes[1] < sizes[2]
    assert all(torch.equal(one, gradients[0]) for one in gradients)
