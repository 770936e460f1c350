"""Mixtures of experts that other tools wrote, against those tools' results."""

import copy
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qtrain
from qtrain import QtrainError, QuantLinear
from qtrain.layers.experts.packed import dequantized
from qtrain.layers.experts.stacks import is_experts, packed_stacks, projection_names
from support.compare import relative_error
from support.experts import EXPERTS
from support.gptq import edited_json, edited_tensors
from support.models import assert_same_gradients, loss_and_gradients, with_adapters
from support.shared import MIXTURE_FIXTURES, fixture_folder


def loaded(name, device, dtype=torch.float32):
    folder = fixture_folder(name)
    return qtrain.load(folder, dtype=dtype, device=device), load_file(folder / "expected.safetensors")


def weight_of(model, layer):
    if not (match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(up|down)_proj", layer)):
        module = model.get_submodule(layer)
        return module.dequantize() if isinstance(module, QuantLinear) else module.weight
    experts, index = model.get_submodule(match[1]), int(match[2])
    stacks = packed_stacks(experts, "gate_up_proj" if match[3] == "up" else "down_proj")
    weight = torch.cat([stack.dequantize()[index] for stack in stacks])
    return weight if match[3] == "down" else weight.chunk(2)[1] if experts.is_concatenated else weight[1::2]


def dense_twin(model):
    dense = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), experts_implementation="eager")
    for name, tensor in dense.state_dict().items():
        path, _, own = name.rpartition(".")
        if is_experts(module := model.get_submodule(path)) and own in projection_names(module):
            tensor.copy_(dequantized(module, own, torch.float32))
        else:
            tensor.copy_(module.dequantize() if own == "weight" and hasattr(module, "format") else getattr(module, own))
    return dense.requires_grad_(False).eval()


@pytest.mark.parametrize("name", MIXTURE_FIXTURES)
def test_it_gives_its_tools_weights_logits_and_routers_loss(name, device):
    model, expected = loaded(name, device)
    ids, logits, aux_loss = expected.pop("input_ids").to(device), expected.pop("logits"), expected.pop("aux_loss", None)
    assert len(expected) == 3
    for key, rows in expected.items():
        torch.testing.assert_close(weight_of(model, key.removeprefix("weight::"))[:32].cpu(), rows, atol=1e-6, rtol=0)
    torch.testing.assert_close(model(ids).logits.cpu(), logits, atol=1e-4, rtol=0)
    if aux_loss is not None:
        torch.testing.assert_close(model(ids, output_router_logits=True).aux_loss.cpu(), aux_loss[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", MIXTURE_FIXTURES)
def test_adapters_get_stock_pefts_gradients_before_and_after_optimize(name, device):
    model, expected = loaded(name, device)
    ids, dense = expected["input_ids"], dense_twin(model)
    torch.testing.assert_close(dense(ids).logits, expected["logits"], atol=1e-4, rtol=0)
    model, dense = with_adapters(model, dense, target_modules=r".*self_attn\.\w+_proj\w*", target_parameters=EXPERTS)
    wanted = loss_and_gradients(dense, input_ids=ids)
    assert {"experts", "self_attn"} <= {part for key in wanted[1] for part in key.split(".")}
    assert_same_gradients(loss_and_gradients(model, input_ids=ids), wanted, 1e-4)
    assert_same_gradients(loss_and_gradients(qtrain.optimize(model), input_ids=ids), wanted, 1e-4)


def test_what_transformers_keeps_in_float32_stays_so(device):
    model, expected = loaded(name := "family-deepseek-v3-fp8-block", device, torch.bfloat16)
    stock = AutoModelForCausalLM.from_config(copy.deepcopy(model.config))
    kept = [key for key in stock.state_dict() if key.endswith(tuple(stock._keep_in_fp32_modules_strict))]
    assert [key for key, tensor in model.state_dict().items() if tensor.dtype == torch.float32] == kept
    key = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert torch.equal(model.get_buffer(key).cpu(), load_file(fixture_folder(name) / "model.safetensors")[key])
    assert relative_error(qtrain.optimize(model)(expected["input_ids"].to(device)).logits, expected["logits"]) < 0.03


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("down_proj_scales", None, "no tensor .*down_proj_scales"),
        ("down_proj_blocks", None, "no tensor .*down_proj_blocks"),
        ("down_proj_blocks", lambda blocks: blocks[:3], r"has shape \[3, 128, 3, 16\], but .* \[4, 128, 3, 16\]"),
        ("gate_up_proj_scales", torch.Tensor.half, "is torch.float16, not torch.uint8"),
        ("gate_up_proj_scales", lambda scales: scales.fill_(255), "gate_up_proj: .* NaN"),
    ],
)
def test_damaged_mxfp4_stacks_are_refused(tmp_path, key, change, message):
    shutil.copytree(fixture_folder("moe-gptoss-mxfp4"), folder := tmp_path / "copy", copy_function=shutil.copyfile)
    with edited_tensors(folder) as tensors:
        stored = tensors.pop(name := f"model.layers.1.mlp.experts.{key}")
        tensors.update({name: change(stored)} if change else {})
    with pytest.raises(QtrainError, match=message):
        qtrain.load(folder)


def test_mxfp4_stacks_need_their_settings(tmp_path):
    shutil.copytree(fixture_folder("moe-gptoss-mxfp4"), folder := tmp_path / "copy", copy_function=shutil.copyfile)
    with edited_json(folder / "config.json") as config:
        del config["quantization_config"]
    with pytest.raises(QtrainError, match=r"down_proj_blocks is in the checkpoint, but config\.json has no quantiz"):
        qtrain.load(folder)
