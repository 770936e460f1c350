"""Compiles every kernel for one GPU architecture, with no GPU: `python compile_all.py 90`.

The real launchers are called, so what compiles is what they would run.
"""

import importlib
import itertools
import pkgutil
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import qtrain_kernels
from qtrain_kernels import cross_entropy, grouped_int, lora_dropout, rms_norm, rope, swiglu

SHARED_MEMORY = 99 * 1024  # per block on sm_86 and sm_89, the least of the cards that run sm_80 code


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def call_every_launcher(dtype):
    x, tall = torch.zeros(64, 4096, dtype=dtype), torch.zeros(64, 128, dtype=dtype)
    for rows, branch in [(x, x), (tall, None)]:
        rms_norm.rms_norm_triton(rows, branch, rows[0], 1e-5, dtype)
        rms_norm.rms_norm_backward_triton(rows, branch, rows, rows[0], torch.zeros(64))
    rope.rope_triton(x.view(1, 64, 32, 128), tall[None], tall[None], inverse=True)
    swiglu.swiglu_triton(x)
    swiglu.swiglu_backward_triton(x[:, :2048], x)
    cross_entropy.cross_entropy_triton(x.view(2, -1), torch.zeros(2, dtype=torch.int64))

    mask, A, down = (torch.zeros(1, dtype=torch.int32), 0.1), x[:32], x[:, :32]
    lora_dropout.down_triton(x, A, *mask)
    lora_dropout.add_grad_x_triton(x, down, A, *mask)
    lora_dropout.grad_A_triton(x, down, *mask)

    words, scales, zeros = x.int(), x.half(), x.to(torch.uint8)
    widths = [2, 3, 4, 8] if dtype == torch.bfloat16 else [4]
    for bits, (groups, size) in itertools.product(widths, [(None, 128), (None, 24), (words[0], 128)]):
        grouped_int.decode_triton(x, grouped_int.GroupedCodes(words, scales, zeros, groups, bits, size))


def main():
    compiled, run = set(), triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        binary = run(kernel, *args, warmup=True, **kwargs)
        assert binary.asm["cubin"] and binary.metadata.shared <= SHARED_MEMORY, (kernel, binary.metadata.shared)
        compiled.add(kernel.fn.__name__)

    triton.runtime.driver.set_active(AbsentGpu())
    triton.JITFunction.run = compile_only
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        call_every_launcher(dtype)

    names = [module.name for module in pkgutil.iter_modules(qtrain_kernels.__path__, "qtrain_kernels.")]
    defined = {name for module in names for name in vars(importlib.import_module(module)) if name.endswith("_kernel")}
    assert compiled == defined, f"never compiled: {defined - compiled}"
    print(*sorted(compiled))


if __name__ == "__main__":
    main()
