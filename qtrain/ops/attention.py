"""Causal attention within documents. Tensors are `[B, S, heads, D]`."""

import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from qtrain.ops.attention_memo import LEAST_SPAN, AttentionMemo
from qtrain.ops.documents import Documents
from qtrain_kernels.runtime import gpu_info

# torch 2.11 has no such argument, and passes grouped queries to the same kernel unasked.
_GROUPED_QUERIES: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)

_FLASH_FIRST = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, *_FLASH_FIRST]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    scale: float,
    window: int | None,
    memo: AttentionMemo | None = None,
) -> Tensor:
    """With a `window`, each token sees that many tokens, itself included."""
    max_seqlen = documents.max_seqlen
    if window is not None and window >= max_seqlen:
        window = None
    if memo and (window or max_seqlen) >= LEAST_SPAN:
        return memo.run(partial(attend, documents=documents, scale=scale, window=window), q, k, v)
    if documents.cu_seqlens is None and window is None:
        return _attend_rows(q, k, v, scale, None)

    shape, (q, k, v) = q.shape, (tensor.flatten(0, 1) for tensor in (q, k, v))
    if not has_flash_kernel(q.dtype, q.shape[-1], q.device):
        pieces = zip(*(tensor[None].split(documents.sizes(), dim=1) for tensor in (q, k, v)), strict=True)
        return torch.cat([_attend_rows(q, k, v, scale, window) for q, k, v in pieces], dim=1).view(shape)

    cu_seqlens = documents.cu_seqlens
    if cu_seqlens is None:
        cu_seqlens = torch.arange(0, len(q) + 1, max_seqlen, dtype=torch.int32, device=q.device)
    reach = (-1 if window is None else window - 1, 0)
    out = varlen_attn(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, scale=scale, window_size=reach, **_GROUPED_QUERIES
    )
    assert isinstance(out, Tensor)
    return out.view(shape)


def has_flash_kernel(dtype: torch.dtype, head_size: int, device: torch.device) -> bool:
    fits = dtype != torch.float32 and head_size % 8 == 0 and head_size <= 256
    return fits and device.type == "cuda" and gpu_info(device).capability >= (8, 0)


def _attend_rows(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
    length, mask = q.shape[1], None
    if window is not None and window < length:
        mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - window)
    if q.is_cuda and not has_flash_kernel(q.dtype, q.shape[-1], q.device):
        # The one fused kernel left takes no grouped queries; without it the whole score matrix is stored.
        k, v = (tensor.repeat_interleave(q.shape[2] // tensor.shape[2], dim=2) for tensor in (k, v))

    # cuDNN is the fastest but plans anew for every length, so it gets only round ones, which tend to recur.
    with sdpa_kernel(_CUDNN_FIRST if q.is_cuda and length % 256 == 0 else _FLASH_FIRST, set_priority=True):
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)
