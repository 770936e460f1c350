"""Runs the trainer as one rank, and reports what it was wrapped in and what it held."""

import operator
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import qtrain
from qtrain.fused.mix import QUANT_DTYPES
from qtrain.training import run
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
        return prepare(strategy, adapted, *arguments)

    def watched_check(self, done):
        """Straight after the last update: in a pass with no backward, ZeRO-3 prefetches for one."""
        seen.append(_look_at(self, *loaded_on))
        check(self, done)

    run.prepare, run.Run.require_working_adapter = watched_prepare, watched_check
    own = {name: value() if callable(value) else value for name, value in settings.items()}
    qtrain_command("train", *bare_flags, **own)
    return seen[-1]


def _look_at(trainer, loaded_on):
    model, settings = trainer.strategy.model, trainer.settings
    quantize = None if settings.quantize == "none" else settings.quantize
    stored = _packed(qtrain.load(settings.model, quantize, device="cpu"))
    held = _packed(trainer.adapted)
    pairs = list(zip(held.values(), stored.values(), strict=True))
    share = sum(_held_bytes(parameter) for parameter in held.values()) / sum(tensor.nbytes for _, tensor in pairs)
    is_intact = all(torch.equal(*_own_parts(parameter, tensor)) for parameter, tensor in pairs)
    wrapper = "FSDPModule" if isinstance(model, FSDPModule) else type(model).__name__
    wrapper += f" {model.zero_optimization_stage():d}" if wrapper == "DeepSpeedEngine" else ""
    return Seen(dist.get_world_size(), dist.get_backend(), wrapper, share, is_intact, loaded_on)


def _packed(model):
    return {name: parameter for name, parameter in model.named_parameters() if name.endswith(_PACKED)}


def _held_bytes(parameter):
    if isinstance(parameter, DTensor):
        return parameter.to_local().nbytes
    return parameter.nbytes + (parameter.ds_tensor.nbytes if hasattr(parameter, "ds_tensor") else 0)


def _own_parts(parameter, whole):
    ranks, own = dist.get_world_size(), dist.get_rank()
    if isinstance(parameter, DTensor):
        size = -(-len(whole) // ranks)
        return parameter.to_local().cpu(), whole[own * size :][:size]
    if hasattr(parameter, "ds_tensor"):
        part = whole.flatten()[own * len(parameter.ds_tensor) :][: len(parameter.ds_tensor)]
        return parameter.ds_tensor.cpu()[: len(part)], part
    return parameter.cpu(), whole
