"""The gated delta rule on the Triton kernels of flash-linear-attention (fla), launched from here.

fla's own launchers copy their inputs, cannot record a backward pass over changing documents in a CUDA graph, and
autotune over about a hundred builds, by speed alone. Not every build is right: on Hopper, Triton 3.4 to 3.7.0
miscompiles fla's `chunk_bwd_dqkwg` for tiles of 64 key channels, though not for 128. fla refuses to run that kernel,
but has the same matmuls in the one called "solve_backward" here. So Hopper has fixed tiles, and other cards autotune.

Arguments have fla's names. A is the inverse of each chunk's triangular system, w and u are its solutions for keys and
values, h is the state before each chunk, and v_new is what each token writes. A leading d marks a gradient.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qtrain_kernels.delta_rule import CHUNK, Chunks
from qtrain_kernels.delta_rule.operands import Operands
from qtrain_kernels.runtime import gpu_info, launch
from qtrain_kernels.sizes import ceil_div

VERSION = "0.6.2"  # the kernels' arguments are not public, and change between releases
WIDEST_KEY = 256

_KERNELS = {
    "invert": ("gated_delta_rule.chunk_fwd_intra", "chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk"),
    "solve": ("gated_delta_rule.chunk_fwd_intra", "chunk_gated_delta_rule_fwd_kernel_inter_solve"),
    "states": ("common.chunk_delta_h", "chunk_gated_delta_rule_fwd_kernel_h_blockdim64"),
    "read": ("common.chunk_o", "chunk_fwd_kernel_o"),
    "solve_again": ("gated_delta_rule.chunk_fwd_wy", "chunk_gated_delta_rule_fwd_kernel_wy"),
    "read_backward": ("common.chunk_o", "chunk_bwd_kernel_dv_local"),
    "states_backward": ("common.chunk_delta_h", "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64"),
    "solve_backward": ("gated_delta_rule.chunk_bwd_wy", "chunk_gated_delta_rule_bwd_kernel_wy_dqkg"),
}
HOPPER_TILES = {
    "invert": {"BK": 64, "num_warps": 1, "num_stages": 2},
    "solve": {"BK": 64, "BV": 64, "num_warps": 2, "num_stages": 2},
    "states": {"BV": 64, "num_warps": 4, "num_stages": 2},
    "read": {"BK": 64, "BV": 128, "num_warps": 4, "num_stages": 2},
    "solve_again": {"num_warps": 4, "num_stages": 3},
    "read_backward": {"num_warps": 4, "num_stages": 3},
    "states_backward": {"BV": 32, "num_warps": 4, "num_stages": 2},
    "solve_backward": {"BK": 128, "BV": 64, "num_warps": 8, "num_stages": 2},  # BK must not be 64
}
_UNTUNED_TILES = {"BK": 64, "BV": 64}  # of the kernels whose autotuner chooses only warps and stages
_OPTIONS = {
    **dict.fromkeys(["gk", "g_gamma", "h0", "ht", "dh0", "dht"]),
    **dict.fromkeys(["USE_G", "IS_VARLEN", "SAVE_NEW_VALUE"], True),
    **dict.fromkeys(["USE_GK", "USE_G_GAMMA", "USE_A", "USE_GRAPH", "STATE_V_FIRST"], False),
    **dict.fromkeys(["USE_INITIAL_STATE", "STORE_FINAL_STATE", "USE_FINAL_STATE_GRADIENT"], False),
    "B": 1,  # rows are documents too, so one build serves packed and whole rows
    "BT": CHUNK,
    "BC": 16,
}


@functools.cache
def installed_version() -> str | None:
    try:
        return getattr(importlib.import_module("fla"), "__version__", None)  # any folder of that name imports
    except ModuleNotFoundError:
        return None


@functools.cache
def _import(step: str) -> Any:
    module, name = _KERNELS[step]
    return getattr(importlib.import_module(f"fla.ops.{module}"), name)


class _Steps:
    """Launches each kernel with the arguments that it names."""

    def __init__(self, operands: Operands, chunks: Chunks) -> None:
        self.like = operands.v
        B, S, H, self.K = operands.k.shape
        self.heads, self.V = operands.v.shape[2:]
        self.chunks, self.documents = len(chunks.indices), len(chunks.cu_seqlens) - 1
        sizes = {"T": B * S, "H": H, "HV": self.heads, "K": self.K, "V": self.V, "scale": self.K**-0.5}
        tables = {"cu_seqlens": chunks.cu_seqlens, "chunk_indices": chunks.indices, "chunk_offsets": chunks.offsets}
        self.shared = _OPTIONS | sizes | tables | operands._asdict()

    def per_token(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.like.new_empty(*self.like.shape[:3], *size, dtype=dtype)

    def per_chunk(self) -> Tensor:
        return self.like.new_empty(self.chunks, self.heads, self.K, self.V)

    def over_chunks(self, tiles: dict[str, int]) -> tuple[int, ...]:
        return self.chunks, self.heads

    def over_documents(self, tiles: dict[str, int]) -> tuple[int, ...]:
        return (ceil_div(self.V, tiles["BV"]) * self.documents * self.heads,)

    def run(self, step: str, grid: Callable[[dict[str, int]], tuple[int, ...]], **own: Any) -> None:
        kernel, arguments = _import(step), self.shared | own
        if gpu_info(self.like.device).is_hopper:
            tiles = HOPPER_TILES[step]
            arguments |= tiles
            bare = kernel.fn.fn  # inside its heuristics and its autotuner
            options = {"num_warps": tiles["num_warps"], "num_stages": tiles["num_stages"]}
            values: list[Any] = [arguments[name] for name in kernel.arg_names]
            launch(bare, grid(tiles), *values, **options)
        else:
            with torch.cuda.device_of(self.like):
                kernel[grid](**{name: arguments[name] for name in kernel.arg_names if name in arguments})

    def states(self, w: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        h, v_new = self.per_chunk(), torch.empty_like(u)
        self.run("states", self.over_documents, v=u, w=w, h=h, v_new=v_new)
        return h, v_new


def delta_rule(operands: Operands, chunks: Chunks) -> tuple[Tensor, Tensor]:
    """Return the output and A."""
    steps = _Steps(operands, chunks)
    A, Ai = steps.per_token(CHUNK), steps.per_token(CHUNK // 2, dtype=torch.float32)
    steps.run("invert", lambda _: (2 * steps.chunks * steps.heads,), A=A, Ai=Ai)
    w, u = steps.per_token(steps.K), steps.per_token(steps.V)
    steps.run("solve", lambda _: (steps.chunks * steps.heads,), A=A, Ai=Ai, w=w, u=u)
    del Ai
    h, v_new = steps.states(w, u)
    out = u  # which is spent
    steps.run("read", lambda tiles: (ceil_div(steps.V, tiles["BV"]) * steps.chunks, steps.heads), v=v_new, h=h, o=out)
    return out, A


def delta_rule_backward(grad: Tensor, operands: Operands, A: Tensor, chunks: Chunks) -> Operands:
    """Return the gradients. The states are computed again: they would take twice the memory of v."""
    steps, do = _Steps(operands, chunks), grad.contiguous()
    w, u = steps.per_token(steps.K), steps.per_token(steps.V)
    steps.run("solve_again", steps.over_chunks, A=A, w=w, u=u, **_UNTUNED_TILES)
    h, v_new = steps.states(w, u)

    dv_local, dh, dv_new = u, steps.per_chunk(), steps.per_token(steps.V)  # u is spent
    steps.run("read_backward", steps.over_chunks, A=None, do=do, dv=dv_local, **_UNTUNED_TILES)
    steps.run("states_backward", steps.over_documents, w=w, do=do, dv=dv_local, dh=dh, dv2=dv_new)

    grads = Operands(w, torch.empty_like(w), dv_local, torch.empty_like(operands.g), torch.empty_like(operands.beta))
    outputs = dict(zip(["dq", "dk", "dv2", "dg", "db"], grads, strict=True))  # two of them in spent memory
    steps.run("solve_backward", steps.over_chunks, A=A, h=h, v_new=v_new, do=do, dh=dh, dv=dv_new, **outputs)
    return grads
