from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch
from transformers import LlamaConfig

import qtrain
import sweep_models
from qtrain.checkpoints.skeleton import build_skeleton, linear_shapes
from qtrain.engine import memory_plan
from qtrain.engine.engine import engine_of
from qtrain.engine.layer_bytes import LayerBytes, LayerSamples
from qtrain.engine.memory_estimate import MemoryEstimate
from qtrain.engine.memory_plan import GIB, MemoryPlan, choose_plan
from qtrain.errors import QtrainError
from qtrain.formats.quip import quip_weight, side
from qtrain.model_parts import ModelParts, language_model_of
from qtrain.ops import attention
from qtrain_kernels.quip.codebook import Codes
from random_models import SHAPES
from support.cases import crossed, slow
from support.compare import relative_error
from support.models import (
    MIXED_GROUP,
    assert_same_gradients,
    joined,
    loss_and_gradients,
    quip_twins,
    random_ids,
    tiny_model,
    twins,
    with_adapters,
)


def planned(model, plan, compute="exact"):
    plan.apply(engine_of(qtrain.optimize(model, compute)))
    return model


def pretend_gpu(monkeypatch, model, gib, host_gib):
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (60 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 20 * GIB)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: gib / 80)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(is_integrated=0))
    monkeypatch.setattr(memory_plan, "room_on_host", lambda: host_gib * GIB)


def widened(hidden, longest, folder, make=twins, heads=4):
    """A layer with Llama 3's proportions, measured narrow and scaled up."""
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": heads, "head_dim": 256 // heads}
    pair = make(folder, dtype=torch.bfloat16, num_key_value_heads=1, num_hidden_layers=1, **sizes)
    (layer,) = LayerSamples(engine_of(qtrain.optimize(with_adapters(*pair, r=1)[0]))).layers(longest)
    *per_token, weights = layer
    return LayerBytes(*(size * hidden // 256 for size in per_token), weights * (hidden // 256) ** 2)


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append((function.name(), args))
        return function(*args, **kwargs or {})


@pytest.mark.sampled
@pytest.mark.parametrize(
    "plan",
    [MemoryPlan(0, 3, 0, is_lean=True), MemoryPlan(0, 2, 1, tile=5), MemoryPlan(3, 0, 0, tile=5), MemoryPlan(1, 1, 1)],
    ids=str,
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        slow({"target_modules": ["down_proj"]}),
        {"layers_to_transform": [1], "target_modules": ["v_proj"]},
        {"use_dora": True},
    ],
)
@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
def test_every_plan_gives_a_dense_models_gradients(plan, options, device, tmp_path):
    if plan.offloaded and device.type != "cuda":
        pytest.skip("offload needs a CUDA device")
    model, dense = with_adapters(*twins(tmp_path, "qwen3", MIXED_GROUP, device, num_hidden_layers=3), **options)
    planned(model, plan)(input_ids=random_ids().to(device))  # a pass that never runs backward
    for length in (11, 7, 20):
        ids = random_ids(2, length)
        assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))


@pytest.mark.parametrize("compute", ["exact", "int8"])
def test_recomputing_meets_the_same_dropout_and_autocast(compute, device, tmp_path):
    model, ids, results = with_adapters(*twins(tmp_path, device=device), lora_dropout=0.3)[0], random_ids(), []
    for plan in (MemoryPlan(0, 0, 2), MemoryPlan(0, 2, 0)):
        torch.manual_seed(1)
        with torch.autocast(device.type, torch.bfloat16):
            loss = planned(model, plan, compute)(input_ids=ids.to(device), labels=ids.to(device)).loss
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        results.append((torch.autograd.grad(loss, parameters), torch.rand(1, device=device)))
    torch.testing.assert_close(*results)


def test_down_projs_matmul_is_not_repeated(tmp_path):
    def flops(layer_count, plan, backward):
        model = with_adapters(*twins(tmp_path, num_hidden_layers=layer_count), target_modules=["q_proj"])[0]
        with Calls() as calls:
            loss = planned(model, plan)(input_ids=ids, labels=ids).loss
            if backward:
                loss.backward()
        return sum(2 * args[-2].numel() * args[-1].shape[1] for name, args in calls.seen if "mm" in name)

    ids = random_ids()
    forward = flops(2, MemoryPlan(0, 0, 2), False) - flops(1, MemoryPlan(0, 0, 1), False)  # of one layer
    repeated = flops(2, MemoryPlan(0, 2, 0), True) - flops(2, MemoryPlan(0, 1, 1), True)
    assert forward - repeated == 2 * ids.numel() * 96 * 64


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("family", "config", "positions", "options"),
    [
        ("llama", {}, range(256), {}),
        ("llama", {}, [*range(100), *range(156)], {}),
        ("mistral", {"sliding_window": 16}, range(256), {}),
        ("qwen3", {}, range(256), {"target_modules": ["down_proj"]}),
    ],
    ids=["rows", "packed", "window", "frozen-attention"],
)
@pytest.mark.parametrize("offloaded", [0, 2])
def test_a_saved_attention_runs_once_and_changes_no_gradient(
    family, config, positions, options, offloaded, device, tmp_path, monkeypatch
):
    if offloaded and device.type != "cuda":
        pytest.skip("offload needs a CUDA device")
    monkeypatch.setattr(attention, "LEAST_SPAN", 16)
    model, dense = with_adapters(*twins(tmp_path, family, device=device, **config), **options)
    inputs = {"input_ids": random_ids(2, 256), "position_ids": torch.tensor([list(positions)] * 2)}

    def run(plan, dtype):
        """float32 and bfloat16 reach different kernels."""
        with Calls() as calls, torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            result = loss_and_gradients(planned(model, plan), **inputs)
        return result, sum("att" in name and "backward" not in name for name, _ in calls.seen)

    for dtype in (torch.bfloat16, torch.float32):
        repeated, calls_if_repeated = run(MemoryPlan(offloaded, 2 - offloaded, 0), dtype)
        saved, calls = run(MemoryPlan(offloaded, 2 - offloaded, 0, saves_attention=True), dtype)
        assert calls_if_repeated == 2 * calls > 0
        assert relative_error(joined(saved[1]), joined(repeated[1])) < (5e-3 if dtype == torch.bfloat16 else 1e-5)
    if list(positions) == list(range(256)):
        assert_same_gradients(saved, loss_and_gradients(dense, input_ids=inputs["input_ids"]))


def test_attention_over_short_documents_is_repeated(tmp_path):
    model = planned(with_adapters(*twins(tmp_path))[0], MemoryPlan(0, 2, 0, saves_attention=True))
    with Calls() as calls:
        loss_and_gradients(model, input_ids=random_ids())
    assert sum("att" in name and "backward" not in name for name, _ in calls.seen) == 4


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("length", "host_gib", "gpu_gib", "least", "offloaded", "saves"),
    [
        (32768, 64, 80, True, 32, True),
        (32768, 20, 80, True, 32, False),
        (2048, 64, 80, True, 32, False),
        (32768, 64, 80, False, 0, True),
        (32768, 0, 34, False, 0, False),
    ],
)
def test_long_rows_save_attention_where_there_is_room(
    length, host_gib, gpu_gib, least, offloaded, saves, monkeypatch, tmp_path
):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = build_skeleton(LlamaConfig(**sizes, num_hidden_layers=32), torch.bfloat16).to(torch.bfloat16)
    layer = widened(4096, length, tmp_path)
    pretend_gpu(monkeypatch, model.requires_grad_(False), gpu_gib, host_gib)
    plan = choose_plan(model, MemoryEstimate.of(ModelParts.of(model), [layer] * 32, 32768), None, least)
    assert (plan.offloaded, plan.saves_attention) == (offloaded, saves)


@pytest.mark.parametrize(("least", "offloaded"), [(True, range(32, 33)), (False, range(22, 32))])
def test_the_plan_for_360448_tokens_of_an_8b_model_on_one_h100(least, offloaded, monkeypatch, tmp_path):
    model = build_skeleton(LlamaConfig(**SHAPES["8b"]), torch.bfloat16).to(torch.bfloat16).requires_grad_(False)
    layer = widened(4096, 360448, tmp_path)
    pretend_gpu(monkeypatch, model, gib=78, host_gib=114)
    estimate = replace(MemoryEstimate.of(ModelParts.of(model), [layer] * 32, 360448), resident=int(6.2 * GIB))
    plan = choose_plan(model, estimate, None, least)
    assert plan.offloaded in offloaded and plan == MemoryPlan(plan.offloaded, 32 - plan.offloaded, 0)


@pytest.mark.sampled
@pytest.mark.parametrize(("family", "compute"), crossed(["llama", "qwen3", "olmo2", "glm4"], ["int8", "exact"]))
def test_the_estimate_bounds_what_a_layer_saves(family, compute, tmp_path):
    def saved_bytes(layers, tokens):
        model = with_adapters(*twins(tmp_path, family, num_hidden_layers=layers, intermediate_size=256), r=1)[0]
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = qtrain.optimize(model, compute)(input_ids=random_ids(1, tokens))
        assert output.logits.requires_grad
        return sum(storages.values()), engine_of(model).estimate_memory(tokens)

    sizes = {(layers, tokens): saved_bytes(layers, tokens)[0] for layers in (1, 2) for tokens in (40, 48)}
    per_token = (sizes[2, 48] - sizes[1, 48] - sizes[2, 40] + sizes[1, 40]) / 8
    (layer,) = saved_bytes(1, 8)[1].layers
    assert 0.8 < per_token / (layer.whole_saved + layer.tile_saved) < 1.02


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_the_estimate_for_auto_covers_either_mode(family, dropout, tmp_path):
    pair = twins(tmp_path, family, dtype=torch.bfloat16, num_hidden_layers=1, intermediate_size=256)
    model, saved = with_adapters(*pair, r=1, lora_dropout=dropout)[0], {}
    for compute in ("exact", "int8", "auto"):
        (layer,) = LayerSamples(engine_of(qtrain.optimize(model, compute))).layers()
        saved[compute] = layer.whole_saved + layer.tile_saved
    assert max(saved["exact"], saved["int8"]) <= saved["auto"] < 1.2 * saved["exact"]


@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
@pytest.mark.parametrize("family", ["bloom", "nemotron_h", "qwen3_5_text"])
def test_a_measured_layer_predicts_long_rows(family):
    """Bloom's attention holds its scores, and Mamba works in chunks."""
    stock = sweep_models.dense_model(family)
    stock.config.chunk_size = 128
    engine, storages = engine_of(qtrain.optimize(sweep_models.twins(stock)[0])), {}

    def note(tensor):
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        engine.parts.decoder(input_ids=random_ids(1, 1024))
    planned_bytes = 1024 * sum(layer.whole_saved + layer.tile_saved for layer in LayerSamples(engine).layers(1024))
    assert planned_bytes == pytest.approx(sum(storage.nbytes() for storage in storages.values()), rel=0.15)


def test_a_shrinking_budget_gives_ever_leaner_plans_and_then_advice(device, tmp_path):
    base = language_model_of(qtrain.optimize(with_adapters(*twins(tmp_path, device=device, num_hidden_layers=6))[0]))
    estimate = engine_of(base).estimate_memory(16384)
    plans = [choose_plan(base, estimate, None, least=False)]
    with pytest.raises(QtrainError, match=r"16384 tokens needs at least .* memory_gib is .* Lower batch_size"):
        while True:
            budget = plans[-1].peak(estimate) - 1
            plans.append(choose_plan(base, estimate, budget / GIB, least=False))
            assert plans[-1].peak(estimate) <= budget

    offloaded = 6 * (device.type == "cuda")
    assert [plan.kept for plan in plans[:6]] == [6, 5, 4, 3, 2, 1]
    assert (plans[-1].offloaded, plans[-1].kept, plans[-1].is_lean) == (offloaded, 0, device.type == "cuda")
    assert choose_plan(base, estimate, None, least=True) == MemoryPlan(offloaded, 6 - offloaded, 0)
    with pytest.raises(QtrainError, match="the model and its adapters need"):
        choose_plan(base, estimate, 1e-6, least=False)


@pytest.mark.parametrize(
    ("tied", "options", "moves"),
    [(False, {}, True), (True, {}, False), (False, {"modules_to_save": ["embed_tokens"]}, False)],
)
def test_a_lean_plan_moves_only_a_frozen_embedding_of_its_own(tied, options, moves, device, tmp_path):
    model, ids = with_adapters(*twins(tmp_path, device=device, tie_word_embeddings=tied), **options)[0], random_ids()
    expected, before = model.generate(ids.to(device), max_new_tokens=3), sum(p.numel() for p in model.parameters())
    planned(model, MemoryPlan(0, 2, 0, is_lean=True)).to(device)
    assert before - sum(parameter.numel() for parameter in model.parameters()) == moves * 300 * 64
    assert (model.device.type, model.dtype) == (device.type, torch.float32)
    assert torch.equal(model.generate(ids.to(device), max_new_tokens=3), expected)


def test_the_plan_for_a_70b_model_at_2_bits_under_a_cap_of_23_gib(monkeypatch, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    model = build_skeleton(LlamaConfig(**sizes, num_hidden_layers=80, vocab_size=128256), torch.bfloat16)
    with torch.device("meta"):
        for name, (rows, columns) in linear_shapes(model.to(torch.bfloat16).model).items():
            inputs, outputs = (side(torch.empty(width), width, None) for width in (columns, rows))
            weight = quip_weight(inputs, Codes(torch.empty(rows, columns // 8, dtype=torch.int16)), outputs)
            model.model.set_submodule(name, qtrain.QuantLinear(weight, None, torch.bfloat16))
        peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))

    layer = widened(8192, 2048, tmp_path, quip_twins, heads=8)
    pretend_gpu(monkeypatch, model, gib=23, host_gib=16)
    estimate = MemoryEstimate.of(ModelParts.of(model), [layer] * 80, 2048)
    plan = choose_plan(model, estimate, None, least=False)
    assert plan == MemoryPlan(80, 0, 0, is_lean=True)
    assert (estimate.resident - estimate.spare) / GIB == pytest.approx(21.0, abs=0.1)
    assert plan.peak(estimate) < 23 * GIB


@pytest.mark.parametrize(("window", "is_counted"), [(4096, False), (8192, True), (None, True)])
def test_a_short_sliding_window_saves_no_attention(window, is_counted):
    model = qtrain.optimize(tiny_model("mistral", sliding_window=window).requires_grad_(False))
    assert bool(engine_of(model).estimate_memory(32768, longest=32768).attention_result) == is_counted


@pytest.mark.gpu
def test_a_plan_counts_two_of_the_streamed_layers(tmp_path):
    model = qtrain.optimize(twins(tmp_path, device="cuda", num_hidden_layers=5)[0])
    layer = sum(tensor.nbytes for tensor in model.model.layers[0].parameters() if not tensor.is_floating_point())
    resident, streamed = (
        engine_of(qtrain.set_phase(model, "train", backend=name)).estimate_memory(64).resident
        for name in ("auto", "stream")
    )
    assert resident - streamed == 3 * layer
