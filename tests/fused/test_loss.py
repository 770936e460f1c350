import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qtrain
from qtrain.fused import head
from qtrain.fused.head import Targets
from qtrain.ops.chunked_loss import LogitTransform
from support.models import (
    VOCABULARY,
    assert_same_gradients,
    joined,
    loss_and_gradients,
    random_ids,
    twins,
    with_adapters,
)


@pytest.fixture(params=[[], ["lm_head"]], ids=["frozen head", "trained head"])
def models(request, device, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "chunk_tokens", lambda *_: 7)
    model, dense = with_adapters(*twins(tmp_path, device=device), modules_to_save=request.param)
    return qtrain.optimize(model), dense


class LogitRows(TorchDispatchMode):
    """Records how many rows of logits any one operation returns."""

    most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if tensor.shape[-1:] == (VOCABULARY,) and tensor.shape != (64, VOCABULARY):  # that one is the head
                self.most = max(self.most, tensor.numel() // VOCABULARY)
        return result


def test_never_holds_more_than_a_chunk_of_logits(models):
    with LogitRows() as rows:
        loss_and_gradients(models[0], input_ids=random_ids())
    assert rows.most == 7


@pytest.mark.parametrize("option", ["nothing", "num_items_in_batch", "shift_labels"])
def test_matches_transformers_loss(models, option):
    ids = random_ids()
    labels = ids.masked_fill(torch.rand(ids.shape) < 0.3, -100)
    options = {"num_items_in_batch": 40, "shift_labels": labels.flip(1)}
    inputs = {"input_ids": ids, "labels": labels} | {name: value for name, value in options.items() if name == option}
    assert_same_gradients(*(loss_and_gradients(model, **inputs) for model in models))


def test_a_batch_with_no_targets_contributes_zero(models):
    ids = random_ids()
    value, gradients = loss_and_gradients(models[0], input_ids=ids, labels=torch.full_like(ids, -100))
    assert value == 0 and not joined(gradients).any()


def test_a_loss_scale_beyond_float16_does_not_overflow(device, tmp_path):
    model = qtrain.optimize(twins(tmp_path, device=device, dtype=torch.float16)[0])
    model.lm_head.weight.data *= 0.01
    hidden = torch.randn(4, 64, device=device, dtype=torch.float16, requires_grad=True)
    total = model.lm_head(hidden, loss_of=(Targets(torch.arange(4, device=device)), LogitTransform()))
    plain, scaled = (torch.autograd.grad(total * scale, hidden, retain_graph=True)[0] for scale in (1, 2**17))
    assert torch.equal(scaled.float(), plain.float() * 2**17)


@pytest.mark.parametrize("labelled", [0, 1, 40, 99, 100])
def test_the_head_skips_rows_that_have_no_target(labelled, device):
    ids, hidden = torch.full((100,), -100, device=device), torch.randn(4, 25, 8, device=device)
    ids[torch.randperm(100)[:labelled]] = 7
    rows, targets = Targets(ids.view(4, 25)).with_rows(hidden)
    assert torch.equal(rows[targets == 7], hidden.flatten(0, 1)[ids == 7])
    assert len(rows) == (100 if labelled == 99 else labelled)
