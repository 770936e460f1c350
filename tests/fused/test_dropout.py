import torch

import qtrain
from qtrain.fused.lora_modules import read_group
from qtrain.ops.mlp import gated_mlp
from qtrain.training.planning import set_checkpointing
from qtrain_kernels.lora.dropout import keep_mask
from support.compare import relative_error
from support.models import assert_same_gradients, loss_and_gradients, random_ids, twins, with_adapters

RATE = 0.25


def test_matches_pefts_formula_under_the_same_masks(any_device, tmp_path):
    model, _ = with_adapters(*twins(tmp_path, device=any_device), lora_dropout=RATE)
    mlp = model.base_model.model.model.layers[0].mlp
    groups, x = (
        ([mlp.gate_proj, mlp.up_proj], [mlp.down_proj]),
        torch.randn(33, 64, device=any_device, requires_grad=True),
    )
    torch.manual_seed(1)
    actual, _ = gated_mlp(x, *(read_group(linears, x) for linears in groups))

    def outputs(linears, x):
        seeds = torch.randint(2**31 - 1, (len(linears), 1), dtype=torch.int32, device=any_device)
        for linear, seed in zip(linears, seeds, strict=True):
            update = linear.lora_B.default(linear.lora_A.default(x * keep_mask(x, seed, RATE) / (1 - RATE)))
            yield x @ linear.base_layer.dequantize().T + linear.scaling["default"] * update

    torch.manual_seed(1)
    gate, up = outputs(groups[0], x)
    (expected,) = outputs(groups[1], torch.nn.functional.silu(gate) * up)

    grad, leaves = torch.randn_like(expected), [x, *(p for p in mlp.parameters() if p.requires_grad)]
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
