"""FSDP2: the base is sharded, and gathered a decoder layer at a time. Adapters are replicated unless they are large.

`fully_shard` is called here and not by Accelerate, which casts what it gathers, lets a wrapping policy cut through a
fused layer, and does not shard on CPUs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import parse_choice_from_env, parse_flag_from_env
from torch import Tensor
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DeviceMesh, DTensor, distribute_tensor, init_device_mesh
from torch.overrides import TorchFunctionMode

from qtrain.distributed.experts import own_parameters
from qtrain.distributed.flat import flattened_layers
from qtrain.distributed.units import read_by_several_units
from qtrain.engine.memory_estimate import gathered_bytes
from qtrain.engine.trial import trained
from qtrain.errors import QtrainError
from qtrain.model_parts import untied_tables
from qtrain.training.strategies.base import Strategy
from qtrain_kernels.sizes import ceil_div


class Fsdp(Strategy):
    name = "FSDP2"
    shards_base = True
    has_hooks = True

    def __init__(self, accelerator: Accelerator, max_grad_norm: float, group_size: int | None) -> None:
        super().__init__(accelerator, max_grad_norm)
        self._group_size = group_size
        # `accelerate launch` hands its FSDP settings over in these variables.
        if parse_choice_from_env("FSDP_VERSION", "1") != "2":
            raise QtrainError("FSDP1 cannot shard packed weights; set fsdp_version to 2")
        if parse_flag_from_env("FSDP_OFFLOAD_PARAMS"):
            raise QtrainError("the trainer keeps its shards on the devices; set fsdp_offload_params to false")
        if parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING"):
            raise QtrainError("set fsdp_activation_checkpointing to false, and pass --gradient_checkpointing instead")
        self._reshards = parse_choice_from_env("FSDP_RESHARD_AFTER_FORWARD", "true") not in ("false", "shard_grad_op")

    @property
    def shards(self) -> int:
        return self._group_size or self.accelerator.num_processes

    def place(self, model: Any) -> int:
        device, own, adapters = self.accelerator.device, own_parameters(model), trained(model)
        extra, are_small = gathered_bytes(model), self._are_small(adapters)
        if not self._reshards:
            extra += sum(weight.nbytes for weight in model.parameters() if weight not in own)
        # The fused optimizer takes no sharded weights beside the experts' adapters, which are plain ones.
        self._replicated = [weight for weight in adapters if weight not in own] if are_small or own else []
        for weight in (unsharded := own.union(self._replicated)):
            weight.data = weight.data.to(device)

        shard = partial(fully_shard, mesh=self._mesh(), reshard_after_forward=self._reshards)
        not_in_layers = unsharded | read_by_several_units(model)
        with _IntegersStayFrozen():
            for layer in flattened_layers(model, device, own):
                shard(layer, ignored_params=not_in_layers)  # also moves the rest of it to the device
            for unit in (*untied_tables(model), model):
                shard(unit, ignored_params=unsharded)
        register_fsdp_forward_method(model, "generate")  # PEFT's does not pass through the root's forward
        return extra

    def gather(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        # PEFT saves a module by the names in its `state_dict`, where FSDP's hook would free the weights of a pass.
        for module in self.model.modules():
            module._state_dict_pre_hooks.clear()
        return super().gather()

    def _mesh(self) -> DeviceMesh:
        """Consecutive ranks share out one copy, as those of a machine are."""
        ranks, kind = self.accelerator.num_processes, self.accelerator.device.type
        if self.shards == ranks:
            return init_device_mesh(kind, (ranks,))
        return init_device_mesh(kind, (ranks // self.shards, self.shards), mesh_dim_names=("replicate", "shard"))

    def _part(self, weight: Tensor, whole: Tensor) -> Tensor:
        if not isinstance(weight, DTensor):
            return super()._part(weight, whole)
        return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)

    def _whole(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        if not tensor.ndim:
            return tensor.full_tensor()
        # Not `full_tensor`, whose gather crashes on gloo with a GPU's tensors.
        group, own = tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1), tensor.to_local()
        ranks = group.size()
        shards = own.new_empty(ranks, ceil_div(len(tensor), ranks), *own.shape[1:])
        padded = torch.cat([own, own.new_zeros(shards.shape[1] - len(own), *own.shape[1:])])
        torch.distributed.all_gather(list(shards), padded, group)
        return shards.flatten(0, 1)[: len(tensor)].clone()


class _IntegersStayFrozen(TorchFunctionMode):
    """torch 2.11 makes each shard a trainable Parameter before it freezes it, which integers refuse."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.requires_grad_ and not args[0].is_floating_point():
            return args[0]
        return func(*args, **kwargs or {})
