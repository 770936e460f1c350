"""Print the cosine between a run's exact gradient and its 8-bit ones, on batches of 1,024 tokens from each file.

    python recipes/benchmarks/compare_gradients.py runs/run-1 test.jsonl prose.txt

The gradient is that of all the run's adapters. As in training, the first batch of all fixes the outlier channels.
"""

import json
import sys

import torch
from torch import Tensor, nn

import qtrain
from qtrain.data.batches import Batching
from qtrain.data.encoding import Encoder
from qtrain.settings import EvalSettings
from qtrain.training import inputs
from qtrain.training.tokenizer import load_tokenizer

TOKENS, BATCHES = 1024, 4


def gradient(model: nn.Module, batch: dict[str, Tensor], compute: str) -> Tensor:
    factors = [parameter.requires_grad_() for name, parameter in model.named_parameters() if "lora_" in name]
    loss = qtrain.optimize(model, compute)(**batch).loss
    return torch.cat([part.flatten().double() for part in torch.autograd.grad(loss, factors)])


def main(run: str, *files: str) -> None:
    model = inputs.load_adapted(inputs.resolve(EvalSettings(adapter=run)))
    batching = Batching(TOKENS, packing=True)
    for file in files:
        settings = inputs.resolve(EvalSettings(adapter=run, data=file, max_length=TOKENS))
        examples = inputs.load_examples(settings, Encoder(load_tokenizer(settings)))
        cosines: dict[str, list[float]] = {"int8": [], "fp8": []}
        for rows in batching.arrange(examples, seed=0)[:BATCHES]:
            batch = batching.step(rows).batches[0].on(next(model.parameters()).device)
            exact = gradient(model, batch, "exact")
            for compute, values in cosines.items():
                values.append(round(torch.cosine_similarity(exact, gradient(model, batch, compute), dim=0).item(), 5))
        print(json.dumps({"data": file, **cosines}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
