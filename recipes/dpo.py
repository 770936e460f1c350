"""Teach a 4-bit model to prefer JSON to chatter, with TRL's DPO. It needs `pip install ".[trl]"`.

accelerate launch recipes/dpo.py
accelerate launch recipes/dpo.py --model MODEL --max_steps 100 --learning_rate 2e-5  # or any of DPOConfig's settings
"""

import random

import peft
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, TrlParser

import qtrain

ITEMS = ("lamp", "kettle", "monitor", "chair", "speaker", "blender")


def pair(order: int, item: str) -> dict[str, list[dict[str, str]]]:
    return {
        "prompt": [{"role": "user", "content": f"Order {order} is late. Where is my {item}?"}],
        "chosen": [{"role": "assistant", "content": f'{{"order": {order}, "item": "{item}"}}'}],
        "rejected": [{"role": "assistant", "content": f"I'm sorry to hear that your {item} is late."}],
    }


def main() -> None:
    parser, on_gpu = TrlParser(DPOConfig), torch.cuda.is_available()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", default="int4", help="none for a checkpoint that is quantized already")
    parser.set_defaults(output_dir="runs/dpo", max_steps=8, per_device_train_batch_size=2, learning_rate=2e-4)
    parser.set_defaults(logging_steps=1, use_cpu=not on_gpu, bf16=on_gpu, gradient_checkpointing=on_gpu)
    settings, given = parser.parse_args_into_dataclasses()

    draw = random.Random(0)
    pairs = Dataset.from_list([pair(order, draw.choice(ITEMS)) for order in draw.sample(range(100, 1000), 208)])
    data = pairs.train_test_split(8, seed=0)
    model = qtrain.optimize(qtrain.load(given.model, None if given.quantize == "none" else given.quantize))
    adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = DPOTrainer(
        model, args=settings, train_dataset=data["train"], eval_dataset=data["test"], peft_config=adapters
    )

    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    trainer.accelerator.print(
        f"Held-out loss: {before:.3f} before, {after:.3f} after. The adapter is in {settings.output_dir}."
    )


if __name__ == "__main__":
    main()
