"""Tiny models, and dense twins of quantized ones to judge them by."""

from functools import partial

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

import qtrain
from support.compare import relative_error
from support.gptq import write_gptq_folder
from support.quip import write_official_folder, write_quip_folder

VOCABULARY = 300
FUSED_FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": VOCABULARY}
_LLAMA_LIKE = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 512}
_FAMILIES = {
    "gpt2": {"n_positions": 256, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "gpt_neox": {"intermediate_size": 96},
    "mistral": _LLAMA_LIKE | {"sliding_window": 5},
    "qwen2": _LLAMA_LIKE | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
}

# q, k and v all differ: act-order, other bits, dense.
MIXED_GROUP = {
    "q_proj": {"act_order": True},
    "k_proj": {"bits": 3, "group_size": 16},
    "v_proj": None,
    "up_proj": {"bits": 8},
}
QUIP_LAYOUTS = {
    "2 bits": write_quip_folder,
    "3 bits, some dense": partial(write_quip_folder, bits=3, dense=["k_proj", "down_proj"]),
    "4 bits, per channel": partial(write_quip_folder, bits=4, per_channel=True),
    "official": write_official_folder,
}


def tiny_model(family="llama", **options):
    fields = _SIZES | _FAMILIES.get(family, _LLAMA_LIKE) | {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(family, **fields | {"initializer_range": 0.1} | options)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
    if family == "gemma4_text":  # whose queries' norm is their only scale; at 1, float32 itself loses five digits
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.data *= layer.self_attn.head_dim**-0.5
    return model.eval()


def twins(folder, family="llama", layouts=None, device="cpu", dtype=torch.float32, **options):
    """A GPTQ model loaded by qtrain, and a stock float32 model on the CPU with the same weights."""
    dense = tiny_model(family, **options)
    write_gptq_folder(dense, folder, layouts)
    return qtrain.load(folder, dtype=dtype, device=device), dense


def classifier_twins(folder, family="llama", num_labels=1, device="cpu", **options):
    """The same from that checkpoint as sequence classifiers."""
    _, language_model = twins(folder, family, **{"pad_token_id": 1} | options)
    model = qtrain.load(folder, dtype=torch.float32, device=device, num_labels=num_labels)
    language_model.config.num_labels = num_labels
    dense = AutoModelForSequenceClassification.from_config(language_model.config, dtype=torch.float32)
    dense.base_model.load_state_dict(language_model.base_model.state_dict())
    dense.score.load_state_dict(model.score.state_dict())
    return model, dense.eval()


def quip_twins(folder, layout="2 bits", family="llama", device="cpu", dtype=torch.float32, **options):
    """The same for QuIP#."""
    dense = tiny_model(family, **{"intermediate_size": 192} | options)
    QUIP_LAYOUTS[layout](dense, folder)
    return qtrain.load(folder, dtype=dtype, device=device), dense


def with_adapters(quantized, dense, **options):
    """Both wrapped by plain PEFT, with the same adapters. B is not zero, or A would get no gradient."""
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    quantized, dense = (peft.get_peft_model(model, peft.LoraConfig(**options)) for model in (quantized, dense))
    for name, parameter in trained(dense).items():
        parameter.data += 0.05 * torch.randn_like(parameter)
        quantized.get_parameter(name).data.copy_(parameter)
    return quantized.train(), dense.train()


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def random_ids(batch=2, length=17):
    """By default, more rows than the few-row matmul takes."""
    return torch.randint(3, 256, (batch, length))


def loss_and_gradients(model, loss_scale=1, **inputs):
    model.zero_grad()
    device = next(model.parameters()).device
    inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
    loss = model(**{"labels": inputs.get("input_ids")} | inputs).loss
    (loss * loss_scale).backward()
    return loss.detach().cpu(), {name: parameter.grad.cpu() / loss_scale for name, parameter in trained(model).items()}


def assert_same_gradients(actual, expected, tolerance=2e-5):
    """Each adapter tensor on its own, so that a small wrong one cannot hide among large right ones."""
    (loss, gradients), (expected_loss, expected_gradients) = actual, expected
    assert relative_error(loss, expected_loss) < tolerance
    assert gradients.keys() == expected_gradients.keys()
    for name, gradient in expected_gradients.items():
        assert gradient.norm() > 0, name
        assert relative_error(gradients[name], gradient) < tolerance, name


def assert_as_dense(model, dense, tolerance=2e-5, **inputs):
    assert_same_gradients(loss_and_gradients(model, **inputs), loss_and_gradients(dense, **inputs), tolerance)


def joined(gradients):
    return torch.cat([gradients[name].flatten() for name in sorted(gradients)])
