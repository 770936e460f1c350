"""`compute="auto"`: tries one batch in both modes, and takes 8 bits if they are faster and keep the gradient."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qtrain.distributed.units import with_unsharded
from qtrain.fused.checks import running_layers
from qtrain.fused.head import head_forward
from qtrain.fused.leaves import LayerCall, run_norm, why_not_fused_norm
from qtrain.fused.llama import second_half
from qtrain.fused.model_inputs import ModelInputs
from qtrain.fused.state import QUANT_DTYPES, ModelState, layer_state
from qtrain.fused.stock import only_sharding_hooks
from qtrain.ops.recompute import Conditions
from qtrain_kernels.runtime import gpu_info, uses_triton

LEAST_COSINE = 0.99
_LEAST_CAPABILITY = {"exact": (0, 0), "int8": (8, 0), "fp8": (8, 9)}
_MOST_TIMED_TOKENS = 8192
_LOSS_SCALE = 1024  # or float16 gradients would underflow, and look like 8-bit error


def why_not_compute(compute: str, device: torch.device) -> str | None:
    if device.type == "cuda" and (capability := gpu_info(device).capability) < (least := _LEAST_CAPABILITY[compute]):
        return "{} needs compute capability {}.{}, and this GPU has {}.{}".format(compute, *least, *capability)
    return None


def choose_compute(state: ModelState, batch: ModelInputs, is_graphed: bool) -> tuple[str, str] | None:
    """The mode and what spoke for it, or None if no rank's batch has targets. Every rank must call this."""
    assert batch.target_count is not None
    if not _over_ranks(batch.target_count.clone(), "SUM"):
        return None

    model, layers = state.model, state.model.model.layers
    reason = why_not_compute("int8", model.device) if _trained(layers) else "no layer is being trained"
    if _over_ranks(batch.target_count.new_tensor(int(reason is not None)), "SUM"):
        return "exact", reason or "another rank's GPU has no 8-bit matmuls"
    cosine = _gradient_cosine(state, batch)
    timing = partial(int8_speedup, model, batch.hidden.shape[:2].numel(), is_graphed)
    speedup = _over_ranks(torch.tensor(_with_unsharded(layers[0], batch.hidden, timing), device=model.device), "MIN")
    pace = f"run an MLP at {speedup:.2f} times the speed" if speedup else "are fast only on a GPU"
    finding = f"the int8 gradient's cosine with the exact one is {cosine:.4f}, and 8 bits {pace}"
    return "int8" if cosine >= LEAST_COSINE and speedup > 1 else "exact", finding


def _gradient_cosine(state: ModelState, batch: ModelInputs) -> float:
    """While B is zero A has no gradient, but B's passes through every matmul. An empty comparison gives NaN."""
    gradients = []
    for compute in ("exact", "int8"):
        with _same_dropout(state.model):
            gradients.append(_gradient(state, batch, compute))
    exact, rounded = gradients
    sums = torch.stack([(exact * rounded).sum(), exact.square().sum(), rounded.square().sum()])
    dot, exact_square, rounded_square = _over_ranks(sums, "SUM")
    return dot / math.sqrt(exact_square * rounded_square) if exact_square * rounded_square else math.nan


def _gradient(state: ModelState, batch: ModelInputs, compute: str) -> Tensor:
    """Of the layers' trained weights. Each module is differentiated on its own, while its weights are whole: FSDP2
    and DeepSpeed would take a backward pass through the model for a part of the update."""
    backbone, head, offload = state.model.model, state.model.lm_head, state.offload
    norm, arguments = backbone.norm, batch.layer_arguments | {"compute": compute}
    stages: list[Any] = [(layer, partial(layer.forward, **arguments)) for layer in running_layers(backbone)]
    stages.append((norm, norm.forward if why_not_fused_norm(norm) else partial(run_norm, norm)))
    stages.append((head, lambda x: head_forward(head, head.forward, x, targets=batch.targets)))

    def output(forward: Any, x: Tensor) -> Tensor:
        if offload:
            offload.clear()
        return forward(x.requires_grad_())

    def gradients(module: nn.Module, forward: Any, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        return _backward(output(forward, x), [x] if module in (norm, head) else [x, *_trained(module)], grad)

    x, saved = batch.hidden.detach(), []
    for module, forward in stages:
        how = layer_state(module).recomputation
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


def int8_speedup(model: Any, tokens: int, is_graphed: bool) -> float:
    """Of one MLP, forward and back, launched as the steps will be: short ones wait on Python unless replayed."""
    if not (model.device.type == "cuda" and uses_triton(model.device)):
        return 0.0
    from triton.testing import do_bench, do_bench_cudagraph

    layer, bench = model.model.layers[0], do_bench_cudagraph if is_graphed else do_bench
    with _same_dropout(model):
        x = torch.randn(
            min(tokens, _MOST_TIMED_TOKENS), model.config.hidden_size, dtype=model.dtype, device=model.device
        )

        def both_ways(call: LayerCall) -> None:
            rows = x.detach().requires_grad_()
            _backward(torch.add(*second_half(layer, call, rows)), [rows], x)

        calls = (LayerCall(layer_state(layer), QUANT_DTYPES[compute]) for compute in ("exact", "int8"))
        exact, rounded = (bench(partial(both_ways, call), rep=10, return_mode="median") for call in calls)
    return exact / rounded


def _backward(out: Tensor, inputs: list[Tensor], grad: Tensor | None) -> tuple[Tensor, ...]:
    with torch.autocast(out.device.type, enabled=False):  # autotuning runs inside the caller's forward pass
        return torch.autograd.grad(out, inputs, grad, materialize_grads=True)


def _same_dropout(model: Any) -> Any:
    return torch.random.fork_rng([model.device] if model.device.type == "cuda" else [])


def _over_ranks(values: Tensor, operation: str) -> Any:
    if dist.is_initialized():
        dist.all_reduce(values, getattr(dist.ReduceOp, operation))
    return values.tolist()
