"""The grouped kernels against matmuls of each row with its own expert's matrix, in float64."""

import pytest
import torch

from qtrain.checkpoints.rounding import ROUNDINGS
from qtrain.formats.base import decode_transposed
from qtrain.formats.fp4 import fp4_weight
from qtrain.formats.gguf import gguf_weight
from qtrain.formats.gptq import read_gptq
from qtrain.formats.stack import Stack
from qtrain.layers.backends import Backend
from qtrain.layers.matmul import grouped
from qtrain.layers.matmul.eight_bit import EightBits, OutlierState
from qtrain_kernels.experts.glu import Glu, weighted_glu, weighted_glu_backward
from qtrain_kernels.experts.outer import grouped_outer
from qtrain_kernels.experts.routing import route, sum_by_token
from support.compare import relative_error
from support.gptq import Gptq

E, TOKENS, K, N = 4, 21, 96, 40
CHOICES = {
    "spread": lambda: torch.rand(TOKENS, E).topk(2).indices,
    "one takes all": lambda: torch.full((TOKENS, 2), 2),
    "some of none": lambda: torch.rand(TOKENS, E + 1).topk(2).indices,
}


def gptq(outputs, act_order):
    tensors = Gptq.random(outputs, K, 4, 32, act_order).tensors("gptq_v2")
    return read_gptq(tensors["qweight"], tensors["scales"], tensors["qzeros"], tensors["g_idx"], 4, "gptq_v2", 32)


def octets(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def q5_0(outputs):
    blocks = torch.cat([torch.rand(outputs, K // 32, 1).half().view(torch.uint8), octets(outputs, K // 32, 20)], 2)
    return gguf_weight("Q5_0", blocks.flatten(1))


FORMATS = {
    **{name: lambda n, _, rounding=ROUNDINGS[name]: rounding(torch.randn(n, K)) for name in ("int4", "nf4", "fp8")},
    "act-order in some": lambda n, expert: gptq(n, expert > 0),
    "mxfp4": lambda n, _: fp4_weight(octets(n, K // 2), octets(n, K // 32, low=125, high=128)),
    "gguf": lambda n, _: q5_0(n),
}


def routed(choices, device):
    """The routing; and for the rows that have an expert, their tokens and experts."""
    routing, order = route(choices.to(device), E)
    order = order.cpu()[: int((choices < E).sum())]
    return routing, order // 2, choices.flatten()[order]


def half_or_float(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def check_a_way(way, weights, choices, device, tolerance, gathers=True):
    dtype, (routing, tokens, experts) = half_or_float(device), routed(choices, device)
    stacks = [Stack.of(part).to(device) for part in weights]
    dense = torch.stack([decode_transposed(each, torch.float32).T for each in zip(*weights, strict=True)]).double()
    matmul = grouped.Grouped([stack.format for stack in stacks], [Backend()] * len(stacks), 2, way, way)
    stored = [tensor for stack in stacks for tensor in stack.tensors]
    for backward in (False, True) * 2:  # a second call may have kept constants
        w = dense.mT if backward else dense
        x = torch.randn(TOKENS if gathers else 2 * TOKENS, w.shape[2]).to(dtype)
        left, right, bias = (
            torch.randn(shape).to(dtype) for shape in [(2 * TOKENS, 5), (E, w.shape[1], 5), w.shape[:2]]
        )
        expected = (w[experts] @ (x[tokens] if gathers else x[: len(tokens)]).double()[..., None])[..., 0]
        expected += (right[experts].double() @ left[: len(tokens), :, None].double())[..., 0]
        expected += 0 if backward else bias[experts]
        terms = (left.to(device), right.to(device)), None if backward else bias.to(device)
        actual = matmul(stored, grouped.Rows(x.to(device), routing, gathers, *terms), backward)
        assert relative_error(actual[: len(tokens)], expected) < max(tolerance, torch.finfo(dtype).eps)


WAYS = {"first": (grouped.decoding_first, 1e-5), "inside": (grouped.decoding_inside, 1e-5), "int8": (None, 0.015)}


def way_named(name):
    bits = EightBits(torch.int8, None, OutlierState())
    return WAYS[name][0] or (lambda *args: grouped.in_8_bits(bits, *args)), WAYS[name][1]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "form", ["int4", *(pytest.param(name, marks=pytest.mark.slow_to_interpret) for name in [*FORMATS][1:])]
)
def test_every_format_with_gate_and_up_apart(form, way, any_device):
    weights = [[FORMATS[form](outputs, expert) for expert in range(E)] for outputs in (64, N)]
    function, tolerance = way_named(way)
    check_a_way(function, weights, CHOICES["spread"](), any_device, tolerance)


@pytest.mark.sampled
@pytest.mark.parametrize("way", ["inside", "int8"])
@pytest.mark.parametrize("choices", ["one takes all", "some of none"])
def test_lopsided_routings(choices, way, any_device):
    weights, (function, tolerance) = [[FORMATS["int4"](N, expert) for expert in range(E)]], way_named(way)
    check_a_way(function, weights, CHOICES[choices](), any_device, tolerance, gathers=choices == "some of none")


@pytest.mark.sampled
@pytest.mark.parametrize("way", ["first", "int8"])
def test_experts_that_are_too_many_to_decode_at_once(way, any_device, monkeypatch):
    monkeypatch.setattr(grouped, "MOST_DECODED", 3 * N * K)
    weights, (function, tolerance) = [[FORMATS["int4"](N, expert) for expert in range(E)]], way_named(way)
    check_a_way(function, weights, CHOICES["some of none"](), any_device, tolerance)


@pytest.mark.parametrize("choices", CHOICES)
def test_sums_by_token_and_by_expert(choices, any_device):
    dtype, (routing, tokens, experts) = half_or_float(any_device), routed(CHOICES[choices](), any_device)
    thin, rows, by_token = (torch.randn(shape).to(dtype) for shape in [(2 * TOKENS, 5), (2 * TOKENS, N), (TOKENS, N)])
    thin[len(tokens) :] = rows[len(tokens) :] = torch.nan

    expected = torch.zeros(TOKENS, N).index_add_(0, tokens, rows[: len(tokens)].float())
    assert relative_error(sum_by_token(rows.to(any_device), routing), expected) < 10 * torch.finfo(dtype).eps
    for gathers, wide, own in [(False, rows, rows[: len(tokens)]), (True, by_token, by_token[tokens])]:
        products = thin[: len(tokens), :, None].float() * own[:, None].float()
        actual = grouped_outer(thin.to(any_device), wide.to(any_device), routing, gathers, 3.0)
        assert relative_error(actual, 3 * torch.zeros(E, 5, N).index_add_(0, experts, products)) < 1e-5


@pytest.mark.parametrize("glu", [Glu("silu"), Glu("gelu_tanh"), Glu("silu", True, 2.0, 1.702, 1.0)], ids=str)
def test_the_weighted_glu(glu, any_device):
    gate_up, weights, grad = 2 * torch.randn(7, 600), torch.rand(7), torch.randn(7, 300)
    inputs = [x.double().requires_grad_() for x in (gate_up, weights)]
    gate, up = (inputs[0][:, 0::2], inputs[0][:, 1::2]) if glu.is_interleaved else inputs[0].chunk(2, 1)
    if glu.limit:
        product = gate.clamp(max=2) * torch.sigmoid(1.702 * gate.clamp(max=2)) * (up.clamp(-2, 2) + 1)
    else:
        product = up * (gate * gate.sigmoid() if glu.activation == "silu" else torch.nn.GELU("tanh")(gate))
    expected = product * inputs[1][:, None]
    given = gate_up.to(any_device), weights.to(any_device), glu
    actual = weighted_glu(*given), *weighted_glu_backward(*given, grad.to(any_device))
    for own, right in zip(
        actual, [expected.detach(), *torch.autograd.grad(expected, inputs, grad.double())], strict=True
    ):
        assert relative_error(own, right) < 1e-5
