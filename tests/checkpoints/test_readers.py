"""AWQ, AutoRound, compressed-tensors, bitsandbytes and block-FP8."""

import json
import re
from functools import partial

import pytest
import torch

import qtrain
from qtrain import QtrainError, QuantLinear
from qtrain.checkpoints.auto_round import AutoRoundSettings
from qtrain.checkpoints.awq import AwqSettings
from qtrain.checkpoints.bitsandbytes import BitsandbytesSettings
from qtrain.checkpoints.block_fp8 import BlockFp8Settings
from qtrain.checkpoints.compressed_tensors import CompressedTensorsSettings
from qtrain.checkpoints.dense import refuse_packed
from qtrain.checkpoints.tensors import Tensors
from support.gptq import edited_json, edited_tensors
from support.loading import assert_loads_as, assert_loads_as_its_tool_does
from support.models import tiny_model
from support.packed import (
    AUTO_ROUND,
    AWQ,
    BITSANDBYTES,
    BLOCK_FP8,
    CHANNEL_FP8,
    FP8,
    MXFP4,
    NVFP4,
    W8A8,
    auto_round_layer,
    awq_layer,
    bitsandbytes_layer,
    compressed_bytes_layer,
    compressed_layer,
    compressed_tensors,
    fp4_layer,
    fp8_layer,
    json_tensor,
    write_folder,
)
from support.shared import NEWER_FIXTURES

SETTINGS = {
    "awq": AwqSettings,
    "auto-round": AutoRoundSettings,
    "compressed-tensors": CompressedTensorsSettings,
    "bitsandbytes": BitsandbytesSettings,
    "fp8": BlockFp8Settings,
}
int8_layer, mxfp4_layer = partial(compressed_bytes_layer, dtype=torch.int8), partial(fp4_layer, group_size=32)
# Settings and a layer that has every tensor of its format.
FORMATS = {
    "awq": (AWQ, awq_layer),
    "compressed": (
        compressed_tensors({"symmetric": False, "actorder": "group"}),
        partial(compressed_layer, symmetric=False, act_order=True),
    ),
    "bitsandbytes": (BITSANDBYTES, bitsandbytes_layer),
    "fp8": (FP8 | {"weight_block_size": [16, 32]}, partial(fp8_layer, block=(16, 32))),
    "compressed fp8": (compressed_tensors(BLOCK_FP8), partial(compressed_bytes_layer, block=(16, 48))),
    "w8a8": (compressed_tensors(W8A8 | {"symmetric": False}), partial(int8_layer, symmetric=False)),
    "nvfp4": (compressed_tensors(NVFP4), fp4_layer),
    "mxfp4": (compressed_tensors(MXFP4), mxfp4_layer),
    "auto-round": (AUTO_ROUND, auto_round_layer),
}
SHAPE, STATE = (24, 96), "weight.quant_state.bitsandbytes__nf4"


def as_checkpoint(stored):
    return Tensors.of({f"layer.{key}": tensor for key, tensor in stored.items()})


def read_layer(settings, stored, shape=SHAPE):
    tensors = as_checkpoint(stored)
    ((_, weight),) = SETTINGS[settings["quant_method"]].parse(settings).read_weights(tensors, {"layer": shape})
    assert not tensors.remaining()
    return QuantLinear(weight, None, torch.float32)


@pytest.mark.parametrize(
    "name", ["awq-4bit-g128-gemm", "ct-w4a16-g128", "bnb-nf4-doublequant", "fp8-block128", *NEWER_FIXTURES]
)
def test_fixture_gives_its_tools_weights_and_logits(name, device):
    assert_loads_as_its_tool_does(name, device)


PER_TENSOR = {"strategy": "tensor", "format": "naive-quantized"}
VARIANTS = {
    "fp8 per tensor": (
        compressed_tensors(CHANNEL_FP8 | PER_TENSOR),
        partial(compressed_bytes_layer, block=(None, None)),
        SHAPE,
    ),
    "int8 per tensor, asymmetric": (
        compressed_tensors(W8A8 | PER_TENSOR | {"symmetric": False}),
        partial(int8_layer, block=(None, None), symmetric=False),
        (21, 75),
    ),
    "auto-round, the early name of a packing": (AUTO_ROUND | {"packing_format": "auto_round:awq"}, awq_layer, SHAPE),
    "awq, a short last group": (AWQ, awq_layer, (24, 75)),
    "awq, one group": (AWQ | {"group_size": -1, "version": "GEMM"}, partial(awq_layer, group_size=96), SHAPE),
    "compressed, padded words": (compressed_tensors(), partial(compressed_layer, symmetric=False), (21, 75)),
    "compressed, act-order": (*FORMATS["compressed"], SHAPE),
    "compressed, 8 bits by channel": (
        compressed_tensors({}, {"num_bits": 8, "strategy": "channel", "group_size": None}),
        partial(compressed_layer, bits=8, group_size=96),
        SHAPE,
    ),
    "nf4, blocks that cross rows": (BITSANDBYTES, partial(bitsandbytes_layer, nested_block=4), (9, 400)),
    "nf4, an odd count": (BITSANDBYTES, bitsandbytes_layer, (7, 75)),
    "nf4, in bfloat16": (BITSANDBYTES, partial(bitsandbytes_layer, storage=torch.bfloat16), SHAPE),
    "nf4, in float32": (BITSANDBYTES, partial(bitsandbytes_layer, storage=torch.float32), SHAPE),
    "fp4, plain": (BITSANDBYTES, partial(bitsandbytes_layer, kind="fp4", block=128, nested_block=None), (5, 256)),
    "fp8, ragged blocks": (FP8, fp8_layer, (576, 192)),
    "fp8, other blocks": (FP8 | {"weight_block_size": [1, 40]}, partial(fp8_layer, block=(1, 40)), SHAPE),
    **{
        f"fp8, {dtype} scales": (FP8 | {"scale_fmt": kind}, partial(fp8_layer, scale_dtype=dtype), (130, 140))
        for dtype, kind in [(torch.bfloat16, "float"), (torch.uint8, "ue8m0"), (torch.float8_e8m0fnu, "ue8m0")]
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(variant, device):
    settings, make, shape = VARIANTS[variant]
    stored, dense = make(shape)
    actual = read_layer(settings, stored, shape).to(device).dequantize()
    torch.testing.assert_close(actual.cpu(), dense, atol=1e-7, rtol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_each_module_is_decided_by_its_tensors_and_keeps_its_bias(name, tmp_path):
    settings, make = FORMATS[name]
    dense = tiny_model("qwen2", num_hidden_layers=1, vocab_size=304)
    write_folder(dense, tmp_path, settings, make, v_proj=None, lm_head=make)
    model = assert_loads_as(tmp_path, dense)
    attention = model.model.layers[0].self_attn
    assert isinstance(model.lm_head, QuantLinear) and not isinstance(attention.v_proj, QuantLinear)
    assert isinstance(attention.q_proj, QuantLinear) and attention.q_proj.bias.any()


def test_mixed_precision_with_scales_for_activations_and_the_kv_cache(tmp_path):
    settings = compressed_tensors({}, CHANNEL_FP8, BLOCK_FP8, W8A8, NVFP4, MXFP4) | {"kv_cache_scheme": {"num_bits": 8}}
    settings["config_groups"]["attention"] = {"targets": ["LlamaAttention"], "input_activations": {"num_bits": 8}}
    layers = {"q_proj": compressed_bytes_layer, "k_proj": FORMATS["compressed fp8"][1], "v_proj": int8_layer}
    layers |= {"up_proj": fp4_layer, "gate_proj": mxfp4_layer, "o_proj": None}
    write_folder(dense := tiny_model(num_hidden_layers=1), tmp_path, settings, compressed_layer, **layers)
    with edited_tensors(tmp_path) as tensors:
        for name in ("k_scale", "v_scale", "q_scale", "v_proj.input_zero_point", "k_proj.output_scale"):
            tensors[f"model.layers.0.self_attn.{name}"] = torch.tensor([3.0])
    names = [
        layer.format.name for layer in assert_loads_as(tmp_path, dense).modules() if isinstance(layer, QuantLinear)
    ]
    assert names == [
        "FP8, per channel",
        "FP8, blocks of 16x48",
        "int8, per channel",
        "MXFP4",
        "NVFP4",
        "int4, groups of 32",
    ]

    with edited_json(tmp_path / "config.json") as config:
        del (
            config["quantization_config"]["kv_cache_scheme"],
            config["quantization_config"]["config_groups"]["attention"],
        )
    with pytest.raises(QtrainError, match=r"no place for the tensor .*k_scale"):
        qtrain.load(tmp_path, device="cpu")


def test_auto_rounds_extra_config(tmp_path):
    """A group of 128 leaves a short last one, which the shapes alone would not tell."""
    extra = {
        "model.layers.0.mlp.down_proj": {"bits": 3, "group_size": 128},
        ".*v_proj.*": {"bits": 16, "data_type": "fp"},
    }
    layers = {"down_proj": partial(auto_round_layer, bits=3, group_size=128), "v_proj": None}
    dense = tiny_model(num_hidden_layers=1, intermediate_size=160)
    write_folder(dense, tmp_path, AUTO_ROUND | {"extra_config": extra}, auto_round_layer, **layers)
    assert_loads_as(tmp_path, dense)


def test_a_symmetric_auto_round_file_shows_a_wrong_packing():
    stored = auto_round_layer(SHAPE)[0] | {"qzeros": torch.full((3, 3), 0x77777777, dtype=torch.int32)}
    assert (read_layer(AUTO_ROUND | {"sym": True, "packing_format": None}, stored).zeros == 8).all()
    with pytest.raises(QtrainError, match="every zero point must be 8"):
        read_layer(AUTO_ROUND | {"sym": True}, stored)


def test_a_scale_is_not_taken_for_a_bias(device):
    stored = {"weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "weight_scale_inv": torch.tensor([[0.5]])}
    assert read_layer(FP8, stored, (2, 2)).to(device)(torch.ones(1, 2, device=device)).tolist() == [[1.0, 1.0]]


@pytest.mark.parametrize("name", FORMATS)
def test_a_transposed_layer_is_refused(name):
    settings, make = FORMATS[name]
    with pytest.raises(QtrainError, match=r"layer\.(q?weight.*config\.json implies|scales.*in config\.json)"):
        read_layer(settings, make(SHAPE[::-1])[0])


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}),
        ("awq", "quantize_config.json", AWQ),
        ("bitsandbytes", "quantization_config.json", {"load_in_4bit": True}),
    ],
)
def test_settings_in_a_side_file(name, file, settings, tmp_path):
    write_folder(dense := tiny_model(num_hidden_layers=1), tmp_path, *FORMATS[name])
    with edited_json(tmp_path / "config.json") as config:
        del config["quantization_config"]
    (tmp_path / file).write_text(json.dumps(settings))
    assert_loads_as(tmp_path, dense)


@pytest.mark.parametrize("name", FORMATS)
def test_packed_tensors_without_settings_are_refused(name):
    with pytest.raises(QtrainError, match=r"layer\.q?weight.* no quantization_config"):
        refuse_packed(as_checkpoint(FORMATS[name][1](SHAPE)[0]))


def _group(**changes):
    settings = compressed_tensors()
    settings["config_groups"]["group_0"] |= changes
    return settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (AWQ | {"version": "GEMV_FAST"}, "'gemv_fast'"),
        (AWQ | {"format": "marlin"}, "'marlin'"),
        (AWQ | {"backend": "llm-awq"}, "'llm-awq'"),
        (AWQ | {"bits": 8}, "bits is 8"),
        (AWQ | {"group_size": "32"}, "group_size is '32'"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "'auto_round:llm_compressor'"),
        (AUTO_ROUND | {"packing_format": None}, "packing_format None"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        (AUTO_ROUND | {"bits": 5}, "bits is 5"),
        (AUTO_ROUND | {"bits": 16}, "no layer is quantized"),
        (AUTO_ROUND | {"group_size": 0}, "group_size is 0"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (AUTO_ROUND | {"extra_config": {"lm_head": 8}}, "extra_config must map"),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "extra_config": {"x": {"bits": 8}}}, r"\.x: bits is 8"),
        *((compressed_tensors({"format": name}), f"'{name}'") for name in ("mxfp8-quantized", "marlin-24", "dense")),
        (compressed_tensors() | {"format": "float-quantized"}, "type is 'int'; in float-quantized"),
        (compressed_tensors(W8A8 | {"num_bits": 4}), "num_bits is 4"),
        (compressed_tensors(CHANNEL_FP8 | {"symmetric": False}), "symmetric is False"),
        (compressed_tensors(BLOCK_FP8 | {"block_structure": [128, 0]}), r"block_structure is \[128, 0\]"),
        (compressed_tensors(NVFP4 | {"group_size": 32}), "group_size is 32"),
        (compressed_tensors() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed_tensors() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (compressed_tensors() | {"config_groups": []}, "no config_groups"),
        (_group(format="lut-b"), "group_0: .*'lut-b'"),
        (_group(weights=None), "no weights"),
        (compressed_tensors({"num_bits": 3}), "num_bits is 3"),
        (compressed_tensors({"type": "float"}), "type is 'float'"),
        (compressed_tensors({"strategy": "tensor"}), "strategy is 'tensor'"),
        (compressed_tensors({"group_size": None}), "group_size is None"),
        (BITSANDBYTES | {"load_in_8bit": True}, "load_in_8bit"),
        (BITSANDBYTES | {"bnb_4bit_quant_type": "af4"}, "'af4'"),
        (FP8 | {"weight_block_size": None}, "per tensor"),
        (FP8 | {"weight_block_size": [128]}, r"weight_block_size is \[128\]"),
        (FP8 | {"fmt": "e5m2"}, "'e5m2'"),
        (FP8 | {"scale_fmt": "e4m3"}, "scale_fmt is 'e4m3'"),
        (FP8 | {"activation_scheme": "static"}, "'static'"),
    ],
)
def test_unsupported_settings_are_refused_by_name(settings, message):
    with pytest.raises(QtrainError, match=message):
        SETTINGS[settings["quant_method"]].parse(settings)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("fault", ["missing", "short", "other dtype", "not finite"])
def test_a_faulty_tensor_is_named(name, fault):
    settings, make = FORMATS[name]
    stored, _ = make((96, 256))
    keys = [key for key in stored if fault != "not finite" or stored[key].is_floating_point() or "scale" in key]
    assert keys
    for key in keys:
        damaged = {other: tensor for other, tensor in stored.items() if other != key}
        if fault == "short":
            damaged[key] = stored[key][:-1]
        elif fault == "other dtype":
            damaged[key] = stored[key].to(torch.int16) * (key != "weight_shape")
        elif fault == "not finite":
            damaged[key] = torch.full_like(stored[key], torch.nan if stored[key].is_floating_point() else 255)
        with pytest.raises(QtrainError, match=rf"layer(\.|: ){re.escape(key)}($|[ :])"):
            read_layer(settings, damaged, (96, 256))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocksize": 0}, "blocksize is 0"),
        ({"blocksize": 128}, r"weight\.absmax has shape \[36\]"),
        ({"quant_type": "fp4"}, "quant_type is 'fp4'"),
        ({"nested_blocksize": None}, "nested_blocksize is None"),
        ({"nested_offset": float("nan")}, "nested_offset is nan"),
    ],
)
def test_a_faulty_quant_state_is_named(changes, message):
    stored, _ = bitsandbytes_layer(SHAPE)
    stored[STATE] = json_tensor(json.loads(bytes(stored[STATE].tolist())) | changes)
    with pytest.raises(QtrainError, match=message):
        read_layer(BITSANDBYTES, stored)


@pytest.mark.parametrize(
    ("settings", "make", "extra", "message"),
    [
        (AWQ | {"zero_point": False}, awq_layer, {}, r"zero_point: false.*layer\.qzeros"),
        (*FORMATS["nvfp4"], {"weight_global_scale": torch.zeros(1)}, "weight_global_scale is 0"),
        (*FORMATS["mxfp4"], {"weight_scale": torch.full((24, 3), 254, dtype=torch.uint8)}, "beyond float32"),
        (*FORMATS["compressed fp8"], {"weight_zero_point": torch.ones(2, 2)}, "weight_zero_point is not zero"),
        (AUTO_ROUND | {"extra_config": {"x": {"group_size": 40}}}, auto_round_layer, {}, "several of the group sizes"),
        (AWQ, awq_layer, {"weight": torch.zeros(SHAPE)}, r"but so is layer\.weight"),
        (*FORMATS["compressed"], {"weight_g_idx": torch.full((96,), -1).int()}, "weight_g_idx must lie"),
        (compressed_tensors({}, {"group_size": 40}), compressed_layer, {}, "several config_groups"),
        (compressed_tensors(), compressed_layer, {"table.weight_packed": torch.zeros(1)}, "no linear layer"),
    ],
)
def test_tensors_that_contradict_the_settings_are_refused(settings, make, extra, message):
    with pytest.raises(QtrainError, match=message):
        read_layer(settings, make(SHAPE)[0] | extra)
