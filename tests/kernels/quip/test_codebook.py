import pytest
import torch
from safetensors.torch import load_file

from qtrain_kernels.few_rows import few_rows_matmul
from qtrain_kernels.quip.codebook import Codes, decode, look_up, tables, tile_decoder
from qtrain_kernels.quip.search import nearest
from support.cases import SLOW_TO_INTERPRET, crossed, only
from support.compare import FLOATS, assert_rounded_once, relative_error
from support.eight_bit import skip_unless_it_runs
from support.quip import random_codes
from support.shared import fixture_folder

EVERY_CODE = torch.arange(2**16).short()


def decoded(codes, dtype=torch.float32):
    decode((out := codes.main.new_empty(codes.shape, dtype=dtype)).T, codes)
    return out


def codes_on(device, rows, columns, bits):
    main, residual = (part if part is None else part.to(device) for part in random_codes(rows, columns, bits))
    return Codes(main, residual, residual_scale=-0.3, scale=0.125)


def values_of(codes):
    residual = 0 if codes.residual is None else codes.residual_scale * look_up(codes.residual).double()
    return (codes.scale * (look_up(codes.main) + residual)).flatten(1)


def test_every_code_decodes_as_in_the_published_grid(any_device):
    grids = load_file(fixture_folder("quip-e8p-grid.safetensors"))
    assert torch.equal(4 * decoded(Codes(EVERY_CODE.view(256, 256).to(any_device))).view(-1, 8).cpu(), grids["grid"])

    main = torch.zeros(16, 16, dtype=torch.int16, device=any_device)  # 3/4 in every lane
    with_every_index = decoded(Codes(main, torch.arange(256, device=any_device).byte().view(16, 16), 1.0))
    assert torch.equal(2 * (with_every_index - 0.75).view(-1, 8).cpu(), grids["e81b"])
    assert torch.equal(2 * tables(torch.device("cpu")).magnitudes, grids["abs_grid"])


def test_the_codes_are_distinct_points_of_two_shifted_lattices():
    vectors = look_up(EVERY_CODE)
    assert len(vectors.unique(dim=0)) == 2**16
    assert (4 * vectors[0x1234]).tolist() == [1, -3, 1, -3, 5, 1, -3, -7]
    assert (4 * vectors[0xE300]).tolist() == [7, 3, 3, 3, 7, 7, 7, -5]
    points = vectors - torch.where(vectors[:, :1] % 1 == 0.75, 0.25, -0.25)
    assert (points % 1 == 0.5).all() and (points.sum(1) % 2 == 0).all()


@pytest.mark.parametrize(("bits", "dtype"), crossed([2, 3, 4], FLOATS, others=SLOW_TO_INTERPRET), ids=str)
def test_decode_in_either_order(bits, dtype, any_device):
    codes = codes_on(any_device, 70, 136, bits)
    assert_rounded_once(decoded(codes, dtype), values_of(codes))
    decode(transposed := torch.empty(136, 70, dtype=dtype, device=any_device), codes)
    assert_rounded_once(transposed.T, values_of(codes))


@pytest.mark.parametrize(("bits", "scale", "error"), [(2, 4.0, 0), (3, 30.0, 0.5001), (4, 30.0, 0.5001)])
def test_decode_to_integers(bits, scale, error, any_device):
    codes = codes_on(any_device, 70, 136, bits)._replace(scale=scale)
    assert (decoded(codes, torch.int8) - values_of(codes)).abs().max() <= error


@pytest.mark.parametrize(("rows", "bits"), [(0, 2), (1, 2), (16, 3), (31, 4)])
@pytest.mark.parametrize("dtype", only([torch.float16], FLOATS, SLOW_TO_INTERPRET), ids=str)
def test_the_matmul_with_few_rows(rows, bits, dtype, triton_device):
    skip_unless_it_runs(triton_device, dtype, None)
    codes, x = codes_on(triton_device, 70, 840, bits), torch.randn(840, rows, device=triton_device).to(dtype).T
    actual = few_rows_matmul(x, tile_decoder(codes), 70)
    assert_rounded_once(actual, x.double() @ decoded(codes, dtype).double().T)


@pytest.mark.parametrize("size", only([0.3, 3.0], [0.0, 0.3, 1.0, 3.0], SLOW_TO_INTERPRET))
def test_the_search_is_as_good_as_trying_every_code(size, any_device):
    vectors, points = size * torch.randn(99, 8), look_up(EVERY_CODE).double()
    found = look_up(nearest(vectors.to(any_device))).cpu()
    assert relative_error((found - vectors).norm(dim=1), torch.cdist(vectors.double(), points).amin(1)) < 1e-6


def test_every_code_is_its_own_nearest(device):
    assert torch.equal(nearest(look_up(EVERY_CODE.to(device))).cpu(), EVERY_CODE)
