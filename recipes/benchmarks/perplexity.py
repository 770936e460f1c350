"""Print checkpoints' perplexity over the first 16 windows of 1,024 tokens of a text, in float32.

    python recipes/benchmarks/perplexity.py wikitext2-test.txt MODEL [MODEL ...] [--quantize nf4] [--adapter A]

The text is tokenized whole, with no special tokens.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoTokenizer

import qtrain

WINDOWS, LENGTH = 16, 1024


@torch.no_grad()
def perplexity(source: str, text: str, quantize: str | None, adapter: str | None) -> float:
    model: Any = qtrain.load(source, quantize, "float32")
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    ids = AutoTokenizer.from_pretrained(source)(text, add_special_tokens=False, verbose=False)["input_ids"]
    windows = torch.tensor(ids[: WINDOWS * LENGTH], device=model.device).view(WINDOWS, 1, LENGTH)
    return torch.stack([model(input_ids=window, labels=window).loss for window in windows]).mean().exp().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--quantize", help="how to round a dense model as it loads")
    parser.add_argument("--adapter")
    flags = parser.parse_args()
    for source in flags.models:
        text = flags.text.read_text("utf-8-sig")
        print(f"{perplexity(source, text, flags.quantize, flags.adapter):.3f} {source}", flush=True)
