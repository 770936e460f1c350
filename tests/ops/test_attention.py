import itertools
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from qtrain.ops import attention
from qtrain.ops.attention import attend
from qtrain.ops.attention_memo import AttentionMemo
from qtrain.ops.documents import Documents
from support.cases import SLOW_TO_INTERPRET, crossed
from support.compare import relative_error

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


class Kind(NamedTuple):
    heads: int = 4
    key_heads: int = 2
    size: int = 16
    value_size: int = 16
    softcap: float | None = None
    has_sinks: bool = False


KINDS = {
    "plain": Kind(),
    "capped": Kind(softcap=2.0),
    "sinks": Kind(has_sinks=True),
    "narrow-values": Kind(2, 2, 24, 8),
    "everything": Kind(3, 1, 10, 20, 2.0, True),
}


def inputs(kind, batch, length, device, dtype=torch.float32):
    """Three layouts: heads first, dense, and a slice of wider heads."""
    q = torch.randn(batch, kind.heads, length, kind.size).transpose(1, 2).to(device, dtype)
    k = torch.randn(batch, length, kind.key_heads, kind.size).to(device, dtype)
    v = torch.randn(batch, length, kind.key_heads, 2 * kind.value_size).to(device, dtype)[..., kind.value_size :]
    sinks = [(2 * torch.randn(kind.heads)).to(device, dtype)] if kind.has_sinks else []
    return [x.requires_grad_() for x in (q, k, v, *sinks)]


def positions_of(rows, device):
    return torch.stack([torch.cat([torch.arange(size) for size in row]) for row in rows]).to(device)


def dense(kind, positions, window, q, k, v, sinks=None):
    k, v = (x.repeat_interleave(kind.heads // kind.key_heads, dim=2) for x in (k, v))
    logits = torch.einsum("bihd,bjhd->bhij", q, k) * kind.size**-0.5
    if kind.softcap:
        logits = kind.softcap * torch.tanh(logits / kind.softcap)
    places = torch.arange(q.shape[1], device=q.device)
    back = places[:, None] - places
    is_hidden = (back < 0) | (back > positions[:, None, :, None]) | (back >= (window or len(places)))
    logits = logits.masked_fill(is_hidden, -torch.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:3], 1)], dim=-1)
    return torch.einsum("bhij,bjhd->bihd", logits.softmax(-1)[..., : len(places)], v)


def ours(kind, documents, window, q, k, v, sinks=None, memo=None):
    return attend(q, k, v, documents, kind.size**-0.5, window, memo, softcap=kind.softcap, sinks=sinks)


def assert_matches_dense(kind, positions, window, tensors, grad, results):
    exact = [x.detach().double().requires_grad_() for x in tensors]
    out = dense(kind, positions, window, *exact)
    expected = out, *torch.autograd.grad(out, exact, grad.double())
    for name, actual, wanted in zip(["out", "q", "k", "v", "sinks"], results, expected, strict=False):
        # A sink's gradient is one sum over every token, most of which cancels.
        assert relative_error(actual.detach(), wanted.detach()) < TOLERANCES[grad.dtype] * (
            4 if name == "sinks" else 1
        ), name


def check(kind, rows, window, device, dtype=torch.float32):
    positions = positions_of(rows, device)
    tensors = inputs(kind, *positions.shape, device, dtype)
    out = ours(kind, Documents.find(*positions.shape, positions, None), window, *tensors)
    grad = torch.randn_like(out)
    assert out.dtype == dtype
    assert_matches_dense(kind, positions, window, tensors, grad, [out, *torch.autograd.grad(out, tensors, grad)])


ROWS = {"whole": [[50], [50]], "packed": [[1, 35, 14], [16, 1, 33]]}


@pytest.mark.parametrize(("kind", "rows", "window"), crossed(KINDS, ROWS, [None, 34, 3], others=SLOW_TO_INTERPRET))
def test_matches_dense_attention(kind, rows, window, any_device):
    check(KINDS[kind], ROWS[rows], window, any_device)


def test_a_long_row_matches_dense_attention(device):
    check(KINDS["everything"], [[300, 230]], 270, device)


class Kernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "att" in func.name() and "backward" not in func.name()
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("kind", "rows"), list(itertools.product(["plain", "everything"], ROWS)))
@pytest.mark.parametrize("trained", [slice(None), slice(2, 3), slice(0)], ids=["all", "values", "none"])
def test_a_memo_spares_checkpointing_its_second_attention(kind, rows, trained, device, monkeypatch):
    monkeypatch.setattr(attention, "LEAST_SPAN", 1)
    kind, positions = KINDS[kind], positions_of(ROWS[rows], device)
    documents = Documents.find(*positions.shape, positions, None)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    tensors = [x.detach() for x in inputs(kind, *positions.shape, device, dtype)]
    gain = torch.randn(kind.value_size, device=device)
    leaves = [x.requires_grad_() for x in (gain, *tensors[trained])]

    def layer(memo):
        out = ours(kind, documents, None, *tensors, memo=memo)
        assert out.requires_grad == (len(leaves) > 1)
        return (out * gain).square().sum()

    expected, memo = torch.autograd.grad(layer(None), leaves), AttentionMemo()
    with Kernels() as first:
        loss = checkpoint(layer, memo, use_reentrant=False)
    results = memo.take_results()
    for _ in range(2):
        memo.start_second_pass([x.clone() for x in results])
        with Kernels() as second:
            grads = torch.autograd.grad(loss, leaves, retain_graph=True)
        assert first.count > second.count == 0
        assert all(relative_error(*pair) < TOLERANCES[dtype] for pair in zip(grads, expected, strict=True))


def test_autocast_chooses_the_dtype(device):
    kind, documents = KINDS["everything"], Documents([20], 20)
    q, k, v, sinks = inputs(kind, 1, 20, device)
    with torch.autocast(device.type, torch.bfloat16):
        out = ours(kind, documents, None, q, k, v.bfloat16(), sinks)
    assert torch.equal(out, ours(kind, documents, None, q.bfloat16(), k.bfloat16(), v.bfloat16(), sinks))
