import pytest
import torch

from qtrain.formats.base import Dense, Weight
from qtrain.ops.chunked_loss import ChunkedLoss, LogitTransform
from qtrain_kernels.cross_entropy import cross_entropy
from support.compare import assert_rounded_once


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.25), LogitTransform(0.5, 3.0)], ids=str)
def test_chunks_add_up_to_the_whole_loss(transform, device):
    hidden, head = torch.randn(7, 16, device=device, requires_grad=True), torch.randn(50, 16, device=device)
    targets, exact_hidden = torch.randint(50, (7,), device=device), hidden.detach().double().requires_grad_()
    exact = torch.nn.functional.cross_entropy(transform(exact_hidden @ head.double().T), targets, reduction="sum")

    def losses_of(logits, rows):
        return cross_entropy(logits, targets[rows], transform)

    loss = ChunkedLoss.apply(hidden, Weight(Dense(50, 16), [head]), 3, True, losses_of, None)
    torch.autograd.backward([3 * loss, 3 * exact])
    assert_rounded_once(loss.detach(), exact.detach())
    assert_rounded_once(hidden.grad, exact_hidden.grad)
