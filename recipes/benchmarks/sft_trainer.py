"""Time TRL's `SFTTrainer`, with its defaults, on GSM8K's rows at their natural lengths.

    python recipes/benchmarks/sft_trainer.py dense/model/folder train.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M

The model is rounded to `int4`, and has rank-16 adapters on every projection. A short run first compiles the kernels.
The timed one includes recording its graphs.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

import qtrain

WARMUP, TIMED = 3, 200


def train(model: Any, tokenizer: Any, data: Path, steps: int) -> dict[str, float]:
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    dataset = Dataset.from_list([{"text": f"{row['question']}\n{row['answer']}"} for row in rows])
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(folder, max_steps=steps, save_strategy="no", report_to="none", disable_tqdm=True)
        trainer = SFTTrainer(model, args=settings, train_dataset=dataset, processing_class=tokenizer)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        loss = trainer.train().training_loss
        torch.cuda.synchronize()
        seconds = time.perf_counter() - started
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    return {
        "seconds": round(seconds, 1),
        "loss": round(loss, 3),
        "batch_size": settings.per_device_train_batch_size,
        "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--tokenizer", help="if not the model's")
    parser.add_argument("--compute", default="int8")
    given = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(given.tokenizer or given.model)
    adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(qtrain.load(given.model, quantize="int4"), adapters)
    for steps in (WARMUP, TIMED):
        result = train(qtrain.optimize(model, given.compute), tokenizer, given.data, steps)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
