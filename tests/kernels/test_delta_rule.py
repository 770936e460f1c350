import pytest
import torch
import torch.nn.functional as F

from qtrain.errors import QtrainError
from qtrain.ops.delta_rule import gated_delta_rule
from support.compare import relative_error
from support.documents import documents_of, one_by_one

NAMES = ["out", "q", "k", "v", "g", "beta"]
SHORT, WHOLE, PACKED = [[7, 1, 12], [20]], [[130], [130]], [[3, 61, 1, 65], [130]]  # a chunk has 64 tokens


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


def test_refuses_heads_that_do_not_divide():
    with pytest.raises(QtrainError, match=r"do not fit together: \[2, 20, 3, 8\]"):
        gated_delta_rule(*random_inputs(SHORT, 3, 4, 8, 8, torch.float32, "cpu"), documents_of(SHORT, "cpu"), True)
