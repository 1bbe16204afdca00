import copy

import pytest
import torch
from samples import random_tokenizer

from lmtrain import UserError
from lmtrain.core import matrix_optimizers, optim, schedules
from lmtrain.nn.block import HiddenLayer


def rates(schedule, steps):
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.zeros(1))], lr=1.0)
    scheduler, seen = schedule(optimizer, steps), []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return seen


def test_schedules_have_their_shapes():
    assert rates(schedules.constant(), 3) == [1, 1, 1]
    hold_decay = rates(schedules.hold_decay(warmup=0.2, decay=0.4), 10)
    assert hold_decay == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    cosine = rates(schedules.cosine(warmup=0.2, floor=0.2), 10)
    assert [cosine[step] for step in (0, 1, 2, 6)] == pytest.approx([0.5, 1, 1, 0.6])
    one_cycle = rates(schedules.one_cycle(), 100)
    assert [one_cycle[step] for step in (0, 2, 99)] == pytest.approx([0.1, 1, 1e-5])


@pytest.mark.parametrize("steps", [1, 2, 3, 10])
@pytest.mark.parametrize("warmup", [0.0, 0.1, 0.5])
def test_schedules_fit_the_smallest_budgets(steps, warmup):
    for schedule in (schedules.cosine(warmup), schedules.hold_decay(warmup, 0.5), schedules.one_cycle(warmup)):
        seen = rates(schedule, steps)
        assert 0 < min(seen) <= max(seen) <= 1
        assert max(seen) >= 0.099


def test_phases_longer_than_the_budget_are_refused():
    with pytest.raises(UserError, match="add up"):
        schedules.hold_decay(warmup=0.5, decay=0.7)


@pytest.mark.parametrize("shape", [(3, 16, 48), (3, 48, 16)])
def test_orthogonalise_keeps_directions_and_evens_out_sizes(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    sizes = u.mT @ matrix_optimizers.orthogonalise(matrices) @ vh.mT
    assert (sizes - torch.eye(16)).abs().max() < 0.35


def step(network, optimizer, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in network.parameters():
        weight.grad = torch.randn(weight.shape, generator=generator)
    optimizer.step()


@pytest.mark.parametrize("bf16", [False, True])
def test_muon_matches_torchs_muon_and_adamw(monkeypatch, bf16):
    monkeypatch.setattr(matrix_optimizers, "has_fast_bf16", lambda device: bf16)
    ours, theirs, start = random_tokenizer(), random_tokenizer(), random_tokenizer()
    optimizer = optim.muon(lr=0.01, weight_decay=0.5, adamw_lr_ratio=0.3)(ours, True)
    hidden = {name: w for name, w in theirs.named_parameters() if w.ndim == 2 and "coder" in name}
    others = [w for name, w in theirs.named_parameters() if name not in hidden]
    references = (
        torch.optim.Muon(hidden.values(), 0.01, 0.5),
        torch.optim.AdamW(others, 0.003, (0.9, 0.99), weight_decay=0),
    )
    for seed in range(3):
        step(ours, optimizer, seed)
        step(theirs, references[0], seed)
        references[1].step()
    for mine, reference, before in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert (mine - reference).norm() < 0.06 * (reference - before).norm()  # torch's is in bf16


@pytest.mark.parametrize("kind", [optim.muon, optim.shampoo])
def test_an_optimiser_goes_on_exactly_from_its_state(kind):
    network = random_tokenizer()
    optimizer = kind()(network, True)
    step(network, optimizer, 0)
    twin = copy.deepcopy(network)
    restored = kind(lr=9.0)(twin, True)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(network, optimizer, 1)
    step(twin, restored, 1)
    torch.testing.assert_close(twin.state_dict(), network.state_dict(), rtol=0, atol=0)


class OneMatrix(HiddenLayer):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(8, 8))


def test_shampoo_solves_a_badly_scaled_regression_that_adam_does_not():
    generator = torch.Generator().manual_seed(0)
    turn, truth = (torch.linalg.qr(torch.randn(8, 8, generator=generator)).Q for _ in range(2))
    inputs = torch.randn(300, 32, 8, generator=generator) * torch.logspace(0, -1.5, 8) @ turn

    def error(factory):
        network = OneMatrix()
        optimizer = factory(network, True)
        schedule = schedules.hold_decay(0.0, 0.9)(optimizer, len(inputs))
        for x in inputs:
            (x @ (network.weight - truth).T).square().mean().backward()
            optimizer.step(), optimizer.zero_grad(), schedule.step()
        return (network.weight - truth).norm() / truth.norm()

    assert error(optim.shampoo(lr=0.03)) < 0.05 < error(optim.adam(lr=0.03))


def test_shampoo_leaves_a_matrix_without_a_gradient_alone_and_survives_one_of_zero():
    network = torch.nn.ModuleList([OneMatrix(), OneMatrix(), OneMatrix()])
    optimizer = optim.shampoo()(network, True)
    for _ in range(12):
        network[1].weight.grad, network[2].weight.grad = torch.zeros(8, 8), torch.eye(8)
        optimizer.step()
    assert not network[0].weight.any() and not network[1].weight.any()
    torch.testing.assert_close(network[2].weight, -0.12 * torch.eye(8))


@pytest.mark.parametrize("make", [optim.adamw, optim.adam, optim.muon, optim.shampoo])
@pytest.mark.parametrize("fused", [True, False])
def test_a_state_from_another_machine_keeps_this_machines_kernels(make, fused):
    network = random_tokenizer()
    elsewhere, here = make()(network, not fused), make()(network, fused)
    here.load_state_dict(elsewhere.state_dict())
    # With False, and not None, torch would loop over the weights one by one on a GPU.
    assert {group["fused"] for group in here.param_groups} == {True if fused else None}
