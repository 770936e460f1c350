"""Each codec's rate, as a share of a device copy's in the same run. One JSON line each.

    python recipes/benchmarks/wire_codecs.py

Every case encodes 256 MiB of bfloat16, or decodes to that, and is first compared with the CPU's reference.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial

import torch
from timing import copy_rate, normal, seconds_per_call
from torch import Tensor

from qtrain.distributed import (
    per_token_dequant_fp8,
    per_token_quant_fp8,
    qkv_dequant_permute_fp8,
    qkv_permute_quant_fp8,
)
from qtrain_kernels import wire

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


def cases() -> Iterator[tuple[str, Codec, Codec, tuple[int, ...]]]:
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


def received(encode: Codec, x: Tensor) -> Tensor:
    return encode(x).flatten(0, 1) if x.ndim == 5 else encode(x)


def check(encode: Codec, decode: Codec, x: Tensor) -> None:
    sample = x[:, -64:] if x.ndim == 5 else x[-64:]
    actual, expected = (decode(received(encode, values)).float().cpu() for values in (sample, sample.cpu()))
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def measure(encode: Codec, decode: Codec, shape: tuple[int, ...], copy: float) -> dict[str, float]:
    values = partial(normal, *shape)
    check(encode, decode, values())
    size = 2 * VALUES + encode(values()).nbytes
    seconds = {
        "encode": seconds_per_call(encode, lambda: (values(),)),
        "decode": seconds_per_call(decode, lambda: (received(encode, values()),)),
    }
    figures = {f"{name}_microseconds": round(time * 1e6, 1) for name, time in seconds.items()}
    return figures | {f"{name}_of_copy": round(size / time / copy, 3) for name, time in seconds.items()}


def main() -> None:
    copy = copy_rate()
    print(json.dumps({"device": torch.cuda.get_device_name(), "copy_tb_per_s": round(copy / 1e12, 2)}))
    for name, encode, decode, shape in cases():
        print(json.dumps({"case": name, **measure(encode, decode, shape, copy)}), flush=True)


if __name__ == "__main__":
    main()
