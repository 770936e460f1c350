"""An independent float64 account of the 8-bit quantization."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import qtrain
from qtrain.engine.autotune import Tuner
from qtrain.engine.engine import engine_of
from qtrain_kernels import runtime
from qtrain_kernels.eight_bit.quantize import Scheme

FP8 = torch.float8_e4m3fn
MODES = [(torch.float32, torch.int8), (torch.float16, torch.int8), (torch.bfloat16, torch.int8), (torch.bfloat16, FP8)]


def skip_unless_it_runs(device, dtype, codes):
    if device.type == "cpu" and runtime.uses_triton(device) and dtype == torch.bfloat16:
        pytest.skip("the interpreter can neither multiply bfloat16 nor round to e4m3")
    if device.type == "cuda" and codes == FP8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no e4m3")


def follow(model, mix):
    """As if `auto` had just chosen it."""
    engine_of(qtrain.optimize(model, "auto")).tuner = Tuner(mix, is_due=False)
    return model


def scheme_for(codes, width, device, keeps=True):
    return Scheme(codes).with_outliers(torch.randperm(width, device=device)[:16], width) if keeps else Scheme(codes)


def rotate(x):
    matrix = torch.ones(1, 1, dtype=torch.float64)
    for _ in range(6):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64), matrix) / 2**0.5
    return (F.pad(x.double(), (0, -x.shape[1] % 64)).unflatten(1, (-1, 64)) @ matrix.to(x.device)).flatten(1)


def restore(x, width):
    values = rotate(x.codes.double() * x.scales[:, None])[:, :width]
    return values if x.outliers is None else values.index_add(1, x.scheme.channels, x.outliers.double())


def assert_is_quantized_from(actual, exact, dtype):
    """Each code is the nearest to its rotated value, give or take the rounding of `exact` to `dtype`."""
    exact, channels = exact.double(), actual.scheme.channels
    eps = max(torch.finfo(dtype).eps, 2**-10 if exact.is_cuda else 1e-6)  # a GPU rotates float32 as TF32
    if channels is not None:
        torch.testing.assert_close(actual.outliers.double(), exact[:, channels], rtol=eps, atol=1e-5)
        exact = exact.index_fill(1, channels.long(), 0)
    rotated, largest = rotate(exact), 127 if actual.codes.dtype == torch.int8 else 448
    torch.testing.assert_close(actual.scales.double(), rotated.abs().amax(1) / largest, rtol=2 * eps, atol=1e-30)
    steps = rotated / actual.scales[:, None]
    half_step = 0.5 if largest == 127 else steps.abs() / 16 + 2**-10
    assert ((actual.codes.double() - steps).abs() <= half_step + largest * eps).all()


def round_projections(dense, codes, exact_forwards=()):
    """Make a stock model's projections round and rotate both operands in both directions, and keep no channels.
    Those with any of `exact_forwards` in their names round only in the backward pass."""

    def rounded(x):
        rotated = rotate(x.flatten(0, -2))
        scales = rotated.abs().amax(1, keepdim=True).clamp(min=1e-30) / (127 if codes == torch.int8 else 448)
        steps = (rotated / scales).round() if codes == torch.int8 else (rotated / scales).to(codes).double()
        return rotate(steps * scales)[:, : x.shape[-1]].float().view(x.shape)

    class Matmul(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, is_exact):
            ctx.weight = weight
            return x @ weight.T if is_exact else rounded(x) @ rounded(weight).T

        @staticmethod
        def backward(ctx, grad):
            return rounded(grad) @ rounded(ctx.weight.T).T, None, None

    def forward(layer, is_exact, x):
        return Matmul.apply(x, layer.weight, is_exact) + (0 if layer.bias is None else layer.bias)

    for name, layer in dense.named_modules():
        if name.endswith(("_proj", "_proj.base_layer")) and type(layer) is torch.nn.Linear:
            layer.forward = partial(forward, layer, any(part in name for part in exact_forwards))
    return dense
