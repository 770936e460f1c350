"""The settings of `qtrain merge` and `quantize`, which write a model."""

import math
from dataclasses import dataclass, field
from typing import Literal

from qtrain.errors import QtrainError
from qtrain.settings.checks import require_at_least
from qtrain.settings.data import DataSettings, Sources
from qtrain.settings.model import AdapterSettings


@dataclass(kw_only=True)
class MergeSettings(DataSettings, AdapterSettings):
    """Write the model with its adapter merged in: dense, in the base's own format, or for llama.cpp."""

    output_dir: str
    """Must be new or empty."""
    format: Literal["dense", "source", "gguf", "gguf-lora", "vllm-lora"] = "dense"
    """source: the kind of checkpoint that was loaded. gguf: for llama.cpp and Ollama. gguf-lora, vllm-lora:
    the adapter alone, as llama.cpp or vLLM reads it."""
    gguf_type: str | None = None
    """As llama.cpp names it, such as Q8_0 or Q4_K_M. By default a GGUF base's own types, and else Q8_0."""
    layout: Literal["auto", "gptq"] = "auto"
    """For source, of a base that is rounded at load to int4 or int8. auto: compressed-tensors, if vLLM would load
    that, and else GPTQ. gptq: always GPTQ, as GPTQModel reads it."""

    data: Sources = None
    """Calibration text for source and gguf, in any form that training takes. The training data serves best."""
    windows: int = 32
    """How many stretches of max_length tokens to calibrate on."""
    seed: int = 0
    """For drawing them from all over the data, and for rounding."""
    eval_data: Sources = None
    """The data on which to measure how much of the adapter's gain is kept. By default, other examples of data."""
    eval_split: str = "test"
    """The split of eval_data, if that is a Hub data set."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "windows")
        if self.format.endswith("-lora") and not self.adapter:
            raise QtrainError(f"the format {self.format} holds only an adapter; pass --adapter")


@dataclass(kw_only=True)
class QuantizeSettings(DataSettings):
    """Quantize a dense model with GPTQ or QuIP#, calibrated on some text."""

    model: str = field()
    """A Hub id or a folder."""
    data: str | list[str] = field()
    """The calibration text: any file or Hub data set that training takes."""
    quantize: Literal["none"] = field(default="none", init=False)
    template_date: str | None = "2025-01-01"
    """The date that a chat template prints. It is fixed, so that a run can be continued on another day."""
    output_dir: str
    """Must be new or empty. After an interruption, the same command continues the work."""
    method: Literal["gptq", "quip"]
    """gptq is what most servers read, and the faster to train over. quip loses less, above all at 2 and 3 bits."""
    bits: int
    """2, 3 or 4, or for gptq also 8."""
    keep_dense: list[str] = field(default_factory=list)
    """Layers or whole blocks to leave as they are, as in [down_proj,layers.0]. The embedding and head always are."""

    windows: int = 128
    """How many stretches of max_length tokens to calibrate on."""
    shuffle: bool = True
    """Draw them from all over the data, and not from its start."""
    seed: int = 0
    """For that, and for quip's transforms."""
    eval_data: Sources = None
    """The text on which to measure perplexity. By default, other windows of data."""
    eval_split: str = "test"
    """The split of eval_data, if that is a Hub data set."""
    eval_windows: int = 16
    """How many windows to measure it on."""
    damping: float = 0.01
    """Added to each Hessian's diagonal, as a share of its mean."""

    layout: Literal["auto", "gptq"] = "auto"
    """gptq: auto is compressed-tensors, if vLLM would load that, and else GPTQ's own. gptq is always that."""
    group_size: int = 128
    """gptq: inputs that share a scale; -1 for all."""
    act_order: bool = True
    """gptq: round the largest inputs' columns first, which loses less."""
    symmetric: bool = False
    """gptq: fix every zero point at the middle code, for readers that need that, or do not know gptq_v2."""
    tune_epochs: int = 0
    """quip: passes over the windows that tune each block's sign vectors."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "windows", "eval_windows")
        require_at_least(self, 0, "tune_epochs")
        if self.bits not in (widths := (2, 3, 4, 8) if self.method == "gptq" else (2, 3, 4)):
            raise QtrainError(f"bits is {self.bits}, but {self.method} takes {', '.join(map(str, widths))}")
        if self.group_size < 1 and self.group_size != -1:
            raise QtrainError(f"group_size is {self.group_size}, but must be at least 1, or -1 for all inputs")
        if not 0 < self.damping < math.inf:
            raise QtrainError(f"damping is {self.damping}, but must be above 0")
        for name in ("tune_epochs",) if self.method == "gptq" else ("layout", "group_size", "act_order", "symmetric"):
            if getattr(self, name) != getattr(QuantizeSettings, name):
                raise QtrainError(f"{name} is set, but the method {self.method} has no use for it")
