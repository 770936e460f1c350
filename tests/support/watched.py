"""Runs the trainer as one rank, and reports what it was wrapped in and what it held."""

import operator
import os
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from qtrain.distributed.experts import own_parameters
from qtrain.distributed.flat import flattened_layers
from qtrain.fused.mix import QUANT_DTYPES
from qtrain.layers.experts.share import Share, keep_share
from qtrain.layers.experts.stacks import is_experts, projection_shape
from qtrain.layers.packed import Packed
from qtrain.training import run
from qtrain.training.inputs import load_base
from qtrain_kernels.eight_bit.quantize import LARGEST_CODE
from support.ranks import launcher_variables, run_ranks
from support.runs import qtrain_command

_PACKED = ("words", "scale_bytes", "zeros", "order", "g_idx", "codes", "_signs", "_factor", "row_scales")


class Seen(NamedTuple):
    world_size: int
    backend: str
    wrapper: str
    share: float  # of the packed bytes, after training
    is_intact: bool  # whether those are the checkpoint's still
    loaded_on: str  # where they were before they were sharded
    experts: float  # the share of them that it holds


def train_on_ranks(
    config, *bare_flags, ranks=2, prelude=None, variables=None, launch=(), gpu=False, may_fail=False, **settings
):
    """`prelude` runs on each rank first. `launch` is more flags for `accelerate launch`."""
    variables = launcher_variables(config, *launch) | (variables or {})
    return run_ranks(ranks, _train, prelude, bare_flags, settings, variables=variables, gpu=gpu, may_fail=may_fail)


def rank():
    return int(os.environ["RANK"])


def round_nothing(set_item=operator.setitem):
    """The 8-bit path with float32 codes, so that exact updates are expected of it."""
    set_item(QUANT_DTYPES, "int8", torch.float32)
    set_item(LARGEST_CODE, torch.float32, 1.0)


def _train(prelude, bare_flags, settings):
    if prelude:
        prelude()
    prepare, check, seen, loaded_on = run.prepare, run.Run.require_working_adapter, [], []

    def watched_prepare(strategy, adapted, *arguments):
        loaded_on.extend({parameter.device.type for parameter in _packed(adapted).values()})
        strategy.place = partial(_place_and_hold_no_layer, strategy.place)
        return prepare(strategy, adapted, *arguments)

    def watched_check(self, done):
        """Straight after the last update: in a pass with no backward, ZeRO-3 prefetches for one."""
        seen.append(_look_at(self, *loaded_on))
        check(self, done)

    run.prepare, run.Run.require_working_adapter = watched_prepare, watched_check
    own = {name: value() if callable(value) else value for name, value in settings.items()}
    qtrain_command("train", *bare_flags, **own)
    return seen[-1]


def _place_and_hold_no_layer(place, model):
    extra = place(model)
    tensors = [
        part.first_tensor
        for part in model.modules()
        if isinstance(part, Packed) and part._tensor_names[0] in vars(part)
    ]
    assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
    return extra


def _look_at(trainer, loaded_on):
    model, settings = trainer.strategy.model, trainer.settings
    whole = load_base(settings, device="cpu")
    experts = _experts(trainer.adapted) / (_experts(whole) or 1)
    if settings.expert_parallel > 1:
        keep_share(whole, Share.of_this_rank(settings.expert_parallel))
    if trainer.strategy.shards_base:
        list(flattened_layers(whole, torch.device("cpu"), own_parameters(whole)))
    stored, held = _packed(whole), _packed(trainer.adapted)
    pairs = list(zip(held.values(), stored.values(), strict=True))
    share = sum(_held_bytes(parameter) for parameter in held.values()) / sum(tensor.nbytes for _, tensor in pairs)
    is_intact = all(torch.equal(*_own_parts(parameter, tensor)) for parameter, tensor in pairs)
    model = getattr(trainer.strategy, "_engine", model)
    assert not any(x.numel() for x in trainer.adapted.parameters() if hasattr(x, "ds_id") and not x.ds_persist)
    wrapper = "FSDPModule" if isinstance(model, FSDPModule) else type(model).__name__
    wrapper += f" {model.zero_optimization_stage():d}" if wrapper == "DeepSpeedEngine" else ""
    return Seen(dist.get_world_size(), dist.get_backend(), wrapper, share, is_intact, loaded_on, experts)


def _experts(model):
    return sum(projection_shape(part, "down_proj")[0] for part in model.modules() if is_experts(part))


def _packed(model):
    return {name: parameter for name, parameter in model.named_parameters() if name.endswith(_PACKED)}


def _held_bytes(parameter):
    if isinstance(parameter, DTensor):
        return parameter.to_local().nbytes
    return parameter.nbytes + (parameter.ds_tensor.nbytes if hasattr(parameter, "ds_tensor") else 0)


def _own_parts(parameter, whole):
    ranks, own = dist.get_world_size(), dist.get_rank()
    if isinstance(parameter, DTensor):
        ranks = parameter.device_mesh.shape[-1]
        size, own = -(-len(whole) // ranks), own % ranks
        return parameter.to_local().cpu(), whole[own * size :][:size]
    if hasattr(parameter, "ds_tensor"):
        part = whole.flatten()[own * len(parameter.ds_tensor) :][: len(parameter.ds_tensor)]
        return parameter.ds_tensor.cpu()[: len(part)], part
    return parameter.cpu(), whole
