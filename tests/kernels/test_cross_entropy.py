import pytest
import torch

from qtrain_kernels.cross_entropy import IGNORED, cross_entropy
from support.compare import FLOATS, assert_rounded_once


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("vocabulary", [2, 300, 16_385])
def test_matches_autograd(dtype, vocabulary, any_device):
    logits = (4 * torch.randn(4, vocabulary, device=any_device) + 100).to(dtype)  # exp(100) overflows float32
    targets = torch.tensor([0, vocabulary - 1, IGNORED, vocabulary // 2], device=any_device)
    exact_logits = logits.double().requires_grad_()
    exact = torch.nn.functional.cross_entropy(exact_logits, targets, reduction="none")
    exact.sum().backward()

    assert_rounded_once(cross_entropy(logits, targets), exact.detach())
    assert_rounded_once(logits, exact_logits.grad)


def test_a_target_outside_the_vocabulary_gives_nan(any_device):
    losses = cross_entropy(torch.randn(3, 10, device=any_device), torch.tensor([10, -1, 9], device=any_device))
    assert losses.isnan().tolist() == [True, True, False]
