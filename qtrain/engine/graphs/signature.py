"""What a recording takes from a call: the tensors that are its inputs, and all else that it is good for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_leaves_with_path, tree_map_only

from qtrain.fused.experts import Experts
from qtrain.fused.model_pass import Pass
from qtrain.fused.state import ModelState, layer_state


def inputs_of(run: Pass, given: Any) -> list[Tensor]:
    """`given` is a tree of the call's arguments."""
    assert run.documents
    return [value for value in (*tree_leaves(given), *run.documents.tensors()) if torch.is_tensor(value)]


def with_inputs(run: Pass, given: Any, inputs: Sequence[Tensor]) -> tuple[Pass, Any]:
    assert run.documents
    tensors = iter(inputs)
    given = tree_map_only(Tensor, lambda _: next(tensors), given)
    documents = run.documents.with_tensors(run.shape[0], list(tensors))
    return replace(run, documents=documents, replay_layer=None, around_head=None), given


def kind_of_call(run: Pass, given: Any, inputs: list[Tensor]) -> tuple[Any, ...]:
    device = run.state.model.device.type
    return (
        tuple((x.dtype, x.requires_grad) for x in inputs),
        tuple((path, torch.is_tensor(value) or value) for path, value in tree_leaves_with_path(given)),
        (run.mix, torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
    )


def kind_of_pass(run: Pass, given: dict[str, Any], inputs: list[Tensor]) -> tuple[Any, ...]:
    """All that decides a pass's kernels, but for its size and the model's fingerprint."""
    assert run.documents
    plan = (layer_state(layer).recomputation for layer in run.state.parts.layers)
    leaves = (leaf for kind in run.state.fusion.kinds for leaf in kind.leaves.values() if type(leaf) is Experts)
    return (
        kind_of_call(run, given, inputs),
        tuple(leaf.has_many_rows(math.prod(run.shape)) for leaf in leaves),  # and so may need calibrating
        run.documents.cu_seqlens is None and run.shape,  # cuDNN plans for each shape of whole rows
        tuple(how and (how.tile, bool(how.offload), how.saves_attention) for how in plan),
        (torch.backends.cuda.matmul.fp32_precision, torch.are_deterministic_algorithms_enabled()),
    )


def size_of(run: Pass, inputs: list[Tensor]) -> tuple[Any, ...]:
    assert run.documents
    return run.documents.max_seqlen, *(x.shape for x in inputs)


def constants_of(state: ModelState) -> list[Any]:
    """What graphs read, but no module holds."""
    layers = list(map(layer_state, state.parts.layers))
    outliers = [known.constants() for layer in layers for known in layer.outliers.values()]
    return [*outliers, *(layer.recomputation for layer in layers)]
