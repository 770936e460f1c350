"""Which of a checkpoint's tensors make which expert's weight.

The model holds each projection of all its experts as one 3-D Parameter. A checkpoint holds that stack as it is, or a
linear layer for each expert, as `experts.7.down_proj`, or two, as `experts.7.gate_proj` and `experts.7.up_proj`.
Names are those that `tensor_renamer` gives.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightTransform

from qtrain.checkpoints.split_layers import HALVES
from qtrain.checkpoints.tensors import Shapes, Tensors
from qtrain.errors import QtrainError
from qtrain.layers.experts.share import Share, held_shares, keep_share, share_of, whole_count
from qtrain.layers.experts.stacks import is_experts, projection_names, projection_shape

_IN_LAYER = re.compile(r"(?P<layer>(?P<module>.+)\.(?P<expert>\d+)\.(?P<part>\w+))\.")
_PART_IN_RULE = re.compile(r"experts\\?\.\*\\?\.(\w+)\\?\.weight\$?$")


@dataclass(frozen=True)
class ExpertWeights:
    """One projection of a layer's experts."""

    module: str  # the experts' path
    projection: str
    shape: tuple[int, int, int]  # `[experts, out, in]`
    is_transposed: bool  # the model's Parameter is `[experts, in, out]`
    parts: tuple[str, ...]  # each expert's linear layers, which lie side by side along the outputs
    is_stacked: bool  # the checkpoint has no such layers, but the Parameter itself
    first: int = 0  # the first one's number, where the model holds only a share of the experts

    @property
    def name(self) -> str:
        """The Parameter's."""
        return f"{self.module}.{self.projection}"

    @property
    def parameter_shape(self) -> tuple[int, int, int]:
        count, outputs, inputs = self.shape
        return (count, inputs, outputs) if self.is_transposed else self.shape

    def layers(self, part: str) -> list[str]:
        """By expert."""
        return [f"{self.module}.{expert}.{part}" for expert in range(self.first, self.first + self.shape[0])]

    def layer_shapes(self) -> Shapes:
        """Part after part."""
        shape = self.shape[1] // len(self.parts), self.shape[2]
        return {layer: shape for part in self.parts for layer in self.layers(part)}

    def out_by_in(self, weight: Tensor) -> Tensor:
        """A view of the Parameter as `[experts, out, in]`, or the reverse."""
        return weight.mT if self.is_transposed else weight

    def by_layer(self, weight: Tensor) -> dict[str, Tensor]:
        """Views of the Parameter as each layer's `[out, in]` weight."""
        pieces = zip(self.parts, self.out_by_in(weight).chunk(len(self.parts), dim=1), strict=True)
        return {layer: piece[index] for part, piece in pieces for index, layer in enumerate(self.layers(part))}


def expert_weights(model: PreTrainedModel, stored: Iterable[str] | None = None) -> list[ExpertWeights]:
    """As a checkpoint with the tensors `stored` holds them. Without one, as layers under their family's own names."""
    if not (modules := {path: module for path, module in model.named_modules() if is_experts(module)}):
        return []
    rules = list(filter(stacks_experts, get_model_conversion_mapping(model)))
    found = [match for name in stored or () if (match := _IN_LAYER.match(name))]
    parts, layers = {match.group("module", "part") for match in found}, {match["layer"] for match in found}

    def described(path: str, experts: Any, projection: str) -> ExpertWeights:
        spellings = _spellings(experts, projection, rules)
        held = [names for names in spellings if stored is None or any((path, name) in parts for name in names)]
        if not held and any((path, half) in parts for half in HALVES.get(projection, ())):
            # GPTQModel cuts the rows in the middle, and llm-compressor takes every other one.
            raise QtrainError(
                f"{path} interleaves gate and up, but the checkpoint holds them apart, which tools do in different "
                "ways; load the model's own release"
            )
        shape, count, share = projection_shape(experts, projection), whole_count(experts), share_of(experts)
        form = experts.is_transposed, (held or spellings[-1:])[0], not held
        weights = ExpertWeights(path, projection, shape, *form, share.among(count).start if share else 0)
        if found and held and (missing := [layer for layer in weights.layer_shapes() if layer not in layers]):
            raise QtrainError(f"config.json counts {count} experts, but the checkpoint has nothing of {missing[0]}")
        return weights

    return [described(path, module, name) for path, module in modules.items() for name in projection_names(module)]


def read_only_share(model: PreTrainedModel, tensors: Tensors, share: Share) -> None:
    """Take the other experts out of a skeleton, and out of its checkpoint before anything of theirs is read."""
    keep_share(model, share)
    counts = {path: whole_count(experts) for path, experts in held_shares(model).items()}
    for name in tensors.remaining():
        if (match := _IN_LAYER.match(name)) and (count := counts.get(match["module"])):
            if (expert := int(match["expert"])) < count and expert not in range(count)[share.among(count)]:
                tensors.combine([name], {})
        elif count := counts.get(name.rpartition(".")[0]):
            tensors.combine([name], {name: partial(_share_of_stack, name, share, count)})


def _share_of_stack(name: str, share: Share, count: int, stack: Tensor) -> Tensor:
    if stack.shape[:1] != (count,):
        raise QtrainError(f"{name} has shape {list(stack.shape)}, but config.json counts {count} experts")
    return stack[share.among(count)]


def has_expert_layers(model: PreTrainedModel) -> bool:
    """Whether transformers saves this family's experts as layers, and not as stacks."""
    return any(map(stacks_experts, get_model_conversion_mapping(model)))


def stacks_experts(rule: WeightTransform) -> bool:
    """Whether this rule of transformers' does no more than join the experts' layers."""
    operations = [type(operation) for operation in getattr(rule, "operations", ())]
    is_plain = operations in ([MergeModulelist], [MergeModulelist, Concatenate])
    return is_plain and all(map(_PART_IN_RULE.search, rule.source_patterns))


def _spellings(experts: Any, projection: str, rules: list[WeightTransform]) -> list[tuple[str, ...]]:
    """The family's own, as Mixtral's `w1` and `w3`; those that tools give every family; and the projection whole."""
    own = [rule.source_patterns for rule in rules if rule.target_patterns[0].endswith(f".{projection}")]
    halves = [HALVES[projection]] if projection in HALVES and vars(experts).get("is_concatenated", True) else []
    return [*(tuple(_PART_IN_RULE.findall(name)[0] for name in names) for names in own), *halves, (projection,)]
