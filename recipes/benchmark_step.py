"""Time the trainer's step on a random 4-bit GPTQ model (groups of 128) of Llama-3.1-8B's shape.

    python recipes/benchmark_step.py 4x2048:keep 4x2048:ckpt

A workload is BATCHxLENGTH:keep (store activations) or :ckpt (recompute them). The step is the recipe's own: forward,
backward, clipping and fused AdamW, on rank-16 adapters over all seven projections, with every token trained. Each
workload and mode prints one JSON line, with the median of 6 steps after 3 to warm up.
"""

import argparse
import dataclasses
import json
import logging
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import LlamaConfig

import qtrain
from qtrain.checkpoints.skeleton import build_skeleton
from qtrain.distributed.replicas import Replicas
from qtrain.formats.grouped_int import round_to_nearest
from qtrain.fused.optimize import language_model_of
from qtrain.training.adapters import add_adapters
from qtrain.training.data.batches import Batching, Step
from qtrain.training.data.encoding import Example
from qtrain.training.launch import start
from qtrain.training.planning import prepare
from qtrain.training.settings import TrainSettings
from qtrain.training.step import Update, train_step
from qtrain_kernels.bit_packing import pack

LLAMA_8B = LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=131072,
    rope_theta=500000.0,
)
BITS, GROUP_SIZE = 4, 128
SETTINGS = TrainSettings(dtype="bfloat16", learning_rate=1e-5)
WARMUP, TIMED = 3, 6
# Over the first two layers. Random layers amplify any rounding, so over all 32 a wrong kernel could pass for noise.
LEAST_COSINE = {"exact": 0.999, "int8": 0.99, "fp8": 0.9}


def write_random_checkpoint(folder: Path) -> None:
    """Weights are drawn as transformers draws them: a GPU's speed depends on the values that it multiplies."""
    tensors = {}
    for name, placeholder in build_skeleton(LLAMA_8B, torch.bfloat16).named_parameters():
        weight = torch.ones_like(placeholder, device="cuda")
        if weight.ndim == 2:
            weight.normal_(std=LLAMA_8B.initializer_range)
        if not name.endswith("_proj.weight"):
            tensors[name] = weight.cpu()
            continue
        words, scale_bytes, zeros = round_to_nearest(weight, BITS, GROUP_SIZE).tensors
        stored = {"qweight": words, "scales": scale_bytes.view(torch.float16), "qzeros": pack(zeros.T, BITS).T}
        tensors |= {name.removesuffix("weight") + key: tensor.contiguous().cpu() for key, tensor in stored.items()}
    LLAMA_8B.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    settings = {"bits": BITS, "group_size": GROUP_SIZE, "checkpoint_format": "gptq_v2"}
    (folder / "quantize_config.json").write_text(json.dumps(settings))


def random_step(batch: int, length: int) -> Step:
    ids = np.random.default_rng().integers(4, LLAMA_8B.vocab_size, (batch, length), dtype=np.int32)
    return Batching(length, packing=True, batch_size=batch).step([[Example(row, row >= 0)] for row in ids])


def cosine_with_plain_path(model: nn.Module, depth: int) -> float:
    """Of the gradient, with the model cut to `depth` layers. Asking for a cache selects the plain path."""
    inputs, gradients = random_step(1, 256).batches[0].on(torch.device("cuda")), []
    backbone = language_model_of(model).model
    layers, backbone.layers = backbone.layers, backbone.layers[:depth]
    try:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for use_cache in (True, False):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(**inputs, use_cache=use_cache).loss
            gradients.append(torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, trained)]))
    finally:
        backbone.layers = layers
    return torch.cosine_similarity(gradients[0], gradients[1], dim=0).item()


def check_gradient(model: nn.Module, compute: str) -> None:
    shallow, whole = (cosine_with_plain_path(model, depth) for depth in (2, LLAMA_8B.num_hidden_layers))
    print(f"{compute} gradient's cosine: {shallow:.5f} over two layers, {whole:.5f} over all", file=sys.stderr)
    if not shallow > LEAST_COSINE[compute]:
        sys.exit("the fused gradient is wrong")


def measure(update: Callable[[Step], Update], batch: int, length: int) -> dict[str, Any]:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(WARMUP + TIMED):
        step = random_step(batch, length)
        torch.cuda.synchronize()
        start = time.perf_counter()
        loss = update(step).loss
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds[WARMUP:])
    return {
        "tokens_per_s": round(batch * length / median),
        "step_ms": round(median * 1e3, 1),
        "first_step_s": round(seconds[0], 1),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
        "loss": round(loss, 3),
    }


def print_profile(update: Callable[[Step], Update], step: Step) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        update(step)
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    print(f"{sum(kernel.device_time_total for kernel in kernels) / 1e3:8.1f} ms in all kernels", file=sys.stderr)
    for kernel in kernels[:30]:
        print(f"{kernel.device_time_total / 1e3:8.1f} ms {kernel.count:5} x {kernel.key[:100]}", file=sys.stderr)


def run_workload(replicas: Replicas, adapted: nn.Module, workload: str, compute: str, profile: bool) -> None:
    batch, length = map(int, re.findall(r"\d+", workload))
    settings = dataclasses.replace(SETTINGS, gradient_checkpointing=workload.endswith("ckpt"))
    update = partial(train_step, replicas, replay=prepare(replicas, adapted, settings, batch, length))
    try:
        result = measure(update, batch, length)
    except torch.OutOfMemoryError:
        result = {"error": "out of memory"}
    print(json.dumps({"peer": f"qtrain-gptq4-{compute}", "workload": workload, **result}), flush=True)
    if profile and "error" not in result:
        print_profile(update, random_step(batch, length))
    replicas.accelerator.unwrap_model(replicas.model, keep_fp32_wrapper=False).zero_grad()
    vars(adapted).pop("_is_accelerate_prepared", None)  # or the next workload would get no autocast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", metavar="BATCHxLENGTH:MODE")
    parser.add_argument("--compute", nargs="+", choices=list(LEAST_COSINE), default=["exact", "int8"])
    parser.add_argument("--checkpoint", type=Path, help="keep the random model in this folder, or reuse it from there")
    parser.add_argument("--profile", action="store_true", help="also list one step's kernels by time")
    arguments = parser.parse_args()
    if bad := [text for text in arguments.workloads if not re.fullmatch(r"\d+x\d+:(keep|ckpt)", text)]:
        parser.error(f"{bad[0]} is not a workload such as 4x2048:keep or 1x32768:ckpt")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    logging.basicConfig(format="%(message)s")
    logging.getLogger("qtrain").setLevel(logging.INFO)  # for the plan
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.checkpoint or Path(scratch)
        if not (folder / "config.json").exists():
            write_random_checkpoint(folder)
        replicas = start(SETTINGS)
        adapted = add_adapters(qtrain.load(folder, dtype=SETTINGS.dtype), SETTINGS).train()

    for compute in arguments.compute:
        check_gradient(qtrain.optimize(adapted, compute), compute)
        for workload in arguments.workloads:
            run_workload(replicas, adapted, workload, compute, arguments.profile)
            replicas.close()


if __name__ == "__main__":
    main()
