import math

import pytest
import torch

from lmtrain.nn.attention import PLAIN_DECODING_FROM, attend, attend_once, rotate, rotation_at


def test_rotation_pairs_each_channel_with_the_one_half_a_head_on():
    turned = rotate(torch.tensor([[1.0, 0.0, 2.0, 0.0]]), rotation_at(torch.tensor([3]), 4))
    cos, sin = math.cos(3), math.sin(3)
    torch.testing.assert_close(turned[0], torch.tensor([[cos - 2 * sin, 0, 2 * cos + sin, 0]]))


def test_attention_scores_depend_on_distance_alone():
    q, k = torch.randn(2, 1, 8, generator=torch.Generator().manual_seed(0))

    def score(query_at, key_at):
        return (
            rotate(q, rotation_at(torch.tensor([query_at]), 8)) * rotate(k, rotation_at(torch.tensor([key_at]), 8))
        ).sum()

    torch.testing.assert_close(score(5, 2), score(45, 42))
    assert not torch.isclose(score(5, 2), score(5, 3))


@pytest.mark.parametrize("causal", [True, False])
def test_attention_in_bf16_agrees_with_float32(causal):
    parts = torch.randn(3, 2, 9, 4, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    found, expected = (attend(*version, 0.0, causal=causal) for version in (parts, parts.float()))
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0)
    assert not torch.equal(attend(*parts, 0.5, causal=causal), found)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kv_heads", [6, 2, 1])
@pytest.mark.parametrize("rows", [1, PLAIN_DECODING_FROM])
def test_a_single_query_attends_as_any_other(rows, kv_heads, masked):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(rows, 1, 6, 8), torch.randn(2, rows, 5, kv_heads, 8)
    mask = torch.arange(5) <= torch.randint(4, (rows, 1, 1, 1)) if masked else None
    found = attend_once(q[:, 0], k.transpose(1, 2), v.transpose(1, 2), mask)
    torch.testing.assert_close(found, attend(q, k, v, 0.0, mask, causal=False)[:, 0])


def test_off_the_cpu_shared_keys_reach_the_kernel_repeated(monkeypatch):
    """Or a GPU without Flash would take the kernel that keeps every score."""
    calls = []
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda q, k, v, *_, **more: calls.append((k, v, more)) or q
    )
    q, kv = torch.empty(1, 5, 6, 4, device="meta"), torch.empty(1, 5, 2, 4, device="meta")
    attend(q, kv, kv, 0.0)
    ((k, v, more),) = calls
    assert (k.shape, v.shape, more) == ((1, 6, 5, 4), (1, 6, 5, 4), {"enable_gqa": False})
