"""Writes a LoRA adapter as the GGUF file that llama.cpp's `--lora` takes."""

from pathlib import Path

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers import PreTrainedConfig

from qtrain.checkpoints.gguf_layout import ARCHITECTURES, EMBEDDING, HEAD, gguf_name, to_file
from qtrain.checkpoints.gguf_source import require_gguf_package
from qtrain.errors import QtrainError
from qtrain.model_parts import language_model_of

_WAY_OUT = "write a whole model with the adapter merged"
_BEYOND_LORA = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "activated LoRA",
    "modules_to_save": "modules trained in full (modules_to_save)",
    "trainable_token_indices": "trained token embeddings (trainable_token_indices)",
    "lora_bias": "a bias in LoRA's B (lora_bias)",
    "target_parameters": "adapters on bare parameters (target_parameters)",
    "layer_replication": "repeated layers (layer_replication)",
}
_NEVER_ADAPTED = ("per_layer_token_embd.weight", "per_layer_model_proj.weight")  # llama.cpp skips their factors
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base's weights


@torch.no_grad()
def write_gguf_lora(model: PeftModel, path: Path) -> None:
    """The base may be in any format: the file fits every GGUF file of the same model."""
    require_gguf_package()
    from qtrain.export.gguf_writing import encoded, scalar, write_file

    base = language_model_of(model)
    if (family := base.config.model_type) not in ARCHITECTURES:
        raise QtrainError(f"a GGUF LoRA for {family} is not supported, only for {', '.join(ARCHITECTURES)}")
    adapter = _plain_adapter(model)
    alpha = float(model.peft_config[adapter].lora_alpha or 1)

    tensors = {}
    for module, layer in base.named_modules():
        if isinstance(layer, LoraLayer) and adapter in layer.r:
            name = gguf_name(f"{module}.weight", base.config)
            if name in _NEVER_ADAPTED:
                raise QtrainError(
                    f"llama.cpp applies no adapter to {module.rpartition('.')[2]}; leave it out of target_modules, "
                    f"or {_WAY_OUT}"
                )
            for letter, factor in zip("ab", _factors(name, layer, adapter, alpha, base.config), strict=True):
                tensors[f"{name}.lora_{letter}"] = encoded("F32", tuple(factor.shape), factor.detach)
    fields: dict[str, str | float] = {
        "general.architecture": ARCHITECTURES[family],
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": alpha,
    }
    write_file(path, {key: scalar(value) for key, value in fields.items()}, tensors)


def _plain_adapter(model: PeftModel) -> str:
    """The active adapter's name, if it is no more than pairs of factors."""
    if len(names := model.active_adapters if isinstance(model, PeftModel) else []) != 1:
        raise QtrainError(f"a GGUF LoRA holds one adapter, but the model has {len(names)} active")
    if not isinstance(config := model.peft_config[names[0]], LoraConfig) or config.peft_type != "LORA":
        raise QtrainError(f"a GGUF LoRA cannot hold an adapter of the type {config.peft_type.value}; {_WAY_OUT}")
    extras = [feature for setting, feature in _BEYOND_LORA.items() if getattr(config, setting)]
    if config.bias != "none":
        extras.append(f"trained biases (bias={config.bias!r})")
    if config.init_lora_weights not in _HARMLESS_STARTS:
        extras.append(f"a change to the base (init_lora_weights={config.init_lora_weights!r})")
    if extras:
        raise QtrainError(f"a GGUF LoRA cannot hold {' or '.join(extras)}; {_WAY_OUT}")
    return names[0]


def _factors(
    name: str, layer: LoraLayer, adapter: str, alpha: float, config: PreTrainedConfig
) -> tuple[Tensor, Tensor]:
    if variant := layer.lora_variant.get(adapter):
        raise QtrainError(f"a GGUF LoRA cannot hold PEFT's {type(variant).__name__}; {_WAY_OUT}")
    if name in (EMBEDDING, HEAD) and config.tie_word_embeddings:
        raise QtrainError(f"llama.cpp cannot adapt an embedding or a head that are tied to each other; {_WAY_OUT}")
    if name == EMBEDDING:  # llama.cpp looks up rows of A
        a, b = layer.lora_embedding_A[adapter].T, layer.lora_embedding_B[adapter]
    else:
        a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    # llama.cpp scales by the file's one alpha over each pair's rank. What rsLoRA or alpha_pattern adds goes into B.
    return a, to_file(name, b.float() * (layer.scaling[adapter] * layer.r[adapter] / alpha), config)
