"""The all-to-all, in 8 bits both forward and backward. It trades tokens for heads and back, or sends rows to ranks."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, overload

import torch
import torch.distributed as dist
from torch import Tensor

from qtrain.distributed.agreement import require_same
from qtrain.distributed.codecs import FLOATS, FP8
from qtrain.errors import QtrainError
from qtrain.first_order import first_order
from qtrain_kernels.wire import Wire, decode, encode

Axis = Literal["heads", "tokens"]

# None sends values as they are. No scale has a floor, which would erase small gradients.
CODECS = {"fp8": Wire(FP8), "fp8-full": Wire(FP8), "int8": Wire(torch.int8), "none": None}

# Of values. Encoding a chunk this large takes about as long as starting its collective.
CHUNK_BYTES = 2**25
_MOST_CHUNKS = 4
_ALIGNMENT = 16
_BLOCK = 128  # of a row's values, that share a scale


@overload
def all_to_all(x: Tensor, scatter: Axis, group: Any = None, codec: str = "fp8", check: bool = True) -> Tensor: ...


@overload
def all_to_all(
    x: Sequence[Tensor], scatter: Axis, group: Any = None, codec: str = "fp8", check: bool = True
) -> tuple[Tensor, ...]: ...


def all_to_all(
    x: Tensor | Sequence[Tensor], scatter: Axis, group: Any = None, codec: str = "fp8", check: bool = True
) -> Tensor | tuple[Tensor, ...]:
    """Exchange `[batch, tokens, heads, head size]` tensors among P ranks. Gradients travel back with the same codec.

    Args:
        x: a tensor, or several that will share their collectives. Three are taken to be q, k and v.
        scatter: the axis of which each rank keeps its P-th part, while it gathers the other. "heads" comes before
            attention and "tokens" after it.
        group: a process group; by default all ranks.
        codec: "fp8", which leaves k as it is on the way to attention; "fp8-full"; "int8"; or "none".
        check: first compare the ranks' shapes and arguments, which makes the host wait for the device. Without that,
            a difference can hang the ranks or garble the result.

    Returns:
        A tensor or a tuple, as `x` is, in its dtypes.
    """
    tensors = [x] if isinstance(x, Tensor) else list(x)
    size = size_of(group)
    if check:
        shapes = [f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors]
        facts = {"scatter": scatter, "codec": codec, "x": ", ".join(shapes)}
        require_same(facts, group, near=next(iter(tensors), None))
    check_codec(codec)
    if scatter not in ("heads", "tokens"):
        raise QtrainError(f"scatter is {scatter!r}, but must be 'heads' or 'tokens'")
    for tensor in tensors:
        if tensor.ndim != 4 or tensor.dtype not in FLOATS or not tensor.shape[-1]:
            expected = "bfloat16, float16 or float32 of shape [batch, tokens, heads, head size]"
            raise QtrainError(f"expected {expected}; got {tensor.dtype} {list(tensor.shape)}")
        if (count := tensor.shape[2 if scatter == "heads" else 1]) % size:
            raise QtrainError(f"{size} ranks cannot share {count} {scatter} equally; pad them to a multiple of {size}")
    out = Exchange(group, codec)(tensors, scatter) if tensors else ()
    return out[0] if isinstance(x, Tensor) else out


def size_of(group: Any) -> int:
    if not dist.is_initialized():
        raise QtrainError("torch.distributed has not been started; create an Accelerator or call init_process_group")
    return dist.get_world_size(group)


def check_codec(codec: str) -> None:
    if codec not in CODECS:
        raise QtrainError(f"codec is {codec!r}, but must be 'fp8', 'fp8-full', 'int8' or 'none'")


@dataclass
class Exchange:
    """`all_to_all` for a caller that knows the ranks to agree. It counts the bytes that leave this rank."""

    group: Any
    codec: str
    sent: int = 0
    saved: int = 0  # against sending the values as they are

    def __call__(self, tensors: Sequence[Tensor], scatter: Axis) -> tuple[Tensor, ...]:
        return _Exchange.apply(self, scatter, *tensors)

    def run(self, tensors: Sequence[Tensor], scatter: Axis, wires: Sequence[Wire | None]) -> tuple[Tensor, ...]:
        """Every chunk is under way before the first is awaited, so one travels while its neighbours are encoded."""
        size, gather = dist.get_world_size(self.group), _other(scatter)
        outputs = tuple(tensor.new_empty(_exchanged(tensor.shape, scatter, size)) for tensor in tensors)
        pieces = [
            _Piece(_by_rank(tensor, scatter, size), _by_rank(out, gather, size), wire)
            for tensor, out, wire in zip(tensors, outputs, wires, strict=True)
        ]
        for finish in [self._start(chunk) for chunk in _chunks(pieces)]:
            finish()
        return outputs

    def send_rows(self, rows: Tensor, sent: list[int], received: list[int], wire: Wire | None) -> Tensor:
        """Of a matrix, so many to each rank in turn, for so many from each. It has no gradient."""
        out, block = rows.new_empty(sum(received), rows.shape[1]), math.gcd(rows.shape[1], _BLOCK)
        outgoing, incoming = rows.contiguous(), out
        if wire:
            shape = rows.shape[1] // block, wire.record_bytes(block)
            outgoing, incoming = (x.new_empty(len(x), *shape, dtype=torch.uint8) for x in (rows, out))
            encode(rows.unflatten(1, (-1, block))[None, :, None], outgoing[None, :, None], wire)
        dist.all_to_all_single(incoming, outgoing, received, sent, self.group)
        if wire:
            decode(incoming[None, :, None], out.unflatten(1, (-1, block))[None, :, None], wire)
        leaving, each = len(rows) - sent[dist.get_rank(self.group)], outgoing.shape[1:].numel() * outgoing.itemsize
        self.sent += leaving * each
        self.saved += leaving * (rows.shape[1] * rows.itemsize - each)
        return out

    def _start(self, pieces: Sequence["_Piece"]) -> Callable[[], None]:
        starts = [0, *itertools.accumulate(piece.bytes + -piece.bytes % _ALIGNMENT for piece in pieces)]
        ranks = len(pieces[0].source)
        outgoing, incoming = pieces[0].source.new_empty(2, ranks, starts[-1], dtype=torch.uint8)
        for piece, start in zip(pieces, starts, strict=False):
            piece.pack(outgoing[:, start : start + piece.bytes])
        work = dist.all_to_all_single(incoming, outgoing, group=self.group, async_op=True)
        self.sent += (ranks - 1) * starts[-1]
        self.saved += (ranks - 1) * sum(piece.source[0].nbytes - piece.bytes for piece in pieces)

        def finish() -> None:
            work.wait()
            for piece, start in zip(pieces, starts, strict=False):
                piece.unpack(incoming[:, start : start + piece.bytes])

        return finish


class _Exchange(torch.autograd.Function):
    """Gradients pass straight through the rounding."""

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, scatter: Axis, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.exchange, ctx.scatter = exchange, scatter
        wires = [CODECS[exchange.codec]] * len(tensors)
        if exchange.codec == "fp8" and scatter == "heads" and len(tensors) == 3:
            wires[1] = None  # rounding k costs attention as much as rounding all the rest
        return exchange.run(tensors, scatter, wires)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.exchange.run(grads, _other(ctx.scatter), [CODECS[ctx.exchange.codec]] * len(grads))


class _Piece(NamedTuple):
    """Some heads of one tensor, as views `[ranks, tokens, batch, heads, head size]` of its input and its output."""

    source: Tensor
    target: Tensor
    wire: Wire | None

    @property
    def bytes(self) -> int:
        """For one rank."""
        *rows, width = self.source.shape[1:]
        return torch.Size(rows).numel() * self.wire.record_bytes(width) if self.wire else self.source[0].nbytes

    def pack(self, buffer: Tensor) -> None:
        if self.wire:
            encode(self.source, self._shaped(buffer), self.wire)
        else:
            self._shaped(buffer.view(self.source.dtype)).copy_(self.source)

    def unpack(self, buffer: Tensor) -> None:
        if self.wire:
            decode(self._shaped(buffer), self.target, self.wire)
        else:
            self.target.copy_(self._shaped(buffer.view(self.target.dtype)))

    def _shaped(self, buffer: Tensor) -> Tensor:
        return buffer.unflatten(1, (*self.source.shape[1:-1], -1))


def _chunks(pieces: Sequence[_Piece]) -> list[list[_Piece]]:
    count = max(1, min(_MOST_CHUNKS, sum(piece.source.nbytes for piece in pieces) // CHUNK_BYTES))
    chunks: list[list[_Piece]] = [[] for _ in range(count)]
    for source, target, wire in pieces:
        for chunk, *views in zip(chunks, source.tensor_split(count, 3), target.tensor_split(count, 3), strict=True):
            if views[0].numel():
                chunk.append(_Piece(views[0], views[1], wire))
    return [chunk for chunk in chunks if chunk]


def _by_rank(tensor: Tensor, axis: Axis, ranks: int) -> Tensor:
    _, tokens, heads, _ = tensor.shape
    if axis == "heads":
        return tensor.unflatten(2, (ranks, heads // ranks)).permute(2, 1, 0, 3, 4)
    return tensor.unflatten(1, (ranks, tokens // ranks)).permute(1, 2, 0, 3, 4)


def _exchanged(shape: torch.Size, scatter: Axis, ranks: int) -> tuple[int, ...]:
    B, S, N, D = shape
    return (B, S * ranks, N // ranks, D) if scatter == "heads" else (B, S // ranks, N * ranks, D)


def _other(axis: Axis) -> Axis:
    return "tokens" if axis == "heads" else "heads"
