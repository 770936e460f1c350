"""A quantized layer's own matmul and its backward rule, in a form that `torch.compile` leaves whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qtrain.first_order import first_order
from qtrain.formats.base import format_from_spec
from qtrain.layers.backends import Backend
from qtrain.layers.matmul.choice import choose_matmul


def compute_dtype_of(x: Tensor) -> torch.dtype:
    """The dtype in which `nn.Linear` would multiply `x`."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


# Decoding and multiplying are one opaque operator. If the compiler saw the decode, it would merge the forward and
# backward ones and keep the dense weight in between.
@torch.library.custom_op("qtrain::frozen_matmul", mutates_args=())
def frozen_matmul(
    x: Tensor, bias: Tensor | None, tensors: Sequence[Tensor], spec: str, backend: str, backward: bool
) -> Tensor:
    """`x @ W.T + bias` for a matrix `x`, or `x @ W` if `backward`."""
    matmul = choose_matmul([format_from_spec(spec)], [Backend(backend)], x)
    return matmul.start(tensors, x, backward)(x, None, bias)


@frozen_matmul.register_fake
def _result_like(
    x: Tensor, bias: Tensor | None, tensors: Sequence[Tensor], spec: str, backend: str, backward: bool
) -> Tensor:
    stored = format_from_spec(spec)
    return x.new_empty(x.shape[0], stored.in_features if backward else stored.out_features)


class FrozenMatmul(torch.autograd.Function):
    """Saves only the stored tensors, and saves the Parameters themselves: ZeRO-3 frees and refills those."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, spec: str, backend: Backend, *tensors: Tensor) -> Tensor:
        ctx.spec, ctx.backend = spec, backend
        ctx.save_for_backward(*tensors)
        return frozen_matmul(x, bias, backend.fetch(tensors, x.device), spec, backend.name, False)

    @staticmethod
    @first_order
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, backend, grad_x = ctx.saved_tensors, ctx.backend, None
        if ctx.needs_input_grad[0]:
            grad_x = frozen_matmul(grad, None, backend.fetch(tensors, grad.device), ctx.spec, backend.name, True)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[1] else None
        return grad_x, grad_bias, None, None, *[None] * len(tensors)
