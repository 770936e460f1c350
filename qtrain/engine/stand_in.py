"""A copy of a model that is cheap to run: its modules and settings, with random weights, in float32 on the CPU.

So a proof is exact, takes as long for 70B parameters as for 7B, needs no weights, and comes out alike on every rank.
"""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from qtrain.attachments import detach_all
from qtrain.checkpoints.bare_weights import bypass_fused_kernels
from qtrain.formats.base import Format, NativeMatmul, Weight, add_into
from qtrain.fused.stock import stock_class
from qtrain.layers.experts.packed import unextended
from qtrain.layers.experts.routers import router_modules
from qtrain.layers.experts.share import whole_count
from qtrain.layers.experts.stacks import QuantStack, is_experts, projection_names, projection_shape
from qtrain.layers.linear import QuantLinear
from qtrain.model_parts import unwrapped

_MOST_DENSE = 2**22  # weights in a linear; larger ones stand in as a product of thin matrices
_RANK = 64
_SPANS = ("window", "chunk_size")  # settings so named are made small enough to act on a small batch
_LEAST_SPAN = 3
_PLAINEST = {"_experts_implementation_internal": "eager", "output_router_logits": False}
_EXPERT_WIDTH = 8
_ADAPTER = LoraConfig(r=2, init_lora_weights=False)


@dataclass(frozen=True)
class LowRank(Format):
    name = "low rank"
    tensor_names = ("left", "right")
    code_bits = 0

    def decode_into(self, out: Tensor, tensors: Sequence[Tensor]) -> None:
        out.copy_((tensors[0] @ tensors[1]).T)

    @property
    def native_matmul(self) -> NativeMatmul:
        return NativeMatmul(_low_rank_matmul, list)


def _low_rank_matmul(x: Tensor, weight: Weight, backward: bool, addend: Any, out: Any, **_: Any) -> Tensor:
    left, right = weight.tensors
    return add_into(out, x @ left @ right if backward else x @ right.T @ left.T, addend)


class StandIn:
    """It has no hooks, and no adapters until `adapt`."""

    def __init__(self, model: Any) -> None:
        self.originals: dict[nn.Module, nn.Module] = {}
        self._copies: dict[int, Any] = {}
        self._values, self._starts = torch.randn(2**16), itertools.count(0, 17)
        self._routers = set(router_modules(model).values())  # some are linears with a forward of their own
        self.model = self._copy(model)
        for weight in (x for part in router_modules(self.model).values() for x in part.parameters(recurse=False)):
            if weight.ndim == 2:  # or its scores would saturate and tie, and pass no gradient back
                weight.data = weight.data * weight.shape[1] ** -0.5
        bypass_fused_kernels(self.model)

        self._settings = [
            vars(each) for each in self._copies.values() if isinstance(each, nn.Module | PreTrainedConfig)
        ]
        spans: dict[int, int] = {}

        def shrunk(span: Any) -> Any:
            """Equal ones stay equal, and the others apart."""
            if isinstance(span, list):
                return list(map(shrunk, span))
            return spans.setdefault(span, _LEAST_SPAN + len(spans)) if type(span) is int and span > 1 else span

        for settings in self._settings:
            names = [name for name in settings if any(word in name for word in _SPANS) and "layers" not in name]
            settings.update({name: shrunk(settings[name]) for name in names})
            if "_attn_implementation_internal" in settings:  # the one that computes everything, soft caps too
                settings["_attn_implementation_internal"] = "eager"
            settings |= {name: value for name, value in _PLAINEST.items() if name in settings}

    def adapt(self, parent: nn.Module, paths: Iterable[str]) -> None:
        for path in paths:
            module, options = parent.get_submodule(path), {"config": _ADAPTER, "r": _ADAPTER.r, "lora_alpha": 1}
            if is_experts(module):
                for name in projection_names(module):
                    module = lora.ParamWrapper(module, "default", name, **options)
            else:
                module = lora.Linear(module, "default", **options)
            parent.set_submodule(path, module)

    def stop_dropout(self) -> None:
        for settings in self._settings:
            settings.update({name: 0.0 for name, rate in settings.items() if "drop" in name and type(rate) is float})
        for module in self.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0

    def _copy(self, value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            return copy.deepcopy(value, self._copies)
        if isinstance(value, QuantStack):
            return None
        if isinstance(value, nn.Module):
            if id(original := unwrapped(value)) not in self._copies:
                self._copies[id(original)] = module = self._copy_module(original)
                self.originals[module] = original
            return self._copies[id(original)]
        if isinstance(value, nn.Parameter):
            return nn.Parameter(self._random(*getattr(value, "ds_shape", value.shape)), requires_grad=False)
        if isinstance(value, Tensor):
            dtype = torch.float32 if value.is_floating_point() else value.dtype
            return torch.ones(value.shape, dtype=dtype) if value.is_meta else value.to("cpu", dtype, copy=True)
        if type(value) in (dict, OrderedDict):
            return type(value)((name, self._copy(part)) for name, part in value.items())
        return copy.copy(value) if isinstance(value, list | set) else value

    def _copy_module(self, original: Any) -> nn.Module:
        if isinstance(original, nn.Linear | Conv1D) and original not in self._routers:
            return self._linear(original)
        kind = unextended(stock_class(original.__class__))
        if isinstance(original, nn.Embedding) and "weight" not in original._parameters:  # it is packed
            return nn.Embedding.from_pretrained(self._random(original.num_embeddings, original.embedding_dim))
        module = object.__new__(kind)
        nn.Module.__init__(module)
        own = vars(original).keys() - vars(module).keys() - {"forward", "train"}
        for name in (*sorted(own), "_parameters", "_buffers", "_modules"):
            vars(module)[name] = self._copy(vars(original)[name])
        detach_all(module)
        if "gradient_checkpointing" in own:
            module.gradient_checkpointing = False
        if is_experts(module):
            self._narrow(module, original)
        return module

    def _narrow(self, experts: Any, original: Any) -> None:
        """As many experts, but far smaller. They have no packed stacks."""
        experts._modules = {name: child for name, child in experts._modules.items() if child is not None}
        (first, last), count = projection_names(original), whole_count(original)
        hidden = projection_shape(original, last)[1]
        for name, outputs, inputs in [
            (first, _EXPERT_WIDTH * (1 + experts.has_gate), hidden),
            (last, hidden, _EXPERT_WIDTH),
        ]:
            weight = self._random(count, outputs, inputs, spread=inputs**-0.5)
            setattr(experts, name, nn.Parameter(weight.mT if experts.is_transposed else weight, requires_grad=False))
            if experts.has_bias:
                setattr(experts, f"{name}_bias", nn.Parameter(self._random(count, outputs), requires_grad=False))

    def _linear(self, original: Any) -> nn.Module:
        sizes = (original.nf, original.nx) if isinstance(original, Conv1D) else None
        outputs, inputs = sizes or (original.out_features, original.in_features)
        if outputs * inputs <= _MOST_DENSE:
            linear = nn.Linear(inputs, outputs, device="meta")
            linear.weight = nn.Parameter(self._random(outputs, inputs, spread=inputs**-0.5), requires_grad=False)
        else:
            factors = self._random(outputs, _RANK, spread=_RANK**-0.5), self._random(_RANK, inputs, spread=inputs**-0.5)
            linear = QuantLinear(Weight(LowRank(outputs, inputs), factors), None, torch.float32)
        linear.bias = self._copy(original.bias)
        return linear

    def _random(self, *shape: int, spread: float = 0.5) -> Tensor:
        """Its rows overlap, so that it takes little memory and time."""
        strides = [1 + 6 * axis for axis in reversed(range(len(shape)))]
        size, start = 1 + sum(length * step for length, step in zip(shape, strides, strict=True)), next(self._starts)
        if start + size > len(self._values):
            self._values = torch.randn(2 * (start + size))
        return (spread * self._values[start : start + size]).as_strided(shape, strides)
