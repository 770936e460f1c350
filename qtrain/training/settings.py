"""Every command's settings. Each field is a flag and a YAML key, and its docstring is its help."""

import codecs
import math
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

from qtrain.errors import QtrainError
from qtrain.rules import Rules

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(kw_only=True)
class ModelSettings:
    model: str | None = None
    """A Hub id, a folder or a .gguf file. By default the adapter's base, or else SmolLM2-135M-Instruct."""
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
class DataSettings(ModelSettings):
    data: str | None = None
    """A .jsonl, .json, .csv, .tsv, .parquet or .txt file, or a Hub data set. By default a small bundled task."""
    data_subset: str | None = None
    """The Hub data set's configuration, if it has several."""
    data_split: str = "train"
    """The Hub data set's split."""
    encoding: str = "utf-8-sig"
    """Of text files. The default reads UTF-8 with or without a byte-order mark."""
    chat_template: str | None = None
    """A Jinja file, or a model whose chat template to use in place of this model's."""
    template_date: str | None = None
    """The date that a chat template prints, as YYYY-MM-DD. By default today; a resumed run keeps its own."""
    max_length: int | None = None
    """Tokens in a row of a batch. By default 1024, or the model's limit if lower; 256 for the bundled task."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(self, 2, "max_length")
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise QtrainError(f"encoding is {self.encoding!r}, which is no text encoding that Python knows") from error
        if codecs.lookup(self.encoding).name == "utf-8":
            self.encoding = "utf-8-sig"
        try:
            self.template_date = str(date.fromisoformat(self.template_date or str(date.today())))
        except ValueError as error:
            raise QtrainError(f"template_date is {self.template_date!r}, not a date as YYYY-MM-DD") from error


@dataclass(kw_only=True)
class TrainSettings(DataSettings):
    """Fine-tune LoRA adapters over a quantized model."""

    output_dir: str | None = None
    """Must be new or empty, unless resuming. By default the next free runs/run-N."""
    resume: bool = False
    """Continue the run in output_dir from its last checkpoint, with its settings."""
    eval_data: str | None = None
    """Held-out data, in any form that data takes."""
    eval_split: str = "test"
    """The split of eval_data, if that is a Hub data set."""

    lora_rank: int = 16
    """The adapters' rank."""
    lora_alpha: float = 32
    """An adapter's term is scaled by lora_alpha / lora_rank."""
    lora_dropout: float = 0.0
    """Dropout on the adapters' input."""
    target_modules: list[str] = field(default_factory=lambda: ["all-linear"])
    """The layers that get adapters, as in [q_proj,v_proj]."""
    modules_to_save: list[str] = field(default_factory=list)
    """Dense modules to train in full, as in [lm_head]."""
    rslora: bool = False
    """Scale by lora_alpha / sqrt(lora_rank) instead."""
    dora: bool = False
    """Use DoRA, whose projections are not fused."""

    epochs: int = 1
    """Passes over the data, unless max_steps is given."""
    max_steps: int | None = None
    """Updates to make, with as many passes as that takes."""
    batch_size: int = 1
    """Rows in a batch, on each device or each sequence-parallel group."""
    grad_accum: int = 1
    """Batches in an update."""
    packing: bool = True
    """Fill each row with several examples, which cannot see each other."""
    shuffle: bool = True
    """Shuffle the examples before each pass."""
    learning_rate: float = 2e-4
    """AdamW's, at its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    warmup_steps: int = 0
    """Updates over which the learning rate rises."""
    weight_decay: float = 0.0
    """AdamW's."""
    max_grad_norm: float = 1.0
    """Longer gradients are scaled down to this; 0 turns that off."""
    seed: int = 0
    """For the adapters' first values, the order of the data and dropout."""

    compute: Literal["auto", "exact", "int8", "fp8"] = "auto"
    """The products' precision. auto: int8 where the first batch shows it to be faster and accurate, else exact."""
    backend: str = "auto"
    """How quantized layers multiply: auto, decode, fused, fp8, stream, cpu, torch, or rules such as mlp=stream,auto.
    stream keeps them in the host's memory, for a model larger than the GPU's."""
    memory_gib: float | None = None
    """Plan to allocate no more than this on each device. By default, what is free."""
    gradient_checkpointing: bool = False
    """Use the least memory, for about a third more time, even where the plan would find room for more."""
    cuda_graphs: bool = True
    """Replay short passes as CUDA graphs where that is possible."""

    sequence_parallel: int = 1
    """Split every row among this many processes, which must divide their number."""
    sp_codec: Literal["fp8", "fp8-full", "int8", "none"] = "fp8"
    """How those processes send attention's tensors. fp8 leaves k in 16 bits; int8 is the most accurate in 8."""

    eval_steps: int = 0
    """Evaluate every so many updates, besides at the start and the end."""
    save_steps: int = 100
    """Write a checkpoint every so many updates, besides at the end. The last two are kept."""
    sample_tokens: int = 48
    """The length of the sample answer shown before and after training; 0 for none."""
    trackers: list[str] = field(default_factory=list)
    """Accelerate's trackers, as in [tensorboard,wandb]."""
    kv_bits: int | None = None
    """After training, make codebooks for a KV cache of 1, 2 or 4 bits, as calibrate-kv would from the same data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(self, 1, "lora_rank", "epochs", "max_steps", "batch_size", "grad_accum", "sequence_parallel")
        _require_at_least(self, 0, "warmup_steps", "weight_decay", "max_grad_norm")
        _require_at_least(self, 0, "eval_steps", "save_steps", "sample_tokens")
        for name in ("learning_rate", "lora_alpha", "memory_gib"):
            if getattr(self, name) is not None and not 0 < getattr(self, name) < math.inf:
                raise QtrainError(f"{name} is {getattr(self, name)}, but must be above 0")
        if not 0 <= self.lora_dropout < 1:
            raise QtrainError(f"lora_dropout is {self.lora_dropout}, but must be at least 0 and below 1")
        _require_kv_bits(self, "kv_bits")
        if not self.target_modules:
            raise QtrainError("target_modules is empty, so there would be nothing to train")
        if "all-linear" in self.target_modules and len(self.target_modules) > 1:
            raise QtrainError("target_modules takes all-linear only on its own; to add a layer, name them all")

    def learning_rate_at(self, done: int, total: int) -> float:
        """For the update that follows `done` others."""
        if done < self.warmup_steps:
            return self.learning_rate * (done + 1) / self.warmup_steps
        progress = (done - self.warmup_steps) / (total - self.warmup_steps)
        decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.learning_rate * decay[self.schedule]


@dataclass(kw_only=True)
class AdapterSettings(ModelSettings):
    adapter: str | None = None
    """A run's folder, one of its checkpoints, or any PEFT adapter."""


@dataclass(kw_only=True)
class ShowDataSettings(DataSettings):
    """Print each example as the model will see it, with the part that is trained."""


@dataclass(kw_only=True)
class CacheSettings(AdapterSettings):
    kv_codebook: str | None = None
    """A file from calibrate-kv. Keys and values are then cached as its codes."""
    kv_window: int = 32
    """With kv_codebook, how many of the latest tokens are read exactly."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(self, 0, "kv_window")
        if self.kv_window != CacheSettings.kv_window and not self.kv_codebook:
            raise QtrainError("kv_window is set, but there is no kv_codebook to use it with")


@dataclass(kw_only=True)
class EvalSettings(DataSettings, CacheSettings):
    """Print the loss and perplexity on the trained tokens of some data."""

    backend: str = "auto"
    """How quantized layers multiply, as in training. stream serves a model larger than the GPU's memory."""


@dataclass(kw_only=True)
class GenerateSettings(CacheSettings):
    """Print the model's answer to a prompt."""

    prompt: str
    """Asked as the question of a question and answer row would be."""
    raw: bool = False
    """Continue the prompt as it stands, as for text and prompt/completion rows."""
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
        _require_at_least(self, 1, "max_new_tokens")
        _require_at_least(self, 0, "temperature")


@dataclass(kw_only=True)
class MergeSettings(DataSettings, AdapterSettings):
    """Write the model with its adapter merged in: dense, in the base's own format, or for llama.cpp."""

    output_dir: str
    """Must be new or empty."""
    format: Literal["dense", "source", "gguf", "gguf-lora"] = "dense"
    """source: the kind of checkpoint that was loaded. gguf: a GGUF base, merged. gguf-lora: the adapter alone."""
    gguf_type: str | None = None
    """As llama.cpp names it, such as Q8_0 or Q4_K_M. By default each tensor keeps the type that it has."""

    data: str | None = None
    """Calibration text for source and gguf, in any form that training takes. The training data serves best."""
    windows: int = 32
    """How many stretches of max_length tokens to calibrate on."""
    seed: int = 0
    """For drawing them from all over the data, and for rounding."""
    eval_data: str | None = None
    """The data on which to measure how much of the adapter's gain is kept. By default, other examples of data."""
    eval_split: str = "test"
    """The split of eval_data, if that is a Hub data set."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(self, 1, "windows")
        if self.format == "gguf-lora" and not self.adapter:
            raise QtrainError("the format gguf-lora holds only an adapter; pass --adapter")


@dataclass(kw_only=True)
class InspectSettings:
    """Print a checkpoint's formats, sizes and bits per weight."""

    model: str
    """A Hub id, a folder or a .gguf file."""


@dataclass(kw_only=True)
class QuantizeSettings(DataSettings):
    """Write a GPTQ or QuIP# checkpoint of a dense model, calibrated on some text."""

    model: str = field()
    """A Hub id or a folder."""
    data: str = field()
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
    eval_data: str | None = None
    """The text on which to measure perplexity. By default, other windows of data."""
    eval_split: str = "test"
    """The split of eval_data, if that is a Hub data set."""
    eval_windows: int = 16
    """How many windows to measure it on."""
    damping: float = 0.01
    """Added to each Hessian's diagonal, as a share of its mean."""

    group_size: int = 128
    """gptq: inputs that share a scale; -1 for all."""
    act_order: bool = True
    """gptq: round the largest inputs' columns first, which loses less and scatters the groups."""
    symmetric: bool = False
    """gptq: fix every zero point at the middle code, for servers that need that, or do not know gptq_v2."""
    tune_epochs: int = 0
    """quip: passes over the windows that tune each block's sign vectors."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(self, 1, "windows", "eval_windows")
        _require_at_least(self, 0, "tune_epochs")
        if self.bits not in (widths := (2, 3, 4, 8) if self.method == "gptq" else (2, 3, 4)):
            raise QtrainError(f"bits is {self.bits}, but {self.method} takes {', '.join(map(str, widths))}")
        if self.group_size < 1 and self.group_size != -1:
            raise QtrainError(f"group_size is {self.group_size}, but must be at least 1, or -1 for all inputs")
        if not 0 < self.damping < math.inf:
            raise QtrainError(f"damping is {self.damping}, but must be above 0")
        for name in ("tune_epochs",) if self.method == "gptq" else ("group_size", "act_order", "symmetric"):
            if getattr(self, name) != getattr(QuantizeSettings, name):
                raise QtrainError(f"{name} is set, but the method {self.method} has no use for it")


@dataclass(kw_only=True)
class CalibrateKvSettings(DataSettings, AdapterSettings):
    """Train the codebooks for a KV cache of 1 to 4 bits a value."""

    data: str = field()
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
        _require_at_least(self, 1, "tokens", "iterations")
        _require_kv_bits(self, "bits")


def _require_kv_bits(settings: object, name: str) -> None:
    if (bits := getattr(settings, name)) not in (None, 1, 2, 4):
        raise QtrainError(f"{name} is {bits}, but a codebook cache takes 1, 2 or 4")


def _require_at_least(settings: object, least: int, *names: str) -> None:
    for name in names:
        if (value := getattr(settings, name)) is not None and not least <= value < math.inf:
            raise QtrainError(f"{name} is {value}, but must be at least {least}")
