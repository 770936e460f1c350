"""What of an optimized model runs fused, and why the rest does not."""

from typing import NamedTuple, Self

from qtrain.fused import llama
from qtrain.fused.checks import why_not_attention, why_not_fused_loss, why_not_packed_by_masks
from qtrain.fused.leaf import modules_at
from qtrain.fused.state import ModelState, layer_state
from qtrain.layers.matmul.base import SharedInput
from qtrain.model_parts import is_classifier


class Report(NamedTuple):
    """Parts have names such as "layers.0.mlp" and "norm", and there are "attention", "packing" and "loss". A call can
    step aside for its arguments too."""

    fused: list[str]
    unfused: dict[str, str]  # each with the reason
    matmuls: dict[str, type[SharedInput]]  # of each group that the last call ran fused, such as "layers.0.qkv"
    is_all_llama: bool  # whether every layer runs whole

    @classmethod
    def of(cls, state: ModelState) -> Self:
        attention = why_not_attention(state, {})
        parts = {
            "attention": attention,
            "packing": attention and why_not_packed_by_masks(state, {}),
        }
        if not is_classifier(state.model):
            parts["loss"] = why_not_fused_loss(state, {})
        matmuls: dict[str, type[SharedInput]] = {}
        is_all_llama = not attention
        for path, module in modules_at(state.parts.decoder, state.fusion.around_layers).items():
            parts[path] = state.fusion.around_layers[path].why_not(module)
        unproved = {index: kind.unfused for kind in state.fusion.kinds for index in kind.indices}
        for index, layer in enumerate(state.parts.layers):
            own = layer_state(layer)
            modules = modules_at(layer, own.leaves)
            reasons = {path: own.leaves[path].why_not(module) for path, module in modules.items()}
            reasons |= unproved.get(own.index, {})
            parts |= {f"layers.{index}.{path}": reason for path, reason in reasons.items()}
            matmuls |= {f"layers.{index}.{group}": type(matmul) for group, matmul in own.matmuls.items()}
            leaves = {module: own.leaves[path] for path, module in modules.items()}
            is_all_llama = is_all_llama and own.is_llama and llama.is_plain(layer, leaves, len(own.leaves))
        unfused = {name: reason for name, reason in parts.items() if reason}
        return cls([name for name in parts if name not in unfused], unfused, matmuls, is_all_llama)

    @property
    def packs(self) -> bool:
        return "packing" not in self.unfused

    @property
    def shortfalls(self) -> list[str]:
        """Each reason once."""
        in_layers = {reason for name, reason in self.unfused.items() if name.startswith("layers")}
        wholes = [name for name in ("attention", "packing", "loss") if name in self.unfused]
        return [*(f"{name}, because of {self.unfused[name]}" for name in wholes), *sorted(in_layers)]
