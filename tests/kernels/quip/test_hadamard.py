from itertools import product

import pytest
import torch

from qtrain_kernels.quip import hadamard
from qtrain_kernels.quip.hadamard import Side, enter, enter_and_quantize, leave
from qtrain_kernels.runtime import GpuInfo
from support.cases import SLOW_TO_INTERPRET, crossed, only
from support.compare import FLOATS, relative_error, strided
from support.eight_bit import MODES, skip_unless_it_runs
from support.quip import orthogonal_matrix

# The size, the factor's order, the stored width, and its first place.
SHAPES = {
    "less than a tile": (8, 1, 8, 0),
    "a power of two": (1024, 1, 1024, 0),
    "a fixed factor's order": (448, 28, 448, 0),
    "an odd width": (45, 45, 45, 0),
    "more lines than a tile": (2752, 172, 2752, 0),
    "padded": (256, 1, 250, 0),
    "a part": (384, 12, 64, 256),
    "parts in another order": (384, 3, 384, 192),
}
ON_REAL_WIDTHS = {f"{size}": (size, order, size, 0) for size, order in [(4096, 1), (11008, 43), (14336, 28)]}


def side_and_matrix(shape, device, has_scales=True):
    """The matrix is that of `enter`, `[width, size]`."""
    size, order, width, first = shape
    factor = torch.linalg.qr(torch.randn(order, order)).Q.contiguous() if order > 1 else None
    signs, scales = torch.randn(size), 0.5 + torch.rand(size) if has_scales else None
    matrix = signs[:, None] * orthogonal_matrix(size, factor) * (scales if has_scales else 1)
    tensors = [part if part is None else part.to(device) for part in (signs, factor, scales)]
    if factor is not None:
        tensors[1] = tensors[1] * order**0.5
    return Side(*tensors, width, first), matrix.roll(-first, 0)[:width].to(device)


def assert_both_ways(shape, dtype, device, has_scales=True):
    side, matrix = side_and_matrix(shape, device, has_scales)
    rows = 600 if device.type == "cuda" else 14 if side.size < 256 else 2  # some program must take more than one
    x, z = (torch.randn(rows, columns, device=device).to(dtype) for columns in matrix.shape)
    tolerance = 2 * max(torch.finfo(dtype).eps, 1e-6)
    assert relative_error(enter(strided(x), side), x.double() @ matrix) < tolerance

    wider = torch.full((rows, side.width + 9), 77, dtype=dtype, device=device)
    leave(z, side, out := wider[:, 4:-5])
    assert relative_error(out, z.double() @ matrix.T) < tolerance
    assert (wider[:, :4] == 77).all() and (wider[:, -5:] == 77).all()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [*crossed(SHAPES, [torch.float32, torch.float16], others=SLOW_TO_INTERPRET), *product(SHAPES, [torch.bfloat16])],
    ids=str,
)
def test_both_directions(shape, dtype, any_device):
    skip_unless_it_runs(any_device, dtype, None)
    assert_both_ways(SHAPES[shape], dtype, any_device, has_scales=dtype != torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ON_REAL_WIDTHS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_real_widths(shape, dtype):
    assert_both_ways(ON_REAL_WIDTHS[shape], dtype, torch.device("cuda"))


def test_the_smaller_tiles_of_earlier_cards(triton_device, monkeypatch):
    monkeypatch.setattr(hadamard, "gpu_info", lambda device: GpuInfo((8, 0), 3))
    assert_both_ways(SHAPES["more lines than a tile"], torch.float16, triton_device)


@pytest.mark.parametrize("shape", only(["padded"], ["padded", "more lines than a tile"], SLOW_TO_INTERPRET))
def test_the_addend_is_a_row_or_the_output_itself(shape, any_device):
    side, matrix = side_and_matrix(SHAPES[shape], any_device)
    z, out, row = (torch.randn(size, device=any_device) for size in [(3, side.size), (3, side.width), side.width])
    leave(z, side, out, row)
    assert relative_error(out, z.double() @ matrix.T + row) < 2e-6
    leave(z, side, out, out)
    assert relative_error(out, 2 * z.double() @ matrix.T + row) < 2e-6


def test_float16_holds_rows_that_the_transform_gathers(any_device):
    side = Side(torch.ones(4096, device=any_device), None, None, 4096)
    out = enter(torch.full((1, 4096), 1000.0, dtype=torch.float16, device=any_device), side)
    assert out[0, 0] == 64000 and not out[0, 1:].any()


@pytest.mark.parametrize("shape", ["an odd width", "more lines than a tile", "a part"])
@pytest.mark.parametrize(("dtype", "codes"), MODES, ids=str)
def test_entering_as_codes(shape, dtype, codes, any_device):
    skip_unless_it_runs(any_device, dtype, codes)
    side, matrix = side_and_matrix(SHAPES[shape], any_device)
    x = (torch.randn(3, side.width) * torch.tensor([[1e-2], [1.0], [1e3]])).to(any_device, dtype)
    out, exact = enter_and_quantize(x, side, codes), x.double() @ matrix

    eps, largest = 2 * max(torch.finfo(dtype).eps, 1e-6), 127 if codes == torch.int8 else 448
    torch.testing.assert_close(out.scales.double(), exact.abs().amax(1) / largest, rtol=eps, atol=0)
    steps = exact / out.scales[:, None]
    half_step = 0.5 if largest == 127 else steps.abs() / 16 + 2**-10
    assert ((out.codes[:, : side.size].double() - steps).abs() <= half_step + largest * eps).all()
    assert not out.codes[:, side.size :].double().any()
