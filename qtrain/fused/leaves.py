"""Runs norms, linears and the gated MLP on the fused operations, or by their own forward where only that will do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from qtrain.fused.lora_modules import read_group, why_not_fused
from qtrain.fused.state import LayerState
from qtrain.fused.stock import Unknown, described, family_of, plain_class
from qtrain.layers.frozen import compute_dtype_of
from qtrain.layers.matmul.eight_bit import EightBits
from qtrain.ops.linear import lora_linear
from qtrain.ops.mlp import Linears, gated_mlp
from qtrain.ops.rms_norm import Norm


class LayerCall(NamedTuple):
    """One call of one layer."""

    state: LayerState
    quant_dtype: torch.dtype | None

    def read(self, name: str, linears: Sequence[nn.Module], x: Tensor) -> Linears:
        """`name` is the group's within the layer. A run's state stores its outliers under it."""
        bits = EightBits(self.quant_dtype, compute_dtype_of(x), self.state.outliers[name]) if self.quant_dtype else None
        group, tensors = read_group(linears, x, bits)
        self.state.matmuls[name] = type(group.matmul)
        return group, tensors


def run_norm(norm: nn.Module, x: Tensor) -> Tensor:
    return (_read_norm(norm) or norm)(x)


def run_linears(
    call: LayerCall, name: str, linears: Sequence[nn.Module], x: Tensor, norm: nn.Module | None = None
) -> tuple[Tensor, Tensor]:
    """Return their outputs for `norm(x)`, side by side, and the residual."""
    is_fused = not any(map(why_not_fused, linears))
    if is_fused and norm is not None and (plain := _read_norm(norm)):
        return lora_linear(x, *call.read(name, linears, x), plain)
    normed = x if norm is None else run_norm(norm, x)
    if is_fused:
        return lora_linear(normed, *call.read(name, linears, normed))[0], x
    return torch.cat([linear(normed.contiguous()) for linear in linears], dim=-1), x


def run_mlp(
    call: LayerCall, mlp: Any, norm: nn.Module, x: Tensor, addend: Tensor | None = None, backward_only: bool = False
) -> tuple[Tensor, Tensor]:
    """Return `mlp(norm(x + addend))` and the residual."""

    def groups(x: Tensor) -> tuple[Linears, Linears]:
        return call.read("gate_up", [mlp.gate_proj, mlp.up_proj], x), call.read("down", [mlp.down_proj], x)

    is_fused = not why_not_fused_mlp(mlp)
    if is_fused and (plain := _read_norm(norm)):
        return gated_mlp(x, *groups(x), plain, addend, backward_only)
    normed = run_norm(norm, residual := x if addend is None else x + addend)
    return gated_mlp(normed, *groups(normed), backward_only=backward_only)[0] if is_fused else mlp(normed), residual


def why_not_fused_norm(norm: nn.Module) -> str | None:
    if family_of(norm, "RMSNorm") and not norm.weight.requires_grad:
        return None
    return described(norm) if plain_class(norm) is Unknown else "trained norms"


def why_not_fused_mlp(mlp: Any) -> str | None:
    is_known = family_of(mlp, "MLP") and isinstance(mlp.act_fn, nn.Module)
    if not is_known or plain_class(mlp.act_fn) not in (SiLUActivation, nn.SiLU):
        return "MLPs with hooks or another activation"
    return why_not_fused(mlp.gate_proj) or why_not_fused(mlp.up_proj) or why_not_fused(mlp.down_proj)


def _read_norm(norm: Any) -> Norm | None:
    return None if why_not_fused_norm(norm) else Norm(norm.weight, norm.variance_epsilon)
