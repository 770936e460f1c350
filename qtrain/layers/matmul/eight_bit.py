"""The matmul on 8-bit tensor cores. `qtrain_kernels.eight_bit.quantize` describes its operands.

Llama's norms and the GLU write their codes directly, the format's tile decoder writes the weight's, and the matmul's
epilogue adds the outliers and LoRA's term.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtrain.formats.base import Weight, decode_transposed
from qtrain.formats.stack import Stack, decode_stacks
from qtrain.layers.matmul.base import Matmul, Operand, Started
from qtrain.layers.matmul.side_stream import on_side_stream
from qtrain.layers.streams import is_capturing
from qtrain_kernels.eight_bit.decode import decode_and_quantize_tiles
from qtrain_kernels.eight_bit.matmul import LowRank, matmul
from qtrain_kernels.eight_bit.quantize import ORDER, OUTLIERS, Rotated, Scheme, quantize
from qtrain_kernels.runtime import uses_triton
from qtrain_kernels.sizes import ceil_div

Weights = Sequence[Weight | Stack]

WEIGHTS_AT_ONCE = 2**24  # of experts, while their rows' scales are found


class OutlierState:
    """What a group's 8-bit matmuls fix once: the input channels that stay in 16 bits, and the weight's row scales."""

    def __init__(self, channels: Tensor | None = None) -> None:
        self.channels = channels
        self._schemes: dict[tuple[torch.dtype, torch.device], Scheme] = {}
        self._row_constants: dict[tuple[bool, int], tuple[Any, Tensor, Tensor | None]] = {}

    def constants(self) -> list[Any]:
        """For a CUDA graph to hold, since later calls may replace them."""
        return [*self._schemes.values(), *self._row_constants.values()]

    def input_scheme(
        self, quant_dtype: torch.dtype, width: int, device: torch.device, sample: Callable[[], Tensor]
    ) -> Scheme:
        """The outliers are the channels that are largest in the first call's `sample()`."""
        if width < OUTLIERS:
            return Scheme(quant_dtype)
        if self.channels is None:
            magnitudes = torch.linalg.vector_norm(sample(), dim=0, dtype=torch.float32)
            self.channels = magnitudes.topk(OUTLIERS).indices.sort().values
        if (quant_dtype, device) not in self._schemes:
            with torch.inference_mode(False):  # training may follow, and saves the channels
                channels = self.channels.to(device, copy=True)
                self._schemes[quant_dtype, device] = Scheme(quant_dtype).with_outliers(channels, width)
        return self._schemes[quant_dtype, device]

    def quantize_weight(
        self,
        weights: Weights,
        stored: Sequence[Tensor],
        scheme: Scheme,
        dtype: torch.dtype,
        backward: bool,
        first_expert: int = 0,
    ) -> Rotated:
        """The rows of the group's `W`, or of `W.T` if `backward`; of stacks, each expert's. Use them and let them go.

        `stored` is the layers' own tensors, of which `weights` may hold passing copies.
        """
        device = weights[0].tensors[0].device
        # Scales that outlived their weight would overflow its codes. Loading a state dict changes the versions.
        identity = (scheme.dtype, dtype, device, [(id(tensor), tensor._version) for tensor in stored])
        if (key := (backward, first_expert)) in self._row_constants and self._row_constants[key][0] == identity:
            _, scales, outliers = self._row_constants[key]
            return Rotated(_decode_and_quantize(weights, scales, scheme, dtype, backward), scales, outliers, scheme)

        rows = (_quantize_stacks if isinstance(weights[0], Stack) else _quantize)(weights, scheme, dtype, backward)
        # What a capture computes does not last.
        if uses_triton(device) and _decodes_straight_to_codes(weights) and not is_capturing(device):
            self._row_constants[key] = identity, rows.scales, rows.outliers
        return rows


class EightBits(NamedTuple):
    """A request to multiply in 8 bits."""

    dtype: torch.dtype  # of the codes
    out_dtype: torch.dtype
    outliers: OutlierState
    rounds_forward: bool = True
    with_few_rows: bool = False  # even for experts, where it is then slower


@dataclass
class Rotated8Bit(Matmul):
    """Its operand may come as codes, or else is quantized here. The backward pass rotates, but has no outliers."""

    bits: EightBits

    def input_scheme(self, device: torch.device, sample: Callable[[], Tensor]) -> Scheme:
        return self.bits.outliers.input_scheme(self.bits.dtype, self.formats[0].in_features, device, sample)

    @property
    def grad_scheme(self) -> Scheme:
        return Scheme(self.bits.dtype)

    def start(self, stored: Sequence[Tensor], like: Any, backward: bool, rank: int = 0) -> Started:
        """`like` must be the operand itself."""
        if isinstance(like, Rotated):
            scheme = like.scheme
        else:
            scheme = self.grad_scheme if backward else self.input_scheme(like.device, lambda: like)
        weights, dtype, outliers = self.weights(stored, like.device), self.bits.out_dtype, self.bits.outliers
        weight = on_side_stream(like.device, lambda: outliers.quantize_weight(weights, stored, scheme, dtype, backward))

        def finish(x: Operand, low_rank: LowRank | None = None, bias: Tensor | None = None) -> Tensor:
            return matmul(x if isinstance(x, Rotated) else quantize(x, scheme), weight(), dtype, low_rank, bias)

        return finish


def _quantize(weights: Any, scheme: Scheme, dtype: torch.dtype, backward: bool) -> Rotated:
    transposed = decode_transposed(weights, dtype)
    return quantize(transposed if backward else transposed.T, scheme)


def _quantize_stacks(stacks: Any, scheme: Scheme, dtype: torch.dtype, backward: bool) -> Rotated:
    """A few experts at a time, since all of them in 16 bits would set the step's peak."""
    experts, out = stacks[0].experts, list[Any]()
    step = max(1, WEIGHTS_AT_ONCE // sum(stack.format.out_features * stack.format.in_features for stack in stacks))
    for first in range(0, experts, step):
        dense = decode_stacks([stack.part(slice(first, first + step)) for stack in stacks], dtype)
        rows = dense.mT if backward else dense
        parts = [x.unflatten(0, rows.shape[:2]) for x in quantize(rows.flatten(0, 1), scheme)[:3] if x is not None]
        out = out or [part.new_empty(experts, *part.shape[1:]) for part in parts]
        for whole, part in zip(out, parts, strict=True):
            whole[first : first + step] = part
    return Rotated(out[0], out[1], out[2] if out[2:] else None, scheme)


def _decodes_straight_to_codes(weights: Weights) -> bool:
    """Each linear fills its own part of the codes, so no rotated run may span two."""
    is_aligned = all(weight.format.out_features % ORDER == 0 for weight in weights[:-1])
    return is_aligned and all(weight.tile_decoder() for weight in weights)


def _decode_and_quantize(
    weights: Weights, scales: Tensor, scheme: Scheme, dtype: torch.dtype, backward: bool
) -> Tensor:
    K, N = weights[0].format.in_features, sum(weight.format.out_features for weight in weights)
    codes = scales.new_empty(*scales.shape, ceil_div(N if backward else K, ORDER) * ORDER, dtype=scheme.dtype)
    first = 0
    for weight in weights:
        decoder, width = weight.tile_decoder(), weight.format.out_features
        assert decoder is not None
        own = slice(first, first + width)
        part = (codes[..., first:], width, scales) if backward else (codes[..., own, :], K, scales[..., own])
        decode_and_quantize_tiles(*part, decoder, scheme, dtype, backward)
        first = own.stop
    return codes
