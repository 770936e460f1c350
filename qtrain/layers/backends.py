"""The ways to multiply with a stored weight. All use the same weight, and only "fp8" rounds the other operand."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain.formats.base import Format, Weight, decode_stacked, decode_transposed
from qtrain.formats.block_fp8 import BlockFp8
from qtrain.formats.quip import Quip
from qtrain.formats.quip_matmul import quip_matmul
from qtrain.layers.prefetch import Slot
from qtrain_kernels.block_fp8 import matmul as fp8
from qtrain_kernels.few_rows import MOST_ROWS, few_rows_matmul
from qtrain_kernels.runtime import gpu_info, references_only, uses_triton

BACKENDS = ("auto", "decode", "fused", "fp8", "stream", "cpu", "torch")
ON_HOST = ("stream", "cpu")
SHARED = ("auto", "decode", "stream")  # given many rows these decode the weight, so a group can share one matmul


class Backend(NamedTuple):
    name: str = "auto"
    slot: Slot | None = None  # where the tensors are kept on the host

    def fetch(self, tensors: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
        """A weight's tensors, ready for a matmul with rows on `device`. Use them and let them go."""
        return self.slot.fetch(tensors, device) if self.slot and self.name != "cpu" else tensors


def why_not_backend(name: str, form: Format, device: torch.device) -> str | None:
    if name != "fp8":
        return None
    if not isinstance(form, BlockFp8) or (form.block_rows, form.block_columns) != (fp8.BLOCK, fp8.BLOCK):
        return f"fp8 needs FP8 in blocks of 128x128, and this layer is {form.name}"
    if device.type == "cuda" and gpu_info(device).capability[0] != 9:
        return "fp8 needs a Hopper GPU, such as an H100; auto decodes the same weights on any other"
    return None


def stands_alone(form: Format, backend: str) -> bool:
    """Whether its matmul is not that of its decoded weight, which a group's members can share."""
    return isinstance(form, Quip) or backend not in SHARED


def matmul(
    x: Tensor,
    weight: Weight,
    backend: str,
    addend: Tensor | None = None,
    backward: bool = False,
    out: Tensor | None = None,
    quant_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ W.T + addend`, or `x @ W + addend` if `backward`. `addend` is a row or a matrix, and may be `out`.

    With `quant_dtype`, a QuIP# weight is multiplied in those.
    """
    form, tensors = weight
    if backend == "torch":
        with references_only():
            return matmul(x, weight, "decode", addend, backward, out)
    if backend == "cpu":
        return _added(matmul(x.cpu(), weight, "decode", None, backward).to(x.device), addend, out)
    if backend == "fp8":
        assert isinstance(form, BlockFp8)
        return _added(fp8.matmul(x, form.blocks(tensors), backward), addend, out)

    out = x.new_empty(len(x), form.in_features if backward else form.out_features) if out is None else out
    is_few = backend == "fused" or (backend != "decode" and len(x) <= MOST_ROWS)
    is_fused = is_few and not backward and uses_triton(x.device)
    if isinstance(form, Quip):
        quip_matmul(x, weight, is_fused, out, addend, quant_dtype, backward)
        return out
    if is_fused and (decoder := form.tile_decoder(tensors)):
        return few_rows_matmul(x, decoder, form.out_features, addend, out)
    right = (decode_stacked if backward else decode_transposed)([weight], x.dtype)
    # With `out=`, autocast leaves the dtype alone.
    return torch.mm(x, right, out=out) if addend is None else torch.addmm(addend, x, right, out=out)


def _added(matmul: Tensor, addend: Tensor | None, out: Tensor | None) -> Tensor:
    if addend is not None:
        return torch.add(matmul, addend, out=matmul if out is None else out)
    return matmul if out is None else out.copy_(matmul)
