"""Print checkpoints' perplexity over the first 16 windows of 1,024 tokens of a text, in float32.

    python recipes/measure_perplexity.py wikitext2-test.txt MODEL [MODEL ...]

The text is tokenized whole, with no special tokens.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

import qtrain

WINDOWS, LENGTH = 16, 1024


@torch.no_grad()
def perplexity(source: str, text: str) -> float:
    model = qtrain.load(source, dtype="float32")
    ids = AutoTokenizer.from_pretrained(source)(text, add_special_tokens=False, verbose=False)["input_ids"]
    windows = torch.tensor(ids[: WINDOWS * LENGTH], device=model.device).view(WINDOWS, 1, LENGTH)
    return torch.stack([model(input_ids=window, labels=window).loss for window in windows]).mean().exp().item()


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for source in sys.argv[2:]:
        print(f"{perplexity(source, Path(sys.argv[1]).read_text('utf-8-sig')):.3f} {source}", flush=True)
