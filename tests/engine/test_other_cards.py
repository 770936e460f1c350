"""The paths of cards that are not at hand, forced on whatever is."""

from types import SimpleNamespace

import pytest
import torch

import qtrain
from qtrain.checkpoints.load import resolve_dtype
from qtrain.engine import autotune
from qtrain.formats.base import decode_transposed
from qtrain.formats.grouped_int import round_to_nearest
from qtrain.ops.attention import has_flash_kernel
from qtrain_kernels import runtime
from qtrain_kernels.eight_bit.decode import decode_and_quantize_tiles
from qtrain_kernels.eight_bit.quantize import Scheme, quantize_reference
from qtrain_kernels.few_rows import few_rows_matmul
from support.cases import SLOW_TO_INTERPRET
from support.compare import relative_error
from support.models import assert_same_gradients, loss_and_gradients, random_ids, twins, with_adapters

GPU = torch.device("cuda")


@pytest.fixture
def pretend(monkeypatch):
    """Only qtrain is misled: Triton still compiles for the card that is there."""

    def card(*capability, hip=None):
        properties = SimpleNamespace(major=capability[0], minor=capability[1], multi_processor_count=3)
        cuda = SimpleNamespace(**vars(torch.cuda) | {"get_device_properties": lambda device: properties})
        monkeypatch.setattr(runtime, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
        monkeypatch.setattr(torch.version, "hip", hip)
        runtime.gpu_info.cache_clear()

    yield card
    runtime.gpu_info.cache_clear()


def test_an_amd_card_is_not_taken_for_hopper_and_runs_the_references(pretend):
    pretend(9, 4, hip="7.0")
    with pytest.warns(UserWarning, match="kernels are for NVIDIA's GPUs"):
        assert not runtime.uses_triton(GPU)
    assert not runtime.gpu_info(GPU).is_hopper and not has_flash_kernel(torch.bfloat16, 128, GPU)
    assert "is not NVIDIA's" in autotune.why_not_compute("int8", GPU)
    assert resolve_dtype(None, GPU) == torch.bfloat16


@pytest.mark.parametrize(
    ("major", "triton", "is_refused"), [(10, (3, 7), True), (10, (3, 8), False), (12, (3, 6), False)]
)
def test_8_bits_on_a_b200_need_a_triton_that_compiles_them(major, triton, is_refused, pretend, monkeypatch):
    pretend(major, 0)
    monkeypatch.setattr(autotune, "triton_version", lambda: triton)
    assert bool(autotune.why_not_compute("int8", GPU)) == is_refused


def test_a_b200_multiplies_without_shuffling(triton_device, pretend):
    pretend(10, 0)
    weight = round_to_nearest(torch.randn(64, 128, device=triton_device), 4, 32)
    decoder, dense = weight.tile_decoder(), decode_transposed([weight], torch.float32).T.contiguous()
    x = torch.randn(3, 128, device=triton_device)
    assert relative_error(few_rows_matmul(x, decoder, 64), x @ dense.T) < 1e-5

    for backward, matrix in [(False, dense), (True, dense.T.contiguous())]:
        expected = quantize_reference(matrix, scheme := Scheme(torch.int8))
        codes = torch.zeros_like(expected.codes)
        decode_and_quantize_tiles(codes, matrix.shape[1], expected.scales, decoder, scheme, torch.float32, backward)
        assert (codes.int() - expected.codes)[:, : matrix.shape[1]].abs().max() <= 1


@SLOW_TO_INTERPRET
def test_a_t4_trains_packed_rows_in_float16(triton_device, pretend, tmp_path):
    pretend(7, 5)
    assert resolve_dtype(None, GPU) == torch.float16
    model, dense = with_adapters(*twins(tmp_path, device=triton_device, dtype=torch.float16))
    ids = random_ids()
    packed = {"input_ids": ids.view(1, -1), "position_ids": torch.arange(ids.shape[1]).repeat(1, len(ids))}
    labels = ids.index_fill(1, torch.tensor(0), -100)
    actual = loss_and_gradients(qtrain.optimize(model), loss_scale=256, **packed, labels=labels.view(1, -1))
    assert_same_gradients(actual, loss_and_gradients(dense, input_ids=ids, labels=labels), tolerance=1e-2)
