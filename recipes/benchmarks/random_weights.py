"""A random weight of 14336 outputs and 4096 inputs in each format, as its kernels take it."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from timing import HIDDEN, INTERMEDIATE, normal
from torch import Tensor

from qtrain.formats.gguf import BLOCK_TYPES
from qtrain_kernels import gguf, grouped_int, nf4
from qtrain_kernels.bit_packing import pack
from qtrain_kernels.block_fp8 import decode as block_fp8
from qtrain_kernels.quip import codebook

K, N = HIDDEN, INTERMEDIATE
uniform = partial(torch.rand, device="cuda")


class Stored(NamedTuple):
    module: ModuleType
    make: Callable[[], Any]


def random_fields(bits: int, shared: int = 1) -> Tensor:
    return torch.randint(2**bits, (K // shared, N), dtype=torch.int32, device="cuda")


def random_grouped(bits: int, group_size: int = 128, act_order: bool = False) -> grouped_int.GroupedCodes:
    words, zeros = pack(random_fields(bits), bits), random_fields(bits, group_size).byte()
    order = torch.randperm(K, dtype=torch.int32, device="cuda") if act_order else None
    return grouped_int.GroupedCodes(words, normal(*zeros.shape).half(), zeros, None, bits, group_size, order)


def random_nf4() -> nf4.TableCodes:
    nested = nf4.Nested(uniform(256), uniform(N * K // 16384), uniform(1), 16384)
    return nf4.TableCodes(
        pack(random_fields(4), 4),
        tuple(value / 127 for value in gguf.IQ4_VALUES),
        random_fields(8, 64).byte(),
        64,
        nested,
    )


def random_fp8(outputs: int = N, inputs: int = K) -> block_fp8.Fp8Blocks:
    codes = (100 * normal(outputs, inputs)).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return block_fp8.Fp8Blocks(codes, uniform(outputs // 128, inputs // 128), 128, 128)


def random_gguf(layout: gguf.Layout) -> gguf.Planes:
    planes = {
        name: pack(random_fields(bits), bits) for name, bits in zip(("low", "high"), layout[2:4], strict=True) if bits
    }
    planes |= {name: normal(K // layout.block_size, N).half() for name in ("d", "m")}
    planes |= {"scales": random_fields(8, layout.group_size).mul_(257).to(layout.scale_dtype)}
    return gguf.Planes(layout, {name: planes[name] for name in layout.planes})


def random_codes(bits: int) -> codebook.Codes:
    main, residual = torch.randint(2**16, (2, N, K // 8), device="cuda")
    return codebook.Codes(main.short(), {2: None, 3: residual.byte(), 4: residual.short()}[bits], 0.3)


FORMATS = {
    "gptq4": Stored(grouped_int, partial(random_grouped, 4)),
    "gptq4-g32": Stored(grouped_int, partial(random_grouped, 4, group_size=32)),
    "gptq4-act-order": Stored(grouped_int, partial(random_grouped, 4, act_order=True)),
    **{f"gptq{bits}": Stored(grouped_int, partial(random_grouped, bits)) for bits in (2, 3, 8)},
    "nf4": Stored(nf4, random_nf4),
    "fp8": Stored(block_fp8, random_fp8),
    **{kind: Stored(gguf, partial(random_gguf, layout)) for kind, (layout, _) in BLOCK_TYPES.items()},
    **{f"quip{bits}": Stored(codebook, partial(random_codes, bits)) for bits in (2, 3, 4)},
}
