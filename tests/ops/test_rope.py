import importlib
from functools import partial

import pytest
import torch

from qtrain.errors import QtrainError
from qtrain.ops.rope import RopeLayout, SplitAndRotate, rotate
from support.cases import crossed
from support.compare import FLOATS, assert_rounded_once, strided

# For heads of 24: the width of each family's tables, and its layout.
FAMILIES = {
    "llama": (24, RopeLayout(12, "halves", "halves", "halves")),
    "phi3": (18, RopeLayout(9, "halves", "halves", "halves")),
    "qwen3_5": (6, RopeLayout(3, "halves", "halves", "halves")),
    "glm4": (12, RopeLayout(6, "adjacent", "adjacent", "shared")),
    "cohere": (24, RopeLayout(12, "adjacent", "adjacent", "adjacent")),
    "gpt_oss": (12, RopeLayout(12, "halves", "halves", "shared")),
    "deepseek_v3": (24, RopeLayout(12, "adjacent", "halves", "shared")),
}


def stock_rope(family):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return module.apply_rotary_pos_emb_interleave if family == "deepseek_v3" else module.apply_rotary_pos_emb


def check(function, stock_function, xs, cos, sin):
    """Compares both passes with those in float64, and returns the results."""
    xs, exact_xs = [x.detach().requires_grad_() for x in xs], [x.detach().double().requires_grad_() for x in xs]
    outs, exact = function(*xs, cos, sin), stock_function(*exact_xs, cos.double(), sin.double())
    grads = [layout(torch.randn_like(out)) for out, layout in zip(outs, [torch.clone, strided, strided], strict=False)]
    torch.autograd.backward(outs, grads)
    torch.autograd.backward(exact, [grad.double() for grad in grads])
    for actual, expected in zip([*outs, *(x.grad for x in xs)], [*exact, *(x.grad for x in exact_xs)], strict=True):
        assert actual.dtype == xs[0].dtype
        assert_rounded_once(actual.detach(), expected.detach())
    return outs


@pytest.mark.parametrize(("family", "dtype"), crossed(FAMILIES, FLOATS))
@pytest.mark.parametrize(("heads_axis", "table_batch"), [(1, 1), (2, 2)])
def test_each_family_has_a_layout(family, dtype, heads_axis, table_batch, any_device):
    width, layout = FAMILIES[family]
    q, k, _ = (
        torch.randn(2, 3, 5, 24, device=any_device).to(dtype).transpose(2, heads_axis).split([3, 1, 1], heads_axis)
    )
    cos, sin = torch.randn(2, table_batch, 3, width, device=any_device)  # no two columns are alike

    def ours(q, k, cos, sin):
        return rotate([q, k], cos, sin, layout, heads_axis)

    outs = check(ours, partial(stock_rope(family), unsqueeze_dim=heads_axis), [q, k], cos, sin)
    assert all(out.transpose(2, heads_axis).is_contiguous() for out in outs)


def test_one_tensor_of_many_tiles(any_device):
    x, (cos, sin) = torch.randn(1, 9, 2, 512, device=any_device), torch.randn(2, 1, 2, 128, device=any_device).half()
    check(
        lambda x, cos, sin: rotate([x], cos, sin, RopeLayout(64, "halves", "halves", "halves"), 1),
        lambda x, cos, sin: stock_rope("phi3")(x, x, cos, sin)[:1],
        [strided(x)],
        strided(cos),
        sin,
    )


@pytest.mark.parametrize(("heads", "head_size"), [([1, 1, 1], 2), ([3, 1, 1], 80), ([18, 9, 9], 256)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_split_and_rotate(heads, head_size, dtype, any_device):
    qkv = torch.randn(2, 2, sum(heads), head_size, device=any_device).to(dtype)
    cos, sin = torch.randn(2, 1, 2, head_size // 2, device=any_device).repeat(1, 1, 1, 2).to(dtype)

    def stock(qkv, cos, sin):
        q, k, v = qkv.split(heads, dim=2)
        return *stock_rope("llama")(q, k, cos, sin, unsqueeze_dim=2), v

    outs = check(lambda qkv, cos, sin: SplitAndRotate.apply(qkv, heads, cos, sin), stock, [qkv], cos, sin)
    assert all(out.untyped_storage().nbytes() == out.nbytes for out in outs)


@pytest.mark.parametrize(
    ("k", "table", "pairs"),
    [
        ((2, 4, 1, 8), (1, 3, 8), 4),
        ((2, 3, 1, 8), (1, 1, 8), 4),
        ((2, 3, 1, 8), (3, 8), 4),
        ((2, 3, 1, 8), (2, 3, 4), 4),
        ((2, 3, 1, 8), (2, 3, 16), 8),
    ],
)
def test_shapes_that_do_not_fit_are_refused(k, table, pairs):
    xs, layout = [torch.zeros(2, 3, 2, 8), torch.zeros(k)], RopeLayout(pairs, "halves", "halves", "halves")
    with pytest.raises(QtrainError, match="cannot rotate"):
        rotate(xs, torch.zeros(table), torch.zeros(table), layout, 2)
