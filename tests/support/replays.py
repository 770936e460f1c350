"""Batches and loops for the tests of CUDA graphs."""

import copy

import peft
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


def accumulating(model, inputs):
    for each in (inputs, batch(90, 70), batch(11)):
        (model(**each, num_items_in_batch=int(each["attention_mask"].sum())).loss / 3).backward()


def in_autocast(model, inputs):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss = model(**inputs).loss
    loss.backward()
    plain(model, inputs)


def with_a_reference(model, inputs):
    own = model(**inputs | {"labels": None}).logits
    with torch.no_grad(), model.disable_adapter():
        reference = model(**inputs | {"labels": None}).logits
    ((own - reference).square().mean(-1) * inputs["attention_mask"]).mean().backward()


def switching_adapters(model, inputs):
    for name in ("other", "default"):
        model.set_adapter(name)
        plain(model, inputs)


def two_forwards(model, inputs):
    (model(**inputs).loss * model(**batch(40, 7)).loss * model(**batch(90, 70)).loss / 30).backward()


def backward_twice(model, inputs):
    loss = model(**inputs).loss
    loss.backward(retain_graph=True)
    (2 * loss).backward()


def dropping_a_loss(model, inputs):
    loss = model(**inputs).loss
    model(**batch(40, 7))
    loss.backward()


def rescaling(model, inputs):
    plain(model, inputs)
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        plain(model, inputs)


LOOPS = [
    plain,
    accumulating,
    in_autocast,
    with_a_reference,
    switching_adapters,
    two_forwards,
    backward_twice,
    dropping_a_loss,
    evaluating,
    rescaling,
]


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
