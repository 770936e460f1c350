"""Adapters' gradients over QuIP# bases, against plain PEFT over a dense float32 model with the same weights."""

import pytest
import torch

import qtrain
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.formats import quip_matmul
from qtrain.fused.mix import QUANT_DTYPES
from qtrain_kernels.eight_bit.quantize import LARGEST_CODE
from qtrain_kernels.quip import codebook
from support.cases import SLOW_TO_INTERPRET, crossed
from support.compare import relative_error
from support.eight_bit import round_projections, skip_unless_it_runs
from support.models import (
    QUIP_LAYOUTS,
    assert_same_gradients,
    joined,
    loss_and_gradients,
    quip_twins,
    random_ids,
    tiny_model,
    with_adapters,
)
from support.shared import QUIP_FIXTURES, fixture_folder


def assert_dense_gradients(model, dense, ids=None, **options):
    ids = random_ids(2, 17) if ids is None else ids
    assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids), **options)


@pytest.mark.parametrize(
    ("layout", "options"),
    crossed(QUIP_LAYOUTS, [{}, {"target_modules": ["v_proj", "up_proj"]}, {"use_dora": True}]),
    ids=str,
)
@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
def test_plain_fused_and_recomputed(layout, options, device, tmp_path):
    model, dense = with_adapters(*quip_twins(tmp_path, layout, device=device), **options)
    assert_dense_gradients(model, dense)
    assert_dense_gradients(qtrain.optimize(model), dense)
    MemoryPlan(0, 2, 0, tile=20).apply(engine_of(model))
    assert_dense_gradients(model, dense)


@pytest.mark.parametrize("name", QUIP_FIXTURES)
def test_each_fixture(name, device):
    model = qtrain.load(fixture_folder(name), dtype=torch.float32, device=device)
    model, dense = with_adapters(model, qtrain.merge(model).cpu())
    assert_dense_gradients(qtrain.optimize(model), dense, tolerance=1e-4)


@pytest.mark.parametrize("targets", [["q_proj"], ["down_proj"]])
def test_biases(targets, device, tmp_path):
    pair = quip_twins(tmp_path, device=device, attention_bias=True, mlp_bias=True)
    model, dense = with_adapters(*pair, target_modules=targets, bias="lora_only")
    assert_dense_gradients(qtrain.optimize(model), dense)


def test_dropout_is_as_over_the_dense_weights(device, tmp_path):
    ids, results = random_ids(), []
    for model in with_adapters(*quip_twins(tmp_path, device=device), lora_dropout=0.3):
        torch.manual_seed(1)
        results.append(loss_and_gradients(qtrain.optimize(model.to(device)), input_ids=ids))
    assert_same_gradients(*results)


def test_on_the_kernels(triton_device, tmp_path):
    model, dense = with_adapters(*quip_twins(tmp_path, "official", device=triton_device, num_hidden_layers=1))
    assert_dense_gradients(qtrain.optimize(model), dense, random_ids(1, 3))


def test_a_fused_matrix_is_decoded_once_for_all_its_parts(tmp_path, monkeypatch):
    model, decoded = qtrain.optimize(with_adapters(*quip_twins(tmp_path, "official", num_hidden_layers=1))[0]), []
    monkeypatch.setattr(codebook, "decode", lambda out, codes: decoded.append(codes.shape))
    model(input_ids=random_ids())
    assert decoded == [(256, 64), (64, 128), (384, 64), (64, 192)]


@pytest.mark.parametrize("layout", QUIP_LAYOUTS)
def test_the_8_bit_path_is_exact_if_nothing_is_rounded(layout, tmp_path, monkeypatch):
    monkeypatch.setitem(QUANT_DTYPES, "int8", torch.float32)
    monkeypatch.setitem(LARGEST_CODE, torch.float32, 1.0)
    matmuls, matmul = [], quip_matmul.matmul
    monkeypatch.setattr(quip_matmul, "matmul", lambda *operands: matmuls.append(1) or matmul(*operands))
    model, dense = with_adapters(*quip_twins(tmp_path, layout))
    assert_dense_gradients(qtrain.optimize(model, "int8"), dense)
    assert matmuls


@pytest.mark.parametrize(
    ("layout", "compute", "dtype"),
    [
        ("official", "int8", torch.float16),
        pytest.param("4 bits, per channel", "int8", torch.float32, marks=SLOW_TO_INTERPRET),
        ("2 bits", "int8", torch.bfloat16),
        ("2 bits", "fp8", torch.bfloat16),
    ],
)
def test_8_bits_cost_no_more_than_a_plain_emulation(layout, compute, dtype, any_device, tmp_path):
    skip_unless_it_runs(any_device, dtype, QUANT_DTYPES[compute])
    model, dense = with_adapters(*quip_twins(tmp_path, layout, device=any_device, dtype=dtype, num_hidden_layers=1))
    ids = random_ids(1, 6)
    expected = joined(loss_and_gradients(dense, input_ids=ids)[1])
    emulated = joined(loss_and_gradients(round_projections(dense, QUANT_DTYPES[compute]), input_ids=ids)[1])
    actual = joined(loss_and_gradients(qtrain.optimize(model, compute), 1024, input_ids=ids)[1])
    assert 0.1 < relative_error(actual, expected) / relative_error(emulated, expected) < 1.5


@pytest.mark.parametrize("layout", QUIP_LAYOUTS)
def test_merging_and_generating(layout, device, tmp_path):
    model, dense = with_adapters(*quip_twins(tmp_path, layout, device=device))
    merged, expected, ids = qtrain.merge(qtrain.optimize(model).eval()), dense.eval().merge_and_unload(), random_ids()
    assert type(merged) is type(tiny_model())
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), check_device=False)
    answer = model.generate(ids.to(device), max_new_tokens=4, do_sample=False)
    assert torch.equal(answer.cpu(), expected.generate(ids, max_new_tokens=4, do_sample=False))
