"""Fine-tune LoRA adapters over a quantized model. The loop is in qtrain/training/loop.py.

accelerate launch recipes/qlora.py
accelerate launch recipes/qlora.py --config recipes/gptq_8b.yaml --model MODEL --data train.jsonl
"""

import sys

from qtrain.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
