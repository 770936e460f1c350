"""Writes a LoRA adapter in the layout that vLLM reads for its family. Stock PEFT reads that too.

For most mixtures that has a pair of factors for each expert's gate, up and down, under the checkpoint's own names.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME, get_peft_model_state_dict
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from qtrain.checkpoints.conversions import reverted
from qtrain.checkpoints.experts import ExpertWeights, expert_weights
from qtrain.errors import QtrainError
from qtrain.export.experts import AdaptedExperts
from qtrain.export.merge import untied_skeleton
from qtrain.export.plain_lora import WAY_OUT, why_not_plain
from qtrain.layers.experts.stacks import projection_names
from qtrain.model_parts import language_model_of

_KIND = "a LoRA for vLLM"
_LARGEST_RANK = 512
_STACKED = ("gpt_oss", "gemma4", "gemma4_text", "qwen3_5_moe", "qwen3_vl_moe")  # for which it takes PEFT's own keys


def why_not_vllm_lora(model: PeftModel, as_saved: bool = True) -> str | None:
    """Why vLLM would refuse the active adapter, and the way out. It reads no weights, so one rank may ask alone.

    `as_saved` asks of the files that PEFT saves, and otherwise of those that `write_vllm_lora` does.
    """
    if reason := why_not_plain(model, _KIND):
        return reason
    base, config = language_model_of(model), model.peft_config[model.active_adapters[0]]
    if (rank := max([config.r, *config.rank_pattern.values()])) > _LARGEST_RANK:
        return f"{_KIND} has a rank of at most {_LARGEST_RANK}, and this one has {rank}; {WAY_OUT}"
    adapted = AdaptedExperts.with_adapters_in(base)
    for path, (experts, wrappers) in adapted.items():
        if {wrapper.parameter_name for wrapper in wrappers} != set(names := projection_names(experts)):
            return f"{_KIND} must adapt just {' and '.join(names)} of {path}, or neither; {WAY_OUT}"
    if not adapted or (family := base.config.model_type) in _STACKED:
        return None

    skeleton = untied_skeleton(base, torch.float32)
    trial = LoraConfig(target_modules=sorted(_expert_targets(config, expert_weights(skeleton))[0]))
    convert_peft_config_for_transformers(trial, skeleton, None)
    if not trial.target_parameters:
        return f"no layout of {family}'s expert adapters is known that both vLLM and PEFT read; {WAY_OUT}"
    if as_saved:
        return f"{_KIND} has a pair of factors for each expert; write that with `qtrain merge --format vllm-lora`"
    return None


@torch.no_grad()
def write_vllm_lora(model: PeftModel, folder: Path) -> None:
    if reason := why_not_vllm_lora(model, as_saved=False):
        raise QtrainError(reason)
    base, adapter = language_model_of(model), model.active_adapters[0]
    adapted = AdaptedExperts.with_adapters_in(base)
    config = model.peft_config[adapter]
    if adapted and base.config.model_type not in _STACKED:
        config, tensors = _unstacked(base, adapter, config, adapted)
    else:
        tensors = get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    save_file(tensors, folder / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
    config.save_pretrained(folder)


def _unstacked(
    base: PreTrainedModel, adapter: str, config: LoraConfig, adapted: dict[str, AdaptedExperts]
) -> tuple[LoraConfig, dict[str, Tensor]]:
    """With one rank and one scale, which is all that PEFT can join again. Zeros fill the lower ranks."""
    skeleton = untied_skeleton(base, torch.float32)
    stacks = [weights for weights in expert_weights(skeleton) if weights.module in adapted]
    pairs = dict(_other_pairs(base, adapter, adapted))
    for weights in stacks:
        pairs |= _pairs_by_expert(weights, adapted[weights.module])
    rank = max(len(A) for A, _, _ in pairs.values())

    tensors = {}
    for name, (A, B, scale) in pairs.items():
        tensors[name.format("A")] = F.pad(A, (0, 0, 0, rank - len(A)))
        tensors[name.format("B")] = F.pad(B * (scale * rank / config.lora_alpha), (0, rank - len(A)))
    keyed = {f"base_model.model.{name}": own.contiguous() for name, own in reverted(tensors, skeleton).items()}
    plain = {"r": rank, "rank_pattern": {}, "alpha_pattern": {}, "use_rslora": False}
    modules, parameters = _expert_targets(config, stacks)
    targets = {"target_modules": modules.union(config.target_modules or ()), "target_parameters": parameters or None}
    return dataclasses.replace(config, **plain, **targets), keyed


def _other_pairs(
    base: PreTrainedModel, adapter: str, experts: dict[str, AdaptedExperts]
) -> Iterator[tuple[str, tuple[Tensor, Tensor, float]]]:
    """Under names that have a blank for the factor's letter."""
    for path, layer in base.named_modules():
        if isinstance(layer, LoraLayer) and adapter in layer.r and path.removesuffix(".base_layer") not in experts:
            scale = layer.scaling[adapter]
            if adapter in layer.lora_embedding_A:
                A, B = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
                yield path + ".lora_embedding_{}", (A, B, scale)
            else:
                yield path + ".lora_{}.weight", (layer.lora_A[adapter].weight, layer.lora_B[adapter].weight, scale)


def _pairs_by_expert(weights: ExpertWeights, experts: AdaptedExperts) -> dict[str, tuple[Tensor, Tensor, float]]:
    """Gate and up get the same `A`."""
    factors = experts.factors(weights.projection)
    assert factors is not None
    return {
        layer + ".lora_{}.weight": (A, B, factors.scale)
        for part, rows in zip(weights.parts, factors.B.chunk(len(weights.parts), dim=1), strict=True)
        for layer, A, B in zip(weights.layers(part), factors.A, rows, strict=True)
    }


def _expert_targets(config: LoraConfig, stacks: list[ExpertWeights]) -> tuple[set[str], list[str]]:
    """The experts' layers as modules, which PEFT turns back into parameters; and the parameters that are left."""
    parts = {weights.projection: weights.parts for weights in stacks}
    modules, parameters = set(), []
    for target in config.target_parameters or ():
        if (name := target.rpartition(".")[2]) in parts:
            modules |= {target.removesuffix(name) + part for part in parts[name]}
        else:
            parameters.append(target)
    return modules, parameters
