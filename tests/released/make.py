"""Writes what a release stores, for later releases to open. Run it with that release installed.

    python tests/released/make.py /srv/released

The folder's path gets into the files, so choose one that says nothing about you. Then move it here, under the name of
the release's commit.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GemmaConfig, GemmaForCausalLM, LlamaConfig, LlamaForCausalLM

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder):
    """As SmolLM2's: its file splits digits off first, and the class that it names does not."""
    special = ["<s>", "<|im_start|>", "<|im_end|>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("Ċ", "Ċ")]))
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    fields = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "eos_token": "<|im_end|>", "unk_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(fields | {"chat_template": TEMPLATE}))


def qtrain(command):
    done = subprocess.run([sys.executable, "-m", "qtrain", *command.split()], check=True, stdout=subprocess.PIPE)
    return done.stdout


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(**sizes, vocab_size=260, tie_word_embeddings=True, initializer_range=0.2, bos_token_id=0)
    LlamaForCausalLM(config).bfloat16().save_pretrained("base")
    write_tokenizer(Path("base"))
    rows = [{"question": f"Step {n}?", "answer": f"Steps:\n\n{n}. Mix\n\n{n + 1}. Bake"} for n in range(12)]
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    train = "train --model base --data data.jsonl --lora_rank 2 --learning_rate 0.01 --max_length 128"
    qtrain(f"{train} --max_steps 2 --kv_bits 1 --output_dir run")
    qtrain(f"{train} --max_steps 4 --output_dir unbroken")
    shutil.copyfile("unbroken/adapter_model.safetensors", "adapter-at-step-4.safetensors")
    shutil.rmtree("unbroken")
    qtrain("quantize --model base --data data.jsonl --method gptq --bits 4 --max_length 32 --output_dir gptq")
    scored = ["--adapter run", "--adapter run --kv_codebook run/kv_codebook.safetensors --kv_window 4", "--model gptq"]
    losses = {flags: json.loads(qtrain(f"eval --data data.jsonl {flags}"))["loss"] for flags in scored}
    Path("losses.json").write_text(json.dumps(losses, indent=2) + "\n")

    # A family that this release left on the plain path.
    config = GemmaConfig(**sizes, num_key_value_heads=1, head_dim=32, vocab_size=260, initializer_range=0.2)
    GemmaForCausalLM(config).bfloat16().save_pretrained("gemma")
    write_tokenizer(Path("gemma"))
    train = train.replace("--model base", "--model gemma")
    qtrain(f"{train} --max_steps 2 --output_dir gemma-run")
    qtrain(f"{train} --max_steps 4 --output_dir unbroken")
    shutil.copyfile("unbroken/adapter_model.safetensors", "gemma-adapter-at-step-4.safetensors")
    shutil.rmtree("unbroken")
