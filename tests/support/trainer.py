"""Fixtures for tests that run the trainer in this process."""

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState

from support.plots import draw_no_losses
from support.runs import qtrain_command, sums, write_model, write_rows

with_two_layers = pytest.mark.parametrize("layers", [2])


@pytest.fixture(autouse=True)
def fresh_accelerator():
    """Accelerate keeps its state in the process, and refuses a second, different precision."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def empty_loss_plot(monkeypatch):
    draw_no_losses(monkeypatch.setattr)


@pytest.fixture
def layers(request):
    """What the trainer does between updates is the same at any depth, and one layer takes two thirds of the time."""
    return 2 if torch.cuda.is_available() or request.node.get_closest_marker("slow") else 1


@pytest.fixture
def dense_twin(tmp_path, layers):
    return write_model(tmp_path / "model", num_hidden_layers=layers)


@pytest.fixture
def train(tmp_path, dense_twin):
    """Runs `qtrain train` on a tiny GPTQ model, and returns the run's folder."""
    defaults = {"model": tmp_path / "model", "data": write_rows(tmp_path / "data.jsonl", sums(10))}
    defaults |= {"dtype": "float32", "lora_rank": 4, "learning_rate": 0.01, "max_length": 128, "sample_tokens": 2}
    defaults["compute"] = "exact"  # `auto` goes by a timing, which on so small a model is a toss-up

    def run(name, *bare_flags, **settings):
        qtrain_command("train", *bare_flags, **defaults | settings, output_dir=tmp_path / name)
        return tmp_path / name

    return run


@pytest.fixture
def tolerance():
    """A GPU's attention sums its gradients in no fixed order."""
    return 1e-3 if torch.cuda.is_available() else 0
