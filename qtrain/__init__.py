"""LoRA fine-tuning over quantized models.

The public interface is `__all__` here, in `qtrain.distributed` and in `qtrain.kv`, and the `qtrain` command. All else
is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from qtrain.errors import QtrainError

if TYPE_CHECKING:
    from qtrain.checkpoints.load import load
    from qtrain.engine.optimize import optimize
    from qtrain.engine.phases import set_phase
    from qtrain.export.merge import merge
    from qtrain.layers.linear import QuantLinear

__all__ = ["QtrainError", "QuantLinear", "load", "merge", "optimize", "set_phase"]

# Imported on first use, so that `QuantLinear` and `qtrain --help` do not wait for transformers.
_HOMES = {
    "QuantLinear": "qtrain.layers.linear",
    "load": "qtrain.checkpoints.load",
    "merge": "qtrain.export.merge",
    "optimize": "qtrain.engine.optimize",
    "set_phase": "qtrain.engine.phases",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qtrain' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
