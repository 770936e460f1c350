"""The DeepSpeed configuration that `accelerate launch` was given, made fit for the trainer."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate import DeepSpeedPlugin

from qtrain.errors import QtrainError, one_line

logger = logging.getLogger(__name__)

# DeepSpeed's defaults suit full fine-tuning. They would reserve gigabytes for gradients and, since they count a word
# of eight weights as one, keep much of the base gathered.
_DEFAULTS = {"reduce_bucket_size": 2**24, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0}
_OWN_SETTINGS = {
    "optimizer": "learning_rate and weight_decay",
    "scheduler": "schedule and warmup_steps",
    "train_batch_size": "batch_size",
    "train_micro_batch_size_per_gpu": "batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "gradient_clipping": "max_grad_norm",
    "bf16": "dtype",
    "fp16": "dtype",
    "torch_autocast": "dtype",
}
# Accumulation is weighted by tokens in the trainer; DeepSpeed must not divide the loss again.
_NEUTRAL = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}


def launched_config() -> dict[str, Any]:
    path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    with blaming_the_config():
        own = None if path == "none" else json.loads(Path(path).read_bytes())  # Accelerate refuses a byte-order mark
        config = _without_auto(DeepSpeedPlugin(own, zero3_init_flag=False).deepspeed_config)
    zero = config["zero_optimization"] = _DEFAULTS | config["zero_optimization"]
    if (stage := zero.get("stage", 0)) not in (1, 2, 3):
        raise QtrainError(f"the ZeRO stage is {stage!r}; choose the number 1, 2 or 3, or launch without DeepSpeed")
    for key in ("offload_optimizer", "offload_param"):
        if (zero.pop(key, None) or {}).get("device", "none") != "none":
            raise QtrainError(f"the trainer keeps its shards on the devices; set the device of {key} to none")
    for key in ("zero_quantized_weights", "zero_quantized_nontrainable_weights"):
        if zero.get(key):
            raise QtrainError(f"{key} would round packed weights as if they were numbers; turn it off")
    if config.get("tensor_parallel") or config.get("sequence_parallel_size", 1) > 1:
        raise QtrainError("the DeepSpeed configuration splits layers; remove that, and use --sequence_parallel")

    for key, setting in _OWN_SETTINGS.items():
        value = config.pop(key, None)
        if value and value != _NEUTRAL.get(key, {"enabled": False}):
            logger.warning(f"The DeepSpeed configuration's {key} is ignored; the trainer's own is set by {setting}.")
    return config | _NEUTRAL | {"zero_allow_untested_optimizer": True}


@contextmanager
def blaming_the_config() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise QtrainError(f"cannot use the DeepSpeed configuration: {one_line(error)}") from error


def _without_auto(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_auto(value) for key, value in config.items() if value != "auto"}
