"""Compiles every kernel for one GPU architecture, with no GPU: `python compile_all.py 90`.

The real launchers are called, so what compiles is what they would run. With `--quick` that is in bfloat16 alone,
and a kernel's variants after the first go no further than Triton's front end, where a tenth of the time is spent.
"""

import importlib
import itertools
import pkgutil
import sys
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

import qtrain_kernels
from qtrain.engine.autotune import why_not_compute
from qtrain.formats.gguf import BLOCK_TYPES
from qtrain.formats.grouped_int import round_to_nearest
from qtrain.formats.stack import Stack
from qtrain.layers.matmul import grouped
from qtrain.layers.matmul.eight_bit import EightBits, OutlierState
from qtrain_kernels import (
    causal_conv,
    cross_entropy,
    feedback,
    few_rows,
    fp4,
    gated_norm,
    gguf,
    glu,
    grouped_int,
    indirect,
    nf4,
    rms_norm,
    rope,
    runtime,
    wire,
)
from qtrain_kernels.attention import backward as flash_backward
from qtrain_kernels.attention import forward as flash
from qtrain_kernels.attention.pooled import pooled_attention
from qtrain_kernels.block_fp8 import decode as block_fp8
from qtrain_kernels.block_fp8 import matmul as fp8_matmul
from qtrain_kernels.decode import decode_tiles
from qtrain_kernels.delta_rule import Chunks, operands
from qtrain_kernels.eight_bit import decode, matmul, norm, outer, quantize
from qtrain_kernels.eight_bit import glu as glu_8
from qtrain_kernels.experts.glu import Glu, weighted_glu, weighted_glu_backward
from qtrain_kernels.experts.matmul import grouped_matmul
from qtrain_kernels.experts.outer import grouped_outer
from qtrain_kernels.experts.routing import route, sum_by_token
from qtrain_kernels.kv import attention, matmuls
from qtrain_kernels.kv.codes import Coded
from qtrain_kernels.kv.decode import decode as decode_kv
from qtrain_kernels.kv.encode import encode as encode_kv
from qtrain_kernels.kv.rotation import Rotation
from qtrain_kernels.lora import backward as lora_backward
from qtrain_kernels.lora import dropout as lora_dropout
from qtrain_kernels.lora import glu as glu_lora
from qtrain_kernels.lora import spare_columns
from qtrain_kernels.lora import stack as lora_stack
from qtrain_kernels.quip import codebook, hadamard, search

CAPABILITY, IS_QUICK = int(sys.argv[1]), "--quick" in sys.argv
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}[CAPABILITY] * 1024  # for a block
TENSOR_MEMORY = 512  # columns, which only sm_100 has
WITHOUT_TILES = 64 * 1024  # more means that looked-up keys have left the registers: see kv/lookup.py


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def can(compute):
    return not why_not_compute(compute, torch.device("cuda"))


def call_every_launcher(dtype):
    x, tall = torch.zeros(64, 4096, dtype=dtype), torch.zeros(64, 128, dtype=dtype)
    for rows, addend in [(x, x), (tall, None)]:
        rms_norm.rms_norm(rows, addend, rows[0], 1e-5, dtype)
        rms_norm.rms_norm_backward(rows, addend, rows, rows[0], torch.zeros(64))
    heads = x.view(2, 32, 32, 128)[:, :, :8].transpose(1, 2)
    for weight, offset in [(tall[0], 1.0), (None, 0.0)]:
        normed, _, inv_rms = rms_norm.rms_norm(heads, None, weight, 1e-5, dtype, offset=offset)
        rms_norm.rms_norm_backward(normed, None, heads, weight, inv_rms, offset=offset)
    qkv, table = x.view(1, 64, 32, 128).split([16, 8, 8], dim=2), tall[None]
    rope.rope(table, table, qkv, qkv, rope.RopeLayout(64, "halves", "halves", "shared"), 2, transpose=True)
    for layout in [(16, "adjacent", "halves", "halves"), (64, "adjacent", "adjacent", "adjacent")]:
        rope.rope(table, table, qkv[:2], qkv[:2], rope.RopeLayout(*layout), 2)
    for activation in glu.ACTIVATIONS:
        glu.glu(x, activation)
        glu.glu_backward(x[:, :2048], x, activation)
    for activation in glu.ACTIVATIONS if dtype == torch.bfloat16 else ["silu"]:
        glu_lora.glu_and_shrink(x, x[:, :2048], activation)
        glu_lora.glu_and_shrink_backward(x[:, :2048], x[:, :64], x, x[:, :2048], activation)
    lora_backward.lora_backward(x, x[:, :16], x.view(4096, 64)[:, :16])
    for transform in (cross_entropy.LogitTransform(), cross_entropy.LogitTransform(0.5, 30.0)):
        cross_entropy.cross_entropy(x.view(2, -1), torch.zeros(2, dtype=torch.int64), transform)
    adapters = [lora_stack.Factors(x[:16].float(), tall[:, :16].float(), 2.0, 0, first) for first in (0, 16)]
    lora_stack.stack_into(x[:32], tall[:, :32], adapters)
    lora_stack.unstack(tall.float(), [(slice(0, 64), slice(0, 16), 2.0), (slice(64, 65), slice(16, 17), 1.0)])
    indirect.copy_to_address(x, torch.zeros(1, dtype=torch.int64))
    spare_columns.pad_into(tall, x.T[:64, :48])
    spare_columns.pad_into(tall, x.T[:64, :48], tall.T, x[: tall.shape[1], :48])
    feedback.round_to_grid(x.float(), tall.float(), x.half(), x.byte(), 4)

    mask, A, shrunk = (torch.zeros(1, dtype=torch.int32), 0.1), x[:32], x[:, :32]
    lora_dropout.shrink(x, A, *mask)
    lora_dropout.add_grad_x(x, shrunk, A, *mask)
    lora_dropout.grad_A(x, shrunk, *mask)

    words, scales, zeros = x.int(), x.half(), x.to(torch.uint8)
    widths = [2, 3, 4, 8] if dtype == torch.bfloat16 else [4]
    layouts = [(None, 128, words[0]), (None, 24, None), (words[0], 128, None)]
    for bits, (groups, size, order) in itertools.product(widths, layouts):
        weight = grouped_int.GroupedCodes(words, scales, zeros, groups, bits, size, order)
        decode_tiles(x, grouped_int.tile_decoder(weight))


def call_every_8_bit_launcher(dtype, codes):
    x, wide = torch.zeros(2, 4096, dtype=dtype), torch.zeros(2, 2 * 14336, dtype=dtype)
    plain = quantize.Scheme(codes)
    with_outliers = plain.with_outliers(torch.arange(16), 14336)
    norm.norm_and_quantize(x, x, x[0], 1e-5, dtype, with_outliers)
    for activation in glu.ACTIVATIONS if dtype == torch.bfloat16 and codes == torch.int8 else ["silu"]:
        glu_8.glu_and_quantize(wide, activation, with_outliers)
        glu_8.glu_backward_and_quantize(wide[:, :14336], wide, activation, plain)
    quantize.quantize(wide, plain)

    tall, short, thin = (
        quantize.Rotated.empty(torch.empty(rows), 128, with_outliers, dtype) for rows in (8192, 512, 32)
    )
    for rank in (96, 48):  # fetched in steps, and the most that is fetched at once
        factor = torch.zeros(8192, rank, dtype=dtype)
        matmul.matmul(tall, tall, dtype, (factor, factor), factor[:, 0])
    matmul.matmul(short, short, dtype, (factor[:512], factor[:512]))
    for rows in (tall, short):
        matmul.matmul(rows, thin, dtype)
    matmul.matmul(tall, tall, dtype, (factor, factor.T.contiguous().T))
    ragged = factor[:, :3].contiguous()  # which no descriptor can address
    matmul.matmul(tall, tall, dtype, (ragged, ragged))
    outer.outer(factor, tall, 128)

    weight = grouped_int.GroupedCodes(x.int(), x.half(), x.to(torch.uint8), None, 4, 128)
    orders = [None, x[0].int()] if dtype == torch.bfloat16 and codes == torch.int8 else [None]
    for order, (scheme, backward) in itertools.product(orders, [(with_outliers, False), (plain, True)]):
        decoder = grouped_int.tile_decoder(weight._replace(order=order))
        decode.decode_and_quantize_tiles(tall.codes, 128, tall.scales, decoder, scheme, dtype, backward)


def call_the_hybrids_launchers(dtype):
    x, positions = torch.zeros(2, 64, 4096, dtype=dtype), torch.zeros(2, 64, dtype=torch.int32)
    for options in [(x[0].T[:, :3], x[0, 0], None, False), (x[0].T[:, :4], None, positions, True)]:
        causal_conv.causal_conv(x, *options)
        causal_conv.causal_conv_backward(x, x, *options)
    heads = x.view(2, 64, 32, 128)
    gated_norm.gated_norm(heads, heads, x[0, 0, :128], 1e-6)
    gated_norm.gated_norm_backward(heads, heads, heads, x[0, 0, :128], 1e-6)
    given = operands.Operands(heads[:, :, :16], heads[:, :, :16], heads, heads[..., 0].float(), heads[..., 0])
    chunks = Chunks(positions[0], positions[0], positions.view(-1, 2))
    laid_out, inv_norms = operands.lay_out(given, chunks, normalize=True)
    operands.lay_out_backward(laid_out, laid_out, inv_norms, chunks)


def call_the_codecs(dtype):
    values = torch.zeros(2, 8, 1, 4, 128, dtype=dtype)
    for form in (wire.Wire(torch.float8_e4m3fn, torch.bfloat16), wire.Wire(torch.int8)):
        records = values.new_zeros(2, 8, 1, 4, form.record_bytes(128), dtype=torch.uint8)
        wire.encode(values, records, form)
        wire.decode(records, values, form)


def call_every_quip_launcher(dtype):
    # The largest tiles: one to a row, and several with everything that a side can have.
    for size, scales, width, first in [(14336, None, 14336, 0), (57344, torch.zeros(57344), 28672, 28672)]:
        side = hadamard.Side(torch.zeros(size), torch.zeros(28, 28), scales, width, first)
        x = torch.zeros(2, size, dtype=dtype)
        hadamard.enter(x[:, :width], side)
        if can("int8"):
            hadamard.enter_and_quantize(x[:, :width], side, torch.int8)
        hadamard.leave(x, side, x[:, :width], x[:, :width])

    main = torch.zeros(64, 512, dtype=torch.int16)
    for residual, out in [(None, x), (main.byte(), x.T), (main, x.to(torch.int8))]:
        codebook.decode(out, codebook.Codes(main, residual, 0.5))
    few_rows.few_rows_matmul(x, codebook.tile_decoder(codebook.Codes(main, main, 0.5)), 64)
    search.nearest(torch.zeros(64, 8))


def call_every_format(dtype):
    x, reals = torch.zeros(16, 4096, dtype=dtype), torch.zeros(256)
    words, octets = reals.int(), reals.byte()
    decoders = [
        grouped_int.tile_decoder(grouped_int.GroupedCodes(words, reals, octets, None, 3, 128, words)),
        nf4.tile_decoder(nf4.TableCodes(words, gguf.IQ4_VALUES, octets, 64, nf4.Nested(reals, reals, reals, 16384))),
        block_fp8.tile_decoder(block_fp8.Fp8Blocks(octets, reals, 128, 128)),
        *(fp4.tile_decoder(fp4.Fp4Codes(words, octets, gains)) for gains in (reals, None)),
    ]
    for layout, _ in map(BLOCK_TYPES.get, ["Q5_K", "IQ4_NL"]):  # between them, every plane and both kinds of value
        planes = {"low": words, "high": words, "d": reals.half(), "m": reals.half(), "scales": reals.short()}
        decoders.append(gguf.tile_decoder(gguf.Planes(layout, planes)))
    for decoder in decoders:
        for rows in (x, x.repeat(4, 1))[: 1 if IS_QUICK else None]:
            few_rows.few_rows_matmul(rows, decoder, 4096, x[0])
        if decoder.has_one_bit_fields and can("int8"):  # whose tiles are the widest
            codes = octets.view(torch.int8).view(2, 128)
            decode.decode_and_quantize_tiles(
                codes, 128, reals, decoder, quantize.Scheme(torch.int8), x.dtype, backward=False
            )
    if CAPABILITY == 90:
        fp8_matmul.quantize_triton(x)


def call_the_experts_launchers(dtype):
    stack = Stack.of([round_to_nearest(torch.ones(128, 256), 4, 32)] * 2)
    for tokens in (1, 256):
        routing, _ = route(torch.zeros(tokens, 2), 2)
        x, thin, factor = (torch.zeros(shape, dtype=dtype) for shape in [(512, 256), (512, 16), (2, 256, 16)])
        for backward, gathers in [(False, True), (True, False)]:
            rows = grouped.Rows(x[:, :128] if backward else x, routing, gathers, (thin, factor), factor[..., 0])
            out, bits = x if backward else x[:, :128], EightBits(torch.int8, dtype, OutlierState())
            in_8_bits = [partial(grouped.in_8_bits, bits)] * 2 if can("int8") else []
            for way in (grouped.decoding_first, grouped.decoding_inside, *in_8_bits):
                way(out, [stack], stack.tensors, rows, backward)
        grouped_matmul(thin, x, factor.mT, routing, True)
    grouped_outer(thin, x, routing, True)
    sum_by_token(x, routing)
    for gate in (Glu("silu"), Glu("silu", True, 7.0, 1.702, 1.0)):
        weighted_glu_backward(x, x[:, 0], gate, weighted_glu(x, x[:, 0], gate))


def call_attention(dtype):
    first_keys = torch.zeros(1, 64, dtype=torch.int32)
    variants = [(256, None, 50.0), (512, None, None), (128, None, None), (64, torch.zeros(2), None)]
    for size, sinks, softcap in variants[: 1 if dtype == torch.float32 else 2 if IS_QUICK else None]:
        x = torch.zeros(1, 64, 2, size, dtype=dtype)
        inputs = x, x[:, :, :1], x[:, :, :1], first_keys
        flash_backward.attention_backward(x, *inputs, *flash.attention(*inputs, sinks, 1.0, softcap), 1.0, softcap)
        where = first_keys, first_keys[0, :1], first_keys[0, 0], 100 if softcap else None
        pooled_attention(x[:, :1], x[0, :, :1], x[0, :, :1], *where, sinks, 1.0, softcap)


def call_the_kv_launchers(dtype):
    places = torch.zeros(2, 512, dtype=torch.int32)
    for head_size, channels in [(128, 2), (128, 8), (80, 4)]:  # the widest words, shared ones, and the plain gather
        groups, x = head_size // channels, torch.zeros(2, 8, 33, head_size, dtype=dtype)
        coded = Coded(torch.zeros(2, 8, 512, groups, dtype=torch.uint8), torch.zeros(8, groups, 256, channels).half())
        rotation, exact = (
            Rotation(torch.zeros(head_size // 2), places),
            attention.Exact(x, x, places[:, 0].contiguous()),
        )
        attention.attend(x[:, :, :4].flatten(1, 2), coded, coded, rotation, exact, places.bool(), 1.0)
    encode_kv(x, coded, rotation)
    decode_kv(coded, x.dtype, rotation)
    matmuls.scores(x, coded, rotation)
    matmuls.weighted_sum(x, coded)


class PastTheFrontEnd(Exception):
    pass


def main():
    compiled, overflows, run = set(), [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        if IS_QUICK and kernel.fn.__name__ in compiled:
            with mock.patch.object(CUDABackend, "make_ttir", side_effect=PastTheFrontEnd), suppress(PastTheFrontEnd):
                run(kernel, *args, warmup=True, **kwargs)
            return
        binary = run(kernel, *args, warmup=True, **kwargs)
        most = WITHOUT_TILES if kernel.fn.__name__ == "_attend_to_codes_kernel" else SHARED_MEMORY
        if (shared := binary.metadata.shared) > most or (binary.metadata.tmem_size or 0) > TENSOR_MEMORY:
            overflows.append(
                f"{kernel.fn.__name__}: {shared} bytes, {binary.metadata.tmem_size} columns, for {kwargs}"[:400]
            )
        assert binary.asm["cubin"] and binary.metadata.enable_fp_fusion
        compiled.add(kernel.fn.__name__)

    triton.runtime.driver.set_active(AbsentGpu())
    triton.JITFunction.run = compile_only
    runtime.TRITON_DEVICES = ("cpu",)
    properties = SimpleNamespace(major=CAPABILITY // 10, minor=CAPABILITY % 10, multi_processor_count=132)
    torch.cuda.get_device_properties = lambda device: properties
    dtypes = {75: [torch.float16, torch.float32], 89: [torch.float16]}.get(CAPABILITY, [torch.bfloat16, torch.float32])
    for dtype in dtypes[:1] if IS_QUICK else dtypes:
        call_every_launcher(dtype)
        if can("int8"):
            call_every_8_bit_launcher(dtype, torch.int8)
        call_the_hybrids_launchers(dtype)
        call_the_codecs(dtype)
        call_the_experts_launchers(dtype)
        call_attention(dtype)
        call_every_quip_launcher(dtype)
    call_every_format(dtypes[0])
    call_the_kv_launchers(dtypes[0])
    if can("fp8"):
        call_every_8_bit_launcher(torch.bfloat16, torch.float8_e4m3fn)

    assert not overflows, "\n".join(overflows)
    names = [module.name for module in pkgutil.walk_packages(qtrain_kernels.__path__, "qtrain_kernels.")]
    unused = [] if can("int8") else ["qtrain_kernels.eight_bit."]
    unused += ["qtrain_kernels.attention.", "qtrain_kernels.kv.attention"] if CAPABILITY < 80 else []
    names = [name for name in names if not name.startswith(tuple(unused))]
    defined = {name for module in names for name in vars(importlib.import_module(module)) if name.endswith("_kernel")}
    defined -= set() if CAPABILITY == 90 else {"_quantize_runs_kernel", "_hopper_matmul_kernel"}  # Hopper's alone
    assert compiled == defined, f"never compiled, or unexpected: {defined ^ compiled}"
    print(*sorted(compiled))


if __name__ == "__main__":
    main()
