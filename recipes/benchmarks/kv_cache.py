"""Measure a `CodebookCache` beside transformers' own, on a random 4-bit model of Llama-3.1-8B's shape.

    python recipes/benchmarks/kv_cache.py [--batch 1] [--tokens 32768]

A prompt fills each cache, and then 32 tokens follow one by one. Each prints one JSON line: the GPU memory that it holds
at the end, and the median step. The codebooks are random, so this says nothing of quality.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import Cache, DynamicCache, LlamaConfig

import qtrain
from qtrain.kv import CodebookCache
from qtrain.kv.codebooks import Codebooks
from qtrain.kv.geometry import Geometry
from qtrain.model_parts import cache_argument
from random_models import SHAPES, VOCABULARY, random_model

STEPS = 32


def random_cache(model: Any, bits: int) -> CodebookCache:
    layers, heads, head_dim = geometry = Geometry.of(model)
    keys, values = torch.randn(2, layers, heads * head_dim * bits // 8, 256, 8 // bits).half()
    with tempfile.TemporaryDirectory() as folder:
        Codebooks(keys, values, geometry).save(path := Path(folder) / "kv.safetensors")
        return CodebookCache.load(path, model, exact_prompt=True)


@torch.no_grad()
def measure(model: Any, cache: Cache, batch: int, tokens: int) -> dict[str, float]:
    ids, seconds = torch.randint(VOCABULARY, (batch, tokens), device="cuda"), []
    before = torch.cuda.memory_allocated()
    for chunk in ids.split([tokens - STEPS, *[1] * STEPS], dim=1):
        started = time.perf_counter()
        if not model(input_ids=chunk, logits_to_keep=1, **{cache_argument(model): cache}).logits.isfinite().all():
            raise SystemExit("the logits are not finite")
        seconds.append(time.perf_counter() - started)
    held = torch.cuda.memory_allocated() - before
    return {"mib": round(held / 2**20, 1), "step_ms": round(statistics.median(seconds[1:]) * 1e3, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32768)
    flags = parser.parse_args()
    model = qtrain.set_phase(qtrain.optimize(random_model(LlamaConfig(**SHAPES["8b"]), "gptq4")), "generate")
    measure(model, DynamicCache(), 1, 2 * STEPS)  # so that cuBLAS's workspace is not counted
    dense = measure(model, DynamicCache(), flags.batch, flags.tokens)
    print(json.dumps({"bits": 16, **dense}), flush=True)
    for bits in (4, 2, 1):
        coded = measure(model, random_cache(model, bits), flags.batch, flags.tokens)
        print(json.dumps({"bits": bits, **coded, "times_smaller": round(dense["mib"] / coded["mib"], 2)}), flush=True)


if __name__ == "__main__":
    main()
