"""Every adapter's gradient, against plain PEFT over a dense float32 model with the same weights."""

import contextlib
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qtrain
from qtrain.layers.matmul import dequantized
from qtrain.ops import lora
from qtrain.training.planning import set_checkpointing
from qtrain_kernels.lora.spare_columns import SPARE_COLUMNS
from support.cases import SLOW_TO_INTERPRET, crossed, only, slow
from support.compare import relative_error
from support.fusing import only_fused
from support.models import (
    FUSED_FAMILIES,
    MIXED_GROUP,
    assert_same_gradients,
    joined,
    loss_and_gradients,
    random_ids,
    tiny_model,
    twins,
    with_adapters,
)
from support.shared import GPTQ_FIXTURES, fixture_folder


def assert_follows(model, dense, ids=None):
    ids = random_ids() if ids is None else ids
    assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize(("name", "checkpointing"), crossed(GPTQ_FIXTURES, [False, True]))
def test_fixtures_also_after_an_evaluation(name, optimized, checkpointing, device):
    base = qtrain.load(fixture_folder(name), dtype=torch.float32, device=device)
    dense = AutoModelForCausalLM.from_config(base.config, dtype=torch.float32)
    for path, parameter in dense.named_parameters():
        module = base.get_submodule(path.rpartition(".")[0])
        parameter.data.copy_(module.dequantize() if isinstance(module, qtrain.QuantLinear) else module.weight)
    expected = load_file(fixture_folder(name) / "expected.safetensors")
    torch.testing.assert_close(dense(expected["input_ids"]).logits, expected["logits"], atol=1e-4, rtol=0)

    model, dense = with_adapters(base, dense)
    model = qtrain.optimize(model) if optimized else model
    set_checkpointing(model, checkpointing)
    assert_follows(model, dense)
    with torch.inference_mode():
        model.eval()(random_ids().to(device))
    assert_follows(model.train(), dense)


@pytest.mark.parametrize("family", only(["qwen3"], FUSED_FAMILIES, SLOW_TO_INTERPRET))
def test_each_fused_family(family, any_device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, family, device=any_device))
    assert_follows(qtrain.optimize(model), dense)


@pytest.mark.parametrize(
    ("targets", "checkpointing"),
    crossed(["all-linear", ["q_proj", "v_proj", "up_proj"], ["k_proj"], ["down_proj"]], [True, False]),
)
@pytest.mark.parametrize("optimized", [False, True])
def test_a_group_whose_linears_differ(targets, optimized, checkpointing, device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, "qwen2", MIXED_GROUP, device), target_modules=targets)
    set_checkpointing(model, checkpointing)
    assert_follows(qtrain.optimize(model) if optimized else model, dense)


@pytest.mark.parametrize(
    "options",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"tie_word_embeddings": True},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
    ],
)
def test_architecture_options(options, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, **options))
    assert_follows(qtrain.optimize(model), dense)


def test_a_dense_base_and_a_quantized_head(device, tmp_path):
    layouts = {f"{name}_proj": None for name in ("q", "k", "v", "o", "gate", "up", "down")} | {"lm_head": {}}
    model, dense = with_adapters(*twins(tmp_path, layouts=layouts, device=device))
    assert_follows(qtrain.optimize(model), dense)


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_reentrant_checkpointing_over_frozen_embeddings(optimized, tmp_path):
    model, dense = with_adapters(*twins(tmp_path))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_follows(qtrain.optimize(model) if optimized else model, dense)


def test_checkpointing_really_drops_the_activations(tmp_path):
    model, sizes = qtrain.optimize(with_adapters(*twins(tmp_path))[0]), {}
    for enabled in (False, True):
        set_checkpointing(model, enabled)
        saved = sizes[enabled] = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t.numel()) or t, lambda t: t):
            model(input_ids=(ids := random_ids()), labels=ids)
    assert sum(sizes[True]) < sum(sizes[False]) / 5


@pytest.mark.slow_to_interpret
def test_large_gradients_are_read_once(any_device, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "LARGE_GRADIENT_BYTES", 0)
    options = {
        "target_modules": ["q_proj", "v_proj", "gate_proj", "up_proj"],
        "rank_pattern": {"v_proj": 7, "up_proj": 17},
    }
    model, dense = with_adapters(*twins(tmp_path, device=any_device, num_hidden_layers=1), **options)
    qtrain.optimize(model)
    monkeypatch.setattr(lora, "lora_backward", both_at_once := mock.Mock(wraps=lora.lora_backward))
    assert_follows(model, dense)
    assert both_at_once.call_count == 2  # q and v; up's rank is too high for that kernel, and takes gate with it


@pytest.mark.sampled
@pytest.mark.parametrize("rank", only([50, 130], [4, 50, 130], SLOW_TO_INTERPRET))
def test_lora_shares_the_base_matmul_if_it_fits_in_the_spare_columns(rank, triton_device, tmp_path, monkeypatch):
    found, widened = [], dequantized.widened
    monkeypatch.setattr(dequantized, "widened", lambda *arguments: found.append(widened(*arguments)) or found[-1])
    model, dense = with_adapters(*twins(tmp_path, device=triton_device, num_hidden_layers=1), r=rank)
    for each in (model, dense):
        each.enable_input_require_grads()
    assert_follows(qtrain.optimize(model), dense)
    assert any(wide is not None for wide in found) == (rank <= SPARE_COLUMNS)


def test_backward_twice_gives_the_same_gradients(any_device, tmp_path):
    model = qtrain.optimize(with_adapters(*twins(tmp_path, device=any_device, num_hidden_layers=1))[0])
    ids = random_ids(1, 4).to(any_device)
    loss, parameters = model(input_ids=ids, labels=ids).loss, [p for p in model.parameters() if p.requires_grad]
    first, second = (torch.autograd.grad(loss, parameters, retain_graph=True) for _ in range(2))
    assert all(relative_error(one, other) < 1e-6 for one, other in zip(first, second, strict=True))


@pytest.mark.parametrize("family", [slow("llama"), slow("mistral"), "qwen3"])
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.bfloat16, None), (torch.bfloat16, torch.bfloat16), (torch.float16, None), (torch.float32, torch.bfloat16)],
)
def test_16_bits_are_no_worse_than_the_plain_path(family, dtype, autocast, device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, family, device=device, dtype=dtype))
    # With two rows, chance alone moves the ratio between 0.6 and 1.4. A round length takes cuDNN's attention.
    ids = random_ids(16, 256 if device.type == "cuda" else 24)
    exact, errors = joined(loss_and_gradients(dense, input_ids=ids)[1]), []
    scale = 1024 if dtype == torch.float16 else 1  # as in any float16 training; otherwise underflow is what is compared
    for prepare in (lambda model: model, qtrain.optimize):
        with torch.autocast(device.type, autocast) if autocast else contextlib.nullcontext():
            errors.append(relative_error(joined(loss_and_gradients(prepare(model), scale, input_ids=ids)[1]), exact))
    plain, fused = errors
    assert fused < 1.25 * plain < 0.1


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_older_architectures(family, device, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    base = qtrain.load(tmp_path, "int4", torch.float32, device)
    model, dense = with_adapters(base, qtrain.merge(base).cpu())
    with only_fused(qtrain.optimize(model)):
        assert_follows(model, dense)
