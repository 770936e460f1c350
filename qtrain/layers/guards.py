"""Tensors that tell a caller who takes a quantized layer for a dense one what to do instead."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from qtrain.errors import QtrainError


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise QtrainError(
        "a quantized layer has no dense weight to read or change. To merge an adapter, call qtrain.merge(model); "
        "for the values, call layer.dequantize(). LoRA initialisations that use the base weight (PiSSA, OLoRA, "
        "LoftQ, CorDA) cannot work here: leave init_lora_weights at its default. If PEFT's own merge raised this "
        "and the adapter also covers the embedding, PEFT has merged that part already: load the model again first. "
        "A packed embedding cannot be resized or trained, but for LoRA."
    )


class WeightGuard(Tensor):
    """What `QuantLinear.weight` returns: a shape, dtype and device with no values behind them.

    PEFT reads those three from every layer that it wraps. It also merges adapters, and initialises some, by writing
    to `weight`. Given a decoded copy it would succeed and change nothing, so any use of the values raises,
    but for those that give a copy of a dense weight too, or only read it: `weight[start:end]`, by which TRL's loss
    reads the head, and `weight[[ids]]` and `index_copy`, by which PEFT trains the rows of single tokens.
    """

    _decode_rows: Callable[[slice], Tensor]

    @staticmethod
    def __new__(
        cls, shape: tuple[int, int], dtype: torch.dtype, device: torch.device, decode_rows: Callable[[slice], Tensor]
    ) -> "WeightGuard":
        guard = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        guard._decode_rows = decode_rows
        return guard

    def __getitem__(self, rows: Any) -> Tensor:
        if isinstance(rows, list):
            return self[:][rows]
        return self._decode_rows(rows) if isinstance(rows, slice) else _refuse()

    def index_copy(self, *args: Any, **kwargs: Any) -> Tensor:
        return self[:].index_copy(*args, **kwargs)

    __torch_dispatch__ = classmethod(_refuse)
    data = property(_refuse, _refuse)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightGuard(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


class FrozenParameter(nn.Parameter):
    def requires_grad_(self, mode: bool = True) -> Tensor:
        if mode:
            raise QtrainError("a quantized layer is frozen; name it in target_modules, not in modules_to_save")
        return self
