"""`compute="auto"`: tries one batch in both modes, and takes 8 bits if they are faster and keep the gradient."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qtrain.distributed.units import with_unsharded
from qtrain.fused.head import summed_loss
from qtrain.fused.leaf import Scope, hidden_of
from qtrain.fused.linears import GatedMlp, Linear
from qtrain.fused.model_pass import Pass
from qtrain.fused.state import QUANT_DTYPES, LayerState, layer_state
from qtrain.fused.stock import only_sharding_hooks
from qtrain.model_parts import unwrapped
from qtrain.ops.recompute import Conditions
from qtrain_kernels.cross_entropy import IGNORED
from qtrain_kernels.runtime import gpu_info, uses_triton

LEAST_COSINE = 0.99
_LEAST_CAPABILITY = {"exact": (0, 0), "int8": (8, 0), "fp8": (8, 9)}
_MOST_TIMED_TOKENS = 8192
_LOSS_SCALE = 1024  # or float16 gradients would underflow, and look like 8-bit error


def why_not_compute(compute: str, device: torch.device) -> str | None:
    if device.type == "cuda" and (capability := gpu_info(device).capability) < (least := _LEAST_CAPABILITY[compute]):
        return "{} needs compute capability {}.{}, and this GPU has {}.{}".format(compute, *least, *capability)
    return None


def choose_compute(run: Pass, decode: Callable[[], Any], is_graphed: bool) -> tuple[str, str] | None:
    """The mode and what spoke for it, or None if no rank's batch has targets. Every rank must call this.

    `decode` runs the decoder within `run`, which is ours to change.
    """
    assert run.targets is not None
    model, layers = run.state.model, run.state.parts.layers
    count = (run.targets != IGNORED).sum().to(model.device)
    if not _over_ranks(count.clone(), "SUM"):
        return None

    reason = why_not_compute("int8", model.device) if any(map(_trained, layers)) else "no layer is being trained"
    if _over_ranks(count.new_tensor(int(reason is not None)), "SUM"):
        return "exact", reason or "another rank's GPU has no 8-bit matmuls"
    try:
        cosine = _gradient_cosine(run, decode, _LOSS_SCALE / count.clamp(min=1))
    except _NoChain:
        return "exact", "this model's layers are no simple chain, so 8 bits were not tried; compute int8 takes them"
    timing = partial(int8_speedup, run, run.own_targets.numel(), is_graphed)
    speedup = _over_ranks(
        torch.tensor(_with_unsharded(run.state.parts.layer_list[0], count, timing), device=model.device), "MIN"
    )
    pace = f"run an MLP at {speedup:.2f} times the speed" if speedup else "are fast only on a GPU"
    finding = f"the int8 gradient's cosine with the exact one is {cosine:.4f}, and 8 bits {pace}"
    return "int8" if cosine >= LEAST_COSINE and speedup > 1 else "exact", finding


class _NoChain(Exception):
    pass


class _Stage(NamedTuple):
    module: nn.Module
    forward: Callable[[Tensor], Any]
    x: Tensor
    conditions: Conditions


def _gradient_cosine(run: Pass, decode: Callable[[], Any], scale: Tensor) -> float:
    """While B is zero A has no gradient, but B's passes through every matmul. An empty comparison gives NaN."""
    gradients = []
    for compute in ("exact", "int8"):
        with _same_dropout(run.state.model):
            gradients.append(_gradient(_stages(run, decode, compute), list(run.state.parts.layer_list), scale))
    exact, rounded = gradients
    sums = torch.stack([(exact * rounded).sum(), exact.square().sum(), rounded.square().sum()])
    dot, exact_square, rounded_square = _over_ranks(sums, "SUM")
    return dot / math.sqrt(exact_square * rounded_square) if exact_square * rounded_square else math.nan


def _stages(run: Pass, decode: Callable[[], Any], compute: str) -> list[_Stage]:
    """The layers, what the decoder calls after them, and the loss, each with the input that it has in this mode."""
    parts, layers, after = run.state.parts, list[_Stage](), list[Any]()

    shapes: list[torch.Size] = []
    units = dict(zip(parts.layers, parts.layer_list, strict=True))  # a wrapper may be what is sharded

    def around_layer(layer: nn.Module, call: Callable[..., Any], hidden: Tensor) -> Any:
        how = layer_state(layer).recomputation
        kept = hidden.cpu() if how and how.offload else hidden
        layers.append(_Stage(units[layer], partial(call, compute=compute), kept, Conditions(hidden)))
        after.clear()
        shapes.extend((hidden.shape, hidden_of(output := call(hidden, compute)).shape))
        return output

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_simple = len(args) == 1 and torch.is_tensor(args[0]) and not kwargs
        after.append(_Stage(module, lambda x: module.forward(x), args[0], Conditions(args[0])) if is_simple else None)

    note.is_qtrain_hook = True  # type: ignore[attr-defined]
    with contextlib.ExitStack() as undo, torch.no_grad():
        for module in set(parts.decoder.children()).difference(parts.layers):
            undo.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        run.around_layer = around_layer
        undo.callback(setattr, run, "around_layer", None)
        hidden = decode()[0]
    inputs = {*shapes, hidden.shape, *(stage and stage.x.shape for stage in after)}
    if inputs != {(*run.own_targets.shape, unwrapped(parts.head).in_features)}:
        raise _NoChain

    def loss(x: Tensor) -> Tensor:
        return summed_loss(parts.head, parts.head.forward, x, run.own_targets.to(x.device), run.state.fusion.logits)

    return [*layers, *after, _Stage(parts.head, loss, hidden, Conditions(hidden))]


def _gradient(stages: list[_Stage], layers: list[nn.Module], grad: Tensor) -> Tensor:
    """Of the layers' trained weights. Each stage is differentiated on its own, while its weights are whole: FSDP2 and
    DeepSpeed would take a backward pass through the model for a part of the update. What the decoder does between
    stages is left out, in both modes alike."""

    def gradients(stage: _Stage, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        out = hidden_of(stage.forward(x.requires_grad_()))
        trained = _trained(stage.module) if stage.module in layers else []
        return _backward(out, [x, *trained], grad)

    parts = []
    while stages:
        x = (stage := stages.pop()).x.detach().to(grad.device)
        with stage.conditions.same_random_numbers():
            grad, *own = _with_unsharded(stage.module, x, partial(gradients, stage, x, grad))
        parts += [part.flatten().float() for part in own]
    return torch.cat(parts)


def _with_unsharded(module: nn.Module, x: Tensor, work: Callable[[], Any]) -> Any:
    with only_sharding_hooks(module):
        return with_unsharded(module, x, work)


def _trained(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def int8_speedup(run: Pass, tokens: int, is_graphed: bool) -> float:
    """Of the first layer's MLP, or else its widest linear, forward and back, launched as the steps will be: short ones
    wait on Python unless replayed."""
    model, layer = run.state.model, run.state.parts.layers[0]
    if not (model.device.type == "cuda" and uses_triton(model.device)):
        return 0.0
    from triton.testing import do_bench, do_bench_cudagraph

    own, bench = layer_state(layer), do_bench_cudagraph if is_graphed else do_bench
    state = LayerState(own.leaves)
    leaves: dict[Any, Any] = Scope.of(run, state, layer).leaves
    fused = [
        module for module, leaf in leaves.items() if isinstance(leaf, GatedMlp | Linear) and not leaf.why_not(module)
    ]
    if not fused:
        return 0.0
    module = max(fused, key=lambda part: (isinstance(leaves[part], GatedMlp), getattr(part, "out_features", 0)))
    width = (
        module.get_submodule(leaves[module].linears[0]) if isinstance(leaves[module], GatedMlp) else module
    ).in_features
    with _same_dropout(model):
        x = torch.randn(1, min(tokens, _MOST_TIMED_TOKENS), width, dtype=model.dtype, device=model.device)

        def both_ways(compute: str) -> None:
            with Scope.of(run, state, layer, QUANT_DTYPES[compute]).entered():
                out = module(rows := x.detach().requires_grad_())
            _backward(out, [rows], out.detach())

        exact, rounded = (bench(partial(both_ways, mode), rep=10, return_mode="median") for mode in ("exact", "int8"))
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
