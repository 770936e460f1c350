"""The layout of a base that was rounded at load, read from its files alone, by compressed-tensors' conventions."""

import json
import re

import pytest
import torch

import qtrain
from qtrain.export.source_format import write_source_format
from support.cases import slow
from support.experts import tiny_mixture
from support.models import tiny_model
from support.quantizing import stored_tensors
from support.wrappers import tiny_family


def one_layer(family="llama", **options):
    build = tiny_mixture if family in ("mixtral", "qwen3_moe", "gpt_oss") else tiny_model
    return tiny_family(family) if family == "gemma3" else build(family, num_hidden_layers=1, vocab_size=320, **options)


@pytest.fixture
def write(tmp_path):
    def run(dense, quantize):
        """Returns the rounded model, the settings, the tensors and why vLLM will not load them."""
        dense.save_pretrained(source := tmp_path / "base")
        (folder := tmp_path / "merged").mkdir()
        model = qtrain.load(source, quantize, "float32", "cpu")
        reason = write_source_format(model, str(source), folder, None, torch.device("cpu"))
        return (
            model,
            json.loads((folder / "config.json").read_text())["quantization_config"],
            stored_tensors(folder),
            reason,
        )

    return run


def scheme_of(layer, config):
    """A name counts before a class, and a head is of no linear class."""

    def is_named(targets):
        return any(re.match(own[3:], layer) if own.startswith("re:") else own == layer for own in targets)

    groups = [] if is_named(config["ignore"]) else list(config["config_groups"].values())
    by_class = [group for group in groups if "Linear" in group["targets"] and "lm_head" not in layer]
    return next((group["weights"] for group in [*(own for own in groups if is_named(own["targets"])), *by_class]), None)


def fields(words, bits):
    """Along the last axis, from the lowest bits up."""
    return (words[..., None] >> torch.arange(0, 32, bits) & 2**bits - 1).flatten(-2)


def decoded(layer, tensors, scheme):
    codes = fields(tensors[f"{layer}.weight_packed"], scheme["num_bits"])
    zeros = fields(tensors[f"{layer}.weight_zero_point"].T, scheme["num_bits"]).T
    assert tensors[f"{layer}.weight_shape"].tolist() == list(codes.shape)
    assert scheme["group_size"] in (32, 64, 128) and not scheme["symmetric"]
    steps = codes.unflatten(1, (-1, scheme["group_size"])) - zeros[..., None]
    return (steps * tensors[f"{layer}.weight_scale"].float()[..., None]).flatten(1)


@pytest.mark.parametrize(
    ("family", "options", "quantize"),
    [
        ("llama", {"intermediate_size": 192}, "int8"),  # whose last group is short
        ("llama", {"tie_word_embeddings": True}, "down_proj=int8,o_proj=none,lm_head=int4,int4"),
        ("gemma3", {}, "int4"),
        ("mixtral", {}, "experts=none,int4"),
        ("mixtral", {}, "experts=int8,int4"),
        slow("qwen3_moe", {}, "int4"),
    ],
)
def test_the_settings_describe_each_stored_layer_and_its_values_are_the_same(
    family, options, quantize, write, tmp_path
):
    model, config, tensors, reason = write(one_layer(family, **options), quantize)
    assert config["quant_method"] == "compressed-tensors" and reason is None
    qtrain.merge(model).save_pretrained(tmp_path / "dense")
    expected = stored_tensors(tmp_path / "dense")
    for name, weight in expected.items():
        if weight.ndim == 2 and name.endswith(".weight") and "embed" not in name:
            scheme = scheme_of(layer := name.removesuffix(".weight"), config)
            assert torch.equal(decoded(layer, tensors, scheme) if scheme else tensors[name], weight), name


@pytest.mark.parametrize(
    ("family", "options", "quantize", "method", "reason"),
    [
        ("llama", {}, "v_proj=int8,int4", "gptq", "fuses .*q_proj with .*v_proj"),
        ("llama", {}, "up_proj=none,int4", "gptq", "fuses .*up_proj with .*gate_proj"),
        ("llama", {"intermediate_size": 80}, "int4", "gptq", "divides the 80 inputs of .*down_proj"),
        ("mixtral", {}, "down_proj=int8,int4", "gptq", "fuses .*w1 with .*w2"),
        ("gpt_oss", {}, "int4", "gptq", "interleaves"),
        ("llama", {}, "nf4", "bitsandbytes", "no reader of its own"),
        ("llama", {"intermediate_size": 192}, "mlp=fp8,none", "fp8", "192 outputs end within a block"),
    ],
)
def test_what_vllm_would_not_load_keeps_its_usual_format_and_is_named(family, options, quantize, method, reason, write):
    _, config, _, found = write(one_layer(family, **options), quantize)
    assert config["quant_method"] == method and re.search(reason, found)
