import torch

from lmtrain.nn.fast.swiglu import swiglu


def test_training_gets_the_same_values_and_their_true_gradient():
    gate_up = torch.randn(2, 3, 8, dtype=torch.double, generator=torch.Generator().manual_seed(0), requires_grad=True)
    torch.testing.assert_close(swiglu(gate_up), swiglu(gate_up.detach()))
    assert torch.autograd.gradcheck(swiglu, gate_up)
