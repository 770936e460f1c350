import pytest
import torch

from qtrain.formats.base import Dense, Weight
from qtrain.ops.cross_entropy import LinearCrossEntropy, LogitTransform
from support.compare import assert_rounded_once


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.25), LogitTransform(0.5, 3.0)], ids=str)
def test_chunks_add_up_to_the_whole_loss(transform, device):
    hidden, head = torch.randn(7, 16, device=device, requires_grad=True), torch.randn(50, 16, device=device)
    targets, exact_hidden = torch.randint(50, (7,), device=device), hidden.detach().double().requires_grad_()
    exact = torch.nn.functional.cross_entropy(transform(exact_hidden @ head.double().T), targets, reduction="sum")
    loss = LinearCrossEntropy.apply(hidden, targets, Weight(Dense(50, 16), [head]), 3, True, transform, None)
    torch.autograd.backward([3 * loss, 3 * exact])
    assert_rounded_once(loss.detach(), exact.detach())
    assert_rounded_once(hidden.grad, exact_hidden.grad)
