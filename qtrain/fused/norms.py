"""RMSNorm, by any name: times `w`, `1 + w` or nothing, and perhaps a gate."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qtrain.fused.leaf import Call, Leaf, Scope, is_close
from qtrain.fused.stock import Snapshot
from qtrain.fused.swap import Forward
from qtrain.ops.gated_norm import gated_rms_norm
from qtrain.ops.rms_norm import Norm


@dataclass(frozen=True)
class RmsNorm(Leaf):
    weight: str | None  # its parameter's name
    eps: float
    offset: float
    is_gated: bool  # by the SiLU of a second input

    @classmethod
    def recognize(cls, norm: nn.Module, call: Call) -> Self | None:
        weights, inputs = dict(norm.named_parameters()), call.args
        if norm._modules or len(weights) > 1 or call.kwargs or len(inputs) not in (1, 2):
            return None
        if not all(torch.is_tensor(x) and x.is_floating_point() and x.shape == inputs[0].shape for x in inputs):
            return None
        name, weight = next(iter(weights.items()), (None, torch.ones(inputs[0].shape[-1:])))
        if weight.shape != inputs[0].shape[-1:] or inputs[0].ndim < 2:
            return None

        # Rows from far below eps to far above, and off centre, which a LayerNorm would undo.
        x = (torch.randn(inputs[0].shape) + 0.5) * 10 ** torch.empty(*inputs[0].shape[:-1], 1).uniform_(-5, 3)
        gates = [5 * torch.randn(x.shape) for _ in inputs[1:]]
        actual, gate = norm(x, *gates), F.silu(gates[0]) if gates else 1
        snapshot = Snapshot.of(norm)
        for eps in (value for value in snapshot.settings.values() if isinstance(value, float)):
            for offset in (0.0, 1.0) if name and not gates else (0.0,):
                if is_close(actual, F.rms_norm(x, weight.shape, offset + weight, eps) * gate) and (name or not gates):
                    return cls(snapshot, name, eps, offset, bool(gates))
        return None

    @property
    def name(self) -> str:
        factor = "no weight" if not self.weight else "1 + w" if self.offset else "w"
        return f"{'gated ' * self.is_gated}RMSNorm, {factor}"

    def why_not(self, module: Any) -> str | None:
        reason = self.snapshot.why_not(module)
        weights = module.parameters() if reason else filter(torch.is_tensor, module._parameters.values())
        return "trained norms" if any(weight.requires_grad for weight in weights) else reason

    def operation(self, module: Any) -> Norm:
        return Norm(module._parameters[self.weight] if self.weight else None, self.eps, self.offset)

    def forward(self, scope: Scope, module: Any, stock_forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 + self.is_gated or self.why_not(module):
            return stock_forward(*args, **kwargs)
        x, norm = args[0], self.operation(module)
        if not _keeps_dtype(x, norm.weight):
            return stock_forward(*args)
        return gated_rms_norm(x, args[1], module._parameters[self.weight], self.eps) if args[1:] else norm(x, x.dtype)


def _keeps_dtype(x: Tensor, weight: Tensor | None) -> bool:
    """Families differ in which of two dtypes they return. Under autocast the next matmul takes either."""
    return weight is None or weight.dtype == x.dtype or torch.is_autocast_enabled(x.device.type)
