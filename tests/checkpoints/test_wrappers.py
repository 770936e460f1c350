import shutil

import pytest
import torch
from safetensors.torch import load_file

import qtrain
from qtrain import QtrainError, QuantLinear
from support.cases import only
from support.gptq import edited_tensors
from support.loading import assert_has_its_tools_weights, assert_loads_as
from support.models import random_ids
from support.shared import fixture_folder
from support.wrappers import DECODERS, WRAPPERS, in_tower, write_family


def quantized(model):
    return {name for name, module in model.named_modules() if isinstance(module, QuantLinear)}


@pytest.mark.parametrize("name", ["gemma3-ct-w4a16", "phi3-ct-w4a16", "phi3-gptq", "qwen3_5-ct-w4a16"])
def test_a_familys_fixture_gives_its_tools_weights_and_logits(name, device):
    model, ids, logits = assert_has_its_tools_weights(f"family-{name}", device)
    torch.testing.assert_close(model(ids).logits.cpu(), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", only(["qwen2_5_vl", "mistral3", "qianfan_ocr"], WRAPPERS))
def test_a_wrapper_loads_whole_and_only_its_text_model_is_rounded(family, tmp_path):
    dense = write_family(tmp_path, family)
    model = assert_loads_as(tmp_path, dense)
    assert type(model) is type(dense)
    torch.testing.assert_close(model.state_dict(), dense.state_dict(), atol=0, rtol=0)
    linears = {name for name, module in dense.named_modules() if isinstance(module, torch.nn.Linear)} - {"lm_head"}
    rounded = quantized(qtrain.load(tmp_path, "down_proj=int8,int4", device="cpu"))
    assert rounded == {name for name in linears if not in_tower(name)} != linears


@pytest.mark.parametrize("family", only(["qwen3_5_text", "nemotron_h"], DECODERS))
def test_a_decoder_loads_as_its_causal_model(family, tmp_path):
    (dense := write_family(tmp_path, family)).set_attn_implementation("eager")
    assert type(assert_loads_as(tmp_path, dense)) is type(dense)


def test_a_rule_that_only_a_tower_matches_is_followed(tmp_path):
    write_family(tmp_path, "gemma3")
    assert not any(map(in_tower, quantized(qtrain.load(tmp_path, "vision_tower=none,int8", device="cpu"))))
    rounded = filter(in_tower, quantized(qtrain.load(tmp_path, "fc1=int8,int4", device="cpu")))
    assert {name.rpartition(".")[2] for name in rounded} == {"fc1"}


def test_a_towers_first_names_are_read(tmp_path):
    dense = write_family(tmp_path, "gemma3")
    with edited_tensors(tmp_path) as tensors:
        for name in [name for name in tensors if "vision_model" not in name]:
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)
    assert "language_model.model.norm.weight" in load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(qtrain.load(tmp_path, device="cpu").state_dict(), dense.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("decoder", ["model.language_model.", "model."])
@pytest.mark.parametrize("family", only(["qwen3_5"], ["qwen3_5", "gemma4", "qwen3_vl"]))
def test_a_wrappers_config_without_its_towers_tensors_loads_and_merges(family, decoder, tmp_path):
    dense, ids = write_family(tmp_path, family), random_ids()
    with edited_tensors(tmp_path) as tensors:
        text = {name.replace("model.language_model.", decoder): tensors[name] for name in tensors if not in_tower(name)}
        tensors.clear()
        tensors |= text
    model = assert_loads_as(tmp_path, dense)
    torch.testing.assert_close(qtrain.merge(model)(ids).logits, model(ids).logits)
    with pytest.raises((AttributeError, QtrainError), match="holds only the text model"):
        model.get_image_features(torch.zeros(4, 24), torch.tensor([[1, 2, 2]]))


def test_a_tower_that_lacks_one_tensor_is_refused(tmp_path):
    write_family(tmp_path, "qwen3_5")
    with edited_tensors(tmp_path) as tensors:
        del tensors["model.visual.pos_embed.weight"]
    with pytest.raises(QtrainError, match=r"has no tensor model\.visual\.pos_embed\.weight"):
        qtrain.load(tmp_path, device="cpu")


def test_attention_scores_are_capped(tmp_path):
    (dense := write_family(tmp_path, "gemma2")).set_attn_implementation("eager")
    capped, ids = assert_loads_as(tmp_path, dense), random_ids()
    for layer in dense.model.layers:
        layer.self_attn.attn_logit_softcapping = None
    assert (capped(ids).logits - dense(ids).logits).abs().max() > 0.01


def test_a_model_that_needs_an_image_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "blip-2"}')
    with pytest.raises(QtrainError, match=r"blip-2 cannot run on text alone.*pixel_values"):
        qtrain.load(tmp_path, device="cpu")


def test_halves_of_one_layer_must_order_their_inputs_alike(tmp_path):
    folder = shutil.copytree(fixture_folder("family-phi3-gptq"), tmp_path / "base", copy_function=shutil.copyfile)
    with edited_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.up_proj.g_idx"][0] = 1
    with pytest.raises(QtrainError, match=r"up_proj\.g_idx are halves of one layer, but differ"):
        qtrain.load(folder, device="cpu")
