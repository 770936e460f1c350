"""Print the cosine between a run's exact gradient and its 8-bit ones, on batches of 1,024 tokens from each file.

    python recipes/benchmarks/compare_gradients.py my-run test.jsonl prose.txt
    torchrun --nproc_per_node 2 recipes/benchmarks/compare_gradients.py my-run test.jsonl

One process compares the compute modes. Several form one group, and compare its codecs and their bytes: they share the
experts if there are any, each with batches of its own, and else split the rows. The gradient is that of all the run's
adapters. As in training, the first batch of all fixes the outlier channels.
"""

import json
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor, nn

import qtrain
from qtrain.data.batches import Batching
from qtrain.distributed import enable_expert_parallel, enable_sequence_parallel
from qtrain.distributed.experts import expert_group_of
from qtrain.distributed.traffic import Traffic
from qtrain.layers.experts.stacks import is_experts
from qtrain.settings import EvalSettings
from qtrain.training import inputs

TOKENS, BATCHES = 1024, 4


def gradient(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, int]:
    """Over all ranks, with the bytes that the pass sent from this one."""
    factors = [parameter.requires_grad_() for name, parameter in model.named_parameters() if "lora_" in name]
    with Traffic() as traffic:
        parts = torch.autograd.grad(model(**batch).loss, factors)
    if dist.is_initialized():
        group = expert_group_of(model)
        for factor, part in zip(factors, parts, strict=True):
            if not (group and factor in group.factors):
                dist.all_reduce(part.div_(dist.get_world_size()))
        parts = tuple(map(group.whole, factors, parts)) if group else parts
    return torch.cat([part.flatten().double() for part in parts]), traffic.bytes


def main(run: str, *files: str) -> None:
    state, batching = PartialState(cpu=not torch.cuda.is_available()), Batching(TOKENS, packing=True)
    model = qtrain.optimize(inputs.load_adapted(inputs.resolve(EvalSettings(adapter=run))))
    ways: dict[str, Any] = {mode: partial(qtrain.optimize, compute=mode) for mode in ("exact", "int8", "fp8")}
    if state.num_processes > 1 and any(map(is_experts, model.modules())):
        ways = {codec: partial(enable_expert_parallel, codec=codec) for codec in ("none", "fp8", "int8")}
        batching = replace(batching, rank=state.process_index, world_size=state.num_processes)
    elif state.num_processes > 1:
        ways = {codec: partial(enable_sequence_parallel, codec=codec) for codec in ("none", "fp8", "fp8-full", "int8")}

    for file in files:
        examples = inputs.load_examples(inputs.resolve(EvalSettings(adapter=run, data=file, max_length=TOKENS)))
        for rows in batching.arrange(examples, seed=0)[:BATCHES]:
            batch, exact = batching.step(rows).batches[0].on(state.device), None
            for way, enable in ways.items():
                own, sent = gradient(enable(model), batch)
                exact = own if exact is None else exact
                cosine = round(torch.cosine_similarity(exact, own, dim=0).item(), 5)
                state.print(json.dumps({"data": file, "way": way, "cosine": cosine, "bytes_sent": sent}), flush=True)
    state.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
