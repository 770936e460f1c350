import pytest
import torch

from qtrain_kernels.lora.stack import Factors, stack_into, unstack
from support.compare import FLOATS, assert_rounded_once, strided

# Each adapter's first output, outputs and rank. The last case has a linear with no adapter, and one with two.
GROUPS = [(1, 1, [(0, 1, 1)]), (200, 24, [(0, 24, 16)]), (40, 150, [(0, 130, 3), (140, 10, 17), (140, 10, 2)])]


@pytest.mark.parametrize(("K", "N", "blocks"), GROUPS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_matches_blocks_placed_one_by_one(K, N, blocks, dtype, any_device):
    adapters, columns, rank = [], [], 0
    for scale, (first, outputs, own_rank) in enumerate(blocks, start=1):
        own_A, own_B = (
            strided(torch.randn(shape, device=any_device)) for shape in [(own_rank, K), (outputs, own_rank)]
        )
        adapters.append(Factors(own_A, own_B, scale / 3, first, rank))
        columns.append(torch.nn.functional.pad(own_B.double() * scale / 3, (0, 0, first, N - first - outputs)))
        rank += own_rank

    A, B = (torch.full(shape, torch.nan, dtype=dtype, device=any_device) for shape in [(rank, K), (N, rank)])
    stack_into(A, B, adapters)
    assert_rounded_once(A, torch.cat([own.A for own in adapters]).double())
    assert_rounded_once(B, torch.cat(columns, dim=1))


@pytest.mark.parametrize(("N", "blocks"), [group[1:] for group in GROUPS])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_each_adapter_gets_its_scaled_block_of_a_gradient(N, blocks, is_transposed, any_device):
    ends = torch.tensor([rank for *_, rank in blocks]).cumsum(0).tolist()
    places = [
        (slice(n, n + count), slice(end - rank, end), end / 4)
        for (n, count, rank), end in zip(blocks, ends, strict=True)
    ]
    grad = torch.randn(ends[-1], N, device=any_device).T
    grad = grad if is_transposed else grad.contiguous()
    for own, (outputs, ranks, scale) in zip(unstack(grad, places), places, strict=True):
        assert own.is_contiguous() and torch.equal(own, scale * grad[outputs, ranks])
