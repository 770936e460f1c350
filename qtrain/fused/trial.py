"""`compute="auto"`: tries one batch in both modes, and takes 8 bits if they are faster and keep the gradient."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from qtrain.errors import QtrainError
from qtrain.fused.decoder_layer import mlp
from qtrain.fused.policy import obstacle_to_compute, policy_of, set_compute
from qtrain.fused.zero3 import is_zero3_sharded
from qtrain_kernels.runtime import uses_triton

LEAST_COSINE = 0.99
_MOST_TIMED_TOKENS = 8192
_LOSS_SCALE = 1024  # or float16 gradients would underflow, and look like 8-bit error


def settle_compute(model: Any, loss_of_batch: Callable[[], Tensor], tokens: int, targets: Tensor) -> None:
    """Every rank must call this. If no rank's batch has `targets`, the choice waits for the next one."""
    layer = model.model.layers[0]
    if isinstance(layer, FSDPModule) or is_zero3_sharded(layer):
        raise QtrainError("compute='auto' cannot try a batch on a sharded model; choose 'exact' or 'int8'")
    if not _over_ranks(targets, "SUM"):
        return

    trained = [parameter for parameter in model.model.layers.parameters() if parameter.requires_grad]
    obstacle = obstacle_to_compute("int8", model.device) if trained else "no layer is being trained"
    if _over_ranks(targets.new_tensor(int(obstacle is not None)), "SUM"):
        compute, reason = "exact", obstacle or "another rank's GPU has no 8-bit products"
    else:
        try:
            cosine = _gradient_cosine(model, loss_of_batch, trained)
            speedup = _over_ranks(torch.tensor(_speedup(model, tokens), device=model.device), "MIN")
        finally:
            set_compute(model, "auto")
        compute = "int8" if cosine >= LEAST_COSINE and speedup > 1 else "exact"
        pace = f"run an MLP at {speedup:.2f} times the speed" if speedup else "are fast only on a GPU"
        reason = f"the int8 gradient's cosine with the exact one is {cosine:.4f}, and 8 bits {pace}"

    set_compute(model, compute)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"Compute is {compute}: {reason}.", file=sys.stderr, flush=True)


def _gradient_cosine(model: Any, loss_of_batch: Callable[[], Tensor], trained: list[Tensor]) -> float:
    """While B is zero A has no gradient, but B's passes through every product. An empty comparison gives NaN."""
    gradients = []
    for compute in ("exact", "int8"):
        set_compute(model, compute)
        with _same_dropout(model):
            loss = loss_of_batch()
        parts = _backward(loss * _LOSS_SCALE, trained, None)
        gradients.append(torch.cat([part.flatten().float() for part in parts]))
    exact, rounded = gradients
    sums = torch.stack([(exact * rounded).sum(), exact.square().sum(), rounded.square().sum()])
    product, exact_square, rounded_square = _over_ranks(sums, "SUM")
    return product / math.sqrt(exact_square * rounded_square) if exact_square * rounded_square else math.nan


def _speedup(model: Any, tokens: int) -> float:
    """Of one MLP, forward and back, launched as the steps will be: short ones wait on Python unless replayed."""
    if not (model.device.type == "cuda" and uses_triton(model.device)):
        return 0.0
    from triton.testing import do_bench, do_bench_cudagraph

    layer, bench = model.model.layers[0], do_bench_cudagraph if policy_of(model).is_replayed else do_bench
    with _same_dropout(model):
        x = torch.randn(
            min(tokens, _MOST_TIMED_TOKENS), model.config.hidden_size, dtype=model.dtype, device=model.device
        )

        def both_ways() -> None:
            rows = x.detach().requires_grad_()
            _backward(mlp(layer, rows), [rows], x)

        milliseconds = []
        for compute in ("exact", "int8"):
            set_compute(model, compute)
            milliseconds.append(bench(both_ways, rep=10, return_mode="median"))
    return milliseconds[0] / milliseconds[1]


def _backward(out: Tensor, inputs: list[Tensor], grad: Tensor | None) -> tuple[Tensor, ...]:
    with torch.autocast(out.device.type, enabled=False):  # the trial runs inside the caller's forward pass
        return torch.autograd.grad(out, inputs, grad, materialize_grads=True)


def _same_dropout(model: Any) -> Any:
    return torch.random.fork_rng([model.device] if model.device.type == "cuda" else [])


def _over_ranks(values: Tensor, operation: str) -> Any:
    if dist.is_initialized():
        dist.all_reduce(values, getattr(dist.ReduceOp, operation))
    return values.tolist()
