"""Causal attention within documents. Tensors are `[B, S, heads, D]`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from qtrain.first_order import first_order
from qtrain.ops.attention_memo import LEAST_SPAN, AttentionMemo
from qtrain.ops.documents import Documents
from qtrain_kernels.attention.backward import attention_backward
from qtrain_kernels.attention.forward import attention
from qtrain_kernels.runtime import gpu_info, uses_triton

# torch 2.11 has no such argument, and passes grouped queries to the same kernel unasked.
_GROUPED_QUERIES: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)

ROUND_LENGTH = 256
_WIDEST_FOR_TORCH = 256  # wider heads go to qtrain's kernels
# Of q in one call, so that even its float32 gradient has 32-bit byte offsets. Several of torch's kernels have
# overflowed 32 bits, some silently, and cuDNN's source is closed.
_MOST_VALUES_FOR_TORCH = 2**29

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
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """With a `window`, each token sees that many tokens, itself included. A `softcap` bounds the scaled scores by a
    tanh. `sinks` has a logit for each query head, which takes its share of every softmax and has no value.

    Values may have another size than keys, and the result has theirs.
    """
    if window is not None and window >= documents.max_seqlen:
        window = None
    k, v = documents.whole(k), documents.whole(v)

    def compute(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        is_plain = softcap is None and sinks is None and q.shape[-1] == v.shape[-1] <= _WIDEST_FOR_TORCH
        needs_lengths = documents.lengths is None and not has_flash_kernel(q.dtype, q.shape[-1], q.device)
        whole_queries = max(1, k[:, :, 0].numel() * q.shape[2])
        key_heads = _MOST_VALUES_FOR_TORCH * k.shape[2] // whole_queries  # that one call may take
        if is_plain and key_heads and not needs_lengths and not _beats_flash(q, documents, window):
            by_torch = partial(torch_attention, documents=documents, scale=scale, window=window)
            return _by_heads(by_torch, q, k, v, key_heads)
        return documents.own(triton_attention(documents.whole(q), k, v, documents, scale, window, softcap, sinks))

    if memo and (window or documents.max_seqlen) >= LEAST_SPAN:
        return memo.run(compute, q, k, v, sinks)
    return compute(q, k, v, sinks)


def _by_heads(attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, key_heads: int) -> Tensor:
    """So many key heads at a time, with their queries. The parts are copies: a view's offsets would be the whole's."""
    if key_heads >= k.shape[2]:
        return attention(q, k, v)
    parts = zip(*(x.split(key_heads * x.shape[2] // k.shape[2], dim=2) for x in (q, k, v)), strict=True)
    return _JoinHeads.apply(*(attention(*map(Tensor.contiguous, part)) for part in parts))


class _JoinHeads(torch.autograd.Function):
    """As `torch.cat`, but each part's gradient is dense."""

    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.heads = [part.shape[2] for part in parts]
        return torch.cat(parts, dim=2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(part.contiguous() for part in grad.split(ctx.heads, dim=2))


def _beats_flash(q: Tensor, documents: Documents, window: int | None) -> bool:
    """On Hopper, qtrain's kernels take two thirds of FlashAttention 2's time on wide heads, and as long as cuDNN."""
    if q.shape[-1] <= 128 or q.element_size() != 2 or not (q.is_cuda and gpu_info(q.device).is_hopper):
        return False
    if documents.prefixes:  # for which they would need every copy's queries
        return False
    return uses_triton(q.device) and not (documents.cu_seqlens is None and window is None and _suits_cudnn(q))


def _suits_cudnn(q: Tensor) -> bool:
    """It is the fastest but plans anew for every length, so it gets only round ones, which tend to recur."""
    return q.is_cuda and q.shape[1] % ROUND_LENGTH == 0


def has_flash_kernel(dtype: torch.dtype, head_size: int, device: torch.device) -> bool:
    """Whether torch attends to all documents in one kernel, and so needs no lengths on the host."""
    fits = dtype != torch.float32 and head_size % 8 == 0 and head_size <= 512
    is_built = torch.backends.cuda.is_flash_attention_available()  # not in every wheel for Windows
    return fits and device.type == "cuda" and is_built and gpu_info(device).capability >= (8, 0)


def triton_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """By qtrain's own kernels, which serve every case, or on a CPU by their reference."""
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (tensor.to(torch.get_autocast_dtype(q.device.type)) for tensor in (q, k, v))
    return _FlashAttention.apply(q, k, v, documents.first_keys(q, window), sinks, scale, softcap)


# An operator, because `AttentionMemo` sees only those.
@torch.library.custom_op("qtrain::flash_attention", mutates_args=())
def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, first_keys: Tensor, sinks: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    with torch.autocast(q.device.type, enabled=False):
        return attention(q, k, v, first_keys, sinks if sinks is None else sinks.float().contiguous(), scale, softcap)


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        first_keys: Tensor,
        sinks: Tensor | None,
        scale: float,
        softcap: float | None,
    ) -> Tensor:
        out, log_sum_exp = _flash_attention(q, k, v, first_keys, sinks, scale, softcap)
        ctx.save_for_backward(q, k, v, first_keys, sinks, out, log_sum_exp)
        ctx.scale, ctx.softcap = scale, softcap
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, first_keys, sinks, out, log_sum_exp = ctx.saved_tensors
        with torch.autocast(q.device.type, enabled=False):
            *grads, delta = attention_backward(grad, q, k, v, first_keys, out, log_sum_exp, ctx.scale, ctx.softcap)
        grad_sinks = -((sinks[:, None] - log_sum_exp).exp() * delta).sum((0, 2)) if ctx.needs_input_grad[4] else None
        return *grads, None, grad_sinks, None, None


def torch_attention(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scale: float, window: int | None) -> Tensor:
    """By cuDNN or FlashAttention 2 where they serve, and else a document at a time. Its keys and values are whole."""
    if documents.cu_seqlens is None and window is None:
        return _attend_rows(q, k, v, scale, None)

    shape, (q, k, v) = q.shape, (tensor.flatten(0, 1) for tensor in (q, k, v))
    if not has_flash_kernel(q.dtype, q.shape[-1], q.device):
        sizes = documents.sizes()
        own_sizes = documents.prefixes.cu_seqlens.diff().tolist() if documents.prefixes else sizes
        pieces = zip(q[None].split(own_sizes, dim=1), *(x[None].split(sizes, dim=1) for x in (k, v)), strict=True)
        outs = [_attend_rows(q, k, v, scale, window) for q, k, v in pieces if q.shape[1]]
        return torch.cat(outs, dim=1).view(shape)

    cu_seqlens, max_seqlen = documents.cu_seqlens, documents.max_seqlen
    if cu_seqlens is None:
        cu_seqlens = torch.arange(0, len(q) + 1, max_seqlen, dtype=torch.int32, device=q.device)
    reach = (-1 if window is None else window - 1, 0)
    # With fewer queries than keys, a document's queries are its last.
    bounds = documents.prefixes.cu_seqlens if documents.prefixes else cu_seqlens, cu_seqlens
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # newer releases prefer cuDNN, untried with empty documents
        out = varlen_attn(q, k, v, *bounds, max_seqlen, max_seqlen, scale=scale, window_size=reach, **_GROUPED_QUERIES)
    assert isinstance(out, Tensor)
    return out.view(shape)


def _attend_rows(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
    """The queries are the last of the keys' tokens."""
    length, skipped, mask = k.shape[1], k.shape[1] - q.shape[1], None
    if skipped or (window is not None and window < length):
        mask = torch.ones(q.shape[1], length, dtype=torch.bool, device=q.device)
        mask = mask.tril(skipped).triu(skipped + 1 - (window or length))
    if q.is_cuda and not has_flash_kernel(q.dtype, q.shape[-1], q.device):
        # The one fused kernel left takes no grouped queries; without it the whole score matrix is stored.
        k, v = (tensor.repeat_interleave(q.shape[2] // tensor.shape[2], dim=2) for tensor in (k, v))

    with sdpa_kernel(_CUDNN_FIRST if _suits_cudnn(q) else _FLASH_FIRST, set_priority=True):
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return out.transpose(1, 2)
