"""Swaps fused blocks into a model."""

import warnings
from typing import TypeVar

from peft import PeftModel
from torch import nn

from qtrain.attachments import attach, attached
from qtrain.checkpoints.record import attach_record
from qtrain.checkpoints.skeleton import refuse_experts
from qtrain.distributed.units import gather_as_one_unit
from qtrain.engine.engine import Engine, engine_of
from qtrain.errors import QtrainError
from qtrain.fused.causal_lm import backbone_forward, causal_lm_forward
from qtrain.fused.head import head_forward
from qtrain.fused.llama import decoder_layer_forward
from qtrain.fused.state import QUANT_DTYPES, LayerState
from qtrain.fused.stock import FAMILIES, stock_class
from qtrain.fused.swap import swap_forward
from qtrain.model_parts import language_model_of

Model = TypeVar("Model", bound=nn.Module)

_ARCHITECTURES = [f"{family}ForCausalLM" for family in FAMILIES]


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

    engine = engine_of(language_model) or Engine(language_model)
    engine.set_compute(compute)
    for module, forward in ((language_model, causal_lm_forward), (language_model.model, backbone_forward)):
        attach(module, engine)
        swap_forward(module, forward)
    swap_forward(language_model.lm_head, head_forward)
    gather_as_one_unit(language_model.lm_head)
    for layer in language_model.model.layers:
        attach(layer, attached(layer, LayerState) or LayerState())
        swap_forward(layer, decoder_layer_forward)
        gather_as_one_unit(layer)
    if unfused := engine.report().unfused_in_layers:
        warnings.warn(f"qtrain.optimize left these on the plain path: {'; '.join(unfused)}.", stacklevel=2)
    return model


def learns_a_prompt(model: nn.Module) -> bool:
    configs = [part.active_peft_config for part in model.modules() if isinstance(part, PeftModel)]
    return any(config.is_prompt_learning or config.is_adaption_prompt for config in configs)


def why_not_optimized(adapted: nn.Module) -> str | None:
    if learns_a_prompt(adapted):
        return "it learns a prompt"
    model = language_model_of(adapted)
    stock = stock_class(model.__class__)
    if (name := stock.__name__) not in _ARCHITECTURES or not stock.__module__.startswith("transformers.models."):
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
