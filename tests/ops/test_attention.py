import itertools
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from qtrain.ops import attention
from qtrain.ops.attention import attend
from qtrain.ops.attention_memo import AttentionMemo
from qtrain.ops.documents import Documents
from qtrain.ops.prefixes import find_originals, is_original
from support.cases import SLOW_TO_INTERPRET, crossed, only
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


ROWS = {"whole": [[37], [37]], "packed": [[1, 35, 1], [16, 1, 20]]}


@pytest.mark.parametrize(("kind", "rows", "window"), crossed(KINDS, ROWS, [None, 34, 3], others=SLOW_TO_INTERPRET))
def test_matches_dense_attention(kind, rows, window, any_device):
    check(KINDS[kind], ROWS[rows], window, any_device)


def test_one_token_matches_dense_attention(any_device):
    check(Kind(has_sinks=True), [[1], [1]], None, any_device)


def test_a_long_row_matches_dense_attention(device):
    check(KINDS["everything"], [[300, 230]], 270, device)


# Between them, every row of the table of tiles.
MODELS = {
    "gpt-oss": Kind(8, 1, 64, 64, has_sinks=True),
    "minicpm3": Kind(2, 2, 96, 64),
    "deepseek": Kind(2, 2, 192, 128),
    "gemma2": Kind(2, 1, 256, 256, softcap=50.0),
    "gemma3": Kind(2, 1, 256, 256),
    "gemma4": Kind(4, 1, 512, 512),
}
CARDS = itertools.product(["gpt-oss", "minicpm3", "deepseek", "gemma2", "gemma4"], [8, 9])


@pytest.mark.parametrize(("model", "major"), only([("gemma2", 9), ("gemma4", 9)], CARDS))
def test_each_cards_tiles_match_dense_attention(model, major, triton_device, monkeypatch):
    """The window is wide enough for tiles that need no mask. The interpreter cannot multiply in bfloat16."""
    if triton_device.type == "cpu":
        from support.interpreter import pretend_gpu

        pretend_gpu(monkeypatch, major)
    elif major != 9:
        pytest.skip("a real card has its own tiles")
    check(MODELS[model]._replace(heads=2, key_heads=1), [[7, 270]], 250, triton_device, torch.float16)


def test_heads_too_wide_for_any_tile_match_dense_attention(triton_device):
    check(Kind(2, 1, 520, 520), ROWS["packed"], None, triton_device)


def test_far_apart_logits_and_sinks_stay_finite(any_device):
    kind, positions = Kind(3, 1, has_sinks=True), positions_of([[19, 21]], any_device)
    q, k, v, _ = inputs(kind, 1, 40, any_device)
    tensors = [(4 * q).detach(), (4 * k).detach(), v, torch.tensor([-torch.inf, 0, 200], device=any_device)]
    out = ours(kind, Documents.find(1, 40, positions, None), None, *(x.requires_grad_() for x in tensors))
    grad = torch.randn_like(out)
    assert_matches_dense(kind, positions, None, tensors, grad, [out, *torch.autograd.grad(out, tensors, grad)])


def test_spare_documents_and_a_loose_bound_change_nothing(any_device):
    kind, positions = KINDS["everything"], positions_of([[3, 17], [20]], any_device)
    tensors, cu_seqlens = inputs(kind, 2, 20, any_device), torch.tensor([0, 3, 20, 40, 40, 40]).int().to(any_device)
    found, bounded = Documents.find(2, 20, positions, None), Documents.bounded(2, 20, cu_seqlens)
    assert torch.equal(ours(kind, bounded, 18, *tensors), ours(kind, found, 18, *tensors))


def check_shared(kind, window, is_bucket, device, dtype=torch.float32, stretch=1):
    """The second document has no token of its own, and the last shares none."""
    texts = [[1, 2, 3, 4, 5], [1, 2, 3], [1, 2, 6, 7, 8, 9], [1, 2, 3, 4, 7], [2, 2]]
    sizes = [stretch * len(text) for text in texts]
    originals = find_originals(torch.cat(list(map(torch.tensor, texts))).repeat_interleave(stretch)[:, None], sizes)
    own = is_original(originals).nonzero()[:, 0]
    length = len(own) + 5 * is_bucket
    if is_bucket:
        documents = Documents.in_a_bucket(sizes, originals, length, device)
    else:
        documents = Documents.in_a_row(sizes, originals, device)
    tensors = inputs(kind, 1, length, device, dtype)
    out = ours(kind, documents, window, *tensors)[:, : len(own)]
    grad, exact = torch.randn_like(out), [x.detach().double().requires_grad_() for x in tensors]
    whole = [x[:, torch.searchsorted(own, originals)] for x in exact[:3]]
    expected = dense(kind, positions_of([sizes], device), window, *whole, *exact[3:])[:, own]
    results = (out, *torch.autograd.grad(out, tensors, grad)), (expected, *torch.autograd.grad(expected, exact, grad))
    for actual, wanted in zip(*results, strict=True):
        assert relative_error(actual.detach(), wanted.detach()) < TOLERANCES[dtype] * (4 if actual.ndim == 1 else 1)


@pytest.mark.parametrize(("kind", "window", "is_bucket"), crossed(["plain", "everything"], [None, 3], [False, True]))
def test_shared_prefixes_match_dense_attention(kind, window, is_bucket, any_device):
    check_shared(KINDS[kind], window, is_bucket, any_device)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Kind(4, 2, 128, 128), *MODELS.values()])
@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("is_bucket", [False, True])
def test_shared_prefixes_in_bfloat16(kind, window, is_bucket):
    check_shared(kind, window, is_bucket, "cuda", torch.bfloat16, stretch=111)


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("rows", [[[1024]] * 2, [[1, 700, 300], [1001]]], ids=["whole", "packed"])
def test_bfloat16_matches_dense_attention(model, window, rows):
    check(MODELS[model], rows, window, "cuda", torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
def test_a_graph_replays_on_other_documents(model):
    kind, cu_seqlens = MODELS[model], torch.tensor([0, 512, 1024, 1024, 1024, 1024], dtype=torch.int32, device="cuda")
    tensors = inputs(kind, 2, 512, "cuda", torch.bfloat16)
    grad = torch.randn(2, 512, kind.heads, kind.value_size, dtype=torch.bfloat16, device="cuda")

    def step():
        out = ours(kind, Documents.bounded(2, 512, cu_seqlens), 300, *tensors)
        return [out.detach(), *torch.autograd.grad(out, tensors, grad)]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    cu_seqlens.copy_(torch.tensor([0, 100, 512, 1000, 1024, 1024]))
    graph.replay()
    assert_matches_dense(kind, positions_of([[100, 412], [488, 24]], "cuda"), 300, tensors, grad, results)


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
def test_no_matrix_of_scores_is_held(model):
    kind, length = MODELS[model], 32768
    tensors = inputs(kind, 1, length, "cuda", torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours(kind, Documents([length], length), None, *tensors).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < length * length


class Kernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "att" in func.name() and "backward" not in func.name()
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("room", "calls"), [(3, [3]), (2, [2, 1]), (0.9, [])])
def test_torch_gets_only_as_many_key_heads_as_it_can_address(rows, room, calls, device, monkeypatch):
    kind, dtype = Kind(6, 3), torch.bfloat16 if device.type == "cuda" else torch.float32
    monkeypatch.setattr(attention, "_MOST_VALUES_FOR_TORCH", int(room * 2 * 37 * 2 * kind.size))
    with mock.patch.object(attention, "torch_attention", wraps=attention.torch_attention) as by_torch:
        check(kind, ROWS[rows], None, device, dtype)
    assert [call.args[1].shape[2] for call in by_torch.call_args_list] == calls


@pytest.mark.gpu
def test_a_row_of_360448_tokens_ends_as_the_reference_does():
    """Half of the 8B model's heads, which torch takes in the same parts. Only the last queries have a gradient."""
    length, tail, scale = 360448, 64, 128**-0.5
    tensors = [torch.randn(1, length, heads, 128, dtype=torch.bfloat16, device="cuda") for heads in (16, 4, 4)]
    q, k, v = (x.requires_grad_() for x in tensors)
    grad = torch.zeros_like(q)
    grad[:, -tail:].normal_()
    out = attend(q, k, v, Documents([length], length), scale, None)
    results = [out.detach(), *torch.autograd.grad(out, tensors, grad)]

    is_seen = torch.ones(tail, length, dtype=torch.bool, device="cuda").tril(length - tail)
    for key_head in (0, 3):
        group = slice(4 * key_head, 4 * key_head + 4)
        places = [np.s_[0, -tail:, group]] * 2 + [np.s_[0, :, key_head]] * 2
        q, k, v = own = [x.detach()[at].float().requires_grad_() for x, at in zip(tensors, places[1:], strict=True)]
        out = (q @ k.T * scale).where(is_seen[:, None], -torch.inf).softmax(-1) @ v
        expected = out.detach(), *torch.autograd.grad(out, own, grad[places[0]].float())
        errors = [relative_error(x[at], wanted) for x, at, wanted in zip(results, places, expected, strict=True)]
        assert all(error < 0.03 for error in errors), errors


@pytest.mark.parametrize(("kind", "rows"), list(itertools.product(["plain", "everything"], ROWS)))
@pytest.mark.parametrize("most_values", [2**29, 2 * 37 * 2 * 16], ids=["whole", "in-parts"])
@pytest.mark.parametrize("trained", [slice(None), slice(2, 3), slice(0)], ids=["all", "values", "none"])
def test_a_memo_spares_checkpointing_its_second_attention(kind, rows, most_values, trained, device, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_VALUES_FOR_TORCH", most_values)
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
