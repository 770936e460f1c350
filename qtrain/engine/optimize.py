"""Swaps fused blocks into a model."""

import warnings
from typing import TypeVar

from peft import PeftModel
from torch import nn

from qtrain.checkpoints.bare_weights import bypass_fused_kernels
from qtrain.checkpoints.sharding import refuse_zero_init
from qtrain.engine.engine import Engine, engine_of
from qtrain.engine.proof import prove
from qtrain.errors import QtrainError
from qtrain.fused.mix import QUANT_DTYPES
from qtrain.model_parts import ModelParts, is_classifier, language_model_of

Model = TypeVar("Model", bound=nn.Module)


def optimize(model: Model, compute: str = "exact", memory_gib: float | None = None, cuda_graphs: bool = True) -> Model:
    """Run a decoder on fused kernels. Changes `model` in place and returns it.

    Call it after PEFT has wrapped the model and before sharding it. Parameters keep their names. It recognises modules
    by what they compute, and proves the result against transformers' own code on a small batch. Whatever fails keeps
    the plain path, and one warning says what that is. Each call checks again, and steps aside for any hook, module or
    argument that it does not know. Three things differ afterwards:

    - With `labels` and gradients enabled, the output has a loss and no logits.
    - `position_ids` that restart mark packed documents, which neither see nor predict each other.
    - A cache is returned only with `use_cache=True`, which `generate` passes.

    Args:
        model: a PEFT model, or a transformers causal language model or sequence classifier.
        compute: "exact" multiplies in the model's dtype, "int8" and "fp8" in 8 bits while training. "auto" tries a
            batch now and then, and takes as much of "int8" as is faster and keeps the gradient. It prints its choice.
        memory_gib: the most that training may hold, or `math.inf` for all that is free. Each batch then recomputes as
            few layers as fit, whether gradient checkpointing is on or off.
        cuda_graphs: whether training passes are replayed as CUDA graphs, where that is possible.
    """
    if compute not in (*QUANT_DTYPES, "auto"):
        raise QtrainError(f"compute is {compute!r}, but must be 'exact', 'int8', 'fp8' or 'auto'")
    if memory_gib is not None and not (isinstance(memory_gib, int | float) and memory_gib > 0):
        raise QtrainError(f"memory_gib is {memory_gib!r}, but must be a positive number")
    refuse_zero_init()
    language_model = language_model_of(model)
    if compute == "auto" and is_classifier(language_model):
        raise QtrainError("compute auto tries the next token's loss, which a classifier lacks; choose exact or int8")
    bypass_fused_kernels(language_model)
    try:
        if learns_a_prompt(model):
            raise QtrainError("it learns a prompt")
        engine = engine_of(language_model) or Engine.install(ModelParts.of(language_model), prove(language_model))
    except QtrainError as reason:
        if QUANT_DTYPES.get(compute):
            raise QtrainError(f"compute is {compute!r}, which needs a fused model, but {reason}") from None
        if memory_gib is not None:
            raise QtrainError(f"memory_gib needs a fused model, but {reason}") from None
        warnings.warn(f"qtrain.optimize left this model on the plain path: {reason}.", stacklevel=2)
        return model

    engine.set_compute(compute)
    engine.set_budget(memory_gib)
    engine.set_graphs(cuda_graphs, memory_gib)
    if unfused := engine.report().shortfalls:
        warnings.warn(f"qtrain.optimize left these on the plain path: {'; '.join(unfused)}.", stacklevel=2)
    return model


def learns_a_prompt(model: nn.Module) -> bool:
    configs = [part.active_peft_config for part in model.modules() if isinstance(part, PeftModel)]
    return any(config.is_prompt_learning or config.is_adaption_prompt for config in configs)
