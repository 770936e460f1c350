"""Writes a LoRA adapter as the GGUF file that llama.cpp's `--lora` takes."""

from collections.abc import Iterator
from pathlib import Path

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from qtrain.checkpoints.experts import expert_weights, has_expert_layers
from qtrain.checkpoints.gguf_layout import EMBEDDING, HEAD, architecture_of, gguf_name, input_order, output_order
from qtrain.checkpoints.gguf_source import require_gguf_package
from qtrain.errors import QtrainError
from qtrain.export.experts import AdaptedExperts
from qtrain.export.merge import untied_skeleton
from qtrain.export.plain_lora import WAY_OUT, plain_adapter
from qtrain.layers.experts.stacks import is_experts
from qtrain.model_parts import language_model_of

_NEVER_ADAPTED = ("per_layer_token_embd.weight", "per_layer_model_proj.weight")  # llama.cpp skips their factors


@torch.no_grad()
def write_gguf_lora(model: PeftModel, path: Path) -> None:
    """The base may be in any format: the file fits every GGUF file of the same model."""
    require_gguf_package()
    from qtrain.export.gguf_writing import encoded, field, write_file

    base = language_model_of(model)
    family = architecture_of(base.config)
    adapter = plain_adapter(model, "a GGUF LoRA")
    alpha = float(model.peft_config[adapter].lora_alpha or 1)

    pairs = dict(_expert_factors(base, alpha))
    for module, layer in base.named_modules():
        if isinstance(layer, LoraLayer) and adapter in layer.r and not is_experts(layer.get_base_layer()):
            if vars(layer).get("parameter_name", "weight") != "weight":
                raise QtrainError(f"a GGUF LoRA cannot hold an adapter on {module}.{layer.parameter_name}; {WAY_OUT}")
            name = gguf_name(f"{module}.weight", base.config)
            if name in _NEVER_ADAPTED:
                raise QtrainError(
                    f"llama.cpp applies no adapter to {module.rpartition('.')[2]}; leave it out of target_modules, "
                    f"or {WAY_OUT}"
                )
            pairs[name] = _factors(name, layer, adapter, alpha, base.config)
    tensors = {
        f"{name}.lora_{letter}": encoded("F32", tuple(factor.shape), factor.detach)
        for name, pair in pairs.items()
        for letter, factor in zip("ab", pair, strict=True)
    }
    fields: dict[str, str | float] = {
        "general.architecture": family,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": alpha,
    }
    write_file(path, {key: field(value) for key, value in fields.items()}, tensors)


def _expert_factors(base: PreTrainedModel, alpha: float) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    """Stacks of them, as the weights are. Gate and up get the same `A`."""
    from qtrain.checkpoints.gguf_experts import stack_names  # which imports `gguf`

    if not (adapted := AdaptedExperts.with_adapters_in(base)):
        return
    if not has_expert_layers(skeleton := untied_skeleton(base, torch.float32)):
        family = base.config.model_type
        raise QtrainError(f"a GGUF LoRA cannot adapt {family}'s experts, which files lay out in two ways; {WAY_OUT}")
    for weights in expert_weights(skeleton):
        if weights.module in adapted and (factors := adapted[weights.module].factors(weights.projection)):
            names, (a, b, scale) = stack_names(weights), factors
            for name, rows in zip(names, b.chunk(len(names), dim=1), strict=True):
                yield name, (a, rows * (scale * a.shape[1] / alpha))


def _factors(
    name: str, layer: LoraLayer, adapter: str, alpha: float, config: PreTrainedConfig
) -> tuple[Tensor, Tensor]:
    if name in (EMBEDDING, HEAD) and config.tie_word_embeddings:
        raise QtrainError(f"llama.cpp cannot adapt an embedding or a head that are tied to each other; {WAY_OUT}")
    if name == EMBEDDING:  # llama.cpp looks up rows of A
        a, b = layer.lora_embedding_A[adapter].T, layer.lora_embedding_B[adapter]
    else:
        a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    if (order := input_order(name, config)) is not None:
        a = a[:, order]
    if (order := output_order(name, len(b), config)) is not None:
        b = b[order]
    # llama.cpp scales by the file's one alpha over each pair's rank. What rsLoRA or alpha_pattern adds goes into B.
    return a, b.float() * (layer.scaling[adapter] * layer.r[adapter] / alpha)
