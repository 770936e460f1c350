"""`compute="auto"`: tries one batch in both modes, and takes 8 bits if they are faster and keep the gradient."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qtrain.distributed.units import with_unsharded
from qtrain.fused.checks import running_layers
from qtrain.fused.llama import mlp
from qtrain.fused.model_inputs import ModelInputs
from qtrain.fused.state import policy_of, set_compute, why_not_compute
from qtrain.fused.stock import only_sharding_hooks
from qtrain.ops.cross_entropy import head_forward
from qtrain.ops.recompute import Conditions
from qtrain.ops.rms_norm import add_and_norm, is_plain_norm
from qtrain_kernels.runtime import uses_triton

LEAST_COSINE = 0.99
_MOST_TIMED_TOKENS = 8192
_LOSS_SCALE = 1024  # or float16 gradients would underflow, and look like 8-bit error


def choose_compute(model: Any, batch: ModelInputs) -> None:
    """Every rank must call this. If no rank's batch has targets, the choice waits for the next one."""
    assert batch.target_count is not None
    if not _over_ranks(batch.target_count.clone(), "SUM"):
        return

    tokens = batch.hidden.shape[:2].numel()
    reason = why_not_compute("int8", model.device) if _trained(model.model.layers) else "no layer is being trained"
    if _over_ranks(batch.target_count.new_tensor(int(reason is not None)), "SUM"):
        compute, finding = "exact", reason or "another rank's GPU has no 8-bit matmuls"
    else:
        try:
            cosine = _gradient_cosine(model, batch)
            own_speedup = _with_unsharded(model.model.layers[0], batch.hidden, partial(_speedup, model, tokens))
            speedup = _over_ranks(torch.tensor(own_speedup, device=model.device), "MIN")
        finally:
            set_compute(model, "auto")
        compute = "int8" if cosine >= LEAST_COSINE and speedup > 1 else "exact"
        pace = f"run an MLP at {speedup:.2f} times the speed" if speedup else "are fast only on a GPU"
        finding = f"the int8 gradient's cosine with the exact one is {cosine:.4f}, and 8 bits {pace}"

    set_compute(model, compute)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"Compute is {compute}: {finding}.", file=sys.stderr, flush=True)


def _gradient_cosine(model: Any, batch: ModelInputs) -> float:
    """While B is zero A has no gradient, but B's passes through every matmul. An empty comparison gives NaN."""
    gradients = []
    for compute in ("exact", "int8"):
        set_compute(model, compute)
        with _same_dropout(model):
            gradients.append(_gradient(model, batch))
    exact, rounded = gradients
    sums = torch.stack([(exact * rounded).sum(), exact.square().sum(), rounded.square().sum()])
    dot, exact_square, rounded_square = _over_ranks(sums, "SUM")
    return dot / math.sqrt(exact_square * rounded_square) if exact_square * rounded_square else math.nan


def _gradient(model: Any, batch: ModelInputs) -> Tensor:
    """Of the layers' trained weights. Each module is differentiated on its own, while its weights are whole: FSDP2
    and DeepSpeed would take a backward pass through the model for a part of the update."""
    norm, head, offload = model.model.norm, model.lm_head, policy_of(model).offload
    stages: list[Any] = [
        (layer, partial(layer.forward, **batch.layer_arguments)) for layer in running_layers(model.model)
    ]
    stages.append((norm, (lambda x: add_and_norm(norm, x)[0]) if is_plain_norm(norm) else norm.forward))
    stages.append((head, lambda x: head_forward(head, head.forward, x, targets=batch.targets)))

    def output(forward: Any, x: Tensor) -> Tensor:
        if offload:
            offload.clear()
        return forward(x.requires_grad_())

    def gradients(module: nn.Module, forward: Any, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        return _backward(output(forward, x), [x] if module in (norm, head) else [x, *_trained(module)], grad)

    x, saved = batch.hidden.detach(), []
    for module, forward in stages:
        how = policy_of(module).recomputation
        saved.append((x.cpu() if how and how.offload else x, Conditions(x)))
        x = _with_unsharded(module, x, partial(output, forward, x)).detach()

    assert batch.target_count is not None
    grad, parts = _LOSS_SCALE / batch.target_count.clamp(min=1), []
    for module, forward in reversed(stages):
        x, conditions = saved.pop()
        x = x.to(grad.device)
        with conditions.same_random_numbers():
            grad, *own = _with_unsharded(module, x, partial(gradients, module, forward, x, grad))
        parts += [part.flatten().float() for part in own]
    return torch.cat(parts)


def _with_unsharded(module: nn.Module, x: Tensor, work: Callable[[], Any]) -> Any:
    with only_sharding_hooks(module):
        return with_unsharded(module, x, work)


def _trained(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _speedup(model: Any, tokens: int) -> float:
    """Of one MLP, forward and back, launched as the steps will be: short ones wait on Python unless replayed."""
    if not (model.device.type == "cuda" and uses_triton(model.device)):
        return 0.0
    from triton.testing import do_bench, do_bench_cudagraph

    layer, bench = model.model.layers[0], do_bench_cudagraph if policy_of(model).is_graphed else do_bench
    with _same_dropout(model):
        x = torch.randn(
            min(tokens, _MOST_TIMED_TOKENS), model.config.hidden_size, dtype=model.dtype, device=model.device
        )

        def both_ways() -> None:
            rows = x.detach().requires_grad_()
            _backward(torch.add(*mlp(layer, rows)), [rows], x)

        milliseconds = []
        for compute in ("exact", "int8"):
            set_compute(model, compute)
            milliseconds.append(bench(both_ways, rep=10, return_mode="median"))
    return milliseconds[0] / milliseconds[1]


def _backward(out: Tensor, inputs: list[Tensor], grad: Tensor | None) -> tuple[Tensor, ...]:
    with torch.autocast(out.device.type, enabled=False):  # autotuning runs inside the caller's forward pass
        return torch.autograd.grad(out, inputs, grad, materialize_grads=True)


def _same_dropout(model: Any) -> Any:
    return torch.random.fork_rng([model.device] if model.device.type == "cuda" else [])


def _over_ranks(values: Tensor, operation: str) -> Any:
    if dist.is_initialized():
        dist.all_reduce(values, getattr(dist.ReduceOp, operation))
    return values.tolist()
