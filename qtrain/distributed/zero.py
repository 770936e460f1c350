"""DeepSpeed's ZeRO, with the configuration that `accelerate launch` was given.

Its own 16-bit modes stay off, since they would round the adapters and their gradients. Autocast does that work, as it
does in one process.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator, DeepSpeedPlugin
from torch import Tensor, nn

from qtrain.distributed.replicas import MakeOptimizer, Replicas, gathered_bytes
from qtrain.errors import QtrainError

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
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Zero(Replicas):
    has_hooks = True

    def __init__(self, accelerator: Accelerator, max_grad_norm: float) -> None:
        super().__init__(accelerator, max_grad_norm)
        if accelerator.scaler:
            raise QtrainError("the trainer cannot scale a float16 loss under DeepSpeed; use bfloat16, or FSDP2")
        if accelerator.device.type == "cuda" and accelerator.device.index != accelerator.local_process_index:
            raise QtrainError("DeepSpeed needs a GPU for each process; lower --num_processes, or use FSDP2")
        self._config: dict[str, Any] = _launched_config() | {"gradient_clipping": max_grad_norm}
        stage = self._config["zero_optimization"]["stage"]
        self.name, self.shards_base = f"ZeRO-{stage}", stage == 3
        self._deepspeed = _start_deepspeed(accelerator)

    def place(self, model: nn.Module) -> int:
        if not self.shards_base:
            return super().place(model)
        extra = gathered_bytes(model)
        # One parameter at a time. Left to itself, the engine would first move them all.
        self._deepspeed.zero.Init(module=model, config_dict_or_path=self._config)
        model.to(self.accelerator.device)  # for the buffers
        return extra

    def wrap(self, model: nn.Module, make_optimizer: MakeOptimizer, is_replayed: bool = False) -> None:
        super().wrap(model, make_optimizer)
        self._groups = self.optimizer.state_dict()["param_groups"]
        self._engine = self._deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=self._config)[0]
        self.model = self._engine

    def backward(self, loss_of: Callable[[nn.Module], Tensor], is_last: bool) -> Tensor:
        self._engine.set_gradient_accumulation_boundary(is_last)
        self._engine.backward(loss := loss_of(self.model))
        return loss.detach()

    def update(self, loss: Tensor) -> Tensor:
        self._engine.step()
        is_skipped = self._engine.optimizer.overflow  # the norm is then the last update's
        return torch.as_tensor(torch.nan if is_skipped else self._engine.get_global_grad_norm())

    def zero_grad(self) -> None:
        """The engine's step has."""

    def weights(self) -> dict[str, Tensor]:
        whole = self._deepspeed.utils.safe_get_full_fp32_param
        return {name: whole(parameter).cpu() for name, parameter in self.trained.items()}

    def optimizer_state(self) -> dict[str, Any]:
        whole = self._deepspeed.utils.safe_get_full_optimizer_state
        step = next(iter(self.optimizer.state.values()))["step"].cpu()
        state = {
            index: {"step": step.clone()} | {key: whole(parameter, key).cpu() for key in _MOMENTS}
            for index, parameter in enumerate(self.trained.values())
        }
        return {"state": state, "param_groups": self._groups}

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        """The optimizer sees only flat partitions, which have no state until its first step."""
        zero, utils, device = self._engine.optimizer, self._deepspeed.utils, self.accelerator.device
        step = max((moments["step"] for moments in state["state"].values()), default=torch.zeros(()))
        for flat in zero.fp32_partitioned_groups_flat if self.shards_base else zero.single_partition_of_fp32_groups:
            zeros = {key: torch.zeros_like(flat) for key in _MOMENTS}
            self.optimizer.state[flat] = {"step": step.to(device, copy=True), **zeros}
        if not self.shards_base:
            zero._lazy_init_hp_params_optimizer_state()

        parameters: list[Any] = list(self.trained.values())
        for index, moments in state["state"].items():
            for key in _MOMENTS:
                if self.shards_base:  # DeepSpeed's own cut fails unless the ranks divide the size
                    utils.safe_set_local_optimizer_state(parameters[index], self._own_part(moments[key]), key)
                else:
                    utils.safe_set_full_optimizer_state(parameters[index], moments[key], key)

    def close(self) -> None:
        self._engine.destroy()
        super().close()

    def _own_part(self, whole: Tensor) -> Tensor:
        ranks = self.accelerator.num_processes
        return F.pad(whole.flatten(), (0, -whole.numel() % ranks)).view(ranks, -1)[self.accelerator.process_index]


def _start_deepspeed(accelerator: Accelerator) -> Any:
    try:
        import deepspeed
    except ModuleNotFoundError as error:
        raise QtrainError("this launch needs DeepSpeed; install qtrain with its deepspeed extra") from error
    if accelerator.device.type == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares a C++ build of minutes
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
    return deepspeed


def _launched_config() -> dict[str, Any]:
    try:
        config = _without_auto(DeepSpeedPlugin(zero3_init_flag=False).deepspeed_config)
    except ValueError as error:
        raise QtrainError(f"cannot use the DeepSpeed configuration: {' '.join(str(error).split())}") from error
    zero = config["zero_optimization"] = _DEFAULTS | config["zero_optimization"]
    if zero.get("stage") not in (1, 2, 3):
        raise QtrainError(f"the ZeRO stage is {zero.get('stage', 0)}; choose 1, 2 or 3, or launch without DeepSpeed")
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


def _without_auto(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_auto(value) for key, value in config.items() if value != "auto"}
