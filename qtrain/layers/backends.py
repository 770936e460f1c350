"""Back ends: a user's choice of how a layer multiplies and where its weight stays. Only "fp8" rounds the input."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtrain.formats.base import Format
from qtrain.layers.prefetch import Slot
from qtrain_kernels.runtime import gpu_info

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
    if not (form.native_matmul and form.native_matmul.is_fp8):
        return f"fp8 needs FP8 in blocks of 128x128, and this layer is {form.name}"
    if device.type == "cuda" and not gpu_info(device).is_hopper:
        return "fp8 needs a Hopper GPU, such as an H100; auto decodes the same weights on any other"
    return None
