import copy
import gc
import itertools
import weakref

import peft
import pytest
import torch
import transformers
from packaging.version import Version
from transformers import GenerationConfig

import qtrain
from qtrain import QtrainError, set_phase
from qtrain.engine import generation
from qtrain.engine.engine import engine_of
from qtrain.engine.placement import hosted_tensors, prefetchers_of
from qtrain.layers import frozen
from qtrain.layers.prefetch import WeightPrefetcher
from qtrain.training.inference import answer
from qtrain.training.planning import set_checkpointing
from support.graphs import graphs_on_the_cpu
from support.models import (
    MIXED_GROUP,
    assert_same_gradients,
    loss_and_gradients,
    quip_twins,
    random_ids,
    tiny_model,
    trained,
    twins,
    with_adapters,
)
from support.tokenizer import tiny_tokenizer


@pytest.fixture
def models(tmp_path, device):
    return with_adapters(*twins(tmp_path, layouts=MIXED_GROUP, device=device, num_hidden_layers=4))


@pytest.fixture
def backends_used(monkeypatch):
    """Each matmul's rows, back end and the device of its weight."""
    used, matmul = [], frozen.frozen_matmul

    def watched(x, bias, tensors, spec, backend, backward):
        used.append((len(x), backend, tensors[0].device.type))
        return matmul(x, bias, tensors, spec, backend, backward)

    monkeypatch.setattr(frozen, "frozen_matmul", watched)
    return used


def test_any_order_of_phases_gives_the_same_model(models, device):
    (model, dense), ids = models, random_ids()
    expected, parameters = loss_and_gradients(dense, input_ids=ids), list(model.parameters())
    set_phase(qtrain.optimize(model), "generate", backend="cpu")
    for phase in itertools.chain(*itertools.product(["train", "generate", "unloaded"], repeat=2)):
        assert set_phase(model, phase) is model
        if phase == "unloaded":
            assert all(parameter.is_cpu for parameter in model.parameters())
            for inputs in [{"input_ids": ids}, {"inputs_embeds": torch.zeros(1, 2, 64)}]:
                with pytest.raises(QtrainError, match="the model is unloaded"):
                    model(**inputs)
        else:
            assert (model.training, model.device.type) == (phase == "train", device.type)
            assert bool(hosted_tensors(model)) == (phase == "generate")
            assert_same_gradients(loss_and_gradients(model, input_ids=ids), expected)
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))  # for an optimizer


def test_nothing_holds_the_8_bit_constants_that_are_released(tmp_path):
    model = qtrain.optimize(with_adapters(*twins(tmp_path))[0], "int8")
    loss_and_gradients(model, input_ids=random_ids())
    constants = weakref.ref((engine := engine_of(model)).layers[0].outliers["qkv"])
    engine.release_constants()
    assert constants() is None


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "stream"])
def test_unloading_frees_the_gpu(backend, tmp_path):
    def train_and_unload():
        model, _ = with_adapters(*twins(tmp_path, device="cuda"))
        loss_and_gradients(set_phase(qtrain.optimize(model, "int8"), "train", backend=backend), input_ids=random_ids())
        return set_phase(model, "unloaded")

    train_and_unload()  # cuBLAS's workspace and the kernels' tables stay
    gc.collect()
    before, model = torch.cuda.memory_allocated(), train_and_unload()
    assert torch.cuda.memory_allocated() == before
    assert loss_and_gradients(set_phase(model, "train"), input_ids=random_ids())[0].isfinite()


@pytest.mark.parametrize("prefill", [None, "stream"])
def test_prefill_and_decoding_have_their_own_back_ends(prefill, models, device, backends_used):
    (model, dense), ids = models, random_ids(1, 5)
    set_phase(set_phase(model, "generate", backend="cpu", prefill=prefill), "train")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    text = set_phase(model, "generate").generate(input_ids=ids.to(device), **options)
    assert torch.equal(text.cpu(), dense.generate(input_ids=ids, **options))
    assert set(backends_used) == {(5, "stream", device.type) if prefill else (5, "cpu", "cpu"), (1, "cpu", "cpu")}


@pytest.mark.gpu
def test_each_phase_has_its_own_device(tmp_path):
    (model, dense), ids = with_adapters(*twins(tmp_path, device="cuda")), random_ids()
    set_phase(model, "generate", device="cpu")
    for phase, device in [("train", "cuda"), ("unloaded", "cpu"), ("generate", "cpu"), ("train", "cuda")]:
        assert {parameter.device.type for parameter in set_phase(model, phase).parameters()} == {device}
    assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))


def test_rules_choose_by_module(models, backends_used):
    (model, dense), ids = models, random_ids()
    set_phase(model, "train", backend={"layers.0.mlp": "cpu", "q_proj": "torch", "layers.[12]": "stream"})
    expected = loss_and_gradients(dense, input_ids=ids)
    with torch.no_grad():
        model(input_ids=ids.to(model.device))
    first, second = (["torch", *[rest] * 2, *[mlp] * 3] for rest, mlp in [("auto", "cpu"), ("stream", "stream")])
    assert [backend for _, backend, _ in backends_used] == [*first, *second, *second, "torch", *["auto"] * 5]
    assert_same_gradients(loss_and_gradients(qtrain.optimize(model), input_ids=ids), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("is_fused", [False, True])
def test_streaming_runs_one_layer_ahead_and_holds_two(is_fused, checkpointing, models, monkeypatch):
    (model, dense), ids, held, copies_of = models, random_ids(), [], WeightPrefetcher.copies_of

    def watched(prefetcher, index):
        was_ready, copies = index in prefetcher._held, copies_of(prefetcher, index)
        held.append((index, was_ready, sorted(prefetcher._held)))
        return copies

    monkeypatch.setattr(WeightPrefetcher, "copies_of", watched)
    set_checkpointing(
        set_phase(qtrain.optimize(model) if is_fused else model, "train", backend="stream"), checkpointing
    )
    model.to(model.device)
    assert all(tensor.is_cpu for tensor in hosted_tensors(model))
    assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))
    visits = [layers for (_, layers), _ in itertools.groupby(held, key=lambda visit: visit[::2])]
    assert visits == [[0, 1], [1, 2], [2, 3], [2, 3], [1, 2], [0, 1], [0, 1]]
    assert all(was_ready for _, was_ready, _ in held[1:])


def test_a_streamed_model_can_be_copied_and_reloaded(models, tmp_path):
    (model, _), ids = models, random_ids()
    other, dense = with_adapters(*twins(tmp_path / "other", layouts=MIXED_GROUP, num_hidden_layers=4))
    twin = copy.deepcopy(set_phase(model, "train", backend="stream"))
    loss_and_gradients(twin, input_ids=ids)  # leaves the first layers' old weights on the device
    twin.load_state_dict(other.state_dict())
    assert_same_gradients(loss_and_gradients(twin, input_ids=ids), loss_and_gradients(dense, input_ids=ids))


@pytest.fixture
def recordings(device, monkeypatch):
    """What each capture gave: a replay, or None."""
    made, capture = [], generation.capture_step
    if device.type == "cpu":
        graphs_on_the_cpu(monkeypatch.setattr)
        monkeypatch.setattr(generation, "has_graphs", lambda device: True)
        monkeypatch.setattr(GenerationConfig, "__init__", _compiling_on_any_device(GenerationConfig.__init__))
    monkeypatch.setattr(generation, "capture_step", lambda *arguments: made.append(capture(*arguments)) or made[-1])
    return made


def _compiling_on_any_device(initialize):
    from transformers import CompileConfig

    def patched(config, **options):
        initialize(config, **options)
        config.compile_config = CompileConfig()
        config.compile_config._compile_all_devices = True

    return patched


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_an_answer_is_graphed(family, tmp_path, device, recordings):
    (model, dense), tokenizer = with_adapters(*twins(tmp_path, family, device=device)), tiny_tokenizer()
    dense.generation_config.disable_compile, prompt = True, random_ids(1, 7)[0].tolist()
    set_phase(qtrain.optimize(model) if family != "llama" else model, "generate")
    assert answer(model, tokenizer, prompt, 12) == answer(dense, tokenizer, prompt, 12)
    assert len(recordings) == 1 and all(recordings)


def test_new_tokens_whose_code_waits_for_the_device_are_answered_by_python(tmp_path, device, recordings):
    model, dense = with_adapters(*twins(tmp_path, device=device), trainable_token_indices=[5, 6])
    dense.generation_config.disable_compile, tokenizer = True, tiny_tokenizer()
    with pytest.warns(UserWarning, match="generate runs without a CUDA graph: the model's code waits"):
        text = answer(set_phase(qtrain.optimize(model), "generate"), tokenizer, [5, 6, 7], 12)
    assert text == answer(dense, tokenizer, [5, 6, 7], 12) and recordings == [None]


@pytest.mark.parametrize("beams", [1, 3])
def test_a_users_own_generate_with_padding_and_beams(beams, tmp_path, device, recordings):
    model, dense = with_adapters(*quip_twins(tmp_path, device=device))
    inputs = {"input_ids": random_ids(2, 6), "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])}
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "num_beams": beams, "pad_token_id": 0}
    expected, inputs = dense.generate(**inputs, **options), {name: x.to(device) for name, x in inputs.items()}
    text = set_phase(qtrain.optimize(model), "generate").generate(**inputs, **options, cache_implementation="static")
    assert torch.equal(text.cpu(), expected) and len(recordings) == (beams == 1) and all(recordings)


@pytest.mark.parametrize(
    ("phase", "options", "message"),
    [
        ("eval", {}, "phase is 'eval'"),
        ("train", {"backend": "marlin"}, "backend is 'marlin'; choose from auto"),
        ("train", {"backend": {"qproj": "cpu"}}, "backend names qproj, but the layers"),
        ("train", {"backend": "auto,mlp=cpu"}, "rule for mlp comes too late"),
        ("train", {"backend": "fp8"}, "q_proj: the back end fp8 needs FP8 in blocks of 128x128"),
        ("train", {"backend": "q_proj=stream"}, "k_proj shares its matrix"),
        ("train", {"prefill": "auto"}, "prefill is for the phase 'generate'"),
        ("train", {"device": "gpu"}, "device is 'gpu'"),
        ("unloaded", {"device": "cpu"}, "no backend or device"),
    ],
)
def test_a_bad_call_changes_nothing(phase, options, message, tmp_path):
    model, _ = quip_twins(tmp_path, "official")
    with pytest.raises(QtrainError, match=message):
        set_phase(model, phase, **options)
    assert not model.training and not hosted_tensors(model)
    assert set_phase(model, "train")(random_ids()).logits.isfinite().all()


def test_a_dense_model_has_phases_but_no_back_ends():
    model = set_phase(set_phase(tiny_model(), "unloaded"), "generate")
    assert model(random_ids()).logits.isfinite().all()
    with pytest.raises(QtrainError, match="this model has none"):
        set_phase(model, "train", backend="stream")


def test_adapters_can_be_added_while_unloaded(tmp_path, recwarn):
    quantized, dense = twins(tmp_path)
    model, dense = with_adapters(set_phase(quantized, "unloaded"), dense, modules_to_save=["lm_head"])
    model, ids = set_phase(qtrain.optimize(model), "train"), random_ids()
    assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))
    assert not [warning for warning in recwarn if "hooks" in str(warning.message)]


def test_what_inference_mode_loaded_and_moved_can_be_trained_over(tmp_path, device):
    dense, ids = twins(tmp_path)[1], random_ids()
    with torch.inference_mode():
        base = set_phase(qtrain.load(tmp_path, dtype="float32", device=device), "generate", backend="stream")
        base(ids.to(device))
    model, dense = with_adapters(base, dense)
    assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))


def test_a_stream_follows_the_model(tmp_path, device):
    (model, dense), ids = with_adapters(*twins(tmp_path), use_dora=True), random_ids()
    set_phase(model, "train", backend="stream").to(device)
    assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids))
    assert all(tensor.is_cpu and tensor.is_pinned() == (device.type == "cuda") for tensor in hosted_tensors(model))
    assert prefetchers_of(model.to("meta")).pop().device.type == "meta"


def test_adapters_go_to_the_device_and_not_to_the_host(tmp_path):
    base = set_phase(twins(tmp_path)[0], "train", backend="stream").to("meta")
    assert {weight.device.type for weight in trained(with_adapters(base, tiny_model())[0]).values()} == {"meta"}


def test_replay_outlives_checkpointing_and_leaves_a_learnt_prompt_alone(tmp_path, device, recordings):
    (model, _), tokenizer = twins(tmp_path, device=device), tiny_tokenizer()
    model.enable_input_require_grads()
    answer(set_phase(model, "generate"), tokenizer, [5, 6, 7], 8)
    prompted = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert isinstance(answer(set_phase(prompted, "generate"), tokenizer, [5, 6, 7], 8), str) and len(recordings) == 1


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="its own static cache fails there")
def test_generation_under_autocast(models, device):
    model, options = set_phase(models[0], "generate"), {"max_new_tokens": 4, "cache_implementation": "static"}
    ids = random_ids(1, 5).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        expected = model.generate(input_ids=ids, **options)
        assert torch.equal(qtrain.optimize(model).generate(input_ids=ids, **options), expected)


def test_8_bit_matmuls_say_which_back_end_ignores_them(models):
    model = qtrain.optimize(set_phase(models[0], "train", backend="mlp=torch"), "int8")
    with pytest.warns(UserWarning, match="back end torch"):
        loss_and_gradients(model, input_ids=random_ids())
