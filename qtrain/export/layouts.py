"""Puts a weight in the form that a checkpoint holds. The readers in `qtrain.checkpoints` describe each layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.checkpoints.awq import AwqSettings, pack_awq
from qtrain.checkpoints.bitsandbytes import BitsandbytesSettings
from qtrain.checkpoints.block_fp8 import BlockFp8Settings
from qtrain.checkpoints.compressed_tensors import CompressedTensorsSettings
from qtrain.checkpoints.config import Quantization
from qtrain.checkpoints.gptq import GptqSettings
from qtrain.checkpoints.quip_for_all import QuipForAllSettings
from qtrain.checkpoints.quip_official import FUSED_LAYERS, OfficialQuipSettings
from qtrain.checkpoints.tensors import Tensors
from qtrain.formats import quip_packing
from qtrain.formats.base import Weight
from qtrain.formats.grouped_int import GroupedInt
from qtrain.formats.quip import Quip
from qtrain_kernels.bit_packing import unpack


def stored_codes(settings: Quantization, module: str, weight: Weight, stored: Tensors) -> tuple[str, Tensor]:
    """The name and the new content of the one tensor, among those `stored`, that holds this layer's codes."""
    form, tensors = weight
    codes = form.unsorted(tensors)[0] if isinstance(form, GroupedInt) else tensors[0]
    match settings:
        case GptqSettings():
            return f"{module}.qweight", codes
        case AwqSettings():
            return f"{module}.qweight", pack_awq(unpack(codes, 4, weight.format.in_features))
        case CompressedTensorsSettings():
            return f"{module}.weight_packed", codes.T
        case BlockFp8Settings():
            return f"{module}.weight", codes.view(torch.float8_e4m3fn)
        case BitsandbytesSettings():
            return f"{module}.weight", _over(stored.peek(f"{module}.weight"), weight)
        case QuipForAllSettings():
            return f"{module}.Qidxs", quip_packing.pack(*_quip_codes(weight))
        case OfficialQuipSettings():
            parent, _, child = module.rpartition(".")
            fused = next((f"{parent}.{name}.Qidxs" for name, parts in FUSED_LAYERS.items() if child in parts), "")
            return fused if fused in stored else f"{module}.Qidxs", quip_packing.pack_official(*_quip_codes(weight))


def nibble_pairs(weight: Weight) -> Tensor:
    """bitsandbytes' codes, as `[bytes, 1]`."""
    codes = unpack(weight.tensors[0], 4, weight.format.in_features).to(torch.uint8).T.flatten()
    high, low = F.pad(codes, (0, len(codes) % 2)).view(-1, 2).split(1, dim=1)
    return high << 4 | low


def _over(old: Tensor, weight: Weight) -> Tensor:
    """The pairs in the dtype and the shape of `old`, with its padding."""
    new, pairs = old.clone(memory_format=torch.contiguous_format), nibble_pairs(weight).flatten()
    new.view(-1).view(torch.uint8)[: len(pairs)] = pairs
    return new


def _quip_codes(weight: Weight) -> tuple[Tensor, Tensor | None]:
    assert isinstance(weight.format, Quip)
    codes = weight.format.chain(weight.tensors).codes
    return codes.main, codes.residual
