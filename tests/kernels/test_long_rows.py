"""Every kernel that tokens pass through, on a matrix whose last rows lie past 2**31 elements.

A case takes that matrix, or only its last rows, and must give the same last rows either way. So documents are as long
as that tail, and in a sum over rows only the tail has weight.
"""

from functools import partial
from unittest import mock

import pytest
import torch

from qtrain.ops.documents import Documents
from qtrain_kernels import causal_conv, cross_entropy, gated_norm, glu, rms_norm, rope, runtime, wire
from qtrain_kernels.attention import tiles
from qtrain_kernels.attention.backward import attention_backward
from qtrain_kernels.attention.forward import attention
from qtrain_kernels.block_fp8 import matmul as fp8
from qtrain_kernels.delta_rule import operands
from qtrain_kernels.eight_bit import matmul
from qtrain_kernels.eight_bit.glu import glu_and_quantize, glu_backward_and_quantize
from qtrain_kernels.eight_bit.norm import norm_and_quantize
from qtrain_kernels.eight_bit.outer import outer
from qtrain_kernels.eight_bit.quantize import Rotated, Scheme, quantize
from qtrain_kernels.experts.glu import Glu, weighted_glu, weighted_glu_backward
from qtrain_kernels.experts.matmul import grouped_matmul
from qtrain_kernels.experts.outer import grouped_outer
from qtrain_kernels.experts.routing import route, sum_by_token
from qtrain_kernels.lora import dropout
from qtrain_kernels.lora.backward import lora_backward
from qtrain_kernels.lora.glu import glu_and_shrink, glu_and_shrink_backward
from qtrain_kernels.lora.spare_columns import pad_into
from qtrain_kernels.quip import hadamard
from support.compare import relative_error
from support.eight_bit import restore

TAIL, HEAD_SIZE, RANK = 64, 128, 16
AMPERE = runtime.GpuInfo((8, 0), 108)
TOLERANCE = 0.03  # above what rounding to 8 bits costs. A row from elsewhere is off by 1.4


def weights(x, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(x)


def thin(x):
    rows = x.new_zeros(len(x), RANK)
    rows[-TAIL:] = x[-TAIL:, :RANK]
    return rows


def heads(x):
    return x.view(1, len(x), -1, HEAD_SIZE)


def documents(x):
    return Documents.find(1, len(x), torch.arange(len(x), device=x.device)[None] % TAIL, None)


def scheme(x):
    return Scheme(torch.int8).with_outliers(torch.arange(16, device=x.device), x.shape[1])


def restored(x):
    tail = Rotated(*(None if part is None else part[-TAIL:] for part in x[:3]), x.scheme)
    return restore(tail, x.codes.shape[1])


def norms(x):
    normed, residual, inv_rms = rms_norm.rms_norm(x, x, weight := weights(x, x.shape[1]), 1e-5, x.dtype)
    return normed, residual, rms_norm.rms_norm_backward(x, x, residual, weight, inv_rms)


def norms_of_heads(x):
    some = heads(x)[0, :, ::2]
    normed, _, inv_rms = rms_norm.rms_norm(some, None, None, 1e-5, x.dtype)
    return normed, rms_norm.rms_norm_backward(heads(x)[0, :, 1::2], None, some, None, inv_rms)


def gated_norms(x):
    arguments = *[heads(x)[0]] * 2, weights(x, HEAD_SIZE), 1e-5
    return gated_norm.gated_norm(*arguments), *gated_norm.gated_norm_backward(heads(x)[0], *arguments)


def rotation(x):
    out, table = torch.empty_like(x), x[None, :, :HEAD_SIZE]
    layout = rope.RopeLayout(HEAD_SIZE // 2, "halves", "halves", "halves")
    rope.rope(table, table, heads(x).tensor_split(3, 2), heads(out).tensor_split(3, 2), layout, 2)
    return [out]


def glus(x):
    return glu.glu(x, "silu"), *glu.glu_backward(x.chunk(2, 1)[0].clone(), x, "silu")


def glus_with_lora(x):
    half, A = x.chunk(2, 1)[0], weights(x, RANK, x.shape[1] // 2)
    return *glu_and_shrink(x, A, "silu"), *glu_and_shrink_backward(half, thin(x), x, A, "silu")


def quantizing(x):
    normed, residual, _ = norm_and_quantize(x, x, weights(x, x.shape[1]), 1e-5, x.dtype, scheme(x))
    return (
        restored(normed),
        residual,
        restored(glu_and_quantize(x, "silu", scheme(x))),
        restored(glu_backward_and_quantize(x.chunk(2, 1)[0].clone(), x, "silu", Scheme(torch.int8))),
    )


def matmuls_in_8_bits(x):
    width = x.shape[1]
    rows, w = quantize(x, scheme(x)), quantize(weights(x, width, width), scheme(x))
    return matmul.matmul(rows, w, x.dtype, (thin(x), weights(x, width, RANK))), outer(thin(x), rows, width)


def quantizing_to_fp8(x):
    return runtime.dispatch(fp8.quantize_reference)(fp8.quantize_triton)(x)


def lora(x):
    A, grad_x, padded = weights(x, RANK, x.shape[1]), x.clone(), torch.empty_like(x)
    mask = x.new_zeros(1, dtype=torch.int32), 0.0  # any other rate would depend on the row's number
    dropout.add_grad_x(grad_x, thin(x), A, *mask)
    pad_into(padded, x[:, :-RANK])
    shrunk, grad_A = dropout.shrink(x, A, *mask), dropout.grad_A(x, thin(x), *mask)
    return grad_x, padded, shrunk, grad_A, *lora_backward(x, thin(x), A.T)


def loss(x):
    targets = torch.arange(len(x), device=x.device) % TAIL
    return cross_entropy.cross_entropy(logits := x.clone(), targets, cross_entropy.LogitTransform()), logits


def flash_attention(x):
    _, k, v, _ = (q := heads(x)).chunk(4, 2)
    inputs, scale = (q, k, v, documents(x).first_keys(q, None)), 1 / HEAD_SIZE
    out, log_sum_exp = attention(*inputs, None, scale, None)
    return [each[0] for each in (out, *attention_backward(q, *inputs, out, log_sum_exp, scale, None)[:3])]


def convolution(x):
    arguments = x[None], weights(x, x.shape[1], 4), None, documents(x).positions(x[None]), True
    return causal_conv.causal_conv(*arguments)[0], causal_conv.causal_conv_backward(x[None], *arguments)[0]


def delta_rule_operands(x):
    """They have no reference, so the tail alone goes through the same kernels."""
    q, chunks = heads(x), documents(x).chunks(x[None])
    laid_out, inv_norms = operands.lay_out(operands.Operands(q, q, q, q[..., 0], q[..., 1]), chunks, normalize=True)
    tails = [each[0, -TAIL:].clone() for each in laid_out]
    grads = laid_out = laid_out._replace(q=q, k=q, v=q)  # which frees them
    return *tails, *(each[0] for each in operands.lay_out_backward(grads, laid_out, inv_norms, chunks))


def experts(x):
    routing, _ = route(x.new_ones(len(x), 1), 2)
    W, B = weights(x, 1, x.shape[1], x.shape[1]).expand(2, -1, -1), weights(x, 2, x.shape[1], RANK)
    out = grouped_matmul(torch.empty_like(x), x, W, routing, True, (thin(x), B))
    return out, sum_by_token(x, routing), grouped_outer(thin(x), x, routing, True)


def experts_glus(x):
    arguments = x, x[:, 0], Glu("silu")
    return (out := weighted_glu(*arguments)), *weighted_glu_backward(*arguments, out)


def codec(codes, x):
    form, out = wire.Wire(codes), torch.empty_like(x)
    values = heads(x)[:, :, None]
    records = x.new_empty(*values.shape[:4], form.record_bytes(HEAD_SIZE), dtype=torch.uint8)
    wire.encode(values, records, form)
    wire.decode(records, out.view(values.shape), form)
    return [out]


def quips_transform(x):
    return [hadamard.enter(x, hadamard.Side(weights(x, x.shape[1]).float(), None, None, x.shape[1]))]


def without_descriptors(module, case):
    return mock.patch.object(module, "gpu_info", lambda device: AMPERE)(case)


CASES = {
    case.__name__: case
    for case in (
        *(norms, norms_of_heads, gated_norms, rotation, glus, glus_with_lora, quantizing, matmuls_in_8_bits, lora),
        *(loss, flash_attention, convolution, delta_rule_operands, experts, experts_glus, quips_transform),
    )
} | {
    "matmuls_without_gluon": mock.patch.object(matmul, "_hopper_matmul", lambda: None)(matmuls_in_8_bits),
    "matmuls_without_descriptors": without_descriptors(matmul, matmuls_in_8_bits),
    "attention_without_descriptors": without_descriptors(tiles, flash_attention),
    "fp8_codec": partial(codec, torch.float8_e4m3fn),
    "int8_codec": partial(codec, torch.int8),
}


def errors_in_the_tail(case, x):
    with runtime.references_only():
        expected = case(x[-TAIL:].clone())
    return [relative_error(whole[-len(tail) :], tail) for whole, tail in zip(case(x), expected, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_cases_hold_on_few_rows(name, triton_device, monkeypatch):
    if triton_device.type == "cuda":
        pytest.skip("many rows cover this, and other sizes would need other builds")
    monkeypatch.setattr(wire, "gpu_info", lambda device: AMPERE)  # the interpreter cannot round to e4m3
    assert all(error < TOLERANCE for error in errors_in_the_tail(CASES[name], torch.randn(2 * TAIL, 4 * HEAD_SIZE)))


@pytest.mark.gpu
def test_offsets_beyond_int32():
    """One test, so that parallel workers do not each take its memory."""
    x = torch.randn(2**31 // 4096 + 2 * TAIL, 4096, dtype=torch.bfloat16, device="cuda")
    cases = CASES | ({"fp8": quantizing_to_fp8} if runtime.gpu_info(x.device).is_hopper else {})
    with runtime.compiling_only():  # side by side
        for case in cases.values():
            case(x)
    errors = {name: errors_in_the_tail(case, x) for name, case in cases.items()}
    assert not {name: own for name, own in errors.items() if not all(error < TOLERANCE for error in own)}
