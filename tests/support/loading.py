"""What every reader of checkpoints must give."""

import torch
from safetensors.torch import load_file

import qtrain
from support.models import random_ids
from support.shared import fixture_folder


def assert_loads_as(folder, dense):
    model, ids = qtrain.load(folder, device="cpu"), random_ids()
    torch.testing.assert_close(model(ids).logits, dense(ids).logits, atol=1e-4, rtol=0)
    return model


def assert_has_its_tools_weights(name, device):
    """Return the model, and the tool's input and logits."""
    expected = load_file(fixture_folder(name) / "expected.safetensors")
    model = qtrain.load(fixture_folder(name), dtype=torch.float32, device=device)
    ids, logits = expected.pop("input_ids").to(device), expected.pop("logits")
    assert len(expected) == 2
    for key, rows in expected.items():
        actual = model.get_submodule(key.removeprefix("weight::")).dequantize()[:32]
        torch.testing.assert_close(actual.cpu(), rows, atol=1e-6, rtol=0)
    return model, ids, logits


def assert_loads_as_its_tool_does(name, device):
    model, ids, logits = assert_has_its_tools_weights(name, device)
    torch.testing.assert_close(model(ids).logits.cpu(), logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(qtrain.optimize(model)(ids).logits.cpu(), logits, atol=1e-4, rtol=0)
