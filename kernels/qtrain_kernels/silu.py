"""SiLU and its derivative, for kernels to call."""

from __future__ import annotations

from qtrain_kernels.runtime import Block, jit, tl


@jit
def silu_and_slope(x: Block) -> Block:
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))  # `tl.sigmoid` takes twice the instructions
    sigmoid = root * root
    silu = x * sigmoid
    return silu, sigmoid + silu * (1 - sigmoid)
