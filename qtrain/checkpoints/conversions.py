"""Dense tensors that transformers does more to than rename, such as a stored `qkv` that its model holds as three."""

import copy
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from qtrain.checkpoints.experts import stacks_experts
from qtrain.checkpoints.messages import library_errors_as
from qtrain.checkpoints.tensors import Tensors


def converters_of(model: PreTrainedModel) -> list[WeightConverter]:
    """Less those that join experts' layers, which may be quantized. `join_experts` does that."""
    rules = get_model_conversion_mapping(model)
    return [rule for rule in rules if isinstance(rule, WeightConverter) and not stacks_experts(rule)]


def convert(tensors: Tensors, model: PreTrainedModel, rules: list[WeightConverter]) -> set[str]:
    """Let the renamed `tensors` be taken in the model's form, and return the names that `rules` make."""
    known, made = model.state_dict().keys() if rules else (), set()
    sources: dict[str, dict[str, str]] = {}  # by the first tensor that they make: their names and patterns
    for name in sorted(tensors.remaining(), key=dot_natural_key) if rules else ():  # a rule may stack them in turn
        first, pattern = rename_source_key(name, [], rules)
        if pattern and first in known:
            sources.setdefault(first, {})[name] = pattern
    skeleton = copy.deepcopy(model) if sources else model  # a rule may read shapes, from layers that are packed by then
    for first, patterns in sources.items():
        rule = next(rule for rule in rules if set(patterns.values()) <= set(rule.source_patterns))
        names = [first.replace(rule.target_patterns[0], target) for target in rule.target_patterns]
        makers = {name: partial(_converted, skeleton, rule, patterns, first, name) for name in names}
        tensors.combine(list(patterns), makers)
        made.update(names)
    return made


def reverted(tensors: dict[str, Tensor], model: PreTrainedModel) -> dict[str, Tensor]:
    """Some that `convert` made, as a checkpoint holds them."""
    return revert_weight_conversion(model, tensors) if tensors else {}


def _converted(
    model: PreTrainedModel, rule: WeightConverter, patterns: dict[str, str], first: str, name: str, *stored: Tensor
) -> Tensor:
    rule = copy.deepcopy(rule)  # it collects its inputs
    for (source, pattern), tensor in zip(patterns.items(), stored, strict=True):
        rule.add_tensor(first, source, pattern, tensor)
    with library_errors_as(f"transformers cannot make {name} from {', '.join(patterns)}"):
        made = rule.convert(first, model=model, config=model.config)[name]
    return made[0] if isinstance(made, list) else made
