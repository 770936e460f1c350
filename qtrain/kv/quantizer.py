"""One codebook and its six operations, with every argument checked."""

import math

import torch
from torch import Tensor, nn

from qtrain.errors import QtrainError
from qtrain.kv.geometry import check_rotary, rotation_at
from qtrain_kernels.kv import matmuls
from qtrain_kernels.kv.codes import Coded
from qtrain_kernels.kv.decode import decode
from qtrain_kernels.kv.encode import encode
from qtrain_kernels.kv.rotation import Rotation

MOST_ENTRIES = 256
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def by_head(codebook: Tensor, head_dim: int) -> Tensor:
    """Check a codebook `[G, E, c]`, and return it as the kernels take it."""
    if codebook.ndim != 3 or not codebook.numel() or not codebook.is_floating_point():
        raise QtrainError(f"a codebook holds real numbers as [groups, entries, channels], not {_described(codebook)}")
    groups, entries, channels = codebook.shape
    if entries > MOST_ENTRIES:
        raise QtrainError(f"the codebook has {entries} entries, but a code is one byte and names at most 256")
    if head_dim < 1 or groups * channels % head_dim:
        raise QtrainError(f"the codebook's {groups * channels} channels are no whole number of heads of {head_dim}")
    check_group_size(channels, head_dim)
    if not (codebook := codebook.detach().half().contiguous()).isfinite().all():
        raise QtrainError("the codebook holds NaN, infinity or a number too large for float16")
    return codebook.unflatten(0, (-1, head_dim // channels))


def check_group_size(channels: int, head_dim: int) -> None:
    if channels.bit_count() != 1 or head_dim % (2 * channels):
        raise QtrainError(
            f"groups of {channels} channels must be a power of two that divides half a head of {head_dim}"
        )


class ProductQuantizer:
    """Codes a layer's keys or values with one byte for each group of `c` neighbouring channels.

    A token's vector is its heads end to end, before RoPE. Codes are uint8, with the group axis first. Tensors may have
    any strides, and must be on the codebook's device. Nothing here has a gradient.

    Args:
        codebook: `[G, E, c]`, with at most 256 entries. It is held in float16.
        head_dim: the size of a head.
        rotary: for keys, the model's own rotary module, `model.model.rotary_emb`, so that scaled RoPE is followed.
    """

    def __init__(self, codebook: Tensor, head_dim: int, rotary: nn.Module | None = None) -> None:
        self._codebook, self._head_dim, self._rotary = by_head(codebook, head_dim), head_dim, rotary
        self._groups, self._entries, channels = codebook.shape
        self._width = self._groups * channels
        if rotary is not None:
            check_rotary(rotary, head_dim)

    @torch.no_grad()
    def encode(self, x: Tensor) -> Tensor:
        """From `[..., G * c]` to each group's nearest entry, `[G, ...]`."""
        self._require("x", x, _FLOATS, x.shape[-1:] == (self._width,), f"[..., {self._width}]")
        tokens = math.prod(x.shape[:-1])
        codes = x.new_empty(self._groups, 1, tokens, dtype=torch.uint8)
        encode(x.reshape(1, tokens, len(self._codebook), self._head_dim).transpose(1, 2), self._as_coded(codes))
        return codes.view(self._groups, *x.shape[:-1])

    def decode(self, codes: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
        """From `[G, ...]` to `[..., G * c]`."""
        self._require("codes", codes, (torch.uint8,), codes.shape[:1] == (self._groups,), f"[{self._groups}, ...]")
        coded = self._checked(codes.reshape(self._groups, 1, math.prod(codes.shape[1:])))
        return _vectors(coded, dtype).view(*codes.shape[1:], self._width)

    def decode_rope(
        self, codes: Tensor, position_ids: Tensor | None = None, dtype: torch.dtype = torch.float16
    ) -> Tensor:
        """From `[G, B, T]` to keys after RoPE, `[B, T, G * c]`. They are placed as in `scores`."""
        keys = self._checked(codes)
        return _vectors(keys, dtype, self._rotation(keys, position_ids))

    @torch.no_grad()
    def scores(self, codes: Tensor, queries: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """The dot products of rotated `queries [B, Hq, Tq, D]` with the keys after RoPE: float32 `[B, Hq, Tq, T]`.

        They are not scaled or masked. The keys are at positions 0 to `T - 1`. With the queries' `position_ids`,
        `[B or 1, Tq]`, each row's last key is at its last position, and the others count back from there.
        """
        keys = self._checked(codes)
        self._require_heads("queries", queries, keys, self._head_dim)
        return matmuls.scores(queries, keys, self._rotation(keys, position_ids))

    @torch.no_grad()
    def weighted_sum(self, codes: Tensor, weights: Tensor, skip_last: int = 0) -> Tensor:
        """The values times `weights [B, Hq, Tq, T]`, over all but the last `skip_last`: float32 `[B, Hq, Tq, D]`."""
        values = self._checked(codes)
        self._require_heads("weights", weights, values, length := codes.shape[2])
        if not 0 <= skip_last <= length:
            raise QtrainError(f"skip_last is {skip_last}, but must be from 0 to the number of tokens, {length}")
        kept = length - skip_last
        return matmuls.weighted_sum(weights[..., :kept], self._as_coded(codes[..., :kept]))

    def _as_coded(self, codes: Tensor) -> Coded:
        return Coded(codes.unflatten(0, self._codebook.shape[:2]).permute(2, 0, 3, 1), self._codebook)

    def _checked(self, codes: Tensor) -> Coded:
        fits = codes.ndim == 3 and len(codes) == self._groups
        self._require("codes", codes, (torch.uint8,), fits, f"[{self._groups}, batch, tokens]")
        if self._entries < MOST_ENTRIES and (codes >= self._entries).any():
            raise QtrainError(f"codes holds {int(codes.max())}, but the codebook has only {self._entries} entries")
        return self._as_coded(codes)

    def _rotation(self, keys: Coded, position_ids: Tensor | None) -> Rotation:
        if self._rotary is None:
            raise QtrainError("RoPE needs the model's frequencies; pass ProductQuantizer its rotary module")
        batch, _, length, _ = keys.shape
        positions = torch.arange(length, device=keys.device)
        if position_ids is not None:
            fits = position_ids.ndim == 2 and len(position_ids) in (1, batch) and position_ids.shape[1] > 0
            self._require("position_ids", position_ids, (torch.int64, torch.int32), fits, f"[{batch} or 1, queries]")
            positions = positions + (position_ids[:, -1:] - length + 1)
        return rotation_at(self._rotary, positions.expand(batch, length))

    def _require_heads(self, name: str, x: Tensor, coded: Coded, last: int) -> None:
        batch, heads, *_ = coded.shape
        fits = x.ndim == 4 and (len(x), x.shape[1] % heads, x.shape[3]) == (batch, 0, last)
        self._require(name, x, _FLOATS, fits, f"[{batch}, a multiple of {heads}, queries, {last}]")

    def _require(self, name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], fits: bool, shape: str) -> None:
        if x.dtype not in dtypes or not fits:
            raise QtrainError(f"{name} must be {' or '.join(map(str, dtypes))} of shape {shape}, not {_described(x)}")
        if x.device != self._codebook.device:
            raise QtrainError(f"{name} is on {x.device}, but the codebook is on {self._codebook.device}")


def _vectors(coded: Coded, dtype: torch.dtype, rotation: Rotation | None = None) -> Tensor:
    if dtype not in _FLOATS:
        raise QtrainError(f"dtype is {dtype}, but must be {' or '.join(map(str, _FLOATS))}")
    return decode(coded, dtype, rotation).transpose(1, 2).flatten(2)


def _described(x: Tensor) -> str:
    return f"{x.dtype} of shape {list(x.shape)}"
