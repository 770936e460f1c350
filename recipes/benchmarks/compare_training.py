"""Train one adapter in each compute mode, from the same start on the same rows, and print each one's held-out loss.

    python recipes/benchmarks/compare_training.py HuggingFaceTB/SmolLM2-360M train.jsonl test.jsonl --steps 100
    python recipes/benchmarks/compare_training.py HuggingFaceTB/SmolLM2-135M train.jsonl test.jsonl \\
        --compute int8 --largest_code 31 --cosine_every 10

The base is `int4`, and the rest is the trainer's defaults. `auto` chooses as it would where 8 bits are faster.
`--largest_code` and `--order` change the PyTorch references, so they need a CPU: coarser codes show what a lower
cosine costs, and a higher order what wider rotations would gain.
"""

import argparse
import json

import numpy as np
import peft
import torch
from torch import Tensor, nn

import qtrain
from qtrain.engine import autotune
from qtrain.settings import EvalSettings
from qtrain.training import inputs
from qtrain_kernels.cross_entropy import IGNORED
from qtrain_kernels.eight_bit import quantize

TOKENS = 256

Batch = dict[str, Tensor]


def rows(model: str, file: str, count: int, device: torch.device) -> list[Batch]:
    """The file's examples end to end, so that every row is full."""
    examples = list(inputs.load_examples(inputs.resolve(EvalSettings(model=model, data=file))))
    ids, trained = (
        torch.from_numpy(np.concatenate(part))[: count * TOKENS].view(count, 1, TOKENS).to(device)
        for part in zip(*examples, strict=True)
    )
    labels = ids.long().masked_fill(~trained, IGNORED)
    return [{"input_ids": row, "labels": own} for row, own in zip(ids.long(), labels, strict=True)]


def gradient(model: nn.Module, batch: Batch, compute: str) -> Tensor:
    factors = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = qtrain.optimize(model, compute)(**batch).loss
    return torch.cat([part.flatten().double() for part in torch.autograd.grad(loss, factors)])


def train(model: nn.Module, batches: list[Batch], compute: str, cosine_every: int) -> list[float]:
    """Return the cosines between the gradients that were followed and the exact ones."""
    factors, cosines = [parameter for parameter in model.parameters() if parameter.requires_grad], []
    optimizer = torch.optim.AdamW(factors, 2e-4, weight_decay=0)
    qtrain.optimize(model, compute).train()
    for step, batch in enumerate(batches):
        if cosine_every and step % cosine_every == 0:
            exact, own = (gradient(model, batch, mode) for mode in ("exact", compute))
            cosines.append(round(torch.cosine_similarity(exact, own, dim=0).item(), 4))
        model(**batch).loss.backward()
        nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return cosines


@torch.no_grad()
def held_out_loss(model: nn.Module, batches: list[Batch]) -> float:
    counts = [int((batch["labels"][:, 1:] != IGNORED).sum()) for batch in batches]
    losses = [model.eval()(**batch, logits_to_keep=1).loss.item() for batch in batches]
    return float(np.average(losses, weights=counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "data", "eval_data"):
        parser.add_argument(name)
    parser.add_argument("--compute", nargs="+", default=["exact", "auto"])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--eval_rows", type=int, default=24)
    parser.add_argument("--cosine_every", type=int, default=0, help="steps between cosines; not for auto")
    parser.add_argument("--largest_code", type=int, default=127)
    parser.add_argument("--order", type=int, default=quantize.ORDER, help="of the rotations")
    given = parser.parse_args()
    if torch.cuda.is_available() and (given.largest_code, given.order) != (127, quantize.ORDER):
        parser.error("the kernels have no such codes or rotations; hide the GPU with CUDA_VISIBLE_DEVICES=")
    if given.cosine_every and "auto" in given.compute:
        parser.error("auto prints its own cosines, and would start afresh after each of these")
    quantize.LARGEST_CODE[torch.int8], quantize.ORDER = float(given.largest_code), given.order
    autotune.int8_speedup = lambda *_: 1.5

    for compute in given.compute:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(qtrain.load(given.model, quantize="int4"), config)
        cosines = train(model, rows(given.model, given.data, given.steps, model.device), compute, given.cosine_every)
        loss = held_out_loss(model, rows(given.model, given.eval_data, given.eval_rows, model.device))
        print(json.dumps({**vars(given), "compute": compute, "loss": round(loss, 5), "cosines": cosines}), flush=True)


if __name__ == "__main__":
    main()
