"""The 8-bit kernels on a trained model's weights and activations, whose outliers no random model has.

This downloads SmolLM2-135M. Offline, name a copy in `QTRAIN_REAL_MODEL`; its first layers will do.
"""

import os

import pytest
import torch
from torch.utils._pytree import tree_map_only

import qtrain
from qtrain.data.batches import Batching
from qtrain.data.encoding import Encoder
from qtrain.formats.base import decode_transposed
from qtrain.layers.matmul import eight_bit
from qtrain.layers.matmul.eight_bit import OutlierState
from qtrain.ops import linear, lora, mlp
from qtrain.settings import TrainSettings
from qtrain.training import inputs
from qtrain.training.adapters import add_adapters
from qtrain.training.tokenizer import load_tokenizer
from qtrain_kernels.eight_bit.matmul import matmul
from qtrain_kernels.eight_bit.outer import outer
from qtrain_kernels.glu import glu, glu_backward
from qtrain_kernels.rms_norm import rms_norm
from support.compare import relative_error
from support.eight_bit import assert_is_quantized_from
from support.models import joined, loss_and_gradients, trained

pytestmark = pytest.mark.gpu
GPU, DTYPE = "cuda", "bfloat16"


@pytest.fixture(scope="module")
def settings():
    return inputs.resolve(TrainSettings(model=os.environ.get("QTRAIN_REAL_MODEL", "HuggingFaceTB/SmolLM2-135M")))


@pytest.fixture(scope="module")
def batch(settings):
    examples = inputs.load_examples(settings, Encoder(load_tokenizer(settings)))
    batching = Batching(inputs.row_length(settings), packing=True)
    row = batching.step(batching.arrange(examples)[0]).batches[0].inputs
    return row | {"labels": row["input_ids"]}


def adapted(settings, device, dtype, compute):
    model, generator = add_adapters(inputs.load_base(settings, dtype, device), settings), torch.Generator()
    for parameter in trained(model).values():
        parameter.data.copy_(0.01 * torch.randn(parameter.shape, generator=generator))
    return qtrain.optimize(model, compute).train()


def on_cpu(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), tree)


def is_quantized_from(exact):
    return lambda out, *arguments: assert_is_quantized_from(out, exact(*arguments), getattr(torch, DTYPE))


def check_norm(out, x, addend, weight, eps, dtype, scheme):
    assert_is_quantized_from(out[0], rms_norm(x, addend, weight, eps, torch.float32)[0], dtype)


def check_weight(out, outliers, weights, stored, scheme, dtype, backward):
    transposed = decode_transposed(weights, torch.float32)
    assert_is_quantized_from(out, transposed if backward else transposed.T, dtype)


def is_close_to(reference):
    def check(out, *arguments):
        assert relative_error(out, reference(*arguments)) < 2**-8

    return check


CHECKS = [
    (eight_bit, "quantize", is_quantized_from(lambda x, scheme: x)),
    (linear, "norm_and_quantize", check_norm),
    (mlp, "glu_and_quantize", is_quantized_from(lambda gate_up, activation, _: glu(gate_up.float(), activation))),
    (
        mlp,
        "glu_backward_and_quantize",
        is_quantized_from(lambda grad, x, activation, _: glu_backward(grad.float(), x.float(), activation)[0]),
    ),
    (OutlierState, "quantize_weight", check_weight),
    (eight_bit, "matmul", is_close_to(matmul)),
    (lora, "matmul", is_close_to(matmul)),
    (lora, "outer", is_close_to(outer)),
]


@pytest.mark.parametrize(("owner", "name", "check"), CHECKS, ids=[name for _, name, _ in CHECKS])
def test_every_call_of_a_kernel_agrees_with_the_cpu(owner, name, check, settings, batch, monkeypatch):
    model, kernel, calls = adapted(settings, GPU, DTYPE, "int8"), getattr(owner, name), []
    loss_and_gradients(model, **batch)  # only later passes decode weights straight to codes

    def checked(*arguments):
        copies, out = on_cpu(arguments), kernel(*arguments)
        calls.append(check(on_cpu(out), *copies))
        return out

    monkeypatch.setattr(owner, name, checked)
    loss_and_gradients(model, **batch)
    assert len(calls) >= model.config.num_hidden_layers


def test_the_whole_gradient_is_as_near_the_exact_one_as_the_cpus(settings, batch):
    exact = joined(loss_and_gradients(adapted(settings, "cpu", "float32", "exact"), **batch)[1])
    errors = []
    for device in (GPU, "cpu"):
        model = adapted(settings, device, DTYPE, "int8")
        errors.append(relative_error(joined([loss_and_gradients(model, **batch) for _ in range(2)][1][1]), exact))
    print(f"The gradient's relative error is {errors[0]:.4f} on the GPU, and {errors[1]:.4f} on the CPU.")
    assert errors[0] < 1.5 * errors[1]
