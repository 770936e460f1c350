"""Time a step of a user's own loop, over random weights in a published shape.

    python recipes/benchmarks/own_loop.py llama-8b 4x2048:keep 4x2048:ckpt 1x512:keep
    python recipes/benchmarks/own_loop.py gemma4-e4b 4x2048:ckpt --paths plain exact int8
    python recipes/benchmarks/own_loop.py gpt-oss-20b 1x2048:ckpt --base mxfp4 --frozen_experts --cap_gib 14

By default the base is in `int4`, with rank-16 adapters on every projection in the layers. The step is forward, backward
and fused AdamW. `ckpt` turns on gradient checkpointing, and `plain` is before `optimize`.
"""

import argparse
import itertools
import json
import sys
from functools import partial

import peft
import torch
from torch import nn
from transformers import AutoConfig

import qtrain
from qtrain.data.batches import Step
from qtrain.engine.engine import engine_of
from qtrain.layers.experts.stacks import is_experts
from qtrain.training.planning import set_checkpointing
from qtrain.training.step import Update
from random_models import BASES, SHAPES, random_model
from step import Workload, cap_allocator, measure, print_profile, random_step

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def _shape(model_type: str, *sizes: int, **others: object) -> dict[str, object]:
    return {"model_type": model_type, "head_dim": 256, **dict(zip(_SIZES, sizes, strict=True)), **others}


FAMILIES = {
    "llama-8b": {"model_type": "llama", **SHAPES["8b"]},
    "llama-1b": _shape("llama", 2048, 8192, 16, 32, 8, head_dim=64, vocab_size=128256),
    "gemma3-4b": _shape("gemma3_text", 2560, 10240, 34, 8, 4, vocab_size=262208, sliding_window=1024),
    "qwen3.5-9b": _shape("qwen3_5_text", 4096, 12288, 32, 16, 4, vocab_size=248320),
    "gemma4-e4b": _shape("gemma4_text", 2560, 10240, 42, 8, 2, num_kv_shared_layers=18, final_logit_softcapping=30.0),
    "qwen3-30b-a3b": _shape("qwen3_moe", 2048, 6144, 48, 32, 4, head_dim=128, vocab_size=151936)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "gpt-oss-20b": _shape("gpt_oss", 2880, 2880, 24, 64, 8, head_dim=64, vocab_size=201088, num_local_experts=32),
}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TARGETS = r".*layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)"


def with_adapters(base: nn.Module, on_experts: bool) -> nn.Module:
    """Beside experts there is only attention, whose names PEFT does not take for theirs."""
    if not any(map(is_experts, base.modules())):
        return peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=TARGETS))
    attention, experts = ["q_proj", "k_proj", "v_proj", "o_proj"], EXPERTS if on_experts else None
    return peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=attention, target_parameters=experts))


def update(model: nn.Module, optimizer: torch.optim.Optimizer, step: Step) -> Update:
    ids = step.batches[0].inputs["input_ids"].cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return Update(loss.item(), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=list(FAMILIES))
    parser.add_argument("workloads", nargs="+", type=Workload.parse, metavar="BATCHxLENGTH:MODE")
    parser.add_argument("--paths", nargs="+", choices=["plain", "exact", "int8"], default=["exact", "int8"])
    parser.add_argument("--base", choices=list(BASES), default="gptq4-g32")
    parser.add_argument("--layers", type=int, help="fewer than the shape has")
    parser.add_argument("--frozen_experts", action="store_true", help="give them no adapters")
    parser.add_argument("--backend", default="auto", help="as for set_phase")
    parser.add_argument("--cap_gib", type=float, help="the most that the allocator may take, and optimize's memory_gib")
    parser.add_argument("--no_graphs", action="store_true")
    parser.add_argument("--leaf_by_leaf", action="store_true", help="also time Llama's layers like any other's")
    parser.add_argument("--profile", action="store_true", help="also list one step's kernels by time")
    arguments = parser.parse_args()

    shape = FAMILIES[arguments.shape] | ({"num_hidden_layers": arguments.layers} if arguments.layers else {})
    base = random_model(AutoConfig.for_model(**shape), arguments.base)
    model = qtrain.set_phase(with_adapters(base, not arguments.frozen_experts), "train", backend=arguments.backend)
    # A rate of 0, so that every path has the same adapters.
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 0, fused=True)
    step, sample = partial(update, model, optimizer), random_step(1, 256)
    plain_loss = step(sample).loss
    cap_allocator(arguments.cap_gib)

    for path, workload in itertools.product(sorted(arguments.paths, key="plain".__ne__), arguments.workloads):
        set_checkpointing(model, workload.recomputes)
        for runs_whole in (True, False) if path != "plain" and arguments.leaf_by_leaf else (None,):
            if path != "plain":
                qtrain.optimize(model, path, arguments.cap_gib, cuda_graphs=not arguments.no_graphs)
            engine = engine_of(model)
            for layer in engine.layers if engine and runs_whole is not None else ():
                layer.is_llama = bool(runs_whole)
            if not abs((loss := step(sample).loss) - plain_loss) < 0.01 * plain_loss:
                sys.exit(f"the loss is {loss}, and on the plain path {plain_loss}")
            names = {"peer": f"qtrain-{path}", "workload": str(workload), "whole_layers": runs_whole}
            print(json.dumps(names | measure(step, workload.batch, workload.length)), flush=True)
            if arguments.profile:
                print_profile(step, random_step(workload.batch, workload.length))


if __name__ == "__main__":
    main()
