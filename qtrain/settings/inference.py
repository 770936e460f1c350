"""The settings of `qtrain eval`, `generate` and `calibrate-kv`."""

from dataclasses import dataclass, field

from qtrain.errors import QtrainError
from qtrain.settings.checks import require_at_least, require_kv_bits
from qtrain.settings.data import DataSettings, Sources
from qtrain.settings.model import AdapterSettings


@dataclass(kw_only=True)
class CacheSettings(AdapterSettings):
    kv_codebook: str | None = None
    """A file from calibrate-kv. Keys and values are then cached as its codes."""
    kv_window: int = 32
    """With kv_codebook, how many of the latest tokens are read exactly."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 0, "kv_window")
        if self.kv_window != CacheSettings.kv_window and not self.kv_codebook:
            raise QtrainError("kv_window is set, but there is no kv_codebook to use it with")


@dataclass(kw_only=True)
class EvalSettings(DataSettings, CacheSettings):
    """Print the loss and perplexity on the trained tokens of some data."""

    data: Sources = None
    """In any form that training takes. By default the held-out data of the adapter's run."""
    max_length: int | None = None
    """Longer examples are cut. By default, as the adapter's run cut its own."""
    backend: str = "auto"
    """How quantized layers multiply, as in training. stream serves a model larger than the GPU's memory."""


@dataclass(kw_only=True)
class GenerateSettings(CacheSettings):
    """Print the model's answer to a prompt."""

    prompt: str
    """Asked as the question of a question and answer row would be."""
    raw: bool | None = None
    """Continue the prompt as it stands. By default, if the adapter was trained on text or prompt/completion rows."""
    max_new_tokens: int = 256
    """The longest answer."""
    temperature: float = 0.0
    """0 always takes the likeliest token."""
    seed: int = 0
    """For sampling."""
    backend: str = "auto"
    """How quantized layers multiply: auto, decode, fused, fp8, stream, cpu, torch, or rules such as mlp=cpu,auto."""
    prefill: str | None = None
    """The same for the prompt, if that is to differ, as in --backend cpu --prefill stream."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "max_new_tokens")
        require_at_least(self, 0, "temperature")


@dataclass(kw_only=True)
class CalibrateKvSettings(DataSettings, AdapterSettings):
    """Train the codebooks for a KV cache of 1 to 4 bits a value."""

    data: str | list[str] = field()
    """The calibration text: any file or Hub data set that training takes."""
    output: str
    """The file to write, which must be new."""
    bits: int
    """1, 2 or 4, for each cached value."""
    tokens: int = 16384
    """How many to calibrate on, in windows of max_length or 1,024, whichever is less."""
    iterations: int = 25
    """Of k-means."""
    seed: int = 0
    """For drawing the tokens from all over the data, and for k-means' first centres."""
    backend: str = "auto"
    """How quantized layers multiply, as in training. stream serves a model larger than the GPU's memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "tokens", "iterations")
        require_kv_bits(self, "bits")
