"""Batches and loops for the tests of CUDA graphs."""

import copy

import torch

from qtrain.engine.engine import engine_of
from support.models import (
    loss_and_gradients,
    random_ids,
)

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def graphs_of(model):
    return engine_of(model).graphs


def batch(*lengths, width=None):
    """A row for each, padded on the right."""
    ids = random_ids(len(lengths), width or max(lengths))
    mask = (torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]).long()
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {name: tensor.to(DEVICE) for name, tensor in inputs.items()}


def warm(model, *lengths):
    """Until passes of that size are replayed."""
    for _ in range(2):
        loss_and_gradients(model, **batch(*lengths or (20, 9)))
    assert graphs_of(model).recordings
    return model


def plain(model, inputs):
    model(**inputs).loss.backward()


def evaluating(model, inputs):
    loss = model(**inputs).loss
    with torch.no_grad():
        model.eval()(**batch(60, 30))
    model.train()
    loss.backward()


def learned(model, loop, steps=4):
    """What the loop adds to the adapters."""
    torch.manual_seed(1)
    model.zero_grad()
    weights = [weight for name, weight in model.named_parameters() if "lora" in name]
    before, optimizer = torch.cat([x.detach().flatten() for x in weights]), torch.optim.SGD(weights, 0.02)
    for step in range(steps):
        loop(model, batch(20 + 7 * step, 9))
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2)
    return torch.cat([x.detach().flatten() for x in weights]) - before


def unreplayed(model):
    """A twin that runs the same buckets as Python, and so draws the same dropout and rounds alike."""
    twin = copy.deepcopy(model)
    graphs_of(twin)._record = lambda *_: None
    return twin
