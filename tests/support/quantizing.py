"""The text that `qtrain quantize` is tested on, and how its folders are judged."""

import random

import torch
from safetensors.torch import load_file

import qtrain
from support.compare import relative_error
from support.tokenizer import tiny_tokenizer

LENGTH = 64


def prose(characters, seed=0):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxz .,", k=characters))


@torch.no_grad()
def on_test_text(model):
    ids = torch.tensor(tiny_tokenizer()(prose(2 * LENGTH, seed=1))["input_ids"], device=model.device).view(2, LENGTH)
    return model(input_ids=ids, labels=ids)


def logit_error(folder, dense):
    return relative_error(on_test_text(qtrain.load(folder, dtype="float32")).logits, on_test_text(dense).logits)


def stored_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
