"""Print the cosine between a run's exact gradient and its 8-bit ones, on batches of 1,024 tokens from each file.

    python recipes/benchmarks/compare_gradients.py my-run test.jsonl prose.txt
    torchrun --nproc_per_node 2 recipes/benchmarks/compare_gradients.py my-run test.jsonl

One process compares the compute modes. Several form one sequence-parallel group, and compare its codecs. The gradient
is that of all the run's adapters. As in training, the first batch of all fixes the outlier channels.
"""

import json
import sys

import torch
from accelerate import PartialState
from torch import Tensor, nn

import qtrain
from qtrain.data.batches import Batching
from qtrain.distributed import enable_sequence_parallel
from qtrain.settings import EvalSettings
from qtrain.training import inputs

TOKENS, BATCHES = 1024, 4


def gradient(model: nn.Module, batch: dict[str, Tensor], way: str, is_split: bool) -> Tensor:
    factors = [parameter.requires_grad_() for name, parameter in model.named_parameters() if "lora_" in name]
    model = enable_sequence_parallel(qtrain.optimize(model), codec=way) if is_split else qtrain.optimize(model, way)
    own = torch.cat([part.flatten().double() for part in torch.autograd.grad(model(**batch).loss, factors)])
    if is_split:
        torch.distributed.all_reduce(own)
    return own


def main(run: str, *files: str) -> None:
    state = PartialState(cpu=not torch.cuda.is_available())
    is_split, batching = state.num_processes > 1, Batching(TOKENS, packing=True)
    reference, *ways = ("none", "fp8", "fp8-full", "int8") if is_split else ("exact", "int8", "fp8")
    model = inputs.load_adapted(inputs.resolve(EvalSettings(adapter=run)))
    for file in files:
        examples = inputs.load_examples(inputs.resolve(EvalSettings(adapter=run, data=file, max_length=TOKENS)))
        cosines: dict[str, list[float]] = {way: [] for way in ways}
        for rows in batching.arrange(examples, seed=0)[:BATCHES]:
            batch = batching.step(rows).batches[0].on(state.device)
            exact, *others = (gradient(model, batch, way, is_split) for way in (reference, *ways))
            for values, other in zip(cosines.values(), others, strict=True):
                values.append(round(torch.cosine_similarity(exact, other, dim=0).item(), 5))
        state.print(json.dumps({"data": file, **cosines}), flush=True)
    state.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
