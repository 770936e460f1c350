"""Time `qtrain generate` at batch 1 on a random model of Llama-3.1-8B's shape, with rank-16 adapters.

    python recipes/benchmarks/generate.py gptq4 nf4 gguf bitsandbytes

"bitsandbytes" is the peer: plain PEFT over its NF4, which must be installed. Each base prints one JSON line for a whole
second answer of 256 greedy tokens to a prompt of 64, with its prefill and the recording of its CUDA graph.
"""

import argparse
import gc
import json
import sys
import time
from types import SimpleNamespace
from typing import Any

import torch
from transformers import LlamaConfig

import qtrain
from qtrain.checkpoints.skeleton import build_skeleton, linear_shapes
from qtrain.settings import TrainSettings
from qtrain.training.adapters import add_adapters
from qtrain.training.inference import answer
from random_models import SHAPES, VOCABULARY, filled, random_model
from random_weights import BASES, normal

PROMPT_TOKENS, NEW_TOKENS = 64, 256
# It gives the ids back as they are, and has no token that could end an answer early.
TOKENIZER = SimpleNamespace(eos_token_id=VOCABULARY, chat_template=None, decode=lambda ids, **_: ids.tolist())


def peer_model(config: LlamaConfig) -> Any:
    from bitsandbytes.nn import Linear4bit, Params4bit

    model = build_skeleton(config, torch.bfloat16)
    for name, (outputs, inputs) in linear_shapes(model.model, "model").items():
        layer = Linear4bit(inputs, outputs, False, torch.bfloat16, quant_type="nf4", device="meta")
        layer.weight = Params4bit(normal(outputs, inputs), False, quant_type="nf4", module=layer).to("cuda")
        model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True  # PEFT then takes its own layer for bitsandbytes
    return filled(model)


@torch.no_grad()
def check(model: Any, prompt: list[int], ids: Any) -> None:
    """One pass over the whole text must rank the chosen tokens high. Random layers amplify rounding, so not first."""
    logits = model(input_ids=torch.tensor([prompt + ids], device="cuda")).logits[0, len(prompt) - 1 : -1]
    ranks = (logits > logits[range(len(ids)), ids][:, None]).sum(1)
    if len(ids) != NEW_TOKENS or ranks.max() > VOCABULARY // 1000:
        sys.exit(f"the answer is wrong: {len(ids)} tokens, of ranks up to {ranks.max()}")


def measure(base: str) -> dict[str, Any]:
    config = LlamaConfig(**SHAPES["8b"], eos_token_id=None)
    model = add_adapters(random_model(config, base) if base in BASES else peer_model(config), TrainSettings())
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.01)
    model = qtrain.set_phase(qtrain.optimize(model), "generate") if base in BASES else model.eval()
    prompt = torch.randint(VOCABULARY, (PROMPT_TOKENS,)).tolist()

    answer(model, TOKENIZER, prompt, 8)  # compiles the kernels
    started = time.perf_counter()
    ids = answer(model, TOKENIZER, prompt, NEW_TOKENS)
    seconds = time.perf_counter() - started
    check(model, prompt, ids)
    return {"base": base, "tokens_per_s": round(NEW_TOKENS / seconds, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bases", nargs="+", choices=[*BASES, "bitsandbytes"])
    for base in parser.parse_args().bases:
        print(json.dumps(measure(base)), flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
