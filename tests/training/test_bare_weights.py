"""Linear layers that the model does not simply call."""

import peft
import pytest
import torch
from transformers.models.nemotron_h import modeling_nemotron_h

import qtrain
from qtrain import QtrainError, QuantLinear
from qtrain.export.source_format import write_source_format
from qtrain.settings import TrainSettings
from qtrain.training.adapters import add_adapters
from support.gptq import write_gptq_folder
from support.loading import assert_loads_as
from support.models import loss_and_gradients, random_ids, tiny_model, trained
from support.wrappers import tiny_family

MAMBA = {"state_size": 4, "time_step_rank": 8}
BART = {"decoder_layers": 1, "decoder_ffn_dim": 32, "decoder_attention_heads": 2, "pad_token_id": 1, "dropout": 0.0}


def kinds(names):
    return {name.rpartition(".")[2] for name in names}


@pytest.mark.parametrize(
    ("build", "dense", "unadapted"),
    [
        (lambda: tiny_family("gemma3n_text"), {"prediction_coefs", "correction_coefs"}, {"per_layer_model_projection"}),
        (lambda: tiny_model("mamba", **MAMBA), {"dt_proj"}, {"x_proj", "out_proj"}),
        (lambda: tiny_model("falcon_mamba", **MAMBA), {"dt_proj"}, {"out_proj"}),
        (lambda: tiny_family("nemotron_h"), set(), {"out_proj"}),
        (lambda: tiny_model("bart", **BART), set(), {"q_proj", "k_proj", "v_proj", "out_proj"}),
        (lambda: tiny_model("bloom"), set(), set()),
    ],
    ids=["gemma3n", "mamba", "falcon_mamba", "nemotron_h", "cross-attention", "bloom"],
)
def test_all_linear_trains_every_adapter_that_it_adds(build, dense, unadapted, tmp_path):
    build().save_pretrained(tmp_path)
    base = qtrain.load(tmp_path, "int8", device="cpu")
    linears = {name: part for name, part in base.named_modules() if isinstance(part, torch.nn.Linear)}
    del linears["lm_head"]
    assert kinds(name for name, part in linears.items() if not isinstance(part, QuantLinear)) == dense

    model = add_adapters(base, TrainSettings()).train()
    assert kinds(name for name, part in linears.items() if base.get_submodule(name) is part) == dense | unadapted
    _, gradients = loss_and_gradients(model, input_ids=random_ids(1, 9), use_cache=False)
    assert gradients.keys() == trained(model).keys()


def test_an_adapter_that_the_model_would_pass_by_is_refused():
    with pytest.raises(QtrainError, match="names dt_proj, whose weight the model reads itself"):
        add_adapters(tiny_model("mamba", **MAMBA), TrainSettings(target_modules=["dt_proj"]))


def test_such_a_layer_is_decoded_if_it_comes_packed_and_a_merge_keeps_its_bytes(tmp_path):
    dense, ids = tiny_model("mamba", **MAMBA), random_ids()
    write_gptq_folder(dense, tmp_path / "base")
    model = assert_loads_as(tmp_path / "base", dense)
    (merged := tmp_path / "merged").mkdir()
    write_source_format(model, str(tmp_path / "base"), merged, None, torch.device("cpu"))
    assert torch.equal(qtrain.load(merged, device="cpu")(ids).logits, model(ids).logits)


def test_mambas_fused_kernel_is_not_given_the_output_projection(tmp_path, monkeypatch):
    def kernel(*_, **__):
        raise AssertionError("it would read a packed weight")

    monkeypatch.setattr(modeling_nemotron_h, "mamba2_split_conv1d_scan_combined", kernel)
    (dense := tiny_family("nemotron_h")).save_pretrained(tmp_path)
    with pytest.raises(AssertionError, match="packed weight"):
        dense.train()(random_ids(), use_cache=False)
    config = peft.LoraConfig(target_modules=["in_proj"], lora_dropout=0.1)
    model = peft.get_peft_model(qtrain.load(tmp_path, "int8", device="cpu"), config).train()
    assert all(part.training for part in model.modules() if isinstance(part, torch.nn.Dropout))
    assert loss_and_gradients(model, input_ids=random_ids(), use_cache=False)[0].isfinite()
