"""Tells a caller who takes a quantized layer for a dense one what to do instead."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from qtrain.errors import QtrainError

_MERGES = ("merge_and_unload", "merge_adapter")

_guards: "WeakValueDictionary[tuple[Any, ...], WeightGuard]" = WeakValueDictionary()


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise QtrainError(
        "a quantized layer has no dense weight to read or change. To merge an adapter, call qtrain.merge(model); "
        "for the values, call layer.dequantize(). LoRA initialisations that use the base weight (PiSSA, OLoRA, "
        "LoftQ, CorDA) cannot work here: leave init_lora_weights at its default. "
        "A packed embedding cannot be resized or trained, but for LoRA and trainable_token_indices."
    )


def _hash_unless_for_vllm(tensor: Tensor) -> int:
    """TRL looks each weight up among the adapted ones before it sends any, and tells the model nothing else."""
    if sys._getframe(1).f_globals.get("__name__") == "trl.generation.vllm_generation":
        raise QtrainError(
            "use_vllm would give vLLM the packed weights, without the adapter. Leave it out, and the model samples "
            "for itself; or use vllm_mode='server' with a server that was started with --enable-lora"
        )
    return id(tensor)


class WeightGuard(Tensor):
    """What `QuantLinear.weight` returns: a shape, dtype and device with no values behind them.

    PEFT reads those three from every layer that it wraps. It also merges adapters, and initialises some, by writing
    to `weight`. Given a decoded copy it would succeed and change nothing, so any use of the values raises,
    but for those that give a copy of a dense weight too, or only read it: `weight[start:end]`, by which TRL's loss
    reads the head, and `weight[[ids]]` and `index_copy`, by which PEFT trains the rows of single tokens.

    Layers that share their stored tensors return the same object. Accelerate knows a tied head by that, and keeps it
    in one FSDP2 unit with its embedding.
    """

    _stored: Tensor
    _decode_rows: Callable[[slice], Tensor]

    @staticmethod
    def __new__(
        cls,
        stored: Tensor,
        shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
        decode_rows: Callable[[slice], Tensor],
    ) -> "WeightGuard":
        if (guard := _guards.get(key := (id(stored), shape, dtype, device))) is None:
            guard = _guards[key] = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
            guard._stored, guard._decode_rows = stored, decode_rows
        return guard

    @property
    def ds_status(self) -> Any:
        """Whether ZeRO-3 has gathered it, which TRL asks of any head."""
        return self._stored.ds_status  # type: ignore[attr-defined]

    def __getitem__(self, rows: Any) -> Tensor:
        if isinstance(rows, list):
            return self[:][rows]
        if not isinstance(rows, slice):
            _refuse()
        # It cannot be gathered here: ranks with unequal batches read it unequally often, and would hang.
        if isinstance(self._stored, DTensor) or (hasattr(self, "ds_status") and self.ds_status.name != "AVAILABLE"):
            raise QtrainError(
                "a quantized weight was read while it was sharded, as TRL's loss reads an untied head under FSDP2. "
                "Run TRL under ZeRO-3 or DDP, or use transformers' Trainer or qtrain train"
            )
        return self._decode_rows(rows)

    def index_copy(self, *args: Any, **kwargs: Any) -> Tensor:
        return self[:].index_copy(*args, **kwargs)

    __hash__ = _hash_unless_for_vllm
    __torch_dispatch__ = classmethod(_refuse)
    data = property(_refuse, _refuse)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightGuard(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


class FrozenParameter(nn.Parameter):
    __hash__ = _hash_unless_for_vllm

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if mode:
            raise QtrainError(
                "a quantized layer is frozen; name it in target_modules, not in modules_to_save. For experts, use "
                "target_parameters"
            )
        return self

    def detach(self) -> Tensor:
        """torch's `AveragedModel` would average these integers as floats, which scrambles them. It gets none."""
        is_averaged = sys._getframe(1).f_globals.get("__name__") == "torch.optim.swa_utils"
        return torch.empty(0, device=self.device) if is_averaged else super().detach()


@functools.cache
def guard_merges_over(packed: type[nn.Module]) -> None:
    """From now on, a PEFT tuner that is built over such layers refuses a merge before it has changed anything.

    PEFT merges layer by layer, so a `WeightGuard` would stop it only after the dense ones. It tells a model nothing
    when it wraps it, but torch announces each new child, and that is when the one tuner is given its guards.
    """

    def on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        is_tuner = name == "model" and all(hasattr(type(parent), method) for method in _MERGES)
        if is_tuner and child is not None and any(isinstance(part, packed) for part in child.modules()):
            vars(parent).update({method: functools.partial(_merge, parent, method, packed) for method in _MERGES})

    nn.modules.module.register_module_module_registration_hook(on_new_child)


def _merge(tuner: nn.Module, method: str, packed: type[nn.Module], *args: Any, **kwargs: Any) -> Any:
    bases = [base for part in tuner.modules() if (base := part._modules.get("base_layer")) is not None]
    if any(isinstance(part, packed) for base in bases for part in base.modules()):
        raise QtrainError(
            f"{method} cannot write into quantized layers, and has changed nothing. "
            "Call qtrain.merge(model), which returns a dense model"
        )
    return getattr(type(tuner), method)(tuner, *args, **kwargs)
