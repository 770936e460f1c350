"""The two FP8 wire formats as plain functions. `qtrain_kernels.wire` describes the bytes."""

import math

import torch
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain_kernels.wire import SMALLEST_SCALE, Wire, decode, encode

FP8 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_ROW_FORMAT, _HEAD_FORMAT = Wire(FP8, torch.bfloat16), Wire(FP8, torch.float32)


def per_token_quant_fp8(x: Tensor) -> Tensor:
    """`[..., H]` to `[..., H + 2]` in `float8_e4m3fn`: each row's codes, then the bytes of its bfloat16 scale.

    Send the result as `view(torch.uint8)`. It has no gradient; `all_to_all` does.
    """
    _check_values(x, "[..., H]", x.ndim > 0)
    records = _encoded(x.reshape(1, -1, 1, 1, x.shape[-1]), _ROW_FORMAT)
    return records.view(*x.shape[:-1], records.shape[-1])


def per_token_dequant_fp8(q: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """`[..., H + 2]` from `per_token_quant_fp8`, as `float8_e4m3fn` or `uint8`, to `[..., H]`."""
    _check_records(q, dtype, "[..., H + 2]", q.ndim > 0 and q.shape[-1] > 2)
    out = q.new_empty(*q.shape[:-1], q.shape[-1] - 2, dtype=dtype)
    records = q.view(torch.uint8).contiguous()
    decode(records.view(1, -1, 1, 1, q.shape[-1]), out.view(1, -1, 1, 1, out.shape[-1]), _ROW_FORMAT)
    return out


def qkv_permute_quant_fp8(x: Tensor, eps: float = 1e-6) -> Tensor:
    """`[B, S, P, N, D]` to `[P, S, B, N, D + 4]` in `float8_e4m3fn`: each head's codes, then its float32 scale.

    Slice `p` is for rank `p`. Send the result as `view(torch.uint8)`. It has no gradient; `all_to_all` does.

    Args:
        x: batch, this rank's tokens, ranks, heads for each rank, head size.
        eps: the least scale. Values below `eps / 1024` become zero, so pass 0 for gradients.
    """
    _check_values(x, "[B, S, P, N, D]", x.ndim == 5)
    if not 0 <= eps < math.inf:
        raise QtrainError(f"eps is {eps}, but must be at least 0")
    return _encoded(x.permute(2, 1, 0, 3, 4), _HEAD_FORMAT._replace(least_scale=max(eps, SMALLEST_SCALE)))


def qkv_dequant_permute_fp8(q: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """`[S, B, N, D + 4]`, as `float8_e4m3fn` or `uint8`, to `[B, S, N, D]`. `S` counts every rank's tokens."""
    _check_records(q, dtype, "[S, B, N, D + 4]", q.ndim == 4 and q.shape[-1] > 4)
    S, B, N, width = q.shape
    out = q.new_empty(B, S, N, width - 4, dtype=dtype)
    decode(q.view(torch.uint8).contiguous()[None], out.transpose(0, 1)[None], _HEAD_FORMAT)
    return out


def _encoded(values: Tensor, wire: Wire) -> Tensor:
    records = values.new_empty(*values.shape[:-1], wire.record_bytes(values.shape[-1]), dtype=torch.uint8)
    encode(values.detach(), records, wire)
    return records.view(FP8)


def _check_values(x: Tensor, shape: str, has_that_shape: bool) -> None:
    if x.dtype not in FLOATS or not has_that_shape or not x.shape[-1]:
        raise QtrainError(
            f"expected bfloat16, float16 or float32 of shape {shape}, with a last size above 0; "
            f"got {x.dtype} {list(x.shape)}"
        )


def _check_records(q: Tensor, dtype: torch.dtype, shape: str, has_that_shape: bool) -> None:
    if q.dtype not in (FP8, torch.uint8) or not has_that_shape:
        raise QtrainError(f"expected float8_e4m3fn or uint8 of shape {shape}; got {q.dtype} {list(q.shape)}")
    if dtype not in FLOATS:
        raise QtrainError(f"dtype is {dtype!r}; choose torch.bfloat16, torch.float16 or torch.float32")
