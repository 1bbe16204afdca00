import pytest
import torch
import torch.nn.functional as F

from lmtrain.nn.fast.loss import cross_entropy


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_it_is_torchs_cross_entropy_in_value_and_gradient(smoothing):
    torch.manual_seed(0)
    logits, targets = (torch.randn(30, 7) * 20).requires_grad_(), torch.randint(7, (30,))
    ours = 3 * cross_entropy(logits, targets, smoothing)
    theirs = 3 * F.cross_entropy(logits, targets, label_smoothing=smoothing)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(theirs, logits))
