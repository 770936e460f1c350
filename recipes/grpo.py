"""Reward a 4-bit model for repeating a customer's order number, with TRL's GRPO. It needs `pip install ".[trl]"`.

accelerate launch recipes/grpo.py
accelerate launch recipes/grpo.py --model MODEL --max_steps 100 --learning_rate 2e-5  # or any of GRPOConfig's settings
"""

import random
from typing import Any

import peft
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, TrlParser

import qtrain


def task(order: int) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": f"Order {order} is late. Which order is late?"}], "order": order}


def names_the_order(completions: list[list[dict[str, str]]], order: list[int], **_: Any) -> list[float]:
    return [float(str(number) in turns[-1]["content"]) for turns, number in zip(completions, order, strict=True)]


def main() -> None:
    parser, on_gpu = TrlParser(GRPOConfig), torch.cuda.is_available()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", default="int4", help="none for a checkpoint that is quantized already")
    parser.set_defaults(output_dir="runs/grpo", max_steps=8, max_completion_length=8, learning_rate=3e-4)
    parser.set_defaults(per_device_train_batch_size=8, per_device_eval_batch_size=32, num_generations=8)
    parser.set_defaults(logging_steps=1, use_cpu=not on_gpu, bf16=on_gpu, gradient_checkpointing=on_gpu)
    settings, given = parser.parse_args_into_dataclasses()

    tasks = Dataset.from_list(list(map(task, random.Random(0).sample(range(100, 1000), 204))))
    data = tasks.train_test_split(4, seed=0)
    model = qtrain.optimize(qtrain.load(given.model, None if given.quantize == "none" else given.quantize))
    adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = GRPOTrainer(model, names_the_order, settings, data["train"], data["test"], peft_config=adapters)

    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    after = trainer.evaluate()["eval_reward"]
    trainer.save_model()
    trainer.accelerator.print(
        f"Held-out reward: {before:.2f} before, {after:.2f} after. The adapter is in {settings.output_dir}."
    )


if __name__ == "__main__":
    main()
