import re
from unittest import mock

import pytest
import torch

import qtrain
from qtrain.engine import autotune
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.fused import llama
from qtrain.fused.mix import EXACT, INT8, Mix
from qtrain.layers.matmul.exact_forward import ExactForward
from qtrain.model_parts import language_model_of
from support.eight_bit import follow
from support.models import joined, loss_and_gradients, random_ids, trained, twins, with_adapters


@pytest.fixture
def model(device, tmp_path, monkeypatch):
    monkeypatch.setattr(autotune, "int8_speedup", lambda *_: 1.5)
    model = with_adapters(*twins(tmp_path, device=device), lora_dropout=0.3)[0]
    for name, parameter in trained(model).items():
        if "lora_B" in name:
            parameter.data.zero_()
    return model


def seeded(model, ids):
    torch.manual_seed(1)
    return loss_and_gradients(model, input_ids=ids)


def cosine(model, ids, mix):
    exact, own = (joined(seeded(follow(model, each), ids)[1]).double() for each in (EXACT, mix))
    return float(torch.cosine_similarity(exact, own, dim=0))


@pytest.mark.parametrize(
    ("speedup", "least_cosine", "mix"), [(1.5, 0.99, INT8), (0.9, 0.99, EXACT), (1.5, 0.999999, EXACT)]
)
def test_auto_prints_the_true_cosine_and_leaves_no_trace(speedup, least_cosine, mix, model, monkeypatch, capsys):
    monkeypatch.setattr(autotune, "int8_speedup", lambda *_: speedup)
    monkeypatch.setattr(autotune, "LEAST_COSINE", least_cosine)
    ids = random_ids()
    result = seeded(qtrain.optimize(model, "auto"), ids)
    seeded(model, ids)

    assert engine_of(model).mix == mix
    torch.testing.assert_close(result, seeded(qtrain.optimize(model, mix.mode), ids))
    ((choice, printed),) = re.findall(r"Compute is (\w+).* is ([\d.]+),", capsys.readouterr().err)
    assert (choice, float(printed)) == (mix.mode, pytest.approx(cosine(model, ids, INT8), abs=1e-4))


def test_where_all_8_bits_miss_the_gate_some_forward_matmuls_stay_exact(model, monkeypatch, capsys):
    ids = random_ids()
    gate = 1 - 0.75 * (1 - cosine(model, ids, INT8))
    monkeypatch.setattr(autotune, "LEAST_COSINE", gate)
    result = seeded(qtrain.optimize(model, "auto"), ids)
    mix = engine_of(model).mix

    assert mix.mode == "int8" and 0 < len(mix.exact_forwards) < 8
    share, printed = re.search(r"mixed: .* With (\d+)% .* it is ([\d.]+)\.", capsys.readouterr().err).groups()
    sizes = {"qkv": 64 * 256, "o": 128 * 64, "gate_up": 64 * 192, "down": 96 * 64}
    exact = sum(sizes[name] for _, name in mix.exact_forwards)
    assert int(share) == round(100 - 100 * exact / (4 * sum(sizes.values())))
    assert gate <= cosine(model, ids, mix) == pytest.approx(float(printed), abs=1e-4)
    torch.testing.assert_close(result, seeded(follow(model, mix), ids))


def test_a_mix_in_words():
    sizes = {(index, name): 1 for index in range(10) for name in ("qkv", "down")}
    mix = Mix("int8", frozenset({(0, "down"), (1, "down"), (2, "down"), (7, "down"), (9, "qkv")}))
    assert autotune._in_words(mix, sizes) == (
        "88% of the multiply-adds in 8 bits, and exact forward matmuls for down in layers 0-2, 7; qkv in layers 9"
    )


def test_auto_tries_again_now_and_then_and_says_what_changes(model, monkeypatch, capsys):
    monkeypatch.setattr(autotune, "TRIALS", (0, 1, 3))
    engine, modes = engine_of(qtrain.optimize(model, "auto")), []
    for gate in [0.9, 0.9, 1, 1, 0.9, 0.9, 0.9]:
        monkeypatch.setattr(autotune, "LEAST_COSINE", gate)
        loss_and_gradients(model, input_ids=random_ids())
        modes.append(engine.mix.mode)
    assert modes == ["int8"] * 3 + ["exact"] * 3 + ["int8"]
    assert re.findall(r"^(.*) is (\w+):", capsys.readouterr().err, re.MULTILINE) == [
        ("Compute", "int8"),
        ("After 3 passes, compute", "exact"),
        ("After 6 passes, compute", "int8"),
    ]


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the name that transformers 5.17 has too
def test_a_pass_is_recomputed_as_it_ran_though_a_later_one_chose_anew(model, monkeypatch):
    monkeypatch.setattr(autotune, "TRIALS", (0, 1))
    model.gradient_checkpointing_enable()
    ids = random_ids().to(model.device)
    expected = seeded(qtrain.optimize(model, "int8"), ids)[1]

    qtrain.optimize(model, "auto").zero_grad()
    torch.manual_seed(1)
    loss = model(input_ids=ids, labels=ids).loss
    monkeypatch.setattr(autotune, "LEAST_COSINE", 1)
    model(input_ids=ids, labels=ids)
    loss.backward()
    assert engine_of(model).mix == EXACT
    torch.testing.assert_close({name: weight.grad.cpu() for name, weight in trained(model).items()}, expected)


def test_auto_mixes_the_layers_that_are_left(model, monkeypatch):
    del language_model_of(qtrain.optimize(model)).model.layers[0]
    ids = random_ids()
    monkeypatch.setattr(autotune, "LEAST_COSINE", gate := 1 - 0.75 * (1 - cosine(model, ids, INT8)))
    seeded(qtrain.optimize(model, "auto"), ids)
    mix = engine_of(model).mix
    assert {index for index, _ in mix.exact_forwards} == {1} and cosine(model, ids, mix) >= gate


def test_auto_waits_for_a_training_batch_with_targets(model):
    ids = random_ids().to(model.device)
    qtrain.optimize(model, "auto").eval()(input_ids=ids, labels=ids)
    model.train()(input_ids=ids, labels=torch.full_like(ids, -100))
    with model.disable_adapter():
        model(input_ids=ids, labels=ids)
    assert engine_of(model).mix == EXACT
    model(input_ids=ids, labels=ids)
    assert engine_of(model).mix == INT8


def test_auto_serves_a_loss_that_the_caller_computes(model):
    output = qtrain.optimize(model, "auto")(input_ids=random_ids().to(model.device))
    assert engine_of(model).mix == INT8 and output.loss is None and output.logits.requires_grad


def test_auto_stays_exact_where_only_the_head_is_trained(tmp_path, capsys):
    model = qtrain.optimize(with_adapters(*twins(tmp_path), target_modules=["lm_head"])[0], "auto")
    loss_and_gradients(model, input_ids=random_ids())
    assert engine_of(model).compute == "exact" and "no layer is trained" in capsys.readouterr().err


def test_a_trial_keeps_to_the_plans_tiles(model, monkeypatch):
    monkeypatch.setattr(autotune, "LEAST_COSINE", 0.99999)
    MemoryPlan(0, 2, 0, tile=8).apply(engine_of(qtrain.optimize(model, "auto")))
    monkeypatch.setattr(llama, "gated_mlp", mlp := mock.Mock(wraps=llama.gated_mlp))
    loss_and_gradients(model, input_ids=random_ids())
    assert max(call.args[0].shape[:-1].numel() for call in mlp.call_args_list) <= 8


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_mix_holds_however_a_layer_runs(family, tmp_path):
    model, ids = qtrain.optimize(with_adapters(*twins(tmp_path, family))[0]), random_ids()
    exact, _ = loss_and_gradients(model, input_ids=ids)
    layers = engine_of(model).layers
    follow(model, Mix("int8", frozenset((layer.index, name) for layer in layers for name in layer.matmuls)))
    language_model_of(model).model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(loss_and_gradients(model, input_ids=ids)[0], exact)
    assert set(engine_of(model).report().matmuls.values()) == {ExactForward}


def test_on_a_cpu_auto_stays_exact_and_tries_no_more(tmp_path, capsys):
    model = qtrain.optimize(with_adapters(*twins(tmp_path))[0], "auto")
    loss_and_gradients(model, input_ids=random_ids())
    assert engine_of(model).compute == "exact" and "fast only on a GPU" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_auto_under_transformers_checkpointing(reentrant, model):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss_and_gradients(qtrain.optimize(model, "auto"), input_ids=random_ids())
    assert engine_of(model).mix == INT8
    assert all(layer.gradient_checkpointing for layer in language_model_of(model).model.layers)


def test_a_gradient_of_zero_proves_nothing(model):
    for parameter in trained(model).values():
        parameter.data.zero_()
    loss_and_gradients(qtrain.optimize(model, "auto"), input_ids=random_ids())
    assert engine_of(model).mix == EXACT
