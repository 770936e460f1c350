"""What of an optimized model runs fused, and why the rest does not."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from qtrain.fused.checks import running_layers, why_not_fused_layers
from qtrain.fused.leaves import why_not_fused_mlp, why_not_fused_norm
from qtrain.fused.lora_modules import why_not_fused
from qtrain.fused.state import layer_state
from qtrain.layers.matmul.base import Matmul


class Report(NamedTuple):
    """Parts have their names in the backbone, such as "layers.0.mlp". A call can step aside for its arguments too."""

    fused: list[str]
    unfused: dict[str, str]  # each with the reason
    matmuls: dict[str, type[Matmul]]  # of each group that the last call ran fused, such as "layers.0.qkv"

    @classmethod
    def of(cls, backbone: Any) -> Self:
        layers = {f"layers.{index}": layer for index, layer in enumerate(running_layers(backbone))}
        matmuls = {
            f"{name}.{group}": kind
            for name, layer in layers.items()
            for group, kind in layer_state(layer).matmuls.items()
        }
        if reason := why_not_fused_layers(backbone, {}):
            return cls([], {"layers": f"every layer, because of {reason}"}, matmuls)
        parts = {f"{name}.{part}": reason for name, layer in layers.items() for part, reason in _parts(layer)}
        fused = [name for name, reason in parts.items() if not reason]
        return cls(fused, {name: reason for name, reason in parts.items() if reason}, matmuls)

    @property
    def reasons(self) -> list[str]:
        return sorted(set(self.unfused.values()))


def _parts(layer: Any) -> Iterator[tuple[str, str | None]]:
    block = layer.self_attn
    for group in (("q_proj", "k_proj", "v_proj"), ("o_proj",)):  # one linear takes its whole group with it
        reasons = {f"self_attn.{name}": why_not_fused(getattr(block, name)) for name in group}
        yield from ((name, own or next(filter(None, reasons.values()), None)) for name, own in reasons.items())
    yield "mlp", why_not_fused_mlp(layer.mlp)
    yield from ((name, why_not_fused_norm(part)) for name, part in layer.named_modules() if name.endswith("norm"))
