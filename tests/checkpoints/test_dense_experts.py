"""Dense mixtures of experts, loaded as they are or rounded."""

import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoConfig, AutoModelForImageTextToText

import qtrain
from qtrain import QtrainError, QuantLinear
from qtrain.checkpoints import expert_layers
from qtrain.checkpoints.experts import expert_weights
from qtrain.checkpoints.rounding import ROUNDINGS, STACK_ROUNDINGS
from qtrain.checkpoints.skeleton import tensor_renamer
from qtrain.formats.stack import Stack
from qtrain.layers.experts.stacks import is_experts, packed_stacks, projection_names
from support.compare import relative_error
from support.experts import FAMILIES, packed_twin, tiny_mixture
from support.gptq import edited_tensors
from support.loading import assert_loads_as
from support.models import random_ids, tiny_model
from support.wrappers import WRAPPERS

EXPERTS = "model.layers.1.mlp.experts"

pytestmark = pytest.mark.usefixtures("stock_qwen3_5_moe_on_the_cpu")


def formats_of(model):
    """By projection, for the last experts."""
    *_, experts = filter(is_experts, model.modules())
    return [[stack.format.name for stack in packed_stacks(experts, name)] for name in projection_names(experts)]


def assert_rounds_as_its_twin(folder, dense):
    model, ids = qtrain.load(folder, "experts=int4", device="cpu"), random_ids()
    packed_twin(dense)
    assert [name[:4] for (name,) in formats_of(model)] == ["int4", "int4"]
    torch.testing.assert_close(model(ids).logits, dense(ids).logits, atol=1e-4, rtol=0)


@pytest.fixture
def folder(tmp_path):
    tiny_mixture().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_loads_dense_or_rounded_from_its_published_names(tmp_path, family):
    (dense := tiny_mixture(family)).save_pretrained(tmp_path)
    assert formats_of(assert_loads_as(tmp_path, dense)) == [[], []]
    assert_rounds_as_its_twin(tmp_path, dense)


@pytest.mark.parametrize("is_per_expert", [True, False])
def test_a_family_may_be_stored_either_way(tmp_path, is_per_expert):
    (dense := tiny_mixture(num_experts=12)).save_pretrained(tmp_path, save_original_format=is_per_expert)
    stored = load_file(tmp_path / "model.safetensors")
    assert {weights.is_stacked for weights in expert_weights(dense, stored)} == {not is_per_expert}
    assert_rounds_as_its_twin(tmp_path, dense)


def test_a_multimodal_mixture_loads_whole(tmp_path):
    text = tiny_mixture("qwen3_5_moe_text").config.to_dict()
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=dict(WRAPPERS["qwen3_5"][1]))
    (dense := AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()).save_pretrained(tmp_path)
    assert type(assert_loads_as(tmp_path, dense)) is type(dense)
    assert_rounds_as_its_twin(tmp_path, dense)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_the_layers_are_those_that_transformers_saves(tmp_path, family):
    (dense := tiny_mixture(family)).save_pretrained(tmp_path)
    stored, rename = load_file(tmp_path / "model.safetensors"), tensor_renamer(dense)
    saved = {rename(name).removesuffix(".weight"): tensor for name, tensor in stored.items() if "experts" in name}
    parts = [weights.by_layer(dense.get_parameter(weights.name)) for weights in expert_weights(dense)]
    torch.testing.assert_close({layer: view for part in parts for layer, view in part.items()}, saved, atol=0, rtol=0)


@pytest.mark.parametrize("choice", ROUNDINGS)
@pytest.mark.parametrize("shape", [(256, 128), (144, 200), (5, 33)])
def test_experts_rounded_together_get_the_bytes_of_each_on_its_own(choice, shape, device):
    dense = (torch.randn(3, *shape) * torch.tensor([1e-3, 1, 30])[:, None, None]).bfloat16()
    together, apart = STACK_ROUNDINGS[choice](dense.to(device)), Stack.of(list(map(ROUNDINGS[choice], dense)))
    assert together.format == apart.format and all(tensor.is_contiguous() for tensor in together.tensors)
    torch.testing.assert_close(together.to("cpu").tensors, apart.tensors, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("rules", "formats", "rounds_attention"),
    [
        ("down_proj=int8,nf4", [["NF4, blocks of 64"], ["int8, per channel"]], True),
        ("experts=none,int4", [[], []], True),
        ("layers.1.*.gate_up_proj=fp8", [["FP8, blocks of 128x128"], []], False),
    ],
)
def test_rules_reach_the_experts(folder, rules, formats, rounds_attention):
    model = qtrain.load(folder, rules, device="cpu")
    assert formats_of(model) == formats
    assert isinstance(model.model.layers[1].self_attn.q_proj, QuantLinear) == rounds_attention
    assert model(random_ids()).logits.isfinite().all()


@pytest.mark.parametrize(
    ("family", "router"), [("gemma4_text", "router.proj"), ("qwen3_5_moe_text", "mlp.shared_expert_gate")]
)
def test_routers_are_never_rounded(tmp_path, family, router):
    (dense := tiny_mixture(family)).save_pretrained(tmp_path)
    name = f"model.layers.0.{router}.weight"
    assert torch.equal(qtrain.load(tmp_path, "int4", device="cpu").get_parameter(name), dense.get_parameter(name))


@pytest.mark.parametrize("quantize", [None, *ROUNDINGS])
def test_a_damaged_stack_is_named(tmp_path, quantize):
    dense = tiny_mixture("gpt_oss")
    dense.get_parameter(f"{EXPERTS}.down_proj").data[3, 0, 0] = torch.inf
    dense.save_pretrained(tmp_path)
    with pytest.raises(QtrainError, match=r"layers\.1\.mlp\.experts\.down_proj.* holds NaN or infinity"):
        qtrain.load(tmp_path, quantize)


def test_deepseek_v4_keeps_its_final_norms_name_and_its_grouped_linear(tmp_path):
    sizes = {"n_routed_experts": 8, "moe_intermediate_size": 32, "q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2}
    (dense := tiny_model("deepseek_v4", **sizes, num_key_value_heads=1, head_dim=64)).save_pretrained(tmp_path)
    model, ids = qtrain.load(tmp_path, "int8", device="cpu"), random_ids()
    attention = model.model.layers[0].self_attn
    assert isinstance(attention.o_b_proj, QuantLinear) and not isinstance(attention.o_a_proj, QuantLinear)
    assert relative_error(model(ids).logits, dense(ids).logits.detach()) < 0.05


def test_one_projection_is_dense_at_a_time(folder, monkeypatch):
    held, joined = [], expert_layers._joined

    def noted(*arguments):
        assert all(reference.expired() for reference in held)
        held.append(StorageWeakRef((dense := joined(*arguments)).untyped_storage()))
        return dense

    monkeypatch.setattr(expert_layers, "_joined", noted)
    qtrain.load(folder, "int4", device="cpu")
    assert len(held) == 4


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("3.up_proj.weight", None, r"has nothing of .*experts\.3\.up_proj"),
        ("3.up_proj.weight", torch.ones(1, 64), r"experts\.3\.up_proj\.weight has shape \[1, 64\]"),
        ("3.up_proj.weight", torch.ones(32, 64).half(), r"experts\.3\.up_proj\.weight is torch\.float16, but "),
        ("3.up_proj.weight", torch.full((32, 64), torch.nan), r"experts\.3\.up_proj\.weight holds NaN"),
        ("5.up_proj.weight", torch.ones(32, 64), r"no place for the tensor .*experts\.5\.up_proj"),
        ("down_proj", torch.ones(5, 64, 32), r"experts\.down_proj is in the checkpoint, but so is "),
    ],
)
def test_damage_is_named(folder, quantize, name, tensor, message):
    with edited_tensors(folder) as tensors:
        tensors.pop(f"{EXPERTS}.{name}", None)
        tensors.update({} if tensor is None else {f"{EXPERTS}.{name}": tensor})
    with pytest.raises(QtrainError, match=message):
        qtrain.load(folder, quantize)
