"""A GGUF file's experts. A projection is one tensor, of their matrices in turn, or one for gate and one for up."""

from collections.abc import Container

import torch
from torch import Tensor

from qtrain.checkpoints.experts import ExpertWeights
from qtrain.checkpoints.gguf_file import GgufFile
from qtrain.formats.base import Weight
from qtrain.formats.fp4 import fp4_weight
from qtrain.formats.gguf import BLOCK_TYPES, gguf_weight, with_codes
from qtrain.formats.stack import Stack

STACK_TYPES = (*BLOCK_TYPES, "MXFP4")
_SIZES = ("expert_count", "expert_used_count", "expert_feed_forward_length")


def has_experts(file: GgufFile, family: str) -> bool:
    return file.get(f"{family}.expert_count", int, 0) > 0


def expert_fields(file: GgufFile, family: str, *names: str) -> dict[str, int]:
    """Under a config's `names` for their number, the number for a token and, if it has one, their width."""
    return {name: file.get_size(f"{family}.{key}") for name, key in zip(names, _SIZES, strict=False)}


def stack_names(weights: ExpertWeights, stored: Container[str] = (), joined: bool = False) -> list[str]:
    """Side by side along the outputs. Gate and up are apart, unless `joined` or `stored` so."""
    layer = next(part for part in weights.module.split(".") if part.isdigit())
    whole, *halves = (
        f"blk.{layer}.ffn_{part}_exps.weight" for part in (weights.projection.removesuffix("_proj"), "gate", "up")
    )
    return halves if weights.projection == "gate_up_proj" and not (joined or whole in stored) else [whole]


def gguf_stack(kind: str, rows: Tensor) -> Stack:
    """From a file's bytes, uint8 `[experts, out, bytes in a row]`."""
    tall = _mxfp4_weight(rows.flatten(0, 1)) if kind == "MXFP4" else gguf_weight(kind, rows.flatten(0, 1))
    return Stack.cut(tall, len(rows), axis=1)


def with_expert_codes(kind: str, rows: Tensor, codes: Tensor) -> Tensor:
    """One expert's bytes with other `[out, in]` codes."""
    if kind != "MXFP4":
        return with_codes(kind, rows, codes)
    low, high = codes.byte().unflatten(1, (-1, 2, 16)).unbind(2)
    return torch.cat([rows.unflatten(1, (-1, 17))[..., :1].to(codes.device), low | high << 4], dim=2).flatten(1)


def _mxfp4_weight(rows: Tensor) -> Weight:
    """A block is an exponent and 16 bytes, with its first 16 codes in their low nibbles and the rest in the high."""
    exponents, stored = rows.unflatten(1, (-1, 17)).split([1, 16], dim=2)
    even, odd = stored[..., 0::2], stored[..., 1::2]
    pairs = torch.cat([even & 0x0F | odd << 4, even >> 4 | odd & 0xF0], dim=2)
    return fp4_weight(pairs.flatten(1), exponents[..., 0])
