"""What must hold for every base, on checkpoints that the formats' own tools wrote.

The judge is plain PEFT over a dense float32 model, which must first give the logits that the tool expects.
"""

import copy
import functools

import peft
import pytest
import torch
from safetensors.torch import load_file

import qtrain
from qtrain.distributed.units import held_bytes
from qtrain.layers.backends import BACKENDS
from qtrain.settings import TrainSettings
from qtrain.training import launch
from support.compare import relative_error
from support.models import assert_same_gradients, joined, loss_and_gradients, random_ids, with_adapters
from support.ranks import launcher_variables, run_ranks
from support.shared import fixture_folder

BASES = [
    "gptq-4bit-g32-asym-descact",
    "quip-qfa-rvq3b",
    "quip-official-e8p12",
    "awq-4bit-g128-gemm",
    "ct-w4a16-g128",
    "bnb-nf4-doublequant",
    "fp8-block128",
    "gguf-q4_k_m",
]


def load(name, device="cpu"):
    return qtrain.load(fixture_folder(name), dtype=torch.float32, device=device)


def adapted_twins(name, device="cpu"):
    dense, expected = qtrain.merge(load(name)), load_file(fixture_folder(name) / "expected.safetensors")
    logits = dense(expected["input_ids"]).logits.detach()
    assert relative_error(logits, expected["logits"]) < (2e-3 if "quip" in name else 1e-5)  # its tools round to float16
    return with_adapters(load(name, device), dense)


def packed_tensors(model):
    return {name: tensor for name, tensor in model.named_parameters() if not tensor.is_floating_point()}


def cosine(actual, expected):
    return torch.cosine_similarity(joined(actual[1]), joined(expected[1]), dim=0)


@torch.no_grad()
def generated_logits(model, prompt):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(input_ids=prompt.to(model.device), do_sample=False, **options)
    return output.sequences.cpu(), torch.stack(output.logits, dim=1).cpu()


@pytest.mark.parametrize("name", BASES)
def test_gradients_back_ends_casts_and_saving(name, device, tmp_path):
    (plain, dense), ids = adapted_twins(name, device), random_ids(2, 9)
    fused, expected = qtrain.optimize(copy.deepcopy(plain)), loss_and_gradients(dense, input_ids=ids)
    stored = {key: tensor.cpu().clone() for key, tensor in packed_tensors(plain).items()}

    # Every back end has a backward pass, and all compute with the same weight.
    for backend in [backend for backend in BACKENDS if backend != "fp8"]:
        for model in (plain, fused):
            qtrain.set_phase(model, "train", backend=backend)
            assert_same_gradients(loss_and_gradients(model, input_ids=ids), expected, 1e-4)
            text, logits = generated_logits(qtrain.set_phase(model, "generate", backend=backend), ids[:, :4])
            assert relative_error(logits, dense(input_ids=text).logits[:, 3:-1].detach()) < 1e-4, backend

    # The lossy ones have to be asked for.
    for backend in ("auto", "stream"):
        qtrain.optimize(qtrain.set_phase(fused, "train", backend=backend), "int8")
        for _ in range(2):  # the second pass decodes straight to 8 bits
            assert 0.99 < cosine(loss_and_gradients(fused, input_ids=ids), expected) < 1 - 1e-6
    if name == "fp8-block128" and (device.type == "cpu" or torch.cuda.get_device_capability()[0] == 9):
        for model in (plain, fused):
            qtrain.set_phase(model, "train", backend="fp8")
            assert 0.95 < cosine(loss_and_gradients(model, input_ids=ids), expected) < 1 - 1e-6
    else:
        with pytest.raises(qtrain.QtrainError, match="the back end fp8 needs"):
            qtrain.set_phase(plain, "train", backend="fp8")

    # Frozen, in the state dict, and moved with the module.
    qtrain.set_phase(plain, "train", backend="auto").save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(load(name), tmp_path, is_trainable=True).to(device)
    assert_same_gradients(loss_and_gradients(again, input_ids=ids), expected, 1e-4)
    for tensor in packed_tensors(again).values():
        assert tensor.device.type == device.type and not tensor.requires_grad
        tensor.zero_()
    again.load_state_dict(plain.state_dict())

    # No cast changes a stored byte.
    assert cosine(loss_and_gradients(qtrain.optimize(again.half().bfloat16()), input_ids=ids), expected) > 0.99
    adapted = peft.get_peft_model(load(name).bfloat16(), peft.LoraConfig(target_modules="all-linear"))
    assert adapted.dtype == torch.bfloat16  # though the adapters are float32
    assert packed_tensors(again).keys() == stored.keys()
    assert all(torch.equal(tensor.cpu(), stored[key]) for key, tensor in packed_tensors(again).items())


def one_sharded_update_of_each():
    """Return each base's error in the gradient, and the share of its packed bytes that this rank holds."""
    results, adam = {}, functools.partial(torch.optim.AdamW, betas=(0.0, 0.9), fused=True)
    for name in BASES:
        torch.manual_seed(0)
        (model, dense), ids = adapted_twins(name), random_ids(2, 9)
        whole = sum(tensor.nbytes for tensor in packed_tensors(model).values())
        strategy = launch.start(TrainSettings(max_grad_norm=0))
        strategy.place(qtrain.optimize(model))
        strategy.wrap(model, adam)
        share = sum(map(held_bytes, packed_tensors(model).values())) / whole

        own = ids[strategy.accelerator.process_index][None]
        strategy.update(strategy.backward(lambda wrapped, own=own: wrapped(input_ids=own, labels=own).loss, True))
        moments = strategy.gather()[1]["state"]  # with no momentum, the first is the gradient
        error = None
        if strategy.accelerator.is_main_process:
            gradient = joined({key: moments[index]["exp_avg"] for index, key in enumerate(strategy.trained)})
            error = relative_error(gradient, joined(loss_and_gradients(dense, input_ids=ids)[1]))
        results[name] = error, share
        strategy.close()
    return results


@pytest.mark.parametrize("config", ["fsdp2", "zero3"])
def test_sharding(config):
    for name in BASES:
        fixture_folder(name)
    first, second = run_ranks(2, one_sharded_update_of_each, variables=launcher_variables(config))
    for name in BASES:
        assert first[name][0] < 1e-4, name
        assert first[name][1] < 0.52 and first[name][1] + second[name][1] == pytest.approx(1, abs=0.01), name
