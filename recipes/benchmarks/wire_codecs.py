"""Each codec's rate, as a share of a device copy's in the same run. One JSON line each.

    python recipes/benchmarks/wire_codecs.py

Every case encodes 256 MiB of bfloat16, or decodes to that.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from qtrain.distributed import (
    per_token_dequant_fp8,
    per_token_quant_fp8,
    qkv_dequant_permute_fp8,
    qkv_permute_quant_fp8,
)
from qtrain_kernels import wire
from timing import Case, normal, print_rates

VALUES, BATCH, RANKS, HEAD_SIZE = 2**27, 2, 8, 128
Codec = Callable[[Tensor], Tensor]


def int8_encode(x: Tensor) -> Tensor:
    values = x.permute(2, 1, 0, 3, 4)
    records = x.new_empty(*values.shape[:-1], HEAD_SIZE + 4, dtype=torch.uint8)
    wire.encode(values, records, wire.Wire(torch.int8))
    return records


def int8_decode(records: Tensor) -> Tensor:
    S, B, N, _ = records.shape
    out = records.new_empty(B, S, N, HEAD_SIZE, dtype=torch.bfloat16)
    wire.decode(records[None], out.transpose(0, 1)[None], wire.Wire(torch.int8))
    return out


def codecs_and_shapes() -> Iterator[tuple[str, Codec, Codec, tuple[int, ...]]]:
    for width in (128, 4096):
        yield f"rows of {width}", per_token_quant_fp8, per_token_dequant_fp8, (VALUES // width, width)
    codecs: dict[str, tuple[Codec, Codec]] = {
        "fp8": (qkv_permute_quant_fp8, qkv_dequant_permute_fp8),
        "int8": (int8_encode, int8_decode),
    }
    for name, (encode, decode) in codecs.items():
        for heads in (1, 4, 16):
            shape = (BATCH, VALUES // (BATCH * RANKS * heads * HEAD_SIZE), RANKS, heads, HEAD_SIZE)
            yield f"{name}, {heads} heads a rank", encode, decode, shape


def cases(name: str, encode: Codec, decode: Codec, shape: tuple[int, ...]) -> Iterator[Case]:
    def received() -> Tensor:
        records = encode(normal(*shape)).view(torch.uint8)
        return records.flatten(0, 1) if len(shape) == 5 else records

    yield Case(f"encode {name}", lambda x: encode(x).view(torch.uint8), lambda: (normal(*shape),), 0.01)
    yield Case(f"decode {name}", decode, lambda: (received(),), 0.001)


if __name__ == "__main__":
    print_rates(case for each in codecs_and_shapes() for case in cases(*each))
