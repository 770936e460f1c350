import importlib.util
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from qtrain.errors import QtrainError
from qtrain.ops.delta_rule import gated_delta_rule
from qtrain.ops.documents import Documents
from qtrain_kernels.delta_rule.reference import delta_rule_reference
from qtrain_kernels.runtime import tl
from support.cases import slow
from support.compare import relative_error
from support.documents import documents_of, one_by_one

NAMES = ["out", "q", "k", "v", "g", "beta"]
SHORT, WHOLE, PACKED = [[7, 1, 12], [20]], [[130], [130]], [[3, 61, 1, 65], [130]]  # a chunk has 64 tokens
HAS_FLA = importlib.util.find_spec("fla") is not None
needs_fla = pytest.mark.skipif(not HAS_FLA, reason="needs fla-core")


def token_by_token(q, k, v, g, beta, normalize):
    if normalize:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    state, outs = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]), []
    for query, key, value, decay, rate in zip(q, k, v, g.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        error = value - (key[:, :, None] * state).sum(1)
        state = state + key[:, :, None] * (rate[:, None] * error)[:, None]
        outs.append((query[:, :, None] * state).sum(1))
    return torch.stack(outs) / k.shape[2] ** 0.5


def random_inputs(rows, key_heads, heads, K, V, dtype, device):
    """As a convolution leaves them: side by side, with keys that overlap. Heads forget at rates far apart."""
    tokens, widths = (len(rows), sum(rows[0])), [key_heads * K, key_heads * K, heads * V]
    q, k, v = F.silu(torch.randn(*tokens, sum(widths), device=device)).div(K**0.5).to(dtype).split(widths, dim=-1)
    g = -torch.rand(*tokens, heads, device=device) * torch.logspace(-2, 1, heads, device=device)
    beta = torch.randn(*tokens, heads, device=device).sigmoid().to(dtype)
    return q.unflatten(2, (-1, K)), k.unflatten(2, (-1, K)), v.unflatten(2, (-1, V)), g, beta


def results(function, inputs, grad):
    leaves = [each.detach().requires_grad_() for each in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def assert_matches_the_recurrence(inputs, rows, documents, normalize, tolerance):
    def recur(*tensors):
        return one_by_one(lambda *document: token_by_token(*document, normalize), rows, *tensors)

    grad = torch.randn_like(inputs[2])
    actual = results(lambda *leaves: gated_delta_rule(*leaves, documents, normalize), inputs, grad)
    exact = results(recur, [each.double() for each in inputs], grad.double())
    errors = dict(zip(NAMES, map(relative_error, actual, [each.cpu() for each in exact]), strict=True))
    assert actual[0].dtype == inputs[2].dtype and actual[0].is_contiguous()
    assert all(error < tolerance for error in errors.values()), errors


@pytest.mark.parametrize(
    ("rows", "key_heads", "normalize", "for_a_graph"),
    [(SHORT, 4, True, False), (WHOLE, 2, False, False), (PACKED, 2, True, False), (PACKED, 1, True, True)],
)
def test_the_reference_matches_the_recurrence(rows, key_heads, normalize, for_a_graph, device):
    inputs = random_inputs(rows, key_heads, 4, 8, 12, torch.float32, device)
    assert_matches_the_recurrence(inputs, rows, documents_of(rows, device, for_a_graph), normalize, 2e-6)


def test_no_bit_of_a_document_depends_on_the_one_before_or_on_autocast():
    inputs, documents = random_inputs(PACKED, 2, 4, 8, 12, torch.float32, "cpu"), documents_of(PACKED, "cpu")
    before = gated_delta_rule(*inputs, documents, True)
    for each in inputs:
        each[0, :3] *= 0.5
    with torch.autocast("cpu"):
        after = gated_delta_rule(*inputs, documents, True)
    assert torch.equal(before[:, 3:], after[:, 3:]) and not torch.equal(before, after)


def range_of_tensors(*bounds):
    return (tl.full((), step, tl.int32) for step in range(*bounds))


@needs_fla
@pytest.mark.parametrize(
    ("rows", "sizes", "normalize", "for_a_graph"),
    [
        ([[3, 67]], (1, 2, 16, 24), True, True),
        slow([[70], [70]], (2, 2, 16, 24), False, False),
        slow(PACKED, (2, 4, 96, 192), True, False),
    ],
)
def test_the_kernels_match_the_recurrence(rows, sizes, normalize, for_a_graph, triton_device, monkeypatch):
    if triton_device.type == "cpu":  # the interpreter counts loops in Python's integers, on which fla calls `to`
        monkeypatch.setattr("fla.ops.common.chunk_delta_h.range", range_of_tensors, raising=False)
    inputs = random_inputs(rows, *sizes, torch.float16, triton_device)
    assert_matches_the_recurrence(inputs, rows, documents_of(rows, triton_device, for_a_graph), normalize, 3e-3)


def assert_matches_the_reference(actual, inputs, grad, documents):
    """Head by head, since the heads that forget slowly have the largest gradients of g."""
    positions, wide = documents.positions(grad), [each.float() for each in inputs]
    expected = results(lambda *leaves: delta_rule_reference(*leaves, positions, True), wide, grad.float())
    errors = {
        name: torch.tensor(list(map(relative_error, ours.unbind(2), theirs.cpu().unbind(2)))).max().item()
        for name, ours, theirs in zip(NAMES, actual, expected, strict=True)
    }
    assert all(error < 2e-2 for error in errors.values()), errors


@needs_fla
@pytest.mark.gpu
@pytest.mark.parametrize("key_heads", [16, 32])
@pytest.mark.parametrize("rows", [[[1024], [1024]], [[3, 61, 1, 700, 259], [640, 384]]])
def test_a_real_layer_compiles_to_right_code_and_recomputes(rows, key_heads):
    """A miscompiled kernel of fla's has returned gradients of k, g and beta that were wrong by half."""
    inputs, documents = random_inputs(rows, key_heads, 32, 128, 128, torch.bfloat16, "cuda"), documents_of(rows, "cuda")
    grad = torch.randn_like(inputs[2])
    actual = results(lambda *x: checkpoint(gated_delta_rule, *x, documents, True, use_reentrant=False), inputs, grad)
    assert_matches_the_reference(actual, inputs, grad, documents)


@needs_fla
@pytest.mark.gpu
def test_a_graph_replays_with_other_documents():
    recorded, replayed = [[100, 156], [255, 1]], [[256], [1, 65, 190]]
    inputs = random_inputs(recorded, 16, 32, 128, 128, torch.bfloat16, "cuda")
    grad, cu_seqlens = torch.randn_like(inputs[2]), documents_of(recorded, "cuda", for_a_graph=True).cu_seqlens

    def both_ways():
        documents = Documents.bounded(2, 256, cu_seqlens)
        return results(lambda *leaves: gated_delta_rule(*leaves, documents, True), inputs, grad)

    both_ways()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = both_ways()
    cu_seqlens.copy_(documents_of(replayed, "cuda", for_a_graph=True).cu_seqlens)
    graph.replay()
    assert_matches_the_reference(actual, inputs, grad, documents_of(replayed, "cuda"))


def test_says_once_why_it_runs_no_kernels(triton_device):
    inputs, documents = (
        random_inputs(SHORT, 1, 2, 7, 8, torch.float16, triton_device),
        documents_of(SHORT, triton_device),
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_matches_the_recurrence(inputs, SHORT, documents, True, 1e-3)
    (message,) = [str(each.message) for each in caught if "gated delta rule" in str(each.message)]
    assert ("not 7 and 8" if HAS_FLA else "pip install fla-core==") in message


def test_refuses_heads_that_do_not_divide():
    with pytest.raises(QtrainError, match=r"do not fit together: \[2, 20, 3, 8\]"):
        gated_delta_rule(*random_inputs(SHORT, 3, 4, 8, 8, torch.float32, "cpu"), documents_of(SHORT, "cpu"), True)
