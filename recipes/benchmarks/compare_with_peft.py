"""Repeat a finished run with plain PEFT over a dense copy of its base, and print how far the losses part.

    python recipes/benchmarks/compare_with_peft.py runs/run-1

The dense model is transformers' own, and takes one example at a time: no packing, no fused code. Dropout must be off,
since the two draw different masks.
"""

import itertools
import json
import sys
from pathlib import Path

import torch

import qtrain
from qtrain.data.batches import Batching
from qtrain.settings import TrainSettings
from qtrain.training import inputs
from qtrain.training.adapters import add_adapters
from qtrain.training.output import run_folder


def main(folder: Path) -> None:
    settings = TrainSettings(**run_folder.read_settings(folder))
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    recorded = [line for line in lines if "loss" in line]
    batching = Batching(inputs.row_length(settings), settings.packing, settings.batch_size, settings.grad_accum)
    examples = inputs.load_examples(settings)
    steps = itertools.chain.from_iterable(batching.epochs(examples, settings.seed if settings.shuffle else None))

    dense = qtrain.merge(inputs.load_base(settings, "float32"))
    torch.manual_seed(settings.seed)
    model = add_adapters(dense, settings).train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=settings.weight_decay)

    gaps = []
    for line, rows in zip(recorded, steps, strict=False):
        step_examples, loss = [example for row in rows for example in row], 0.0
        for example in step_examples:
            ids = torch.from_numpy(example.ids).long().to(dense.device)
            trained = torch.from_numpy(example.trained[1:]).to(dense.device)
            logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
            total = torch.nn.functional.cross_entropy(logits[trained], ids[1:][trained], reduction="sum")
            share = total / sum(example.targets for example in step_examples)
            share.backward()
            loss += share.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm or torch.inf)
        optimizer.param_groups[0]["lr"] = line["learning_rate"]
        optimizer.step()
        optimizer.zero_grad()
        gaps.append(abs(loss - line["loss"]))
    print(json.dumps({"steps": len(gaps), "largest_loss_gap": max(gaps), "last_loss": loss}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
