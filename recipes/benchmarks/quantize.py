"""Time the quantizers on one random block of Llama-3.1-8B's shape, with 128 windows of 2,048 tokens.

    python recipes/benchmarks/quantize.py

Each method prints one JSON line. The time is that of a whole job over a model of that one block and a small
vocabulary: reading, calibrating, rounding, measuring and writing, with any compiling.
"""

import dataclasses
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import LlamaConfig

import qtrain
from qtrain.quantize.gptq import Gptq
from qtrain.quantize.pipeline import Job
from qtrain.quantize.quip import Quip
from qtrain.quantize.source import Source
from random_models import SHAPES, write_random_checkpoint

METHODS: dict[str, Gptq | Quip] = {
    "gptq4": Gptq(4, 128, act_order=False, symmetric=False, damping=0.01),
    "quip2": Quip(2, damping=0.01),
}
CONFIG = LlamaConfig(**SHAPES["8b"] | {"num_hidden_layers": 1, "vocab_size": 8192})
WINDOWS, LENGTH = 128, 2048
# With the dense weights. Not of the logits, since a random block amplifies any error.
LEAST_COSINE = {4: 0.97, 2: 0.8}


def least_cosine(quantized: Path, dense: Path) -> float:
    layers, originals = qtrain.load(quantized).named_modules(), qtrain.load(dense, dtype="float32")
    pairs = (
        (layer.dequantize(torch.float32).flatten(), originals.get_parameter(f"{name}.weight").flatten())
        for name, layer in layers
        if isinstance(layer, qtrain.QuantLinear)
    )
    return min(torch.cosine_similarity(*pair, dim=0).item() for pair in pairs)


def main(scratch: Path) -> None:
    write_random_checkpoint(dense := scratch / "dense", CONFIG)
    calibration, held_out = torch.randint(CONFIG.vocab_size, (WINDOWS + 1, LENGTH)).split(WINDOWS)
    for name, method in METHODS.items():
        method = dataclasses.replace(method, act_order=True) if isinstance(method, Gptq) else method
        job = Job(Source(str(dense), torch.bfloat16), method, calibration, held_out, torch.device("cuda"))
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        job.run(scratch / name, add_files=lambda _: None)
        seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated()

        if not (cosine := least_cosine(scratch / name, dense)) > LEAST_COSINE[method.bits]:
            sys.exit(f"{name} is wrong: a weight's cosine is {cosine:.3f}")
        figures = {"seconds": round(seconds, 1), "peak_gib": round(peak / 2**30, 2), "cosine": round(cosine, 4)}
        print(json.dumps({"method": name, **figures}), flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1 or not torch.cuda.is_available():
        sys.exit(f"{__doc__}\nIt takes no arguments, and needs a GPU.")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
