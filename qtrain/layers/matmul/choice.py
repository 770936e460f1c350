"""The one place that chooses a matmul: from the weights, their back ends, the precision and the number of rows."""

import itertools
import warnings
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from qtrain.formats.base import Dense, Format, NativeMatmul
from qtrain.layers.backends import SHARED, Backend
from qtrain.layers.matmul import grouped, per_weight
from qtrain.layers.matmul.base import Matmul
from qtrain.layers.matmul.dequantized import Dequantized
from qtrain.layers.matmul.eight_bit import EightBits, Rotated8Bit
from qtrain.layers.matmul.exact_forward import ExactForward
from qtrain.layers.matmul.grouped import Grouped, Way
from qtrain.layers.matmul.per_weight import OneMatmul, PerWeight, Run
from qtrain_kernels.experts.routing import Routing
from qtrain_kernels.few_rows import MOST_ROWS
from qtrain_kernels.runtime import references_only

MANY_ROWS = 160  # for an expert, on average. With fewer, decoding it first costs more than the matmul then saves
_MOST_ROWS_OF_A_STEP = 64  # of generation. At 128, decoding first is as fast


def choose_matmul(
    formats: Sequence[Format], backends: Sequence[Backend], like: Tensor, eight_bits: EightBits | None = None
) -> Matmul:
    """For weights that share an input, which has the leading sizes of `like`. Without `eight_bits` it is exact."""
    if eight_bits and not eight_bits.rounds_forward:
        rounded = choose_matmul(formats, backends, like, eight_bits._replace(rounds_forward=True))
        return ExactForward(formats, backends, choose_matmul(formats, backends, like), rounded)

    names = [backend.name for backend in backends]
    is_few = like.shape[:-1].numel() <= (_MOST_ROWS_OF_A_STEP if is_one_token(like) else MOST_ROWS)
    if all(map(can_share, formats, names)):
        if eight_bits:
            return Rotated8Bit(formats, backends, eight_bits)
        if not (is_few or is_one_token(like)):  # or joining dense weights would cost more than their matmuls
            return Dequantized(formats, backends)

    if eight_bits and (own := set(names).difference(SHARED)):
        warnings.warn(
            f"Layers on the back end {min(own)}, and those that share their input, ignore `compute`.", stacklevel=1
        )
    runs = []
    for (native, name), alike in itertools.groupby(zip(map(_native, formats, names), names, strict=True)):
        function = _for_one_weight(native, name, is_few, eight_bits.dtype if eight_bits and name in SHARED else None)
        runs.append(Run(len(list(alike)), function, native.join if native else list))
    return PerWeight(formats, backends, runs, adds_lora_last=set(names) == {"fp8"})


def choose_grouped(
    formats: Sequence[Format], backends: Sequence[Backend], routing: Routing, eight_bits: EightBits | None = None
) -> Grouped:
    """For stacks that share an input. Experts with few rows stay exact, since that is faster."""
    names, is_few = {backend.name for backend in backends}, not are_many(routing.mean_rows)
    exact: Way = grouped.decoding_inside
    if "cpu" in names:
        exact = grouped.on_cpu
    elif "torch" in names:
        exact = grouped.by_references
    elif "fused" not in names:
        is_dense = all(isinstance(form, Dense) for form in formats)
        if is_dense or "decode" in names or not is_few:
            exact = grouped.decoding_first

    forward = backward = exact
    if eight_bits and (eight_bits.with_few_rows or not is_few) and names <= {*SHARED, "fp8"}:
        backward = partial(grouped.in_8_bits, eight_bits)
        forward = backward if eight_bits.rounds_forward else exact
    return Grouped(formats, backends, routing.rows.shape[1], forward, backward)


def are_many(rows_of_an_expert: float) -> bool:
    return rows_of_an_expert >= MANY_ROWS


def can_share(form: Format, backend: str) -> bool:
    """Whether, given many rows, the weight is decoded, and so can be part of one matmul with others."""
    return backend in SHARED and not _native(form, backend)


def is_one_token(x: Tensor) -> bool:
    """Of each sequence, as in generation after the prompt."""
    return x.ndim == 1 or x.shape[-2] == 1


def _native(form: Format, backend: str) -> NativeMatmul | None:
    native = form.native_matmul
    return native if native and native.is_fp8 == (backend == "fp8") else None


def _for_one_weight(
    native: NativeMatmul | None, backend: str, is_few: bool, quant_dtype: torch.dtype | None
) -> OneMatmul:
    if backend in ("torch", "cpu"):
        decoding = _for_one_weight(native, "decode", is_few, None)
        return references_only()(decoding) if backend == "torch" else partial(per_weight.on_cpu, decoding)
    is_fused = backend == "fused" or (is_few and backend != "decode")
    if native:
        return partial(native.function, is_fused=is_fused, quant_dtype=quant_dtype)
    return per_weight.few_rows if is_fused else per_weight.dequantized
