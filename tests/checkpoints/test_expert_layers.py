"""Quantized folders that hold each expert as linear layers."""

from functools import partial

import pytest
import torch

import qtrain
from qtrain import QtrainError
from qtrain.checkpoints.record import record_of
from qtrain.layers.experts.stacks import is_experts, packed_stacks
from support import packed
from support.expert_folders import GPTQ, gptq_layer, rename_tensors, write_expert_folder
from support.experts import tiny_mixture
from support.gptq import edited_json, edited_tensors
from support.loading import assert_loads_as
from support.packed import compressed_bytes_layer, compressed_layer, compressed_tensors
from support.quip import Quip

EXPERTS = "model.layers.0.mlp.experts"


def quip_layer(shape):
    weight = Quip.random(*shape)
    return weight.tensors(), weight.dense()


def dense_layer(shape):
    return {"weight": (weight := 0.1 * torch.randn(shape))}, weight


FORMATS = {
    "gptq": (GPTQ | {"bits": 3}, partial(gptq_layer, bits=3)),
    "gptq, act-order": (
        GPTQ | {"desc_act": True, "group_size": 16},
        partial(gptq_layer, group_size=16, act_order=True),
    ),
    "awq": (packed.AWQ, packed.awq_layer),
    "auto-round": (packed.AUTO_ROUND, packed.auto_round_layer),
    "w4a16": (
        compressed_tensors({"symmetric": False, "actorder": "group"}),
        partial(compressed_layer, symmetric=False, act_order=True),
    ),
    "w8a8": (compressed_tensors(packed.W8A8), partial(compressed_bytes_layer, dtype=torch.int8)),
    "channel fp8": (compressed_tensors(packed.CHANNEL_FP8), compressed_bytes_layer),
    "compressed block fp8": (compressed_tensors(packed.BLOCK_FP8), partial(compressed_bytes_layer, block=(16, 48))),
    "nvfp4": (compressed_tensors(packed.NVFP4), packed.fp4_layer),
    "mxfp4": (compressed_tensors(packed.MXFP4), partial(packed.fp4_layer, group_size=32)),
    "block fp8": (packed.FP8, packed.fp8_layer),
    "bitsandbytes": (packed.BITSANDBYTES, partial(packed.bitsandbytes_layer, table=torch.linspace(-1, 1, 16))),
    "quip": ({"quant_method": "QUiP", "codebook": "E8P12", "use_rand": True, "opt_resid_scale": None}, quip_layer),
}


def one_layer(family="qwen3_moe", **options):
    return tiny_mixture(family, num_hidden_layers=1, **options)


def assert_loads_packed(folder, dense):
    model = assert_loads_as(folder, dense)
    assert {len(packed_stacks(experts, "gate_up_proj")) for experts in filter(is_experts, model.modules())} == {2}
    return model


@pytest.fixture
def folder(tmp_path):
    write_expert_folder(one_layer(), tmp_path, GPTQ, gptq_layer)
    return tmp_path


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_loads_packed(tmp_path, name):
    write_expert_folder(dense := one_layer(num_experts=11), tmp_path, *FORMATS[name])  # "10" sorts before "2"
    assert_loads_packed(tmp_path, dense)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "granitemoe", "gemma4_text"])
def test_any_family_may_be_stored_so(tmp_path, family):
    write_expert_folder(dense := tiny_mixture(family), tmp_path, GPTQ, gptq_layer)
    assert_loads_packed(tmp_path, dense)


@pytest.mark.parametrize("block", ["block_sparse_moe", "mlp"])
@pytest.mark.parametrize("parts", [("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj")])
def test_mixtral_has_several_names(tmp_path, block, parts):
    write_expert_folder(dense := one_layer("mixtral"), tmp_path, GPTQ, gptq_layer, parts)
    rename_tensors(tmp_path, "mlp", block)
    assert_loads_packed(tmp_path, dense)


def test_interleaved_gate_and_up_cannot_be_stored_apart(tmp_path):
    write_expert_folder(one_layer("gpt_oss", intermediate_size=64), tmp_path, GPTQ, gptq_layer)
    with pytest.raises(QtrainError, match="interleaves gate and up, but the checkpoint holds them apart"):
        qtrain.load(tmp_path)


def test_an_expert_that_calibration_missed_may_lack_act_order(tmp_path):
    plain = {"0.gate_proj": gptq_layer, "3.up_proj": gptq_layer}
    write_expert_folder(dense := one_layer(), tmp_path, GPTQ, partial(gptq_layer, act_order=True), own_layers=plain)
    assert_loads_packed(tmp_path, dense)


def test_a_projection_that_the_tool_left_dense_stays_dense(tmp_path):
    own = {f"{index}.down_proj": dense_layer for index in range(5)}
    write_expert_folder(dense := one_layer(), tmp_path, packed.FP8, packed.fp8_layer, own_layers=own)
    experts = assert_loads_packed(tmp_path, dense).get_submodule(EXPERTS)
    assert torch.equal(experts.down_proj, dense.get_submodule(EXPERTS).down_proj)


@pytest.mark.parametrize(("family", "router"), [("qwen3_moe", "mlp.gate"), ("gemma4_text", "router.proj")])
def test_a_quantized_router_is_decoded(tmp_path, family, router):
    dense, path = one_layer(family, num_experts=8), f"model.layers.0.{router}"
    stored, dense.get_submodule(path).weight.data = gptq_layer((8, 64))
    write_expert_folder(dense, tmp_path, GPTQ, gptq_layer)
    with edited_tensors(tmp_path) as tensors:
        del tensors[f"{path}.weight"]
        tensors.update({f"{path}.{key}": tensor for key, tensor in (stored | {"bias": torch.zeros(8)}).items()})
    assert type(assert_loads_packed(tmp_path, dense).get_submodule(path)) is type(dense.get_submodule(path))


def test_a_spare_bias_must_be_zero(folder):
    with edited_tensors(folder) as tensors:
        tensors[f"{EXPERTS}.1.up_proj.bias"] = torch.zeros(32)
        tensors[f"{EXPERTS}.2.up_proj.bias"] = torch.ones(32)
    with pytest.raises(QtrainError, match=r"experts\.2\.up_proj\.bias is not zero"):
        qtrain.load(folder)


def test_the_identity_covers_every_expert(folder):
    before = record_of(qtrain.load(folder)).base
    with edited_tensors(folder) as tensors:
        tensors[f"{EXPERTS}.4.down_proj.qweight"][0, 0] ^= 1
    assert list(before.differences(record_of(qtrain.load(folder)).base, True)) == ["its weights are others"]


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        (".3.", r"counts 5 experts, but the checkpoint has nothing of .*experts\.3\.gate_proj"),
        (".gate_proj.", r"has nothing of .*experts\.0\.gate_proj"),
        (".2.down_proj.scales", r"has no tensor .*experts\.2\.down_proj\.scales"),
        (".experts.", r"has no tensor .*experts\.gate_up_proj"),
    ],
)
def test_what_is_missing_is_named(folder, lost, message):
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if lost in name]:
            del tensors[name]
    with pytest.raises(QtrainError, match=message):
        qtrain.load(folder)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (partial(gptq_layer, bits=8), r"experts\.\*\.up_proj: .* not stored alike \(int4, .* and int8, "),
        (dense_layer, r"experts\.0\.gate_proj is quantized and .*experts\.2\.up_proj is not"),
        (lambda shape: (gptq_layer((64, 64))[0], torch.zeros(shape)), r"experts\.2\.up_proj: qweight has shape"),
    ],
)
def test_an_expert_that_is_unlike_the_others_is_named(tmp_path, layer, message):
    write_expert_folder(one_layer(), tmp_path, GPTQ, gptq_layer, own_layers={"2.up_proj": layer})
    with pytest.raises(QtrainError, match=message):
        qtrain.load(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_experts": 4}, r"mlp\.gate\.weight has shape \[5, 64\]"),
        ({"num_experts": 6}, "counts 6 experts"),
        ({"num_experts": 10**6}, "1,000,000 experts, but must give from 1 to 4,096"),
        ({"num_experts_per_tok": 6}, "sends each token to 6 of the 5 experts"),
        ({"num_experts_per_tok": 0}, "sends each token to 0 of the 5 experts"),
        ({"moe_intermediate_size": 2**28}, r"gives .*gate_up_proj the shape .*, which no model has"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, fields, message):
    with edited_json(folder / "config.json") as config:
        config["num_experts"] = config.pop("num_local_experts", 5)
        config.update(fields)
    with pytest.raises(QtrainError, match=message):
        qtrain.load(folder)
