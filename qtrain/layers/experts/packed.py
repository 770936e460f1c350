"""Packs an experts module where it stands. It keeps its class's name, its activation and its biases.

PEFT adapts a projection by wrapping the module, and adds `B @ A` to the weights at each call. Around packed experts its
wrappers pass their factors down instead.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qtrain.errors import QtrainError
from qtrain.formats.stack import Stack, decode_stacks
from qtrain.layers.experts.forward import Adapters, ExpertsForward, why_not_grouped
from qtrain.layers.experts.linear import Factors
from qtrain.layers.experts.share import share_of, wherever_held, whole_count
from qtrain.layers.experts.stacks import (
    CHILDREN,
    Outline,
    QuantStack,
    has_output_norm,
    is_experts,
    packed_stacks,
    projection_names,
    projection_shape,
    stacks_of,
)


class PackedExperts:
    """The first base of their class."""

    def __getattr__(self: Any, name: str) -> Any:
        """PEFT takes a Parameter's shape from `ds_shape`, as of one that DeepSpeed has partitioned."""
        value = nn.Module.__getattr__(self, name)
        if name in CHILDREN and packed_stacks(self, name) and "ds_shape" not in vars(value):
            _, *sizes = projection_shape(self, name)
            vars(value)["ds_shape"] = torch.Size([whole_count(self), *sizes[:: -1 if self.is_transposed else 1]])
        return value

    @torch.compiler.disable
    def forward(self: Any, *args: Tensor, adapters: Adapters | None = None, **kwargs: Tensor) -> Tensor:
        if reason := why_not_grouped(self):
            raise QtrainError(f"{reason} cannot run beside packed ones; load the model without quantizing any of them")
        return wherever_held(self, ExpertsForward(self, adapters or {}, None), *in_order(args, kwargs))


class PassingFactors:
    """The first base of a wrapper's class."""

    def forward(self: Any, x: Tensor, *args: Any, adapters: Adapters | None = None, **kwargs: Any) -> Tensor:
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        return self.base_layer(x, *args, adapters={**(adapters or {}), self.parameter_name: factors_of(self)}, **kwargs)


def pack(experts: Any, projection: str, stacks: Sequence[Stack], dtype: torch.dtype) -> None:
    """`stacks` is the projection whole, or gate and then up. Each has `[out, in]` weights, even for gpt-oss."""
    if has_output_norm(experts):
        raise QtrainError("experts that have a norm on their outputs cannot be packed; load a dense model")
    if len(stacks) > 1 and not vars(experts).get("is_concatenated", True):
        raise QtrainError("this model interleaves gate and up, but the checkpoint holds them apart")
    _adapt_wrappers_from_now_on()
    for name, stack in zip(CHILDREN[projection][len(stacks) - 1], stacks, strict=True):
        experts.add_module(name, QuantStack(stack, dtype))
    setattr(experts, projection, Outline(stacks[0].tensors[0].new_zeros(stacks[0].experts, dtype=torch.uint8), False))
    _extend(experts, PackedExperts)


def require_packed(model: nn.Module) -> None:
    """Only packed experts run our forward, and so can be shared among ranks."""
    for path, experts in model.named_modules():
        for name in projection_names(experts) if is_experts(experts) else ():
            if not packed_stacks(experts, name):
                raise QtrainError(f"expert parallelism needs packed experts, but {path}.{name} is dense; pass quantize")


def dequantized(experts: Any, projection: str, dtype: torch.dtype) -> Tensor:
    """As the stock module's Parameter."""
    device = getattr(experts, projection).device
    dense = decode_stacks([stack.to(device) for stack in stacks_of(experts, projection)], dtype)
    return (dense.mT if experts.is_transposed else dense).contiguous()


def factors_of(wrapper: Any) -> list[Factors]:
    """Of its active adapters. PEFT stores A expert after expert, but B rank after rank."""
    names = [] if wrapper.disable_adapters or wrapper.merged else wrapper.active_adapters
    share, factors = share_of(wrapper.get_base_layer()), []
    for name in filter(wrapper.lora_A.__contains__, names):
        A = wrapper.lora_A[name].weight.unflatten(0, (-1, wrapper.r[name]))
        B = wrapper.lora_B[name].weight.unflatten(1, (wrapper.r[name], -1)).permute(2, 0, 1)
        for factor in (A, B):
            if share and factor.requires_grad and torch.is_grad_enabled():  # every rank's tokens add to its gradient
                factor.register_hook(lambda grad: grad / share.size)
        if isinstance(scale := wrapper.scaling[name], Tensor):
            raise QtrainError("the scale of an adapter on experts must be a number, as in PEFT, and not a tensor")
        factors.append(Factors(A, B, scale))
    return factors


def in_order(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tokens, their experts and their weights. Families name them differently, but only the second is integers."""
    x, *rest = *args, *kwargs.values()
    return [x, *sorted(rest, key=torch.is_floating_point)]


def unextended(kind: Any) -> Any:
    """The library's own class."""
    return kind.__bases__[1] if kind.__bases__[0] in (PackedExperts, PassingFactors) else kind


def _extend(module: nn.Module, base: type) -> None:
    if not isinstance(module, base):
        module.__class__ = _extended(type(module), base)  # type: ignore[arg-type]


@functools.cache
def _extended(stock: type, base: type) -> type:
    return type(stock.__name__, (base, stock), {"__module__": stock.__module__})


@functools.cache
def _adapt_wrappers_from_now_on() -> None:
    """PEFT tells a module nothing when it wraps it, but torch announces each new child."""

    def on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "base_layer" and isinstance(child, PackedExperts | PassingFactors):
            if "parameter_name" not in vars(parent):
                raise QtrainError("packed experts take only LoRA, through target_parameters")
            if parent.parameter_name not in CHILDREN:
                raise QtrainError(f"packed experts take no adapter on {parent.parameter_name}; only on their matrices")
            _extend(parent, PassingFactors)

    nn.modules.module.register_module_module_registration_hook(on_new_child)
