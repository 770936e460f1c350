"""The product with a frozen, stored weight, and its one backward rule: decode, multiply, discard."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qtrain.formats.base import Weight, decode_stacked, decode_transposed, format_from_spec
from qtrain.formats.quip import Quip
from qtrain.layers.chain import chain_backward, chain_forward


def compute_dtype_of(x: Tensor) -> torch.dtype:
    """The dtype in which `nn.Linear` would multiply `x`."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


# Decoding and multiplying are one opaque operator. If the compiler saw the decode, it would merge the forward and
# backward ones and keep the dense weight in between.
@torch.library.custom_op("qtrain::decode_and_multiply", mutates_args=())
def decode_and_multiply(x: Tensor, bias: Tensor | None, tensors: Sequence[Tensor], spec: str, backward: bool) -> Tensor:
    """`x @ W.T + bias` for a matrix `x`, or `x @ W` if `backward`."""
    weights = [Weight(format_from_spec(spec), tensors)]
    if isinstance(weights[0].format, Quip):
        return chain_backward(x, weights) if backward else chain_forward(x, weights, bias)
    right = (decode_stacked if backward else decode_transposed)(weights, x.dtype)
    out = x.new_empty(len(x), right.shape[1])  # with `out=`, autocast leaves the dtype alone
    return torch.mm(x, right, out=out) if bias is None else torch.addmm(bias, x, right, out=out)


@decode_and_multiply.register_fake
def _result_like(x: Tensor, bias: Tensor | None, tensors: Sequence[Tensor], spec: str, backward: bool) -> Tensor:
    stored = format_from_spec(spec)
    return x.new_empty(x.shape[0], stored.in_features if backward else stored.out_features)


class FrozenProduct(torch.autograd.Function):
    """Saves only the stored tensors, and saves the Parameters themselves: ZeRO-3 frees and refills those."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, spec: str, *tensors: Tensor) -> Tensor:
        ctx.spec = spec
        ctx.save_for_backward(*tensors)
        return decode_and_multiply(x, bias, tensors, spec, False)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        grad_x = decode_and_multiply(grad, None, tensors, ctx.spec, True) if ctx.needs_input_grad[0] else None
        grad_bias = grad.sum(0) if ctx.needs_input_grad[1] else None
        return grad_x, grad_bias, None, *[None] * len(tensors)
