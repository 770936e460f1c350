"""Time the trainer's step on a random model: by default 4-bit GPTQ (groups of 128) of Llama-3.1-8B's shape.

    python recipes/benchmarks/step.py 4x2048:keep 4x2048:ckpt
    python recipes/benchmarks/step.py 1x2048:ckpt --base quip2 --shape 70b --cap_gib 23
    python recipes/benchmarks/step.py 1x360448:keep --compute int8 --cap_gib 78 --once

A workload is BATCHxLENGTH:keep (store as much as fits) or :ckpt (as little as can be). The step is the recipe's own:
forward, backward, clipping and fused AdamW, on rank-16 adapters over all seven projections, with every token trained.
Each workload and mode prints one JSON line, with the median of 6 steps after 3 to warm up. A loss or a gradient that is
not finite is an error.
"""

import argparse
import dataclasses
import gc
import json
import logging
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LlamaConfig

import qtrain
from qtrain.data.batches import Batching, Step
from qtrain.data.encoding import Example
from qtrain.engine.placement import hosted_tensors
from qtrain.model_parts import language_model_of
from qtrain.settings import TrainSettings
from qtrain.training.adapters import add_adapters
from qtrain.training.launch import start
from qtrain.training.planning import prepare
from qtrain.training.step import Update, train_step
from qtrain.training.strategies.base import Strategy
from random_models import BASES, SHAPES, VOCABULARY, random_model

SETTINGS = TrainSettings(dtype="bfloat16", learning_rate=1e-5)
WARMUP, TIMED = 3, 6
# Over the first two layers. Random layers amplify any rounding, so over all a wrong kernel could pass for noise.
LEAST_COSINE = {"exact": 0.999, "int8": 0.99, "fp8": 0.9}


class Workload(NamedTuple):
    batch: int
    length: int
    recomputes: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := re.fullmatch(r"(\d+)x(\d+):(keep|ckpt)", text)):
            raise argparse.ArgumentTypeError(f"{text} is not a workload such as 4x2048:keep or 1x32768:ckpt")
        return cls(int(found[1]), int(found[2]), found[3] == "ckpt")

    def __str__(self) -> str:
        return f"{self.batch}x{self.length}:{'ckpt' if self.recomputes else 'keep'}"


def random_step(batch: int, length: int) -> Step:
    ids = np.random.default_rng().integers(4, VOCABULARY, (batch, length), dtype=np.int32)
    return Batching(length, packing=True, batch_size=batch).step([[Example(row, row >= 0)] for row in ids])


def gradient(model: nn.Module, inputs: dict[str, Tensor], depth: int | None) -> Tensor:
    """With the model cut to `depth` layers."""
    backbone = language_model_of(model).model
    layers, backbone.layers = backbone.layers, backbone.layers[:depth]
    try:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**inputs, use_cache=False).loss
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)])
    finally:
        backbone.layers = layers


def optimize_and_check(model: nn.Module, computes: list[str], backend: str) -> None:
    inputs = random_step(1, 256).batches[0].on(torch.device("cuda"))
    plain = {depth: gradient(model, inputs, depth) for depth in (2, None)}
    for compute in computes:
        qtrain.optimize(model, compute)
        shallow, whole = (torch.cosine_similarity(gradient(model, inputs, n), plain[n], dim=0).item() for n in plain)
        print(f"{compute} gradient's cosine: {shallow:.5f} over two layers, {whole:.5f} over all", file=sys.stderr)
        if not shallow > LEAST_COSINE["fp8" if backend == "fp8" else compute]:
            sys.exit("the fused gradient is wrong")


def measure(update: Callable[[Step], Update], batch: int, length: int, once: bool = False) -> dict[str, Any]:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(1 if once else WARMUP + TIMED):
        step = random_step(batch, length)
        torch.cuda.synchronize()
        start = time.perf_counter()
        last = update(step)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds[-TIMED:])
    return {
        "tokens_per_s": round(batch * length / median),
        "step_ms": round(median * 1e3, 1),
        "first_step_s": round(seconds[0], 1),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
        "reserved_gib": round(torch.cuda.memory_reserved() / 2**30, 2),  # a replay allocates nothing
        "loss": round(last.loss, 3),
        "grad_norm": last.grad_norm,
    }


def link_figures(hosted: list[Tensor], tokens: int) -> dict[str, float]:
    """A step sends the weights twice, once for each pass."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    for tensor in hosted:
        tensor.to("cuda", non_blocking=True)
    torch.cuda.synchronize()
    seconds, size = time.perf_counter() - started, sum(tensor.nbytes for tensor in hosted)
    rates = {"link_gb_per_s": round(size / seconds / 1e9, 1), "link_allows_tokens_per_s": round(tokens / seconds / 2)}
    return {"on_host_gib": round(size / 2**30, 2), **rates}


def print_profile(update: Callable[[Step], Update], step: Step) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        update(step)
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    print(f"{sum(kernel.device_time_total for kernel in kernels) / 1e3:8.1f} ms in all kernels", file=sys.stderr)
    for kernel in kernels[:30]:
        print(f"{kernel.device_time_total / 1e3:8.1f} ms {kernel.count:5} x {kernel.key[:100]}", file=sys.stderr)


def run_workload(
    strategy: Strategy, adapted: nn.Module, workload: Workload, name: str, arguments: argparse.Namespace
) -> None:
    batch, length, recomputes = workload
    settings = dataclasses.replace(SETTINGS, gradient_checkpointing=recomputes, backend=arguments.backend)
    prepare(strategy, adapted, settings, batch, length, longest=length)
    update = partial(train_step, strategy)
    try:
        result = measure(update, batch, length, arguments.once)
    except torch.OutOfMemoryError:
        if arguments.once:
            raise
        result = {"error": "out of memory"}
    if hosted := hosted_tensors(adapted):
        result |= link_figures(hosted, batch * length)
    print(json.dumps({"peer": name, "backend": arguments.backend, "workload": str(workload), **result}), flush=True)
    if arguments.profile and "error" not in result:
        print_profile(update, random_step(batch, length))
    strategy.accelerator.unwrap_model(strategy.model, keep_fp32_wrapper=False).zero_grad()
    vars(adapted).pop("_is_accelerate_prepared", None)  # or the next workload would get no autocast


def cap_allocator(gib: float | None) -> None:
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib * 2**30 / torch.cuda.mem_get_info()[1]) if gib else 1.0)


def run_base(strategy: Strategy, base: str, arguments: argparse.Namespace) -> None:
    cap_allocator(arguments.cap_gib)
    adapted = add_adapters(random_model(LlamaConfig(**SHAPES[arguments.shape]), base), SETTINGS)
    qtrain.set_phase(adapted, "train", backend=arguments.backend)
    cap_allocator(None)  # the plain path needs more
    optimize_and_check(adapted, arguments.compute, arguments.backend)
    for compute in arguments.compute:
        qtrain.optimize(adapted, compute)
        cap_allocator(arguments.cap_gib)
        for workload in arguments.workloads:
            run_workload(
                suited := strategy.suited_to(adapted), adapted, workload, f"qtrain-{base}-{compute}", arguments
            )
            suited.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", type=Workload.parse, metavar="BATCHxLENGTH:MODE")
    parser.add_argument("--compute", nargs="+", choices=list(LEAST_COSINE), default=["exact", "int8"])
    parser.add_argument("--base", nargs="+", choices=list(BASES), default=["gptq4"])
    parser.add_argument("--shape", choices=list(SHAPES), default="8b")
    parser.add_argument("--cap_gib", type=float, help="the most that the allocator may take")
    parser.add_argument("--backend", default="auto", help="as the trainer's")
    parser.add_argument("--once", action="store_true", help="take one step, and fail if memory runs out")
    parser.add_argument("--profile", action="store_true", help="also list one step's kernels by time")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    logging.basicConfig(format="%(message)s")
    logging.getLogger("qtrain").setLevel(logging.INFO)  # for the plan
    strategy = start(SETTINGS)
    for base in arguments.base:
        run_base(strategy, base, arguments)
        gc.collect()


if __name__ == "__main__":
    main()
