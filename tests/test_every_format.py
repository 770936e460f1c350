"""What must hold for every base, on checkpoints that the formats' own tools wrote.

The judge is plain PEFT over a dense float32 model, which must first give the logits that the tool expects.
"""

import copy
import functools
import itertools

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
from support.shared import NEWER_FIXTURES, fixture_folder

BASES = [
    "gptq-4bit-g32-asym-descact",
    "quip-qfa-rvq3b",
    "quip-official-e8p12",
    "awq-4bit-g128-gemm",
    "ct-w4a16-g128",
    "bnb-nf4-doublequant",
    "fp8-block128",
    "gguf-q4_k_m",
    *NEWER_FIXTURES,
]
# These are held as GPTQ's weights are, so nothing after their readers can tell them apart.
LIKE_GPTQ = ("awq-4bit-g128-gemm", "ct-w4a16-g128", "format-autoround", "format-autoround-asym")
FORMATS = [name for name in BASES if name not in LIKE_GPTQ]
SHARDED = [*FORMATS, "format-autoround"]


def load(name, device="cpu"):
    return qtrain.load(fixture_folder(name), dtype=torch.float32, device=device)


@functools.cache
def dense_twin(name):
    dense, expected = qtrain.merge(load(name)), load_file(fixture_folder(name) / "expected.safetensors")
    logits = dense(expected["input_ids"]).logits.detach()
    assert relative_error(logits, expected["logits"]) < (2e-3 if "quip" in name else 1e-5)  # its tools round to float16
    return dense


def adapted_twins(name, device="cpu"):
    with torch.random.fork_rng(devices=[]):  # or the draws would depend on which test came first
        dense = copy.deepcopy(dense_twin(name))
    return with_adapters(load(name, device), dense)


def case_of(name, device):
    """The adapted model, a batch, and its dense twin's loss and gradients."""
    (model, dense), ids = adapted_twins(name, device), random_ids(2, 16)
    return model, ids, loss_and_gradients(dense, input_ids=ids)


def exact_backends(name):
    return [backend for backend in BACKENDS if backend != "fp8"] if name in FORMATS else ["auto"]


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
def test_every_exact_back_end_gives_the_dense_twins_gradients(name, device):
    plain, ids, expected = case_of(name, device)
    for model, backend in itertools.product([plain, qtrain.optimize(copy.deepcopy(plain))], exact_backends(name)):
        qtrain.set_phase(model, "train", backend=backend)
        assert_same_gradients(loss_and_gradients(model, input_ids=ids), expected, 1e-4)


@pytest.mark.parametrize("name", BASES)
def test_every_exact_back_end_generates_with_the_dense_twins_logits(name, device):
    (plain, dense), prompt = adapted_twins(name, device), random_ids(2, 4)
    fused, backends = qtrain.optimize(copy.deepcopy(plain)), exact_backends(name)
    for model, backend in [(plain, "auto"), *((fused, backend) for backend in backends)]:  # whose prefill is plain
        text, logits = generated_logits(qtrain.set_phase(model, "generate", backend=backend), prompt)
        assert relative_error(logits, dense(input_ids=text).logits[:, 3:-1].detach()) < 1e-4, backend


@pytest.mark.parametrize("name", BASES)
def test_int8_rounds_and_keeps_the_gradient(name, device):
    model, ids, expected = case_of(name, device)
    for backend in ("auto", "stream"):
        qtrain.optimize(qtrain.set_phase(model, "train", backend=backend), "int8")
        for _ in range(2):  # the second pass decodes straight to 8 bits
            assert 0.99 < cosine(loss_and_gradients(model, input_ids=ids), expected) < 1 - 1e-6


@pytest.mark.sampled
@pytest.mark.parametrize("name", BASES)
def test_int8_trains_after_a_reference_ran_in_inference_mode(name):
    plain, ids, _ = case_of(name, torch.device("cpu"))
    results = []
    for mode in (torch.inference_mode, torch.no_grad):
        model = qtrain.optimize(copy.deepcopy(plain), "int8")
        with mode(), model.disable_adapter():
            model(input_ids=ids)
        results.append(loss_and_gradients(model, input_ids=ids))
    assert_same_gradients(*results, 1e-4)


def test_the_fp8_back_end_rounds_and_keeps_the_gradient(device):
    if device.type == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    plain, ids, expected = case_of("fp8-block128", device)
    for model in (plain, qtrain.optimize(copy.deepcopy(plain))):
        qtrain.set_phase(model, "train", backend="fp8")
        assert 0.95 < cosine(loss_and_gradients(model, input_ids=ids), expected) < 1 - 1e-6


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "fp8-block128"])
def test_the_fp8_back_end_refuses_other_formats(name):
    with pytest.raises(qtrain.QtrainError, match="the back end fp8 needs"):
        qtrain.set_phase(load(name), "train", backend="fp8")


@pytest.mark.parametrize("name", FORMATS)
def test_packed_tensors_are_frozen_move_with_the_model_and_are_in_its_state(name, device, tmp_path):
    model, ids, expected = case_of(name, device)
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(load(name), tmp_path, is_trainable=True).to(device)
    assert_same_gradients(loss_and_gradients(again, input_ids=ids), expected, 1e-4)
    for tensor in packed_tensors(again).values():
        assert tensor.device.type == device.type and not tensor.requires_grad
        tensor.zero_()
    again.load_state_dict(model.state_dict())
    torch.testing.assert_close(packed_tensors(again), packed_tensors(model), rtol=0, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_no_cast_changes_a_stored_byte(name, device):
    model, ids, expected = case_of(name, device)
    stored = {key: tensor.detach().clone() for key, tensor in packed_tensors(model).items()}
    assert cosine(loss_and_gradients(qtrain.optimize(model.half().bfloat16()), input_ids=ids), expected) > 0.99
    torch.testing.assert_close(packed_tensors(model), stored, rtol=0, atol=0)
    adapted = peft.get_peft_model(load(name).bfloat16(), peft.LoraConfig(target_modules="all-linear"))
    assert adapted.dtype == torch.bfloat16  # though the adapters are float32


def one_sharded_update_of_each():
    """Return each base's error in the gradient, and the share of its packed bytes that this rank holds."""
    results, adam = {}, functools.partial(torch.optim.AdamW, betas=(0.0, 0.9), fused=True)
    for name in SHARDED:
        torch.manual_seed(0)
        (model, dense), ids = adapted_twins(name), random_ids(2, 32)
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
    for name in SHARDED:
        fixture_folder(name)
    first, second = run_ranks(2, one_sharded_update_of_each, variables=launcher_variables(config))
    for name in SHARDED:
        assert first[name][0] < 1e-4, name
        assert first[name][1] < 0.52 and first[name][1] + second[name][1] == pytest.approx(1, abs=0.01), name
