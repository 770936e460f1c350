"""The rotated int8 records. tests/distributed/test_codecs.py covers the FP8 ones."""

import pytest
import torch

from qtrain_kernels.wire import Wire, decode, decode_reference, encode
from support.compare import FLOATS, relative_error, strided

INT8 = Wire(torch.int8)


def round_trip(x):
    # Parts lie apart, as they do when tensors share a collective.
    records = x.new_empty(len(x), 2, *x.shape[1:-1], x.shape[-1] + 4, dtype=torch.uint8)[:, 1]
    encode(x, records, INT8)
    decode(records, out := strided(torch.empty_like(x, dtype=torch.float32)), INT8)
    return records, out


@pytest.mark.parametrize("head_size", [3, 6, 32, 80, 128])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_round_trip(head_size, dtype, any_device, request):
    if dtype == torch.bfloat16 and "interpreter" in request.node.name:
        pytest.skip("the interpreter cannot multiply bfloat16")
    x = (torch.randn(2, 7, 3, 5, head_size) * torch.logspace(-3, 3, 5)[:, None]).to(any_device, dtype)
    records, out = round_trip(strided(x))
    assert max(relative_error(out[..., head, :], x[..., head, :]) for head in range(5)) < 0.008
    decode_reference(records.cpu(), expected := torch.empty(x.shape), INT8)
    torch.testing.assert_close(out.cpu(), expected, rtol=1e-6, atol=0)


def test_rotating_tames_a_loud_channel(any_device):
    x = torch.randn(1, 64, 1, 1, 128, device=any_device)
    x[..., 5] = 100
    unrotated = (x * 1.27).round() / 1.27
    assert relative_error(round_trip(x)[1], x) < relative_error(unrotated, x) / 5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_zero_rows_stay_zero_and_bad_values_spoil_only_their_own(any_device):
    x = torch.zeros(1, 4, 1, 1, 16, device=any_device)
    x[0, 1, ..., 3], x[0, 2, ..., 3], x[0, 3] = torch.nan, torch.inf, 1e-20
    out = round_trip(x)[1][0]
    assert not out[0].any() and out[1:3].isnan().all() and relative_error(out[3], x[0, 3]) < 0.008
