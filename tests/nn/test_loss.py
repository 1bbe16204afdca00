import torch
import torch.nn.functional as F

from lmtrain.nn.loss import cross_entropy


def test_it_is_torchs_cross_entropy_in_value_and_gradient():
    torch.manual_seed(0)
    logits, targets = (torch.randn(30, 7) * 20).requires_grad_(), torch.randint(7, (30,))
    ours, theirs = 3 * cross_entropy(logits, targets), 3 * F.cross_entropy(logits, targets)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(theirs, logits))
