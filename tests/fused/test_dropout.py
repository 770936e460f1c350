import pytest
import torch

import qtrain
from qtrain.ops.linear import project
from qtrain.training.planning import set_checkpointing
from qtrain_kernels.lora.dropout import keep_mask
from support.compare import relative_error
from support.models import assert_same_gradients, loss_and_gradients, random_ids, twins, with_adapters

RATE = 0.25


@pytest.mark.parametrize("gated", [False, True])
def test_matches_pefts_formula_under_the_same_masks(gated, any_device, tmp_path):
    model, _ = with_adapters(*twins(tmp_path, device=any_device), lora_dropout=RATE)
    mlp = model.base_model.model.model.layers[0].mlp
    linears = [mlp.down_proj] if gated else [mlp.gate_proj, mlp.up_proj]
    source = torch.randn(9, 192 if gated else 64, device=any_device, requires_grad=True)
    torch.manual_seed(1)
    actual = project(source, linears, gated)

    torch.manual_seed(1)
    seeds = torch.randint(2**31 - 1, (len(linears), 1), dtype=torch.int32, device=any_device)
    x = torch.nn.functional.silu(source[:, :96]) * source[:, 96:] if gated else source
    parts = []
    for linear, seed in zip(linears, seeds, strict=True):
        update = linear.lora_B.default(linear.lora_A.default(x * keep_mask(x, seed, RATE) / (1 - RATE)))
        parts.append(x @ linear.base_layer.dequantize().T + linear.scaling["default"] * update)
    expected = torch.cat(parts, dim=1)

    grad, leaves = (
        torch.randn_like(expected),
        [source, *(p for m in linears for p in m.parameters() if p.requires_grad)],
    )
    results = ([out.detach(), *torch.autograd.grad(out, leaves, grad)] for out in (actual, expected))
    assert all(relative_error(*pair) < 1e-5 for pair in zip(*results, strict=True))


def test_checkpointing_draws_the_same_masks_again(device, tmp_path):
    model = qtrain.optimize(with_adapters(*twins(tmp_path, device=device), lora_dropout=RATE)[0])
    ids, results = random_ids(), []
    for enabled in (False, True):
        set_checkpointing(model, enabled)
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, input_ids=ids))
    assert_same_gradients(*results)


def test_masks_change_in_training_and_are_off_in_evaluation(tmp_path):
    model, dense = with_adapters(*twins(tmp_path), lora_dropout=RATE)
    model, ids = qtrain.optimize(model), random_ids()
    assert not torch.allclose(model(ids).logits, model(ids).logits, atol=1e-3)
    torch.testing.assert_close(model.eval()(ids).logits, dense.eval()(ids).logits, atol=1e-4, rtol=0)
