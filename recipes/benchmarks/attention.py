"""One layer's attention in training: qtrain's Triton kernels, beside PyTorch's wherever those can serve.

    python recipes/benchmarks/attention.py [--batch 4] [--tokens 2048]

Each is first checked against the reference in float32. One JSON line for each shape and kernel, with `attend`'s own
choice last. TFLOP/s count the scores that the mask leaves: two matmuls forward, and five back.
"""

import argparse
import json
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from qtrain.ops.attention import attend, torch_attention, triton_attention
from qtrain.ops.documents import Documents
from qtrain_kernels.attention.reference import attention_backward_reference, attention_reference
from timing import normal, seconds_per_call

TOLERANCE, SETS = 0.01, 2


class Shape(NamedTuple):
    heads: int
    key_heads: int
    size: int
    value_size: int
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False


SHAPES = {
    "gemma3-4b local": Shape(8, 4, 256, 256, 1024),
    "gemma3-4b global": Shape(8, 4, 256, 256),
    "qwen3.5-9b": Shape(16, 4, 256, 256),
    "gemma4 local": Shape(8, 2, 256, 256, 512),
    "gemma4 global": Shape(8, 2, 512, 512),
    "gemma2-9b": Shape(16, 8, 256, 256, softcap=50.0),
    "gpt-oss global": Shape(64, 8, 64, 64, has_sinks=True),
    "deepseek-v2-lite": Shape(16, 16, 192, 128),
    "llama-8b": Shape(32, 8, 128, 128),
}

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if backend == SDPBackend.EFFICIENT_ATTENTION:  # which takes no grouped queries
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    with sdpa_kernel(backend):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def kernels(shape: Shape, documents: Documents, sinks: Tensor | None) -> Iterator[tuple[str, Attention]]:
    scale, window, softcap = shape.size**-0.5, shape.window, shape.softcap
    yield "triton", lambda q, k, v: triton_attention(q, k, v, documents, scale, window, softcap, sinks)
    if window:
        yield "flash", lambda q, k, v: torch_attention(q, k, v, documents, scale, window)
    elif softcap is None and sinks is None:
        yield "cudnn", partial(sdpa, SDPBackend.CUDNN_ATTENTION)
        yield "flash", partial(sdpa, SDPBackend.FLASH_ATTENTION)
        yield "memory-efficient", partial(sdpa, SDPBackend.EFFICIENT_ATTENTION)
    yield "attend", lambda q, k, v: attend(q, k, v, documents, scale, window, softcap=softcap, sinks=sinks)


def forward(attention: Attention, _: Tensor, *qkv: Tensor) -> Tensor:
    return attention(*(x.detach().requires_grad_() for x in qkv))


def forward_and_back(attention: Attention, grad: Tensor, *qkv: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in qkv]
    out = attention(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def measure(shape: Shape, batch: int, tokens: int) -> Iterator[dict[str, object]]:
    def arguments() -> tuple[Tensor, ...]:
        sizes = (shape.heads, shape.value_size), (shape.heads, shape.size), (shape.key_heads, shape.size)
        return tuple(normal(batch, tokens, *each) for each in (*sizes, (shape.key_heads, shape.value_size)))

    places, sinks = torch.arange(tokens, device="cuda"), normal(shape.heads).float() if shape.has_sinks else None
    first_keys = (places + 1 - (shape.window or tokens)).clamp(min=0).expand(batch, -1)
    pairs = batch * shape.heads * int((places + 1 - first_keys[0]).sum())
    flops = 2 * pairs * (shape.size + shape.value_size), 2 * pairs * (3 * shape.size + 2 * shape.value_size)

    checked, options = arguments(), (shape.size**-0.5, shape.softcap)
    grad, q, k, v = (x.float() for x in checked)
    out, log_sum_exp = attention_reference(q, k, v, first_keys, sinks, *options)
    expected = out, *attention_backward_reference(grad, q, k, v, first_keys, out, log_sum_exp, *options)[:3]

    for name, attention in kernels(shape, Documents([tokens] * batch, tokens), sinks):
        try:
            with warnings.catch_warnings(action="ignore"):
                results = forward_and_back(attention, *checked)
        except RuntimeError:
            if name in ("triton", "attend"):
                raise
            yield {"kernel": name, "refused": True}
            continue
        error = max(float((got - wanted).norm() / wanted.norm()) for got, wanted in zip(results, expected, strict=True))
        assert error < TOLERANCE, (name, error)
        there, both = (
            seconds_per_call(partial(work, attention), arguments, SETS) for work in (forward, forward_and_back)
        )
        times = {"forward_us": round(there * 1e6), "backward_us": round((both - there) * 1e6)}
        rates = [round(count / seconds / 1e12) for count, seconds in zip(flops, (there, both - there), strict=True)]
        yield {"kernel": name, **times, "tflops": rates, "error": round(error, 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=2048)
    flags = parser.parse_args()
    print(json.dumps({"device": torch.cuda.get_device_name(), **vars(flags)}))
    for name, shape in SHAPES.items():
        for figures in measure(shape, flags.batch, flags.tokens):
            print(json.dumps({"shape": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
