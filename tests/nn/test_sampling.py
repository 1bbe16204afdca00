import pytest
import torch

from lmtrain.nn.sampling import sample

CHANCES = torch.tensor([0.15, 0.5, 0.05, 0.3])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0.5}, [0.15**2, 0.5**2, 0.05**2, 0.3**2]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"top_k": 99}, [0.15, 0.5, 0.05, 0.3]),
        ({"top_p": 0.81}, [0.15, 0.5, 0, 0.3]),
        ({"top_p": 0.79}, [0, 0.5, 0, 0.3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_they_should(options, weights):
    drawn = sample(CHANCES.log().expand(20_000, -1), **options, generator=torch.Generator().manual_seed(0))
    shares, expected = drawn.bincount(minlength=4) / len(drawn), torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(shares, expected, atol=0.012, rtol=0)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"uniform_B": torch.tensor([0.5])}])
def test_a_diverged_network_still_gets_a_token_of_its_vocabulary(options):
    assert sample(torch.full((1, 4), torch.nan), **options).item() in range(4)
