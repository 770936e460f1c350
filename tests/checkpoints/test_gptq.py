import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import qtrain
from qtrain import QtrainError
from support.gptq import edited_json, edited_tensors, pack_bits, subtract_from_words, write_gptq_folder
from support.loading import assert_has_its_tools_weights, assert_loads_as, assert_loads_as_its_tool_does
from support.models import MIXED_GROUP, tiny_model
from support.shared import GPTQ_FIXTURES

Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("name", GPTQ_FIXTURES)
def test_fixture_gives_its_tools_weights_and_logits(name, any_device):
    assert_loads_as_its_tool_does(name, any_device)


@pytest.mark.parametrize("name", GPTQ_FIXTURES)
def test_the_kernels_decode_a_fixtures_weights_as_its_tool_does(name, triton_device):
    assert_has_its_tools_weights(name, triton_device)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma"])
def test_overrides_and_dense_modules_among_quantized_ones(family, tmp_path):
    dense = tiny_model(family)
    dynamic = {r"-:.*v_proj": {}, r"+:.*k_proj": {"bits": 3, "group_size": 16}, r".*up_proj": {"bits": 8}}
    write_gptq_folder(dense, tmp_path, MIXED_GROUP, dynamic=dynamic)
    with edited_tensors(tmp_path) as tensors:
        del tensors["model.layers.0.self_attn.k_proj.g_idx"]  # only the override gives this one's group size
    assert_loads_as(tmp_path, dense)


def test_a_quantized_head(tmp_path):
    dense = tiny_model()
    write_gptq_folder(dense, tmp_path, {"lm_head": {}}, lm_head=True)
    assert_loads_as(tmp_path, dense)


def test_shards_that_split_a_module(tmp_path):
    write_gptq_folder(dense := tiny_model(), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    shard_of = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(sorted(tensors))}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert_loads_as(tmp_path, dense)

    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(QtrainError, match=r"part-1\.safetensors, which is missing"):
        qtrain.load(tmp_path)


@pytest.mark.parametrize(
    ("file", "stem"),
    [
        ("gptq_model-4bit-32g.safetensors", None),
        ("gptq_model-4bit-32g.bin", None),
        ("a.safetensors", "a"),
        ("b.pt", None),
    ],
)
def test_an_early_autogptq_folder(file, stem, tmp_path):
    weights = write_gptq_folder(dense := tiny_model(), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors |= {f"{name}.bias": torch.zeros(weight.scales.shape[1]).half() for name, weight in weights.items()}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    (save_file if file.endswith(".safetensors") else torch.save)(tensors, tmp_path / file)
    (tmp_path / "model.safetensors").unlink()
    with edited_json(tmp_path / "config.json") as config:
        del config["quantization_config"]
        config |= {"torch_dtype": config.pop("dtype"), "rope_theta": config.pop("rope_parameters")["rope_theta"]}
    settings = {"bits": 4, "group_size": 32, "desc_act": False, "model_file_base_name": stem}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    assert_loads_as(tmp_path, dense)


@pytest.mark.parametrize(
    ("version", "bits", "layouts", "offsets"),
    [("6.0.3", 3, {}, [0x24924924, 0x92492492, 0x49249249]), ("7.3.1", 4, {"up_proj": {"bits": 8}}, [0x11111111])],
)
def test_zero_points_from_old_gptqmodel_releases(version, bits, layouts, offsets, tmp_path):
    meta = {"quantizer": [f"gptqmodel:{version}"]}
    weights = write_gptq_folder(dense := tiny_model(), tmp_path, layouts, bits=bits, meta=meta)
    with edited_tensors(tmp_path) as tensors:
        for name, weight in weights.items():
            tensors[f"{name}.qzeros"] = subtract_from_words(weight.tensors("gptq_v2")["qzeros"], offsets)
    assert_loads_as(tmp_path, dense)


@pytest.mark.parametrize(("declared", "stored_zero"), [("gptq", 8), ("gptq_v2", 7)])
def test_a_symmetric_file_under_the_wrong_version_is_refused(declared, stored_zero, tmp_path):
    write_gptq_folder(tiny_model(), tmp_path, sym=True, checkpoint_format=declared)
    with edited_tensors(tmp_path) as tensors:
        tensors[f"{Q_PROJ}.qzeros"] = pack_bits(torch.full((128, 2), stored_zero), 4).T
    with pytest.raises(QtrainError, match=r"q_proj: .*must be 8.*checkpoint_format"):
        qtrain.load(tmp_path)


def as_autogptq_packs(zeros, bits):
    """It merges each zero point, less one, into its word as a 32-bit number."""
    words = pack_bits((zeros.T - 1) % 2**bits, bits).T.clone()
    for group, output in (zeros == 0).nonzero().tolist():
        words[group, output * bits // 32] |= -1 << output * bits % 32
    return words


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("meta", [None, {"quantizer": ["optimum:1.24.0", "auto_gptq:0.7.1"]}])
def test_zero_points_that_autogptq_destroyed_are_refused(bits, meta, tmp_path):
    others = dict.fromkeys(["k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"])
    weight = write_gptq_folder(tiny_model(num_hidden_layers=1), tmp_path, others, bits=bits, meta=meta)[Q_PROJ]
    weight.zeros.clamp_(min=1)

    def load_with_a_zero_at(output):
        weight.zeros[1, output] = 0
        with edited_tensors(tmp_path) as tensors:
            tensors[f"{Q_PROJ}.qzeros"] = as_autogptq_packs(weight.zeros, bits)
        return qtrain.load(tmp_path, device="cpu").get_submodule(Q_PROJ).dequantize()

    torch.testing.assert_close(load_with_a_zero_at(31), weight.dense())  # the last of its word harms no other
    with pytest.raises(QtrainError, match=r"q_proj: AutoGPTQ overwrote the zero points"):
        load_with_a_zero_at(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"checkpoint_format": "marlin"}, "marlin"),
        ({"is_marlin_format": True}, "marlin"),
        ({"format": "gptq_v2", "checkpoint_format": "gptq"}, "disagree"),
        ({"pack_dtype": "int16"}, "pack_dtype"),
        ({"bits": 6}, "bits is 6"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"dynamic": {"(": {}}}, "regular expression"),
        ({"dynamic": {".*": 8}}, "dynamic must map"),
        ({"dynamic": {".*": {"bits": 6}}}, "dynamic gives it 6 bits"),
        ({"meta": "gptqmodel"}, "meta is"),
    ],
)
def test_unsupported_settings_are_refused_by_name(settings, message, tmp_path):
    write_gptq_folder(tiny_model(), tmp_path)
    with edited_json(tmp_path / "config.json") as config:
        config["quantization_config"] |= settings
    with pytest.raises(QtrainError, match=message):
        qtrain.load(tmp_path)


@pytest.mark.parametrize("name", ["qweight", "qzeros", "scales", "g_idx"])
@pytest.mark.parametrize("fault", ["missing", "misshapen"])
def test_a_faulty_tensor_is_named(name, fault, tmp_path):
    write_gptq_folder(tiny_model(), tmp_path, desc_act=True)
    with edited_tensors(tmp_path) as tensors:
        tensor = tensors.pop(f"{Q_PROJ}.{name}")
        if fault == "misshapen":
            tensors[f"{Q_PROJ}.{name}"] = tensor[..., :-1]
    with pytest.raises(QtrainError, match=rf"{Q_PROJ}(\.|: ){name}"):
        qtrain.load(tmp_path)


def test_a_bias_that_the_architecture_lacks_is_refused(tmp_path):
    write_gptq_folder(tiny_model(), tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors[f"{Q_PROJ}.bias"] = torch.ones(128)
    with pytest.raises(QtrainError, match=r"q_proj\.bias is not zero"):
        qtrain.load(tmp_path)


def test_packed_tensors_without_settings_are_refused(tmp_path):
    write_gptq_folder(tiny_model(), tmp_path)
    with edited_json(tmp_path / "config.json") as config:
        del config["quantization_config"]
    with pytest.raises(QtrainError, match="no quantization_config"):
        qtrain.load(tmp_path)
