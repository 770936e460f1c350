import copy

import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import qtrain
from qtrain import QtrainError
from qtrain.kv import CodebookCache
from qtrain.kv.calibration import calibrate
from qtrain.kv.codebooks import Codebooks
from support.kv import rope_parameters
from support.models import random_ids, tiny_model, trained

ANOTHER = "made for another model"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kv.safetensors"


def calibrated(path, model):
    calibrate(model, list(random_ids(1, 260)), bits=1, iterations=1).save(path)
    return model


def disturb(parameters, size):
    for parameter in parameters:
        parameter.data += size * torch.randn_like(parameter)


def adapted(base, **options):
    """So strongly that it shares little with its base."""
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **options))
    disturb(trained(model).values(), 0.5)
    return model


def test_another_model_of_the_same_shape_is_refused(path, tmp_path):
    model = calibrated(path, tiny_model())
    tuned, other_layers = copy.deepcopy(model), tiny_model()
    disturb(tuned.parameters(), 0.02)
    other_layers.set_input_embeddings(model.get_input_embeddings())
    tiny_model().save_pretrained(tmp_path / "other")
    rounded = qtrain.load(tmp_path / "other", quantize="int4")
    for other in (tiny_model(), tiny_model("qwen2", hidden_size=32, vocab_size=50), tuned, other_layers, rounded):
        with pytest.raises(QtrainError, match=f"{path}: .*{ANOTHER}.*calibrate-kv"):
            CodebookCache.load(path, other)
        assert other.config._attn_implementation == "sdpa"


def test_the_same_model_passes_in_any_form(path, tmp_path, device):
    model = calibrated(path, tiny_model())
    model.save_pretrained(folder := tmp_path / "model")
    forms = [qtrain.load(folder, quantize=kind, device=device) for kind in ("int4", "nf4", "fp8")]
    forms.append(qtrain.optimize(qtrain.load(folder, dtype="bfloat16", device=device)))
    forms.append(qtrain.set_phase(qtrain.load(folder, quantize="int4", device=device), "generate", backend="cpu"))
    forms.append(tiny_model(rope_parameters=rope_parameters("yarn"), use_cache=False))
    forms[-1].load_state_dict(model.state_dict())
    model.resize_token_embeddings(320, mean_resizing=False)
    for form in (*forms, model):
        assert CodebookCache.load(path, form).get_seq_length() == 0


def test_an_adapters_codebooks_serve_its_merge_and_its_base(path):
    base = tiny_model()
    model = calibrated(path, adapted(copy.deepcopy(base), modules_to_save=["embed_tokens"]).eval())
    for form in (model, qtrain.merge(model), base):
        CodebookCache.load(path, form)
    with pytest.raises(QtrainError, match=ANOTHER):
        CodebookCache.load(path, adapted(tiny_model()))


def test_a_model_in_training_passes_and_is_left_as_it_was(path):
    model = adapted(calibrated(path, tiny_model()), lora_dropout=0.5).train()
    next(iter(trained(model).values())).requires_grad_(False)
    model.base_model.model.model.layers[0].eval()

    def state():
        return [part.training for part in model.modules()], list(trained(model)), torch.get_rng_state().tolist()

    before = state()
    CodebookCache.load(path, model)
    assert state() == before and model.get_model_status().enabled is True
    with pytest.raises(QtrainError, match=ANOTHER):  # so it was the base that passed
        CodebookCache.load(path, qtrain.merge(model))


@pytest.mark.parametrize("part", [None, torch.zeros(3)], ids=["missing", "misshapen"])
def test_a_damaged_signature_is_not_passed_over(part, path):
    calibrated(path, tiny_model())
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert metadata["format_version"] == "1"
    tensors = load_file(path) | {"signature.states": part}
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path, metadata)
    with pytest.raises(QtrainError, match="damaged: the signature"):
        Codebooks.read(path)
