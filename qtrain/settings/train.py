"""The settings of `qtrain train`."""

import math
from dataclasses import dataclass, field
from typing import Literal

from qtrain.errors import QtrainError
from qtrain.settings.checks import require_at_least, require_kv_bits
from qtrain.settings.data import DataSettings, Sources, each_of, held_out_share
from qtrain.settings.model import AdapterSettings

_MOST_WEIGHT = 1000  # each repeat takes room on the disk


@dataclass(kw_only=True)
class TrainSettings(DataSettings, AdapterSettings):
    """Fine-tune LoRA adapters over a quantized model."""

    output_dir: str | None = None
    """Must be new or empty, unless resuming. By default the next free runs/run-N."""
    resume: bool = False
    """Continue the run in output_dir from its last checkpoint, with its settings."""
    allow_other_data: bool = False
    """Resume although the data gives other tokens than it did. The run goes on from the same step in the new order."""
    adapter: str | None = None
    """Go on from this LoRA adapter, with a new optimizer and schedule. It decides the base, the rank and the layers."""
    data_weights: list[float] = field(default_factory=list)
    """For each source in data, how often its rows come in a pass, as in 1,3. With 0.5, half of them come."""
    new_tokens: Sources = None
    """Text to add to the vocabulary as one token, with an embedding that is trained. Repeat the flag for several."""
    eval_data: Sources = None
    """Held-out data, in any form that data takes."""
    eval_split: str | float = "test"
    """A share of data's rows to hold out, such as 0.05. Or the split of eval_data, if that is a Hub data set."""
    keep_best: bool = False
    """End with the adapter that had the lowest held-out loss, in place of the last."""
    patience: int | None = None
    """Stop once so many evaluations have not lowered the held-out loss, and keep the best adapter."""

    teacher: str | None = None
    """Learn this model's distribution in place of the data's next tokens, as to heal a low-bit base with its 16-bit
    original. It is named as model is, and needs the same vocabulary."""
    teacher_backend: str | None = None
    """As backend. By default stream, if the teacher would take over a third of the GPU's memory."""

    lora_rank: int = 16
    """The adapters' rank."""
    lora_alpha: float = 32
    """An adapter's term is scaled by lora_alpha / lora_rank."""
    lora_dropout: float = 0.0
    """Dropout on the adapters' input."""
    target_modules: list[str] = field(default_factory=lambda: ["all-linear"])
    """The layers that get adapters, as in [q_proj,v_proj]."""
    adapt_experts: bool | None = None
    """Give each routed expert adapters too. By default, with all-linear and where they fit in memory."""
    modules_to_save: list[str] = field(default_factory=list)
    """Dense modules to train in full, as in [lm_head]."""
    rslora: bool = False
    """Scale by lora_alpha / sqrt(lora_rank) instead."""
    dora: bool = False
    """Use DoRA, whose projections are not fused."""

    epochs: float = 1
    """Passes over the data, such as 3 or 0.5, unless max_steps is given."""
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
    embedding_learning_rate: float | None = None
    """The same for whatever is trained in the embedding and the head. By default, learning_rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    warmup_steps: int = 0
    """Updates over which the learning rate rises."""
    warmup_ratio: float = 0.0
    """The same, as a share of all the updates."""
    weight_decay: float = 0.0
    """AdamW's."""
    max_grad_norm: float = 1.0
    """Longer gradients are scaled down to this; 0 turns that off."""
    seed: int = 0
    """For the adapters' first values, the order of the data and dropout."""

    compute: Literal["auto", "exact", "int8", "fp8"] = "auto"
    """The matmuls' precision. auto: as much of int8 as is faster and keeps the gradient, checked now and then."""
    backend: str = "auto"
    """How quantized layers multiply: auto, decode, fused, fp8, stream, cpu, torch, or rules such as mlp=stream,auto.
    stream keeps them in the host's memory, for a model larger than the GPU's."""
    memory_gib: float | None = None
    """Plan to allocate no more than this on each device. By default, what is free."""
    gradient_checkpointing: bool = False
    """Use the least memory, for about a third more time, even where the plan would find room for more."""
    cuda_graphs: bool = True
    """Replay short passes as CUDA graphs where that is possible."""

    shard_over: int | None = None
    """Under FSDP2, shard each copy of the base over this many processes, such as a machine's. By default, over all."""
    sequence_parallel: int = 1
    """Split every row among this many processes, which must divide their number."""
    sp_codec: Literal["fp8", "fp8-full", "int8", "none"] = "fp8"
    """How those processes send attention's tensors. fp8 leaves k in 16 bits; int8 is the most accurate in 8."""
    expert_parallel: int = 1
    """Share each layer's experts among this many processes, which must divide their number and the experts'."""
    ep_codec: Literal["fp8", "int8", "none"] = "fp8"
    """How those processes send tokens and their gradients. int8 is the more accurate in 8 bits."""

    eval_steps: int = 0
    """Evaluate every so many updates, besides at the start and the end. To keep the best, by default ten times."""
    save_steps: int = 100
    """Write a checkpoint every so many updates, besides at the end. The last two are kept."""
    save_minutes: float = 10
    """Also write one when this long has passed since the last; 0 turns that off."""
    sample_tokens: int = 48
    """The length of the sample answer shown before and after training; 0 for none."""
    trackers: list[str] = field(default_factory=list)
    """Accelerate's trackers, as in [tensorboard,wandb]."""
    project: str | None = None
    """The trackers' project. By default $WANDB_PROJECT, or else qtrain."""
    run_name: str | None = None
    """The run's name there. By default $WANDB_NAME, or else that of output_dir."""
    kv_bits: int | None = None
    """After training, make codebooks for a KV cache of 1, 2 or 4 bits, as calibrate-kv would from the same data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "lora_rank", "patience", "max_steps", "batch_size", "grad_accum")
        require_at_least(self, 1, "shard_over", "sequence_parallel", "expert_parallel")
        require_at_least(self, 0, "warmup_steps", "weight_decay", "max_grad_norm")
        require_at_least(self, 0, "eval_steps", "save_steps", "save_minutes", "sample_tokens")
        for name in ("learning_rate", "embedding_learning_rate", "lora_alpha", "epochs", "memory_gib"):
            if getattr(self, name) is not None and not 0 < getattr(self, name) < math.inf:
                raise QtrainError(f"{name} is {getattr(self, name)}, but must be above 0")
        if self.lora_alpha % 1 == 0:  # PEFT declares an int, and a typed reader of its config may refuse 32.0
            self.lora_alpha = int(self.lora_alpha)
        if not 0 <= self.lora_dropout < 1:
            raise QtrainError(f"lora_dropout is {self.lora_dropout}, but must be at least 0 and below 1")
        require_at_least(self, 0, "epochs")
        self._check_data()
        if not 0 <= self.warmup_ratio <= 1:
            raise QtrainError(f"warmup_ratio is {self.warmup_ratio}, but must be from 0 to 1")
        if self.warmup_ratio and self.warmup_steps:
            raise QtrainError("warmup_ratio and warmup_steps are both set; keep one")
        require_kv_bits(self, "kv_bits")
        if self.kv_bits and self.expert_parallel > 1:
            raise QtrainError("kv_bits needs all the experts in one process; run qtrain calibrate-kv after training")
        if self.teacher_backend and not self.teacher:
            raise QtrainError("teacher_backend is set, but there is no teacher")
        if self.teacher and self.new_tokens:
            raise QtrainError("a teacher cannot teach new_tokens, which it has never seen; add them in a later run")
        if self.adapt_experts and (reason := self.why_not_experts()):
            raise QtrainError(f"adapt_experts is true, but {reason}")
        if not self.target_modules and not self.adapt_experts:
            raise QtrainError("target_modules is empty, so there would be nothing to train")
        if "all-linear" in self.target_modules and len(self.target_modules) > 1:
            raise QtrainError("target_modules takes all-linear only on its own; to add a layer, name them all")

    def _check_data(self) -> None:
        self.eval_split = str(self.eval_split)
        if self.held_out_share and self.eval_data:
            raise QtrainError(f"eval_split is {self.eval_split}, a share of data, but eval_data is set too; keep one")
        if self.keeps_best and self.data and not (self.eval_data or self.held_out_share):
            name = "keep_best" if self.keep_best else "patience"
            raise QtrainError(f"{name} needs held-out data; pass --eval_split 0.05, or --eval_data")
        if self.data_weights and len(self.data_weights) != (count := len(each_of(self.data))):
            raise QtrainError(f"data_weights has {len(self.data_weights)} values, but data has {count} sources")
        if not all(0 <= weight <= _MOST_WEIGHT for weight in self.data_weights):
            raise QtrainError(f"data_weights is {self.data_weights}, but each must be from 0 to {_MOST_WEIGHT}")
        if not all(text.strip() for text in each_of(self.new_tokens)):
            raise QtrainError("new_tokens holds one that is empty, or only spaces")

    @property
    def held_out_share(self) -> float:
        return held_out_share(self.eval_split)

    @property
    def keeps_best(self) -> bool:
        return self.keep_best or self.patience is not None

    def why_not_experts(self) -> str | None:
        """What rules out adapters on routed experts, however much memory there is."""
        if self.adapt_experts is False:
            return "adapt_experts is false"
        if self.dora or self.lora_dropout:
            return f"PEFT cannot adapt experts with {'dora' if self.dora else 'lora_dropout'}"
        if not self.adapt_experts and self.target_modules != ["all-linear"]:
            return "target_modules names the layers; --adapt_experts adds them"
        return None

    def warmup_of(self, total: int) -> int:
        return self.warmup_steps or math.ceil(round(self.warmup_ratio * total, 6))

    def learning_rate_at(self, done: int, warmup: int, total: int) -> float:
        """For the update that follows `done` others."""
        if done < warmup:
            return self.learning_rate * (done + 1) / warmup
        progress = (done - warmup) / (total - warmup)
        decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.learning_rate * decay[self.schedule]


@dataclass(kw_only=True)
class ShowDataSettings(TrainSettings):
    """Print each example that a run with these settings would train on, with the part that is trained."""
