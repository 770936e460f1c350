from functools import partial

import peft
import pytest
import torch

import qtrain
from qtrain import QtrainError
from qtrain.checkpoints.config import read_config
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.tensors import Tensors, weight_files
from qtrain.export.source_format import write_source_format
from qtrain.layers.linear import QuantLinear
from support import packed
from support.cases import slow
from support.compare import relative_error
from support.gptq import edited_tensors, write_gptq_folder
from support.models import MIXED_GROUP, QUIP_LAYOUTS, random_ids, tiny_model, trained
from support.shared import GPTQ_FIXTURES, NEWER_FIXTURES, QUIP_FIXTURES, fixture_folder

FIXTURES = [
    *GPTQ_FIXTURES,
    *QUIP_FIXTURES,
    *NEWER_FIXTURES,
    "awq-4bit-g128-gemm",
    "bnb-nf4-doublequant",
    "ct-w4a16-g128",
    "fp8-block128",
]
CODES = ("qweight", "weight_packed", "weight", "Qidxs")
CPU = torch.device("cpu")


def writer(settings, layer, **options):
    return lambda model, folder: packed.write_folder(model, folder, settings, partial(layer, **options))


def write_mixed_precision(model, folder):
    """With scales for the KV cache, which a merge must carry over."""
    settings = packed.compressed_tensors(packed.NVFP4, packed.BLOCK_FP8) | {"kv_cache_scheme": {"num_bits": 8}}
    block_fp8 = partial(packed.compressed_bytes_layer, block=packed.BLOCK_FP8["block_structure"])
    packed.write_folder(model, folder, settings, packed.fp4_layer, k_proj=block_fp8)
    with edited_tensors(folder) as tensors:
        tensors |= {f"model.layers.0.self_attn.{name}_scale": torch.rand(1) for name in "kv"}


# What the fixtures lack.
WRITERS = {
    "mixed GPTQ": partial(write_gptq_folder, layouts=MIXED_GROUP),
    "W8A16, act-order": writer(
        packed.compressed_tensors({"num_bits": 8, "symmetric": False, "actorder": "group"}),
        packed.compressed_layer,
        bits=8,
        symmetric=False,
        act_order=True,
    ),
    "FP4 in bfloat16": writer(
        packed.BITSANDBYTES, packed.bitsandbytes_layer, kind="fp4", nested_block=None, storage=torch.bfloat16
    ),
    "ragged FP8": writer(
        packed.FP8 | {"weight_block_size": [48, 40]}, packed.fp8_layer, block=(48, 40), scale_dtype=torch.uint8
    ),
    "NVFP4 and block FP8": write_mixed_precision,
    "AutoRound, true zero points": writer(packed.AUTO_ROUND, packed.auto_round_layer),
    "QuIP#": QUIP_LAYOUTS["3 bits, some dense"],
    "official QuIP#": QUIP_LAYOUTS["official"],
}


def source_folder(name, tmp_path):
    if name in FIXTURES:
        return fixture_folder(name)
    WRITERS[name](tiny_model(intermediate_size=192, num_hidden_layers=1), tmp_path / "base")
    return tmp_path / "base"


def adapted(source, size, quantize=None, **options):
    """Each layer's update is `size` times its weight, in norm."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 4, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(qtrain.load(source, quantize, "float32", "cpu"), config).eval()
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            update = layer.lora_B.default.weight.data.normal_() @ layer.lora_A.default.weight.data
            layer.lora_B.default.weight.data *= size * weight_of(layer.base_layer).norm() / update.norm()
    return model


def weight_of(layer):
    return layer.dequantize() if isinstance(layer, QuantLinear) else layer.weight.data


def merged_back(model, source, folder, windows=None, device=CPU, seed=0):
    folder.mkdir()
    write_source_format(model, str(source), folder, windows, device, seed)
    return qtrain.load(folder, dtype="float32", device="cpu")


def stored(source):
    settings = read_config(Folder(source))[1]
    tensors = Tensors.open(weight_files(Folder(source), settings and settings.file_stem))
    return {name: tensors.take(name) for name in tensors.remaining()}


def changed_tensors(source, folder):
    old, new = stored(source), stored(folder)
    assert {name: (t.dtype, t.shape) for name, t in old.items()} == {
        name: (t.dtype, t.shape) for name, t in new.items()
    }
    return [name for name in old if not torch.equal(*(t[name].flatten().view(torch.uint8) for t in (old, new)))]


@torch.no_grad()
def update_and_change(written, model, path):
    """What the adapter adds to a layer's weight, and what merging added."""
    layer = model.base_model.model.get_submodule(path)
    return layer.get_delta_weight("default"), weight_of(written.get_submodule(path)) - weight_of(layer.base_layer)


@torch.no_grad()
def share_missed(written, model):
    """Of what the adapter does to the logits."""
    ids = torch.randint(3, 256, (4, 32), generator=torch.Generator().manual_seed(1))
    with model.disable_adapter():
        before = model(ids).logits
    return relative_error(written(ids).logits - before, model(ids).logits - before)


@pytest.mark.parametrize("name", [*FIXTURES, *WRITERS])
def test_only_the_adapted_layers_codes_change_and_they_carry_the_update(name, tmp_path):
    source = source_folder(name, tmp_path)
    targets = ["k_proj"] if name in FIXTURES else ["k_proj", "gate_proj"]
    merged_back(adapted(source, 0, target_modules=targets), source, tmp_path / "zero")
    assert not changed_tensors(source, tmp_path / "zero")
    assert Folder(tmp_path / "zero").read_json("config.json") == Folder(source).read_json("config.json")

    model = adapted(source, 0.2, target_modules=targets)
    written = merged_back(model, source, tmp_path / "merged")
    changed = [name.split(".")[-2:] for name in changed_tensors(source, tmp_path / "merged")]
    assert len(changed) == len(targets) * model.config.num_hidden_layers
    assert all(layer in (*targets, "qkv_proj", "upgate_proj") and key in CODES for layer, key in changed)
    for path, _ in written.named_modules():
        if path.endswith(tuple(targets)):
            update, made = update_and_change(written, model, path)
            assert 0.6 < (made * update).sum() / update.square().sum() < 1.1
            assert made.norm() < 3 * update.norm()


@pytest.mark.parametrize(
    "name",
    ["mixed GPTQ", slow("FP4 in bfloat16"), slow("ragged FP8"), "NVFP4 and block FP8", slow("QuIP#"), "official QuIP#"],
)
def test_calibration_beats_none(name, device, tmp_path):
    source = source_folder(name, tmp_path)
    model = adapted(source, 0.15)
    plain = merged_back(model, source, tmp_path / "plain", None, device)
    calibrated = merged_back(model, source, tmp_path / "calibrated", random_ids(16, 32), device)
    assert share_missed(calibrated, model) < 0.8 * share_missed(plain, model)


def test_later_layers_make_up_for_an_update_that_earlier_ones_cannot_hold(tmp_path):
    """Scaling the rows of up_proj does what scaling the columns of down_proj would."""
    layouts = {"up_proj": {"bits": 2}, "down_proj": {"bits": 8}}
    write_gptq_folder(tiny_model(num_hidden_layers=1), source := tmp_path / "base", layouts)
    model = adapted(source, 1e-4, target_modules=list(layouts), use_dora=True)
    magnitudes = model.base_model.model.model.layers[0].mlp.up_proj.lora_magnitude_vector.default.weight.data
    magnitudes *= 1 + 0.05 * torch.randn_like(magnitudes)
    written = merged_back(model, source, tmp_path / "merged", random_ids(16, 32))
    assert share_missed(written, model) < 0.75


@pytest.mark.parametrize("name", ["gptq-4bit-g32-asym-descact", "bnb-nf4-doublequant", "quip-qfa-e8p12-rand"])
def test_an_update_far_below_a_step_is_kept_on_average(name, device, tmp_path):
    source = fixture_folder(name)
    model = adapted(source, 0.01, target_modules=["q_proj"])
    written = merged_back(model, source, tmp_path / "merged", None, device)
    update, made = update_and_change(written, model, "model.layers.0.self_attn.q_proj")
    assert float((made * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.15)


def test_the_seed_decides_the_bytes(tmp_path):
    model = adapted(source := source_folder("mixed GPTQ", tmp_path), 0.05)
    for folder, seed in [("first", 0), ("again", 0), ("other", 1)]:
        merged_back(model, source, tmp_path / folder, seed=seed)
    assert not changed_tensors(tmp_path / "first", tmp_path / "again")
    assert changed_tensors(tmp_path / "first", tmp_path / "other")


@pytest.mark.parametrize(
    ("family", "quantize", "method"),
    [
        ("qwen2", "int4", "compressed-tensors"),
        ("llama", "down_proj=int8,k_proj=none,lm_head=int8,int4", "gptq"),
        ("llama", "v_proj=none,nf4", "bitsandbytes"),
        ("llama", "fp8", "fp8"),
        ("gpt2", "nf4", "bitsandbytes"),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_base_that_was_rounded_at_load_gets_a_standard_format(family, quantize, method, tmp_path):
    tiny_model(family, num_hidden_layers=1, tie_word_embeddings=True, vocab_size=320).save_pretrained(
        source := tmp_path / "base"
    )
    written = merged_back(adapted(source, 0, quantize), source, tmp_path / "zero")
    assert Folder(tmp_path / "zero").read_json("config.json")["quantization_config"]["quant_method"] == method
    torch.testing.assert_close(
        written.state_dict(), qtrain.load(source, quantize, "float32", "cpu").state_dict(), rtol=0, atol=0
    )

    model = adapted(source, 0.3, quantize)
    assert share_missed(merged_back(model, source, tmp_path / "merged", random_ids(12, 32)), model) < 0.6


@pytest.mark.parametrize(
    ("family", "quantize", "message"),
    [
        ("llama", "down_proj=fp8,nf4", "q_proj is NF4.* and .*down_proj is FP8.* no one format"),
        ("llama", "lm_head=int4", "lm_head is 300 by 64"),
        ("gpt2", "fp8", "c_attn is stored transposed"),
    ],
)
def test_a_rounding_that_no_format_holds_is_refused(family, quantize, message, tmp_path):
    tiny_model(family).save_pretrained(source := tmp_path / "base")
    with pytest.raises(QtrainError, match=message):
        merged_back(qtrain.load(source, quantize, "float32", "cpu"), source, tmp_path / "merged")


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"use_dora": True, "bias": "all", "modules_to_save": ["input_layernorm"]}, True),
        ({"trainable_token_indices": [5, 6]}, True),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_all_else_that_was_trained_is_carried(options, stays_tied, tmp_path):
    dense = tiny_model("qwen2", num_hidden_layers=1, tie_word_embeddings=True)
    write_gptq_folder(dense, source := tmp_path / "base", {"v_proj": None}, bits=8)
    model = adapted(source, 0, target_modules=["q_proj", "v_proj"], **options)
    for parameter in trained(model).values():
        parameter.data += 0.03 * torch.randn_like(parameter)
    written, expected = merged_back(model, source, tmp_path / "merged"), qtrain.merge(model)
    assert written.config.tie_word_embeddings == stays_tied
    assert ("lm_head.weight" in stored(tmp_path / "merged")) != stays_tied
    for name, parameter in expected.named_parameters(remove_duplicate=False):
        layer, _, key = name.rpartition(".")
        actual = weight_of(written.get_submodule(layer)) if key == "weight" else written.get_parameter(name)
        assert relative_error(actual, parameter.data) <= (0.03 if name.endswith("q_proj.weight") else 0), name


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_shards_keep_their_names_and_get_a_new_index(tmp_path):
    tiny_model(tie_word_embeddings=True).half().save_pretrained(source := tmp_path / "base", max_shard_size="60KB")
    model = adapted(source, 0.1, "int8", modules_to_save=["lm_head"])
    model.get_output_embeddings().weight.data *= 2
    written = merged_back(model, source, folder := tmp_path / "merged")
    assert Folder(folder).names() == Folder(source).names() and len(weight_files(Folder(folder))) > 2
    assert Folder(folder).read_json("model.safetensors.index.json")["weight_map"].keys() == stored(folder).keys()
    assert torch.equal(written.lm_head.weight, 2 * written.model.embed_tokens.weight)
    assert stored(folder)["lm_head.weight"].dtype == torch.float16


def test_too_little_text_is_refused(tmp_path):
    model = adapted(source := source_folder("mixed GPTQ", tmp_path), 0.1)
    with pytest.raises(QtrainError, match="down_proj has 192 inputs, which 100 tokens"):
        merged_back(model, source, tmp_path / "merged", random_ids(2, 50))
