"""GGUF files with stacks of experts."""

import numpy as np
import pytest
import torch

import qtrain
from qtrain import QtrainError
from qtrain.layers.experts.stacks import is_experts, packed_stacks
from support.compare import relative_error
from support.gguf_files import MIXTURES, gguf, llama_cpp_logits, needs, write_gguf
from support.loading import assert_loads_as

FLOATS = {"kinds": {}, "kind": "F32"}
UP = "blk.1.ffn_up_exps.weight"


def first_formats(model):
    experts = next(filter(is_experts, model.modules()))
    return [stack.format.name for stack in packed_stacks(experts, "gate_up_proj")]


@pytest.mark.parametrize(
    ("family", "formats"),
    [("qwen3moe", ["MXFP4", "GGUF Q5_0"]), ("llama", ["MXFP4", "GGUF Q5_0"]), ("gemma4", ["GGUF Q5_0"])],
)
def test_each_stack_stays_packed_in_its_own_type(tmp_path, family, formats):
    dense = write_gguf(tmp_path / "m.gguf", family, kinds={"ffn_gate_exps": "MXFP4"}, **MIXTURES[family])
    model = assert_loads_as(tmp_path / "m.gguf", dense)
    assert type(model) is type(dense) and first_formats(model) == formats


def test_a_file_of_floats_loads_dense_or_rounded(tmp_path):
    dense = write_gguf(tmp_path / "m.gguf", "qwen3moe", **FLOATS | MIXTURES["qwen3moe"])
    dense.save_pretrained(tmp_path / "folder")
    assert not first_formats(assert_loads_as(tmp_path / "m.gguf", dense))
    rounded, expected = (qtrain.load(tmp_path / name, "int4", device="cpu") for name in ("m.gguf", "folder"))
    assert first_formats(rounded) == ["int4, groups of 32"]
    torch.testing.assert_close(rounded.state_dict(), expected.state_dict(), atol=0, rtol=0)


@needs("llama-debug")
@pytest.mark.parametrize("family", MIXTURES)
def test_logits_are_llama_cpps(tmp_path, family):
    write_gguf(tmp_path / "m.gguf", family, **FLOATS | MIXTURES[family])
    ids, expected = llama_cpp_logits(tmp_path / "m.gguf", tmp_path)
    assert relative_error(qtrain.load(tmp_path / "m.gguf", device="cpu")(ids).logits[0, -1], expected) < 5e-3


@pytest.mark.parametrize(
    ("array", "kind", "message"),
    [
        (None, None, f"no tensor {UP}"),
        (np.ones((3, 32, 64), np.float32), "F32", rf"{UP} has shape \[3, 32, 64\], but .* implies \[4, 32, 64\]"),
        (np.ones((4, 32, 64), np.float32), "F32", f"only one of blk.1.ffn_gate_exps.weight and {UP} is quantized"),
        (np.ones((4, 32, 64), np.int8), "I8", f"{UP} has the type I8"),
        (np.full((4, 32, 34), 255, np.uint8), "MXFP4", f"{UP}: .* NaN"),
    ],
)
def test_a_damaged_stack_is_named(tmp_path, array, kind, message):
    def edit(tensors):
        del tensors[UP]
        tensors.update({UP: (array, gguf.GGMLQuantizationType[kind])} if kind else {})

    write_gguf(tmp_path / "m.gguf", "qwen3moe", edit=edit, **MIXTURES["qwen3moe"])
    with pytest.raises(QtrainError, match=message):
        qtrain.load(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"qwen3moe.expert_used_count": 5}, "sends each token to 5 of the 4 experts"),
        ({"qwen3moe.expert_feed_forward_length": None}, "metadata has no qwen3moe.expert_feed_forward_length"),
        ({"general.architecture": "deepseek2"}, "architecture 'deepseek2' is not supported"),
        ({"general.architecture": "qwen2", "qwen2.expert_count": 4}, "reads experts only in llama, qwen3moe"),
    ],
)
def test_metadata_that_cannot_be_followed_is_refused_by_name(tmp_path, metadata, message):
    write_gguf(tmp_path / "m.gguf", "qwen3moe", metadata=metadata, **MIXTURES["qwen3moe"])
    with pytest.raises(QtrainError, match=message):
        qtrain.load(tmp_path / "m.gguf")
