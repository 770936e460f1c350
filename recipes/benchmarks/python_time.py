"""Python's time in one layer, forward and back, on a machine with no GPU.

    python recipes/benchmarks/python_time.py llama --compute int8 --profile
    PYTHONPATH=other/checkout:other/checkout/kernels python recipes/benchmarks/python_time.py llama

A tiny model runs the launchers as on an H100, and Triton binds their arguments, but no kernel is compiled or run. So
the driver's own time is left out, and PyTorch's small matmuls and attention on the CPU stand in for their launches.
The figure is the difference between the fastest passes of a deep model and of a shallow one.
"""

import argparse
import cProfile
import json
import tempfile
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import peft
import torch
import triton
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import qtrain
from qtrain_kernels import runtime

FEW_LAYERS, MANY_LAYERS, TOKENS, ROUNDS = 2, 18, 32, 100
SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}


class IdleKernel(CompiledKernel):
    module = function = packed_metadata = src = name = ""
    launches = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        self._run = self._count

    def _count(self, *_: Any) -> None:
        IdleKernel.launches += 1

    def __del__(self) -> None:
        pass


def pretend_an_h100() -> None:
    target, mm = GPUTarget("cuda", 90, 32), torch.mm
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    triton.compiler.compile = IdleKernel
    runtime.TRITON_DEVICES = ("cpu",)
    patches: dict[Any, dict[str, Any]] = {
        torch.Tensor: {"is_cuda": True},
        torch.version: {"cuda": "13"},
        torch: {"mm": lambda *args, out_dtype=None, **kwargs: mm(*args, **kwargs)},
        torch.cuda: {
            "current_device": lambda: None,
            "device": lambda _: torch.cpu.stream(torch.cpu.current_stream()),
            "current_stream": lambda _: SimpleNamespace(record_event=lambda: None),
            "is_current_stream_capturing": bool,
            "get_device_properties": lambda _: SimpleNamespace(major=9, minor=0, multi_processor_count=132),
        },
    }
    for owner, values in patches.items():
        for name, value in values.items():
            setattr(owner, name, value)
    torch.set_flush_denormal(True)  # what the kernels leave unwritten may hold anything


def pass_of(family: str, layers: int, compute: str) -> Callable[[], None]:
    config = AutoConfig.for_model(family, num_hidden_layers=layers, vocab_size=64, pad_token_id=0, **SHAPE)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        base = qtrain.load(folder, quantize="int4", dtype=torch.float32, device="cpu")
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    qtrain.optimize(model, compute).train()
    ids, factors = torch.randint(64, (1, TOKENS)), [weight for weight in model.parameters() if weight.requires_grad]

    def run() -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        for factor in factors:
            factor.grad = None

    return run


def cost(work: Callable[[], None]) -> tuple[float, int]:
    IdleKernel.launches, started = 0, time.process_time()
    work()
    return time.process_time() - started, IdleKernel.launches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", help="a model_type, such as llama or gemma3_text")
    parser.add_argument("--compute", nargs="+", default=["exact", "int8"])
    parser.add_argument("--profile", action="store_true")
    given = parser.parse_args()
    passes = {
        mode: [pass_of(given.family, count, mode) for count in (FEW_LAYERS, MANY_LAYERS)] for mode in given.compute
    }
    pretend_an_h100()

    for compute, (few, many) in passes.items():
        fewest, most = map(min, zip(*[(cost(few), cost(many)) for _ in range(ROUNDS)], strict=True))
        seconds, launches = (
            (more - less) / (MANY_LAYERS - FEW_LAYERS) for less, more in zip(fewest, most, strict=True)
        )
        print(json.dumps({"compute": compute, "ms": round(seconds * 1e3, 2), "triton_launches": round(launches)}))
        if given.profile:
            cProfile.runctx("many()", {}, {"many": many}, sort="tottime")


if __name__ == "__main__":
    main()
