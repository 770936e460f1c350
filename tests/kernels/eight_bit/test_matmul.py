from itertools import product
from unittest import mock

import pytest
import torch

from qtrain_kernels import runtime
from qtrain_kernels.eight_bit import matmul
from qtrain_kernels.eight_bit.outer import outer
from qtrain_kernels.eight_bit.quantize import Scheme, quantize, quantize_reference
from support.cases import SLOW_TO_INTERPRET, only
from support.compare import relative_error
from support.eight_bit import FP8, MODES, restore, scheme_for, skip_unless_it_runs

# M, N, K and the rank of what is added.
SHAPES = [
    (1, 5, 24, 0),
    (130, 32, 600, 0),
    (129, 257, 200, 3),
    (300, 520, 64, 80),
    (260, 260, 200, 48),
    (260, 260, 200, 192),
]
# The interpreter takes every shape both ways, in float16, and one in float32.
INTERPRETED = [*product([MODES[1]], SHAPES), (MODES[0], SHAPES[2])]


@pytest.mark.parametrize(("mode", "shape"), only(INTERPRETED, product(MODES, SHAPES), SLOW_TO_INTERPRET), ids=str)
@pytest.mark.parametrize("descriptors", [False, True])
def test_matmul(mode, shape, descriptors, any_device, monkeypatch):
    (dtype, codes), (M, N, K, rank) = mode, shape
    skip_unless_it_runs(any_device, dtype, codes)
    if runtime.uses_triton(any_device):
        if descriptors and not runtime.gpu_info(any_device).is_hopper:
            pytest.skip("this GPU has no tensor descriptors")
        monkeypatch.setattr(matmul, "gpu_info", lambda device: runtime.GpuInfo((9 if descriptors else 8, 0), 3))
    scheme = scheme_for(codes, K, any_device, keeps=rank != 80)
    x, w = (quantize_reference(torch.randn(rows, K, device=any_device).to(dtype), scheme) for rows in (M, N))
    exact = (x.codes.double() * x.scales[:, None]) @ (w.codes.double() * w.scales[:, None]).T
    exact += 0 if x.outliers is None else x.outliers.double() @ w.outliers.double().T
    low_rank = bias = None
    if rank:
        left, right, bias = (torch.randn(shape, device=any_device).to(dtype) for shape in [(M, rank), (rank, N), (N,)])
        low_rank, exact = (left, right.T), exact + left.double() @ right.double() + bias

    out = matmul.matmul(x, w, dtype, low_rank, bias)
    noise = 2e-3 if codes == FP8 else 1e-5  # e4m3 tensor cores sum in fewer bits than float32
    torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(dtype).eps, atol=noise * float(exact.abs().max()))


@pytest.mark.parametrize(("dtype", "codes"), MODES, ids=str)
@pytest.mark.parametrize(("M", "K", "rank"), [(1, 24, 1), (600, 64, 16), (70, 300, 48)])
def test_outer(dtype, codes, M, K, rank, any_device):
    skip_unless_it_runs(any_device, torch.float32 if dtype == torch.float32 else torch.bfloat16, codes)
    x = quantize_reference(torch.randn(M, K, device=any_device).to(dtype), scheme_for(codes, K, any_device))
    thin = torch.randn(M, rank, device=any_device).to(dtype)
    tolerance = 1e-5 if dtype == torch.float32 else 2**-8
    assert relative_error(outer(thin, x, K), thin.double().T @ restore(x, K)) < tolerance


@pytest.mark.gpu
def test_offsets_beyond_int32():
    x, scheme = torch.randn(2**17 + 1, 2**14, dtype=torch.bfloat16, device="cuda"), Scheme(torch.int8)
    rows, last, w = quantize(x, scheme), quantize(x[-1:], scheme), quantize(x[: 2**14], scheme)
    assert torch.equal(rows.codes[-1:], last.codes)
    assert torch.equal(matmul.matmul(rows, w, x.dtype)[-1:], matmul.matmul(last, w, x.dtype))
    thin = torch.zeros(len(x), 16, dtype=x.dtype, device="cuda")
    thin[-1] = 1
    torch.testing.assert_close(outer(thin, rows, 2**14), outer(thin[-1:], last, 2**14))


@pytest.mark.gpu
@pytest.mark.parametrize("codes", [torch.int8, FP8], ids=str)
@pytest.mark.parametrize(
    ("M", "N", "K", "rank", "is_transposed", "dtype"),
    [
        (2300, 4104, 1000, 48, False, torch.bfloat16),
        (2300, 4104, 64, 72, True, torch.bfloat16),
        (1025, 1160, 4096, 8, True, torch.float16),
        (1025, 1160, 300, 0, False, torch.float16),
    ],
)
def test_hoppers_own_matmul_agrees_with_the_plain_one(M, N, K, rank, is_transposed, dtype, codes, monkeypatch):
    device = torch.device("cuda")
    if not (runtime.gpu_info(device).is_hopper and runtime.has_gluon()):
        pytest.skip("needs Hopper and Gluon")
    scheme = scheme_for(codes, K, device, keeps=not is_transposed and bool(rank))
    x, w = (quantize(torch.randn(rows, K, device=device, dtype=dtype), scheme) for rows in (M, N))
    left, right, bias = (torch.randn(shape, device=device, dtype=dtype) for shape in [(M, rank), (N, rank), (N,)])
    others = ((left, right.T.contiguous().T if is_transposed else right), bias) if rank else ()
    with mock.patch.object(hopper := matmul._hopper_matmul(), "multiply", wraps=hopper.multiply) as multiply:
        outs = [matmul.matmul(x, w, dtype, *others) for _ in range(20)]
    monkeypatch.setattr(matmul, "_hopper_matmul", lambda: None)
    assert multiply.called and all(torch.equal(outs[0], out) for out in outs)
    torch.testing.assert_close(outs[0], matmul.matmul(x, w, dtype, *others))
