"""Print the cosine between a run's gradient with each codec and with none, on batches of 1,024 tokens from a file.

    torchrun --nproc_per_node 2 recipes/benchmarks/compare_codecs.py runs/run-1 test.jsonl

All the processes form one sequence-parallel group. The gradient is that of all the run's adapters.
"""

import json
import sys

import torch
from accelerate import PartialState
from torch import Tensor, nn

import qtrain
from qtrain.data.batches import Batching
from qtrain.data.encoding import Encoder
from qtrain.distributed import enable_sequence_parallel
from qtrain.settings import EvalSettings
from qtrain.training import inputs
from qtrain.training.tokenizer import load_tokenizer

TOKENS, BATCHES = 1024, 4


def gradient(model: nn.Module, batch: dict[str, Tensor], codec: str) -> Tensor:
    factors = [parameter.requires_grad_() for name, parameter in model.named_parameters() if "lora_" in name]
    loss = enable_sequence_parallel(model, codec=codec)(**batch).loss
    own = torch.cat([part.flatten().double() for part in torch.autograd.grad(loss, factors)])
    torch.distributed.all_reduce(own)
    return own


def main(run: str, file: str) -> None:
    state = PartialState(cpu=not torch.cuda.is_available())
    settings = inputs.resolve(EvalSettings(adapter=run, data=file, max_length=TOKENS))
    model, batching = qtrain.optimize(inputs.load_adapted(settings)), Batching(TOKENS, packing=True)
    examples = inputs.load_examples(settings, Encoder(load_tokenizer(settings)))
    cosines: dict[str, list[float]] = {"fp8": [], "fp8-full": [], "int8": []}
    for rows in batching.arrange(examples, seed=0)[:BATCHES]:
        batch = batching.step(rows).batches[0].on(state.device)
        exact = gradient(model, batch, "none")
        for codec, values in cosines.items():
            values.append(round(torch.cosine_similarity(exact, gradient(model, batch, codec), dim=0).item(), 5))
    state.print(json.dumps({"data": file, **cosines}), flush=True)
    state.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
