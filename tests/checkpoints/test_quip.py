import json

import pytest
import torch
from safetensors.torch import load_file

import qtrain
from qtrain import QtrainError
from support.compare import relative_error
from support.gptq import edited_json, edited_tensors
from support.models import QUIP_LAYOUTS, quip_twins, random_ids
from support.shared import QUIP_FIXTURES, fixture_folder

UP = "model.layers.0.mlp.up_proj"
QKV = "model.layers.0.self_attn.qkv_proj"
ON_THE_KERNELS = ["quip-qfa-e8p12-options", "quip-official-rvq3b"]


def assert_same_logits(model, dense):
    ids = random_ids()
    assert relative_error(model(ids).logits, dense(ids).logits.detach()) < 1e-5


def assert_gives_its_tools_results(name, device, rows=16):
    """The tools round to float16 around the matmul with the codes, which sets the tolerances."""
    expected = load_file(fixture_folder(name) / "expected.safetensors")
    model = qtrain.load(fixture_folder(name), dtype=torch.float32, device=device)
    ids, logits = expected.pop("input_ids")[:, :rows].to(device), expected.pop("logits")[:, :rows]
    assert len(expected) == 2
    for key, weight in expected.items():
        assert relative_error(model.get_submodule(key.removeprefix("weight::")).dequantize()[:32], weight) < 1e-3
    assert relative_error(model(ids).logits, logits) < 3e-3
    assert relative_error(qtrain.optimize(model)(ids).logits, logits) < 3e-3


@pytest.mark.parametrize("name", QUIP_FIXTURES)
def test_fixture_gives_its_tools_weights_and_logits(name, device):
    assert_gives_its_tools_results(name, device)


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("name", ON_THE_KERNELS)
def test_fixture_on_the_kernels(name, triton_device):
    assert_gives_its_tools_results(name, triton_device, rows=2)


@pytest.mark.parametrize("name", ON_THE_KERNELS)
def test_a_fixtures_layer_on_the_kernels(name, triton_device):
    expected = load_file(fixture_folder(name) / "expected.safetensors")
    key = max(key for key in expected if key.startswith("weight::"))
    model = qtrain.load(fixture_folder(name), dtype=torch.float32, device=triton_device)
    layer, x = model.get_submodule(key.removeprefix("weight::")), torch.randn(2, expected[key].shape[1])
    first, second = layer(x.to(triton_device))[:, :32]  # their difference has no bias
    assert relative_error(first - second, expected[key] @ (x[0] - x[1])) < 1e-3


@pytest.mark.parametrize("layout", QUIP_LAYOUTS)
def test_each_layout_loads_as_its_dense_twin(layout, tmp_path):
    assert_same_logits(*quip_twins(tmp_path, layout))


def test_the_official_layouts_fused_matrices_are_held_once(tmp_path):
    model = quip_twins(tmp_path, "official")[0].half()
    held = sum(parameter.nbytes for name, parameter in model.named_parameters() if name.endswith(".codes"))
    stored = load_file(tmp_path / "model.safetensors")
    assert held == sum(tensor.nbytes for name, tensor in stored.items() if name.endswith(".Qidxs"))


def test_settings_in_the_side_file_alone(tmp_path):
    dense = quip_twins(tmp_path)[1]
    with edited_json(tmp_path / "config.json") as config:
        (tmp_path / "quantization_config.json").write_text(json.dumps(config.pop("quantization_config")))
    assert_same_logits(qtrain.load(tmp_path, device="cpu"), dense)


def test_signs_that_are_all_positive_are_not_taken_for_ones(tmp_path):
    weight = quip_twins(tmp_path)[1].get_submodule(UP).weight.detach()
    with edited_tensors(tmp_path) as tensors:
        weight, tensors[f"{UP}.SU"] = weight * tensors[f"{UP}.SU"].sign(), tensors[f"{UP}.SU"].abs()
    assert relative_error(qtrain.load(tmp_path, dtype="float32").get_submodule(UP).dequantize(), weight) < 1e-5


def test_quip_for_alls_faulty_rescaling_is_refused(tmp_path):
    quip_twins(tmp_path)
    with edited_json(tmp_path / "config.json") as config:
        config["quantization_config"]["rescale_WH"] = True
    with pytest.raises(QtrainError, match="rescale_WH is set"):
        qtrain.load(tmp_path)


@pytest.mark.parametrize(
    ("layout", "key", "value", "message"),
    [
        ("2 bits", "codebook", "D4", "'D4' is not supported"),
        ("2 bits", "codebook", "E8P12RVQ4B", r"q_proj\.Qidxs is torch\.int16"),
        ("2 bits", "use_rand", None, "no use_rand"),
        ("2 bits", "use_rand", "yes", "use_rand is 'yes'"),
        ("2 bits", "use_rand", False, r"no place for the tensor .*had_"),
        ("2 bits", "per_channel", True, r"Wscale has shape \[\]"),
        ("2 bits", "opt_resid_scale", "big", "opt_resid_scale is 'big'"),
        ("official", "codebook_version", 0, "codebook_version=0"),
        ("official", "model_version", None, "model_version=None"),
        ("official", "fused", False, "fused=False"),
        ("official", "lora_rank", 8, "lora_rank=8"),
        ("official", "outlier_channel_split", True, "outlier_channel_split=True"),
        ("official", "rescale_WH", True, r"no tensor .*scaleWH"),
    ],
)
def test_settings_that_cannot_be_read_are_named(layout, key, value, message, tmp_path):
    quip_twins(tmp_path, layout)
    with edited_json(tmp_path / "config.json") as config:
        settings = config.get("quip_params") or config["quantization_config"]
        settings[key] = value
        if value is None:
            del settings[key]
    with pytest.raises(QtrainError, match=message):
        qtrain.load(tmp_path)


@pytest.mark.parametrize(
    ("layout", "name", "change"),
    [
        ("2 bits", f"{UP}.had_right", None),
        ("2 bits", f"{UP}.Wscale", None),
        ("2 bits", f"{UP}.Qidxs", lambda tensor: tensor[1:]),
        ("2 bits", f"{UP}.Qidxs", torch.Tensor.half),
        ("2 bits", f"{UP}.SV", lambda tensor: tensor / 0),
        ("official", f"{QKV}.fuse_scales", None),
        ("official", f"{QKV}.SU", lambda tensor: tensor[1:]),
        ("official", f"{QKV}.codebook_id", lambda tensor: tensor + 10),
    ],
)
def test_a_damaged_tensor_is_named(layout, name, change, tmp_path):
    quip_twins(tmp_path, layout)
    with edited_tensors(tmp_path) as tensors:
        whole = tensors.pop(name)
        tensors.update({name: change(whole)} if change else {})
    with pytest.raises(QtrainError, match=name):
        qtrain.load(tmp_path)
