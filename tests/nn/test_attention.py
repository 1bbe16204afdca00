import math

import torch

from lmtrain.nn.attention import rotate, rotation_at


def test_rotation_pairs_each_channel_with_the_one_half_a_head_on():
    turned = rotate(torch.tensor([[1.0, 0.0, 2.0, 0.0]]), rotation_at(torch.tensor([3]), 4))
    cos, sin = math.cos(3), math.sin(3)
    torch.testing.assert_close(turned, torch.tensor([[cos - 2 * sin, 0, 2 * cos + sin, 0]]))


def test_attention_scores_depend_on_distance_alone():
    q, k = torch.randn(2, 1, 8, generator=torch.Generator().manual_seed(0))

    def score(query_at, key_at):
        return (
            rotate(q, rotation_at(torch.tensor([query_at]), 8)) * rotate(k, rotation_at(torch.tensor([key_at]), 8))
        ).sum()

    torch.testing.assert_close(score(5, 2), score(45, 42))
    assert not torch.isclose(score(5, 2), score(5, 3))
