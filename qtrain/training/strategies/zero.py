"""DeepSpeed's ZeRO, in any of its three stages.

Its own 16-bit modes stay off, since they would round the adapters and their gradients. Autocast does that work, as it
does in one process.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

from qtrain.distributed.flat import flattened_layers
from qtrain.engine.memory_estimate import gathered_bytes
from qtrain.engine.trial import trained
from qtrain.errors import QtrainError
from qtrain.training.strategies.base import MOMENTS, MakeOptimizer, Strategy
from qtrain.training.strategies.zero_config import blaming_the_config, launched_config
from qtrain.training.strategies.zero_over_base import ZeroOverBase


class Zero(Strategy):
    has_hooks = True

    def __init__(self, accelerator: Accelerator, max_grad_norm: float) -> None:
        super().__init__(accelerator, max_grad_norm)
        if accelerator.scaler:
            raise QtrainError("the trainer cannot scale a float16 loss under DeepSpeed; use bfloat16, or FSDP2")
        if accelerator.device.type == "cuda" and accelerator.device.index != accelerator.local_process_index:
            raise QtrainError("DeepSpeed needs a GPU for each process; lower --num_processes, or use FSDP2")
        self._config: dict[str, Any] = launched_config() | {"gradient_clipping": max_grad_norm}
        stage = self._config["zero_optimization"]["stage"]
        self.name, self.shards_base = f"ZeRO-{stage}", stage == 3
        self._deepspeed = _start_deepspeed(accelerator)
        with blaming_the_config():
            self._deepspeed.DeepSpeedConfig(self._config)

    def suited_to(self, model: nn.Module) -> Strategy:
        if self.shards_base and self._are_small(trained(model)):
            return ZeroOverBase(self.accelerator, self.max_grad_norm, self._deepspeed, self._config)
        return self

    def place(self, model: nn.Module) -> int:
        if not self.shards_base:
            return super().place(model)
        extra = gathered_bytes(model)
        # One parameter at a time. Left to itself, the engine would first move them all.
        for layer in flattened_layers(model, self.accelerator.device):
            self._deepspeed.zero.Init(module=layer, config_dict_or_path=self._config)
        self._deepspeed.zero.Init(module=model, config_dict_or_path=self._config)
        model.to(self.accelerator.device)  # for the buffers
        return extra

    def wrap(self, model: nn.Module, make_optimizer: MakeOptimizer) -> None:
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

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        """The optimizer sees only flat partitions, which have no state until its first step."""
        zero, utils, device = self._engine.optimizer, self._deepspeed.utils, self.accelerator.device
        step = max((moments["step"] for moments in state["state"].values()), default=torch.zeros(()))
        for flat in zero.fp32_partitioned_groups_flat if self.shards_base else zero.single_partition_of_fp32_groups:
            zeros = {key: torch.zeros_like(flat) for key in MOMENTS}
            self.optimizer.state[flat] = {"step": step.to(device, copy=True), **zeros}
        if not self.shards_base:
            zero._lazy_init_hp_params_optimizer_state()

        parameters: list[Any] = list(self.trained.values())
        for index, moments in state["state"].items():
            for key in MOMENTS:
                if self.shards_base:  # DeepSpeed's own cut fails unless the ranks divide the size
                    utils.safe_set_local_optimizer_state(parameters[index], self._own_part(moments[key]), key)
                else:
                    utils.safe_set_full_optimizer_state(parameters[index], moments[key], key)

    def close(self) -> None:
        self._engine.destroy()
        super().close()

    def _weights(self) -> dict[str, Tensor]:
        whole = self._deepspeed.utils.safe_get_full_fp32_param
        return {name: self._copy(whole(parameter)) for name, parameter in self.trained.items()}

    def _optimizer_state(self) -> dict[str, Any]:
        if not self.shards_base:  # DeepSpeed links the states after its first group's step, when the others have none
            self._engine.optimizer._hp_optimizer_states_linked = False
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()
        whole = self._deepspeed.utils.safe_get_full_optimizer_state
        step = next(iter(self.optimizer.state.values()))["step"].cpu()
        state = {
            index: {"step": step.clone()} | {key: self._copy(whole(parameter, key)) for key in MOMENTS}
            for index, parameter in enumerate(self.trained.values())
        }
        return {"state": state, "param_groups": self._groups}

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
