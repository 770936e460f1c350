"""Swaps fused blocks into a model."""

import warnings
from typing import Any, TypeVar

from peft import PeftModel
from torch import nn

from qtrain.checkpoints.record import attach_record
from qtrain.checkpoints.skeleton import refuse_experts
from qtrain.distributed.sequence import allow_split
from qtrain.distributed.units import gather_as_one_unit
from qtrain.errors import QtrainError
from qtrain.fused.causal_lm import swap_model_forwards
from qtrain.fused.checks import why_not_fused_layers
from qtrain.fused.llama import decoder_layer_forward, is_plain_mlp
from qtrain.fused.lora_modules import why_not_fused
from qtrain.fused.state import QUANT_DTYPES, set_compute
from qtrain.fused.stock import FAMILIES, Unknown, described, plain_class
from qtrain.fused.swap import is_swapped, stock_class, swap_forward
from qtrain.model_parts import language_model_of
from qtrain.ops.cross_entropy import head_forward
from qtrain.ops.rms_norm import is_plain_norm

Model = TypeVar("Model", bound=nn.Module)

_ARCHITECTURES = [f"{family}ForCausalLM" for family in FAMILIES]
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def optimize(model: Model, compute: str = "exact") -> Model:
    """Run a Llama, Mistral, Qwen2 or Qwen3 model on fused kernels. Changes `model` in place and returns it.

    Call it after PEFT has wrapped the model and before sharding it. Parameters keep their names. Whatever cannot be
    fused keeps the plain path, and one warning says what that is. Each call checks again, and steps aside for any
    hook, module or argument that it does not know. Three things differ afterwards:

    - With `labels` and gradients enabled, the output has a loss and no logits.
    - `position_ids` that restart mark packed documents, which neither see nor predict each other.
    - A cache is returned only with `use_cache=True`, which `generate` passes.

    Args:
        model: a PEFT model, or a transformers causal language model.
        compute: "exact" multiplies in the model's dtype, "int8" and "fp8" in 8 bits while training. "auto" tries the
            first batch that has labels, prints what it finds, and takes "int8" if that is faster and accurate.
    """
    if compute not in (*QUANT_DTYPES, "auto"):
        raise QtrainError(f"compute is {compute!r}, but must be 'exact', 'int8', 'fp8' or 'auto'")
    language_model = language_model_of(model)
    refuse_experts(language_model)
    attach_record(language_model)  # under ZeRO-3, `Trainer` saves without asking the model for its state
    if reason := why_not_optimized(model):
        if QUANT_DTYPES.get(compute):
            raise QtrainError(f"compute is {compute!r}, which needs a fused model, but {reason}")
        warnings.warn(f"qtrain.optimize left this model on the plain path: {reason}.", stacklevel=2)
        return model

    set_compute(language_model, compute)
    swap_model_forwards(language_model)
    allow_split(language_model)
    swap_forward(language_model.lm_head, head_forward)
    gather_as_one_unit(language_model.lm_head)
    for layer in language_model.model.layers:
        swap_forward(layer, decoder_layer_forward)
        gather_as_one_unit(layer)
    if unfused := unfused_parts(language_model):
        warnings.warn(f"qtrain.optimize left these on the plain path: {'; '.join(unfused)}.", stacklevel=2)
    return model


def is_optimized(model: nn.Module) -> bool:
    return is_swapped(language_model_of(model))


def learns_a_prompt(model: nn.Module) -> bool:
    configs = [part.active_peft_config for part in model.modules() if isinstance(part, PeftModel)]
    return any(config.is_prompt_learning or config.is_adaption_prompt for config in configs)


def why_not_optimized(adapted: nn.Module) -> str | None:
    if learns_a_prompt(adapted):
        return "it learns a prompt"
    model = language_model_of(adapted)
    name = stock_class(model).__name__
    if name not in _ARCHITECTURES or not stock_class(model).__module__.startswith("transformers.models."):
        return f"{name} is none of Llama, Mistral, Qwen2 and Qwen3 as transformers defines them"
    if model.config.hidden_act != "silu":
        return f"its activation is {model.config.hidden_act}, not silu"
    if model.config.attention_dropout:
        return "it uses attention dropout"
    for layer in model.model.layers:
        for block in (layer, getattr(layer, "self_attn", None), getattr(layer, "mlp", None)):
            if not type(block).__module__.startswith("transformers.models."):
                return f"it has {type(block).__name__} around a whole block"
    return None


def unfused_parts(model: Any) -> list[str]:
    if reason := why_not_fused_layers(model.model, {}):
        return [f"every layer, because of {reason}"]
    parts = set()
    for layer in model.model.layers:
        if not is_plain_mlp(layer.mlp):
            parts.add("MLPs with hooks or another activation")
        for name, module in layer.named_modules():
            name = name.rpartition(".")[2]
            if name in _PROJECTIONS and (reason := why_not_fused(module)):
                parts.add(reason)
            elif name.endswith("norm") and not is_plain_norm(module):
                parts.add(described(module) if plain_class(module) is Unknown else "trained norms")
    return sorted(parts)
