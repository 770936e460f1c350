"""Weights that are no numbers, and the zeros of an unfinished download."""

import random

import pytest
import torch
from safetensors.torch import save_file

import qtrain
from qtrain import QtrainError
from qtrain.checkpoints.dense import read_dense
from qtrain.checkpoints.tensors import Tensors
from qtrain.quantize.source import Source
from support.gguf_files import write_gguf
from support.gptq import edited_tensors, write_gptq_folder
from support.loading import assert_loads_as
from support.models import tiny_model
from support.packed import AWQ, FP8, awq_layer, compressed_layer, compressed_tensors, fp8_layer, write_folder
from support.quip import write_quip_folder
from support.runs import qtrain_command

UNFINISHED = "zeros in place of weights from byte .* fetch it again"


def assert_refused_by_every_reader(source, message, is_dense_folder=True):
    with pytest.raises(QtrainError, match=message):
        qtrain.load(source)
    with pytest.raises(SystemExit, match=message):
        qtrain_command("inspect", model=source)
    if is_dense_folder:
        with pytest.raises(QtrainError, match=message):
            qtrain.load(source, "int4")
        with pytest.raises(QtrainError, match=message):
            Source(str(source), torch.float32)  # before any block is quantized


def zero_bytes(path, start, end=1.0):
    data = bytearray(path.read_bytes())
    start, end = int(start * len(data)), int(end * len(data))
    data[start:end] = bytes(end - start)
    path.write_bytes(data)


def opened(path, tensors):
    save_file(tensors, path)
    return Tensors.open([path]).remaining()


@pytest.mark.parametrize(
    ("name", "value", "dtype"),
    [
        ("model.embed_tokens.weight", torch.nan, torch.bfloat16),
        ("lm_head.weight", -torch.inf, torch.float16),
        ("model.layers.1.input_layernorm.weight", torch.inf, torch.float32),
        ("model.layers.1.mlp.up_proj.weight", torch.nan, torch.float16),
        ("model.layers.1.mlp.up_proj.bias", torch.nan, torch.float32),
    ],
)
def test_one_value_that_is_no_number_is_refused(name, value, dtype, tmp_path):
    tiny_model(mlp_bias=True).to(dtype).save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors[name].view(-1)[37] = value
    assert_refused_by_every_reader(tmp_path, f"{name} holds NaN or infinity")


def test_the_dense_tensors_of_packed_checkpoints_are_checked_too(tmp_path):
    write_gptq_folder(tiny_model(), tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors["model.norm.weight"][5] = torch.nan
    assert_refused_by_every_reader(tmp_path, "norm.weight holds NaN", is_dense_folder=False)
    write_gguf(path := tmp_path / "a.gguf", edit=lambda tensors: tensors["blk.1.attn_v.weight"][0].put(9, torch.inf))
    assert_refused_by_every_reader(path, "v_proj.weight holds NaN or infinity", is_dense_folder=False)


def test_a_value_that_float16_would_make_infinite_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors["model.norm.weight"][5] = 1e5
    assert qtrain.load(tmp_path, dtype="float32").model.norm.weight[5] == 1e5
    with pytest.raises(QtrainError, match=r"norm\.weight holds values too large for float16"):
        qtrain.load(tmp_path, dtype="float16")


def test_a_limit_that_the_model_leaves_at_infinity_may_be_stored_so():
    (model := torch.nn.Module()).register_buffer("limit", torch.tensor(torch.inf))
    ((_, _, stored),) = read_dense(model, Tensors.of({"limit": torch.tensor(torch.inf)}))
    assert stored == torch.inf
    with pytest.raises(QtrainError, match="limit holds NaN"):
        list(read_dense(model, Tensors.of({"limit": torch.tensor(torch.nan)})))


@pytest.mark.parametrize("shard", [0, 1, -1])
def test_a_dense_shard_whose_second_half_is_zeros_is_refused(shard, tmp_path):
    tiny_model().bfloat16().save_pretrained(tmp_path, max_shard_size="60KB")
    zero_bytes(path := sorted(tmp_path.glob("*.safetensors"))[shard], 0.5)
    assert_refused_by_every_reader(tmp_path, f"{path.name} has {UNFINISHED}")


@pytest.mark.parametrize(
    "write",
    [
        write_gptq_folder,
        write_quip_folder,
        lambda model, folder: write_folder(model, folder, AWQ, awq_layer),
        lambda model, folder: write_folder(model, folder, FP8, fp8_layer),
        lambda model, folder: write_folder(model, folder, compressed_tensors(), compressed_layer),
        lambda _, folder: write_gguf(folder / "model.gguf"),
    ],
    ids=["gptq", "quip", "awq", "fp8", "compressed-tensors", "gguf"],
)
def test_a_packed_file_that_ends_in_zeros_is_refused(write, tmp_path):
    write(tiny_model(), tmp_path)
    zero_bytes(next(tmp_path.glob("model.*")), 0.97)
    assert_refused_by_every_reader(tmp_path, UNFINISHED, is_dense_folder=False)


def test_zeros_are_found_wherever_a_download_stopped_or_skipped_a_part(tmp_path):
    tensors = {f"{layer}.weight": torch.randn(64, 1024).bfloat16() for layer in "abc"}
    for number, start in enumerate(random.Random(0).sample(range(1, 9000), 20)):
        for end in (1.0, start / 10_000 + 0.05):
            save_file(tensors, path := tmp_path / f"{number}-{end}.safetensors")
            zero_bytes(path, 0.001 + start / 10_000, end)
            with pytest.raises(QtrainError, match=UNFINISHED):
                Tensors.open([path])


def with_zeros(shape, *places):
    tensor = torch.randn(shape)
    for place in places:
        tensor[place] = 0
    return tensor


def test_zeros_that_begin_with_a_row_are_refused_if_they_take_too_much(tmp_path):
    for number, tensors in enumerate(
        [
            {"a.weight": torch.randn(8, 64), "b.weight": torch.zeros(8, 64), "c.weight": torch.zeros(8, 64)},
            {"a.weight": with_zeros((8, 64), slice(4, None))},
            {"lm_head.weight": torch.zeros(8, 64)},
        ]
    ):
        with pytest.raises(QtrainError, match=UNFINISHED):
            opened(tmp_path / f"{number}.safetensors", tensors)


def test_the_zeros_that_models_hold_may_end_a_file(tmp_path):
    last_rows, last_columns = slice(-16, None), (slice(None), slice(-24, None))
    kinds = {
        "padding rows": {"lm_head.weight": with_zeros((64, 64), 0, last_rows), "norm.weight": torch.zeros(64)},
        "padding on both sides": {"b.weight": with_zeros((64, 64), last_rows, last_columns)},
        "a layer that starts at zero": {"b.weight": torch.zeros(64, 64), "c.bias": torch.zeros(64)},
        "the same, packed": {"b.qweight": torch.zeros(8, 64), "b.scales": torch.zeros(2, 64)},
        "a padded bias": {"b.bias": with_zeros(64, last_rows)},
        "pruned weights": {"b.weight": with_zeros((64, 64), torch.rand(64, 64) < 0.6, last_rows, (-17, last_rows))},
        "an empty tensor": {"b.weight": torch.zeros(0, 64)},
    }
    for kind, last in kinds.items():
        tensors = {"a.weight": torch.randn(64, 64)} | last
        assert opened(tmp_path / f"{kind}.safetensors", tensors) == sorted(tensors)


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_a_model_full_of_its_own_zeros_loads(shard_size, tmp_path):
    dense = tiny_model("gemma", attention_bias=True).requires_grad_(False)
    for name, parameter in dense.named_parameters():
        if parameter.ndim == 1 or name.endswith(("1.self_attn.o_proj.weight", "1.mlp.down_proj.weight")):
            parameter.zero_()
    dense.model.embed_tokens.weight[256:] = 0
    dense.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert_loads_as(tmp_path, dense)
