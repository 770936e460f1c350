import pytest
import torch
import torch.nn.functional as F

from qtrain.distributed.heads import HeadLayout


def attention(q, k, v):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize(("query_heads", "key_heads"), [(9, 3), (28, 4), (32, 8), (14, 2), (5, 5), (6, 1)])
@pytest.mark.parametrize("ranks", [2, 3, 8, 16])
def test_each_rank_can_attend_alone(query_heads, key_heads, ranks):
    q, k, v = (torch.randn(2, 3, heads, 4, requires_grad=True) for heads in (query_heads, key_heads, key_heads))
    layout = HeadLayout.choose(query_heads, key_heads, ranks)
    spread = layout.spread_queries(q), layout.spread_keys(k), layout.spread_keys(v)
    shares = zip(*(x.unflatten(2, (ranks, -1)).unbind(2) for x in spread), strict=True)
    out, expected = layout.collect(torch.cat([attention(*share) for share in shares], dim=2)), attention(q, k, v)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), (q, k, v)) for x in (out, expected)))


@pytest.mark.parametrize(
    ("heads", "ranks", "sent"),
    [((32, 8), 8, (32, 8)), ((32, 8), 16, (32, 16)), ((28, 4), 8, (32, 8)), ((9, 3), 2, (12, 4))],
)
def test_few_heads_are_added(heads, ranks, sent):
    layout = HeadLayout.choose(*heads, ranks)
    assert (layout.bundles * layout.queries, layout.bundles) == sent
