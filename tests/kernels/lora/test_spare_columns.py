import pytest
import torch

from qtrain_kernels.lora.spare_columns import SPARE_COLUMNS, empty_with_spare_columns, pad_into, widened
from support.compare import FLOATS, strided


def test_spare_columns_outlive_views_and_their_use_changes_nothing_else(device):
    x = empty_with_spare_columns(torch.empty(0, device=device), 6, 5).fill_(1).view(2, 3, 5).flatten(0, 1)
    factor = torch.ones(5, device=device, requires_grad=True)
    total = (x * factor).sum()
    widened(x[2:], 5 + SPARE_COLUMNS)[:, 5:] = 7
    total.backward()
    assert (x == 1).all() and (factor.grad == 6).all()
    assert (widened(x, 6)[2:, 5] == 7).all()


def test_other_columns_are_never_taken_for_spare_ones(device):
    someone_elses = torch.zeros(6, 5 + SPARE_COLUMNS, device=device)
    x = empty_with_spare_columns(someone_elses, 6, 5)
    for matrix in (someone_elses[:, :5], x[:, :4], x.T, x.clone()):
        assert widened(matrix, 6) is None
    assert widened(x, 6 + SPARE_COLUMNS) is None


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("rows", "rank", "width"), [(0, 3, 8), (1, 1, 1), (70, 48, 64), (5, 65, 130)])
@pytest.mark.parametrize("transposed", [False, True])
def test_padding(rows, rank, width, transposed, dtype, any_device):
    source = torch.randn(rows, rank, device=any_device).to(dtype)
    whole = source.new_full((rows + 1, width + 2), 77)
    whole = whole.T.contiguous().T if transposed else whole
    expected = whole.clone()
    expected[:rows, 1:-1] = torch.cat([source, source.new_zeros(rows, width - rank)], dim=1)
    pad_into(whole[:rows, 1:-1], strided(source))
    assert torch.equal(whole, expected)


@pytest.mark.parametrize("rows", [(0, 70), (1, 1), (70, 0), (65, 130), (128, 3)], ids=str)
def test_padding_two_at_once(rows, any_device):
    sources = [torch.randn(count, 48, device=any_device) for count in rows]
    outs = [torch.full((rows[0], 64), 77.0, device=any_device), torch.full((80, rows[1]), 77.0, device=any_device).T]
    pad_into(outs[0], sources[0], outs[1], sources[1])
    for out, source in zip(outs, sources, strict=True):
        assert torch.equal(out[:, :48], source) and not out[:, 48:].any()
