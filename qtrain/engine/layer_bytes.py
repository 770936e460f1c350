"""Measures what a layer of each kind saves for its backward pass, on a small batch."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from qtrain.engine.autotune import why_not_compute
from qtrain.engine.warmup import try_each_kind
from qtrain.errors import QtrainError
from qtrain.fused.attention import Attention
from qtrain.fused.experts import Experts
from qtrain.fused.leaf import modules_at
from qtrain.fused.linears import GatedMlp, Linear
from qtrain.fused.lora_modules import base_of
from qtrain.fused.mix import EXACT, Mix
from qtrain.fused.state import ModelState, layer_state
from qtrain.layers.experts.share import share_of
from qtrain.layers.experts.stacks import projection_names, projection_shape
from qtrain.layers.linear import QuantLinear
from qtrain.layers.matmul.choice import can_share
from qtrain.layers.matmul.eight_bit import WEIGHTS_AT_ONCE
from qtrain.layers.matmul.grouped import MOST_DECODED
from qtrain.layers.placed import backend_of
from qtrain.model_parts import unwrapped
from qtrain.ops.attention_memo import LEAST_SPAN
from qtrain_kernels.eight_bit.quantize import OUTLIERS

_LEAST_STEP = 64  # between the lengths measured: whole chunks of a recurrent module
_SKEW = 0.25  # assumed, under expert parallelism: how many more rows a rank gets than even routing would give it
_SCRATCH = 1.45  # of what a module saves, the most that its backward pass needs besides; measured on Llama's attention


class LayerBytes(NamedTuple):
    """For one token, but for the last two."""

    hidden: int
    whole_saved: int  # what exists for all tokens at once, even when the layer is recomputed
    whole_scratch: int
    tile_saved: int  # the MLP's
    tile_scratch: int
    attention_result: int  # 0 where documents or windows are too short for saving it to pay
    weight_scratch: int
    constants: int = 0  # that its experts' 8-bit matmuls keep


class LayerSamples:
    """Every rank must build one, with any sharded root gathered."""

    def __init__(self, state: ModelState) -> None:
        settings = vars(state.parts.decoder.config)
        step = max(_LEAST_STEP, settings.get("chunk_size") or 0, settings.get("mamba_chunk_size") or 0)
        self._state, self._step = state, min(step, (settings.get("max_position_embeddings") or 3 * step) // 3) or step
        self._samples = [_measure(state, count * self._step) for count in (1, 2, 3)]

    def layers(self, longest: int = 0, length: int = 0) -> list[LayerBytes]:
        """For rows of `length` tokens, in which no document exceeds `longest`.

        A layer that came after `optimize` cannot be measured, and counts as the one that saves most.
        """
        state, step, by_kind = self._state, self._step, dict[int | None, LayerBytes]()
        kinds = [state.kind_of(layer) for layer in state.parts.layers]
        for kind in self._samples[0].keys() & kinds:
            layer = state.parts.layers[kinds.index(kind)]
            (hidden, first), (_, second), (_, third) = (sample[kind] for sample in self._samples)
            square = max(0, first - 2 * second + third) / (2 * step**2)  # as where attention holds its scores
            saved = (second - first) / step + square * (max(length, longest) - 3 * step)
            by_kind[kind] = _layer_bytes(state, layer, hidden // step, int(saved), longest)
        if not by_kind:
            raise QtrainError("memory cannot be planned, since every layer came after optimize; call it last")
        largest = max(by_kind.values(), key=lambda each: each.whole_saved + each.tile_saved)
        return [by_kind.get(kind, largest) for kind in kinds]


def _measure(state: ModelState, length: int) -> dict[int | None, tuple[int, int]]:
    """For a layer of each kind, the bytes of its input and of all that it saves."""
    sizes, mix = {}, _hungriest_mix(state)

    def work(layer: Any, call: Callable[..., Any], hidden: Tensor) -> Any:
        storages = {}  # held, or two could have one address

        def pack(tensor: Tensor) -> None:
            storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

        with saved_tensors_hooks(pack, lambda _: hidden):
            output = call(hidden, mix)
        sizes[state.kind_of(layer)] = hidden.nbytes, sum(storage.nbytes() for storage in storages.values())
        storages.clear()
        return output

    try_each_kind(state, 1, length, work, as_planned=False)
    return sizes


def _hungriest_mix(state: ModelState) -> Mix:
    """Of those that it may run. 8 bits save more, but for the groups that Llama's norms give codes in place of rows."""
    if state.compute != "auto":
        return state.mix
    after_norms = itertools.product((layer_state(layer).index for layer in state.parts.layers), ("qkv", "gate_up"))
    return EXACT if why_not_compute("int8", state.model.device) else Mix("int8", frozenset(after_norms))


def _layer_bytes(state: ModelState, layer: Any, hidden: int, saved: int, longest: int) -> LayerBytes:
    leaves, size = layer_state(layer).leaves, state.model.dtype.itemsize
    modules = modules_at(layer, leaves)
    window = min(longest, getattr(state.parts.decoder.config, "sliding_window", None) or longest)
    result = tile_saved = tile_scratch = weights = constants = received = 0
    for path, module in modules.items():
        leaf = leaves[path]
        if isinstance(leaf, Attention) and (window if leaf.has_window else longest) >= LEAST_SPAN:
            result += leaf.heads * (leaf.value_size * size + 4)
        elif isinstance(leaf, Linear) and not leaf.why_not(module):
            group = [base_of(each) for each in modules_at(layer, leaf.group).values() if not leaf.why_not(each)]
            weights = max(weights, size * _decoded_together(group))
        elif isinstance(leaf, GatedMlp) and not leaf.why_not(module):
            *first, down = map(base_of, modules_at(module, leaf.linears).values())
            inner = down.in_features * size
            tile_saved += hidden + 2 * inner
            tile_scratch = max(tile_scratch, hidden + 3 * inner)
            if not _can_share(first[0]):  # one matrix's rows, between their two transforms
                tile_scratch += hidden + _decoded_together(first) // down.out_features * size
            elif (mix := _hungriest_mix(state)) != EXACT:  # the product's codes, and perhaps the input's in place of it
                tile_saved += (inner if mix.exact_forwards else inner - hidden) // 2
        elif isinstance(leaf, Experts) and not leaf.why_not(module):
            own = _experts_bytes(unwrapped(module), leaf.choices, size, _hungriest_mix(state) != EXACT)
            tile_saved, tile_scratch = tile_saved + own.tile_saved, max(tile_scratch, own.tile_scratch)
            weights, constants = max(weights, own.weight_scratch), constants + own.constants
            if share := share_of(unwrapped(module)):
                saved, tile_saved = (total + int(_SKEW * own.tile_saved) for total in (saved, tile_saved))
                received += int((1 + _SKEW) * hidden * share.size * (1 - (1 - 1 / share.size) ** leaf.choices))
    whole_saved = saved - tile_saved
    return LayerBytes(
        hidden,
        whole_saved + received,
        max(int(_SCRATCH * (whole_saved - hidden)), 3 * received),  # the rows that leave, their codes, and what arrives
        tile_saved,
        tile_scratch + received,
        result,
        weights,
        constants,
    )


def _experts_bytes(experts: Any, choices: int, size: int, is_rounded: bool) -> LayerBytes:
    (count, outputs, hidden), (_, _, inner) = (projection_shape(experts, name) for name in projection_names(experts))
    scratch = size * (hidden + choices * (outputs + max(hidden, inner)))
    decoded = min(max(MOST_DECODED, size * outputs * hidden), size * count * outputs * hidden)
    own = LayerBytes(0, 0, 0, size * choices * outputs, scratch, 0, decoded)
    if not is_rounded:
        return own
    calibrating = (2 * size + 1) * min(max(WEIGHTS_AT_ONCE, outputs * hidden), count * outputs * hidden)
    constants = count * (4 * (outputs + 2 * hidden + inner) + size * OUTLIERS * outputs)  # rows' scales, and outliers
    return own._replace(
        tile_scratch=scratch + choices * outputs, weight_scratch=decoded + calibrating, constants=constants
    )


def _can_share(linear: Any) -> bool:
    return not isinstance(linear, QuantLinear) or can_share(linear.format, backend_of(linear).name)


def _decoded_together(group: list[Any]) -> int:
    """How many weights. Linears that cannot share a matmul may still be parts of one matrix."""
    together = [
        each for each in group if _can_share(group[0]) or getattr(each, "first_tensor", 0) is group[0].first_tensor
    ]
    return sum(each.out_features * each.in_features for each in together)
