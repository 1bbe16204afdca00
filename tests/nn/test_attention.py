import math

import pytest
import torch

from lmtrain.nn.attention import attend, rotate, rotation_at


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
