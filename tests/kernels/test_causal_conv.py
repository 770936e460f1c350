import pytest
import torch
import torch.nn.functional as F

from qtrain.errors import QtrainError
from qtrain.ops.causal_conv import causal_conv
from support.cases import SLOW_TO_INTERPRET, crossed
from support.compare import FLOATS, assert_rounded_once, strided
from support.documents import documents_of, one_by_one

WHOLE, PACKED = [[19], [19]], [[1, 2, 12, 4], [16, 3]]  # the kernels take 16 tokens at a time


def exact_conv(x, weight, bias, rows, activation):
    def convolve(document):
        padded = F.pad(document.T, (weight.shape[1] - 1, 0))
        return F.conv1d(padded, weight[:, None], bias, groups=len(weight)).T

    out = one_by_one(convolve, rows, x)
    return F.silu(out) if activation else out


@pytest.mark.parametrize(
    ("dtype", "rows", "width", "activation"),
    crossed(FLOATS, [PACKED, WHOLE], [4, 2, 3], ["silu", None], others=SLOW_TO_INTERPRET),
)
def test_matches_a_convolution_of_each_document(dtype, rows, width, activation, any_device):
    wide = torch.randn(2, 19, 40, device=any_device).to(dtype)
    x, grad = wide[..., 8:32].requires_grad_(), torch.randn_like(wide)[..., :24]
    weight = torch.randn(24, width, device=any_device).to(dtype)
    bias = None if width == 2 else torch.randn(24, device=any_device)

    out = causal_conv(x, weight, bias, documents_of(rows, any_device), activation)
    out.backward(grad)

    exact_x = x.detach().double().requires_grad_()
    exact = exact_conv(exact_x, weight.double(), None if bias is None else bias.double(), rows, activation)
    exact.backward(grad.double())
    assert out.dtype == dtype and out.is_contiguous()
    assert_rounded_once(out.detach(), exact.detach())
    assert_rounded_once(x.grad, exact_x.grad)


@pytest.mark.parametrize("rows", [[[1]], [[2, 3]]])
def test_takes_any_strides_many_channels_and_the_documents_of_a_graph(rows, any_device):
    x, grad = map(strided, torch.randn(2, 1, sum(rows[0]), 515, device=any_device))
    weight, bias = strided(torch.randn(515, 4, device=any_device)), strided(torch.randn(515, device=any_device))
    out = causal_conv(x.requires_grad_(), weight, bias, documents_of(rows, any_device, for_a_graph=True), "silu")
    exact = exact_conv(x.double(), weight.double(), bias.double(), rows, "silu")
    assert_rounded_once(out.detach(), exact.detach())
    assert_rounded_once(*(torch.autograd.grad(each, x, grad)[0] for each in (out, exact)))


@pytest.mark.parametrize("trained", [1, 2])
def test_a_trained_weight_or_bias_gets_its_gradient(trained, device):
    inputs = [torch.randn(shape, device=device) for shape in [(2, 19, 8), (8, 4), (8,)]]
    leaves, grad = [inputs[0].requires_grad_(), inputs[trained].requires_grad_()], torch.randn_like(inputs[0])
    out = causal_conv(*inputs, documents_of(PACKED, device), "silu")
    exact = exact_conv(*(each.double() for each in inputs), PACKED, "silu")
    for pair in zip(*(torch.autograd.grad(each, leaves, grad) for each in (out, exact)), strict=True):
        assert_rounded_once(*pair)


def test_refuses_what_it_cannot_compute():
    x, documents = torch.zeros(2, 19, 8), documents_of(WHOLE, "cpu")
    with pytest.raises(QtrainError, match="not 'gelu'"):
        causal_conv(x, torch.zeros(8, 4), None, documents, "gelu")
    with pytest.raises(QtrainError, match=r"cannot convolve \[2, 8, 19\] with \[8, 4\]"):
        causal_conv(x.mT, torch.zeros(8, 4), None, documents, None)
