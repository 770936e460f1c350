"""Which model a command works on."""

from dataclasses import dataclass
from typing import Literal

from qtrain.errors import QtrainError
from qtrain.rules import Rules

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(kw_only=True)
class ModelSettings:
    model: str | None = None
    """A Hub id, a folder or a .gguf file. An id may end in @revision. By default the adapter's base, or else
    SmolLM2-135M-Instruct."""
    quantize: str = "auto"
    """How to round a dense model as it loads: int4, int8, nf4, fp8, none, or rules such as down_proj=int8,nf4.
    auto: int4 for training, and what an adapter was trained on after."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """auto: float32 on a CPU, bfloat16 on a GPU that has it, else float16. A dense merge keeps the checkpoint's."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value == "":  # as an unset shell variable gives; taking the default would hide that
                raise QtrainError(f"{name} is empty")
        if self.quantize != "auto":
            Rules.parse("quantize", self.quantize, ("int4", "int8", "nf4", "fp8", "none"))
        if not 0 <= getattr(self, "seed", 0) < 2**31:
            raise QtrainError(f"seed must be at least 0 and below {2**31}")


@dataclass(kw_only=True)
class AdapterSettings(ModelSettings):
    adapter: str | None = None
    """A run's folder, one of its checkpoints, or any PEFT adapter."""
    allow_other_base: bool = False
    """Put the adapter on a model that is not the one that it was trained on, such as another quantization of it."""


@dataclass(kw_only=True)
class InspectSettings:
    """Print a checkpoint's formats, sizes and bits per weight."""

    model: str
    """A Hub id, a folder or a .gguf file."""
