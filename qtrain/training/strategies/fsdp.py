"""FSDP2: every parameter is sharded, packed weights and scales too, and gathered a decoder layer at a time.

`fully_shard` is called here and not by Accelerate, which casts what it gathers, lets a wrapping policy cut through a
fused layer, and does not shard on CPUs.
"""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import parse_choice_from_env, parse_flag_from_env
from torch import Tensor
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor, init_device_mesh
from torch.overrides import TorchFunctionMode

from qtrain.engine.memory_estimate import gathered_bytes
from qtrain.errors import QtrainError
from qtrain.model_parts import decoder_layers, untied_tables
from qtrain.training.strategies.base import Strategy
from qtrain_kernels.sizes import ceil_div


class Fsdp(Strategy):
    name = "FSDP2"
    shards_base = True
    has_hooks = True

    def __init__(self, accelerator: Accelerator, max_grad_norm: float) -> None:
        super().__init__(accelerator, max_grad_norm)
        # `accelerate launch` hands its FSDP settings over in these variables.
        if parse_choice_from_env("FSDP_VERSION", "1") != "2":
            raise QtrainError("FSDP1 cannot shard packed weights; set fsdp_version to 2")
        if parse_flag_from_env("FSDP_OFFLOAD_PARAMS"):
            raise QtrainError("the trainer keeps its shards on the devices; set fsdp_offload_params to false")
        if parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING"):
            raise QtrainError("set fsdp_activation_checkpointing to false, and pass --gradient_checkpointing instead")
        self._reshards = parse_choice_from_env("FSDP_RESHARD_AFTER_FORWARD", "true") not in ("false", "shard_grad_op")

    def place(self, model: Any) -> int:
        extra = gathered_bytes(model) + (not self._reshards) * sum(parameter.nbytes for parameter in model.parameters())
        mesh = init_device_mesh(self.accelerator.device.type, (self.accelerator.num_processes,))
        with _IntegersStayFrozen():
            for unit in (*decoder_layers(model).values(), *untied_tables(model), model):
                fully_shard(unit, mesh=mesh, reshard_after_forward=self._reshards)  # also moves it to the device
        register_fsdp_forward_method(model, "generate")  # PEFT's does not pass through the root's forward
        return extra

    def gather(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        # PEFT saves a module by the names in its `state_dict`, where FSDP's hook would free the weights of a pass.
        for module in self.model.modules():
            module._state_dict_pre_hooks.clear()
        return super().gather()

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        parameters: list[Any] = list(self.trained.values())
        for index, moments in state["state"].items():
            mesh, placements = parameters[index].device_mesh, parameters[index].placements
            for key in moments.keys() - {"step"}:
                moments[key] = distribute_tensor(moments[key], mesh, placements, src_data_rank=None)
        super().load_optimizer_state(state)

    def _whole(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        if not tensor.ndim:
            return tensor.full_tensor()
        # Not `full_tensor`, whose gather crashes on gloo with a GPU's tensors.
        ranks, own = self.accelerator.num_processes, tensor.to_local()
        shards = own.new_empty(ranks, ceil_div(len(tensor), ranks), *own.shape[1:])
        padded = torch.cat([own, own.new_zeros(shards.shape[1] - len(own), *own.shape[1:])])
        torch.distributed.all_gather(list(shards), padded)
        return shards.flatten(0, 1)[: len(tensor)].clone()


class _IntegersStayFrozen(TorchFunctionMode):
    """torch 2.11 makes each shard a trainable Parameter before it freezes it, which integers refuse."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.requires_grad_ and not args[0].is_floating_point():
            return args[0]
        return func(*args, **kwargs or {})
