"""What of an optimized model runs fused, and why the rest does not."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from qtrain.fused.checks import running_layers, unknown_loss_function, why_not_fused_layers, why_not_fused_loss
from qtrain.fused.leaves import why_not_fused_mlp, why_not_fused_norm
from qtrain.fused.lora_modules import why_not_fused
from qtrain.fused.state import layer_state
from qtrain.layers.matmul.base import Matmul


class Report(NamedTuple):
    """Parts have names such as "layers.0.mlp", "norm" and "loss". A call can step aside for its arguments too."""

    fused: list[str]
    unfused: dict[str, str]  # each with the reason
    matmuls: dict[str, type[Matmul]]  # of each group that the last call ran fused, such as "layers.0.qkv"

    @classmethod
    def of(cls, model: Any) -> Self:
        parts: dict[str, Any] = {}
        matmuls: dict[str, type[Matmul]] = {}
        if reason := why_not_fused_layers(model.model, {}):
            parts = dict.fromkeys(("layers", "norm", "loss"), f"every layer, because of {reason}")
        for index, layer in enumerate(running_layers(model.model)):
            parts |= {} if reason else {f"layers.{index}.{name}": why_not for name, why_not in _parts(layer)}
            matmuls |= {f"layers.{index}.{group}": kind for group, kind in layer_state(layer).matmuls.items()}
        loss = why_not_fused_loss(model, {}) or unknown_loss_function(model)
        parts = {"norm": why_not_fused_norm(model.model.norm), "loss": loss} | parts
        unfused = {name: why_not for name, why_not in parts.items() if why_not}
        return cls([name for name in parts if name not in unfused], unfused, matmuls)

    @property
    def unfused_in_layers(self) -> list[str]:
        """The reasons, each once."""
        return sorted({reason for name, reason in self.unfused.items() if name.startswith("layers")})


def _parts(layer: Any) -> Iterator[tuple[str, str | None]]:
    block = layer.self_attn
    for group in (("q_proj", "k_proj", "v_proj"), ("o_proj",)):  # one linear takes its whole group with it
        reasons = {f"self_attn.{name}": why_not_fused(getattr(block, name)) for name in group}
        yield from ((name, own or next(filter(None, reasons.values()), None)) for name, own in reasons.items())
    yield "mlp", why_not_fused_mlp(layer.mlp)
    yield from ((name, why_not_fused_norm(part)) for name, part in layer.named_modules() if name.endswith("norm"))
