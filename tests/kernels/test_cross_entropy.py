import pytest
import torch

from qtrain_kernels.cross_entropy import IGNORED, LogitTransform, cross_entropy
from support.compare import FLOATS, assert_rounded_once


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("vocabulary", [2, 300, 16_385])
def test_matches_autograd(dtype, vocabulary, any_device):
    logits = (4 * torch.randn(4, vocabulary, device=any_device) + 100).to(dtype)  # exp(100) overflows float32
    targets = torch.tensor([0, vocabulary - 1, IGNORED, vocabulary // 2], device=any_device)
    exact_logits = logits.double().requires_grad_()
    exact = torch.nn.functional.cross_entropy(exact_logits, targets, reduction="none")
    exact.sum().backward()

    assert_rounded_once(cross_entropy(logits, targets, LogitTransform()), exact.detach())
    assert_rounded_once(logits, exact_logits.grad)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("scale", "cap", "spread"),
    [
        (0.125, None, 30),
        (1.0, 30.0, 20),
        (0.2, 20.0, 20),
        pytest.param(1.0, 1e5, 3, id="tanh near 0"),
        pytest.param(1.0, 2.0, 300, id="exp(2x) overflows"),
    ],
)
def test_scale_and_cap(dtype, scale, cap, spread, any_device):
    logits, transform = (spread * torch.randn(4, 300, device=any_device)).to(dtype), LogitTransform(scale, cap)
    targets = torch.tensor([0, 299, IGNORED, 150], device=any_device)
    logits[0, 0] = 1  # within every cap, so that some gradient is large
    exact_logits = logits.double().requires_grad_()
    transformed = scale * exact_logits if cap is None else cap * (scale * exact_logits / cap).tanh()
    exact = torch.nn.functional.cross_entropy(transformed, targets, reduction="none")
    exact.sum().backward()

    torch.testing.assert_close(transform(exact_logits), transformed)
    assert_rounded_once(cross_entropy(logits, targets, transform), exact.detach())
    assert_rounded_once(logits, exact_logits.grad)


@pytest.mark.parametrize("cap", [None, 30.0])
def test_a_target_outside_the_vocabulary_gives_nan(cap, any_device):
    logits, targets = torch.randn(3, 10, device=any_device), torch.tensor([10, -1, 9], device=any_device)
    assert cross_entropy(logits, targets, LogitTransform(cap=cap)).isnan().tolist() == [True, True, False]
