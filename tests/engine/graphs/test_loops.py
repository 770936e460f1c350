"""A loop trains the same adapter with graphs as without. Where there is no GPU, a stand-in replays."""

import contextlib
import copy
import logging
import weakref
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import qtrain
from qtrain import QtrainError
from qtrain.engine.engine import engine_of
from qtrain.engine.graphs import replays
from qtrain.engine.graphs.pools import Pools
from qtrain.engine.graphs.recording import Recording
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.fused.unpadded import bucket_of
from qtrain.model_parts import language_model_of
from qtrain.training.planning import set_checkpointing
from support.compare import relative_error
from support.graphs import graphs_on_the_cpu
from support.models import (
    assert_same_gradients,
    joined,
    loss_and_gradients,
    random_ids,
    tiny_model,
    trained,
    twins,
    with_adapters,
)

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GPU_ONLY = pytest.mark.gpu


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    graphs_on_the_cpu(monkeypatch.setattr)


@pytest.fixture
def replayed(monkeypatch):
    """Counts the passes that were."""
    counter, call = mock.Mock(), Recording.__call__
    monkeypatch.setattr(Recording, "__call__", lambda *args: (counter(), call(*args))[1])
    return counter


@pytest.fixture
def build(tmp_path):
    def build(family="llama", compute="exact", dtype=torch.float32, sizes=None, **adapters):
        model, dense = with_adapters(*twins(tmp_path, family, None, DEVICE, dtype, **sizes or {}), **adapters)
        return qtrain.optimize(model, compute), dense

    return build


def graphs_of(model):
    return engine_of(model).graphs


def batch(*lengths, width=None):
    """A row for each, padded on the right."""
    ids = random_ids(len(lengths), width or max(lengths))
    mask = (torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]).long()
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {name: tensor.to(DEVICE) for name, tensor in inputs.items()}


def warm(model, *lengths):
    """Until passes of that size are replayed."""
    for _ in range(2):
        loss_and_gradients(model, **batch(*lengths or (20, 9)))
    assert graphs_of(model).recordings
    return model


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_replays_give_the_dense_models_gradients(family, checkpointing, build, replayed):
    model, dense = build(family)
    set_checkpointing(model, checkpointing)
    rows = [(20, 9), (70, 3, 60), (5,), (33, 33, 33), (90, 80), (128,), (3, 3), (256,), (256,), (240,)]
    for lengths in rows:
        inputs = batch(*lengths, width=256 if max(lengths) > 200 else None)
        assert_same_gradients(loss_and_gradients(model, **inputs), loss_and_gradients(dense, **inputs), 1e-4)
    assert (graphs_of(model).recordings, replayed.call_count) == (3, 8)


def test_packed_documents_stay_apart(build, replayed):
    model, dense = build()
    for sizes in [(30, 10), (1, 39), (2,) * 20, (1,) * 36 + (4,), (1,) * 35 + (5,)]:
        ids, positions = random_ids(1, 40), torch.cat([torch.arange(size) for size in sizes])[None]
        dense.zero_grad()
        for row in ids.split(sizes, dim=1):
            dense(input_ids=row, labels=row, num_items_in_batch=40 - len(sizes)).loss.backward()
        _, own = loss_and_gradients(model, input_ids=ids, position_ids=positions)
        assert relative_error(joined(own), joined({name: x.grad for name, x in trained(dense).items()})) < 1e-4
    assert replayed.call_count == 4


def test_few_buckets_waste_little():
    sizes = {tokens: bucket_of(tokens) for tokens in range(1, replays.MOST_TOKENS + 1)}
    assert len(set(sizes.values())) == 40 and all(sizes[size] == size for size in sizes.values())
    assert all(0 <= size - tokens < max(128, tokens / 8) for tokens, size in sizes.items())


def plain(model, inputs):
    model(**inputs).loss.backward()


def accumulating(model, inputs):
    for each in (inputs, batch(90, 70), batch(11)):
        (model(**each, num_items_in_batch=int(each["attention_mask"].sum())).loss / 3).backward()


def in_autocast(model, inputs):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss = model(**inputs).loss
    loss.backward()
    plain(model, inputs)


def with_a_reference(model, inputs):
    own = model(**inputs | {"labels": None}).logits
    with torch.no_grad(), model.disable_adapter():
        reference = model(**inputs | {"labels": None}).logits
    ((own - reference).square().mean(-1) * inputs["attention_mask"]).mean().backward()


def switching_adapters(model, inputs):
    for name in ("other", "default"):
        model.set_adapter(name)
        plain(model, inputs)


def two_forwards(model, inputs):
    (model(**inputs).loss * model(**batch(40, 7)).loss * model(**batch(90, 70)).loss / 30).backward()


def backward_twice(model, inputs):
    loss = model(**inputs).loss
    loss.backward(retain_graph=True)
    (2 * loss).backward()


def dropping_a_loss(model, inputs):
    loss = model(**inputs).loss
    model(**batch(40, 7))
    loss.backward()


def evaluating(model, inputs):
    loss = model(**inputs).loss
    with torch.no_grad():
        model.eval()(**batch(60, 30))
    model.train()
    loss.backward()


def rescaling(model, inputs):
    plain(model, inputs)
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        plain(model, inputs)


LOOPS = [
    plain,
    accumulating,
    in_autocast,
    with_a_reference,
    switching_adapters,
    two_forwards,
    backward_twice,
    dropping_a_loss,
    evaluating,
    rescaling,
]


def learned(model, loop, steps=4):
    """What the loop adds to the adapters."""
    torch.manual_seed(1)
    model.zero_grad()
    weights = [weight for name, weight in model.named_parameters() if "lora" in name]
    before, optimizer = torch.cat([x.detach().flatten() for x in weights]), torch.optim.SGD(weights, 0.02)
    for step in range(steps):
        loop(model, batch(20 + 7 * step, 9))
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2)
    return torch.cat([x.detach().flatten() for x in weights]) - before


def unreplayed(model):
    """A twin that runs the same buckets as Python, and so draws the same dropout and rounds alike."""
    twin = copy.deepcopy(model)
    graphs_of(twin)._record = lambda *_: None
    return twin


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_learns_what_it_would_without_graphs(loop, build, replayed):
    model, _ = build()
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"], init_lora_weights=False))
    expected = learned(qtrain.optimize(copy.deepcopy(model), cuda_graphs=False), loop)
    assert not replayed.called and expected.norm() > 0
    assert relative_error(learned(model, loop), expected) < (0.03 if loop is in_autocast else 1e-4)
    assert replayed.call_count >= 3


@pytest.mark.parametrize(
    ("loop", "compute", "dtype", "plan"),
    [
        (two_forwards, "exact", torch.float32, MemoryPlan(0, 0, 2)),
        (two_forwards, "exact", torch.float32, MemoryPlan(0, 2, 0, tile=50)),
        (plain, "int8", torch.float32, MemoryPlan(0, 1, 1)),
        *(
            pytest.param(loop, compute, torch.bfloat16, MemoryPlan(1, 0, 1), marks=GPU_ONLY)
            for loop in LOOPS
            for compute in ("exact", "int8")
        ),
    ],
)
def test_dropout_and_recomputation_repeat_in_a_replay(loop, compute, dtype, plan, build, replayed):
    model, _ = build(compute=compute, dtype=dtype, lora_dropout=0.3)
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"], init_lora_weights=False))
    plan.apply(engine_of(model))
    expected = learned(unreplayed(model), loop)
    assert relative_error(learned(model, loop), expected) < (1e-5 if dtype == torch.float32 else 0.02)
    assert replayed.call_count >= 3


@pytest.mark.parametrize("finds_unused", [False, True])
def test_ddp_reduces_what_a_replay_gives(finds_unused, build, replayed, tmp_path):
    def halving(_, bucket):
        return dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future().then(lambda done: done.value()[0])

    def loop(wrapped, inputs):
        with wrapped.no_sync():
            plain(wrapped, batch(11))
        plain(wrapped, inputs)

    model, results = build()[0], []
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        for each in (qtrain.optimize(copy.deepcopy(model), cuda_graphs=False), model):
            wrapped = DistributedDataParallel(each, find_unused_parameters=finds_unused)
            wrapped.register_comm_hook(None, halving)
            results.append(learned(wrapped, loop))
            del wrapped
    finally:
        dist.destroy_process_group()
    assert relative_error(*results) < 1e-4 and replayed.call_count == 7


def test_each_replay_draws_new_masks(build):
    model, inputs = warm(build(lora_dropout=0.5)[0]), batch(20, 9)
    assert len({model(**inputs).loss.item() for _ in range(4)}) == 4


def test_outputs_and_gradients_are_the_callers_to_keep(build):
    decoder = language_model_of(model := warm(build()[0])).model
    kept = []
    for _ in range(3):
        hidden = decoder(input_ids=random_ids(1, 256).to(DEVICE)).last_hidden_state
        tensors = hidden, *torch.autograd.grad(hidden.square().sum(), list(trained(model).values()))
        kept += [(tensor, tensor.detach().clone()) for tensor in tensors]
    assert graphs_of(model).recordings == 2 and all(torch.equal(*pair) for pair in kept)


def test_embeddings_get_their_gradient_and_hooks_on_weights_run_once(build, replayed):
    model, dense = build(modules_to_save=["norm"])
    for each in (model, dense):
        for weight in trained(each).values():
            weight.register_hook(lambda grad: 2 * grad)
    for _ in range(3):
        inputs, values, results = batch(20, 9), torch.randn(2, 20, 64), []
        for each, device in ((model, DEVICE), (dense, "cpu")):
            embeddings = values.to(device, copy=True).requires_grad_()
            loss, gradients = loss_and_gradients(each, **inputs | {"input_ids": None, "inputs_embeds": embeddings})
            results.append((loss, gradients | {"embeddings": embeddings.grad.cpu()}))
        assert_same_gradients(*results, 1e-4)
    assert replayed.call_count == 2


def up_of(model):
    return language_model_of(model).model.layers[1].mlp.up_proj


def replace_a_weight(model):
    up_of(model).lora_B.default.weight = torch.nn.Parameter(3 * up_of(model).lora_B.default.weight.detach())


def replace_its_data(model):
    up_of(model).lora_B.default.weight.data = 3 * up_of(model).lora_B.default.weight.data


def replace_a_buffer(model):
    language_model_of(model).model.rotary_emb.inv_freq = language_model_of(model).model.rotary_emb.inv_freq / 7


CHANGES = {
    "a weight": replace_a_weight,
    "its data": replace_its_data,
    "a buffer": replace_a_buffer,
    "a scale": lambda model: up_of(model).scale_layer(3.0),
    "frozen": lambda model: up_of(model).lora_A.default.weight.requires_grad_(False),
    "a hook": lambda model: up_of(model).register_forward_hook(lambda _, __, out: 2 * out),
    "a setting": lambda model: setattr(language_model_of(model).model.norm, "variance_epsilon", 9.0),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_model_takes_effect(change, build):
    model, dense = build()
    for each in (warm(model), dense):
        change(each)
    for _ in range(3):
        inputs, results = batch(20, 9), []
        for each in (model, dense):
            loss = each(**{name: x.to(each.device) for name, x in inputs.items()}).loss
            grads = torch.autograd.grad(loss, list(trained(each).values()), materialize_grads=True)
            results.append(torch.cat([grad.flatten().cpu() for grad in grads]))
        assert relative_error(*results) < 1e-4


def test_8_bits_follow_a_base_that_is_loaded_again(build, tmp_path):
    model = warm(build(compute="int8")[0])
    model.load_state_dict(with_adapters(*twins(tmp_path / "other"))[0].state_dict())
    assert relative_error(*(learned(each, plain) for each in (unreplayed(model), model))) < 0.02


def test_a_backward_pass_refuses_weights_that_have_moved_or_changed(build):
    model = warm(build()[0])
    loss = model(**batch(20, 9)).loss
    with torch.no_grad():
        up_of(model).lora_B.default.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = model(**batch(20, 9)).loss
    replace_its_data(model)
    with pytest.raises(QtrainError, match="moved or cast"):
        loss.backward()


@pytest.mark.parametrize(
    "watcher",
    [lambda: FlopCounterMode(display=False), torch.autograd.graph.save_on_cpu],
    ids=["counter", "offloader"],
)
@pytest.mark.filterwarnings("ignore:This training call holds all its logits")
def test_what_watches_operations_sees_them(watcher, build, replayed):
    model = warm(build()[0])
    with watcher():
        plain(model, batch(20, 9))
    assert replayed.call_count == 1


@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
def test_other_dropout_is_replayed_unless_it_must_be_repeated(replayed, caplog):
    model = peft.get_peft_model(tiny_model("gpt2", resid_pdrop=0.3), peft.LoraConfig(fan_in_fan_out=True))
    model = qtrain.optimize(model.to(DEVICE)).train()
    assert relative_error(*(learned(each, plain) for each in (unreplayed(model), model))) < 1e-4
    set_checkpointing(model, True)
    with caplog.at_level(logging.INFO, "qtrain"):
        learned(model, plain)
    assert replayed.call_count == 3 and caplog.text.count("can repeat only LoRA's dropout") == 1


def test_code_that_waits_for_the_device_runs_as_python(build, replayed, caplog, monkeypatch):
    model, dense = build()
    to_float = torch.Tensor.float
    monkeypatch.setattr(torch.Tensor, "float", lambda x: (x.sum().item(), to_float(x))[1])
    with caplog.at_level(logging.INFO, "qtrain"):
        for _ in range(3):
            inputs = batch(20, 9)
            assert_same_gradients(loss_and_gradients(model, **inputs), loss_and_gradients(dense, **inputs), 1e-4)
    assert not replayed.called and caplog.text.count("waits for the GPU") == 1
    assert torch.rand(2, device=DEVICE).isfinite().all()


@GPU_ONLY
def test_layerdrop_runs_as_python(replayed, caplog):
    model = tiny_model("biogpt", layerdrop=1e-6, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = qtrain.optimize(peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"])).to(DEVICE)).train()
    with caplog.at_level(logging.DEBUG, "qtrain"):
        learned(model, plain)
    assert not replayed.called and "on the host" in caplog.text


def test_a_copy_from_the_host_runs_as_python(build, replayed):
    model, _ = build(trainable_token_indices=[5, 7])
    assert learned(model, plain).isfinite().all() and not replayed.called


def test_a_failed_recording_leaves_the_pass_to_python(build, replayed, caplog, monkeypatch):
    model, dense = build()
    monkeypatch.setattr(torch.autograd, "grad", mock.Mock(side_effect=RuntimeError("no such kernel")))
    for _ in range(3):
        inputs = batch(20, 9)
        assert_same_gradients(loss_and_gradients(model, **inputs), loss_and_gradients(dense, **inputs), 1e-4)
    assert not replayed.called and caplog.text.count("no such kernel") == 1


def test_inference_mode_and_no_grad_share_a_pool(build, replayed):
    model, inputs, losses = build()[0], batch(20, 9), []
    for mode in [torch.inference_mode] * 3 + [torch.no_grad] * 3:
        with mode():
            losses.append(model(**inputs).loss.item())
    assert replayed.call_count == 4 and losses == pytest.approx(losses[:1] * 6)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing")
def test_checkpointing_may_be_turned_off_and_on_at_each_step_as_in_dpo(build, replayed):
    def loop(model, inputs):
        model.gradient_checkpointing_disable()
        model.gradient_checkpointing_enable()
        plain(model, inputs)

    learned(build()[0], loop)
    assert replayed.call_count == 3


def beside_a_python_pass(model, inputs):
    for loss in (model(**batch(100, 100), output_hidden_states=True).loss, model(**inputs).loss):
        loss.backward()


def growing(model, inputs):
    plain(model, batch(*[inputs["input_ids"].shape[1] * 4] * (inputs["input_ids"].shape[1] - 18)))


def across_two_pools(model, inputs):
    first = model(**inputs).loss
    graphs_of(model).release()
    (first + model(**batch(40, 9)).loss).backward()


@GPU_ONLY
@pytest.mark.parametrize("loop", [beside_a_python_pass, across_two_pools, growing])
def test_passes_keep_their_offloaded_activations_apart(loop, build, replayed):
    model, _ = build()
    MemoryPlan(2, 0, 0).apply(engine_of(model))
    twin = unreplayed(model)
    for each in (model, twin):
        plain(each, batch(20, 9))
    assert relative_error(learned(model, loop), learned(twin, loop)) < 1e-4 and replayed.called


@contextlib.contextmanager
def room_for(model, pools):
    """That many times the pools' size, besides the pools."""
    room = pools * graphs_of(model).pools.bytes
    with mock.patch.object(Pools, "room", lambda *_: room):
        yield


@pytest.mark.parametrize(
    ("pools", "length", "is_kept"), [(1, 20, True), (1, 120, False), (2, 120, True), (2, 300, False)]
)
def test_an_evaluation_gets_the_pool_if_it_may_need_it(pools, length, is_kept, build, replayed):
    model = warm(build()[0])
    with room_for(model, pools), torch.no_grad():
        model.eval()(**batch(length))
    assert bool(graphs_of(model).pools.bytes) == is_kept
    plain(model.train(), batch(20, 9))
    assert replayed.call_count == 2


@pytest.mark.parametrize("failure", ["no room", "out of memory"])
def test_a_size_that_does_not_fit_runs_as_python(failure, build, replayed, monkeypatch):
    model, dense = build()
    with monkeypatch.context() as patch:
        if failure == "no room":
            patch.setattr(Pools, "room", lambda *_: -1)
        else:
            patch.setattr(torch.autograd, "grad", mock.Mock(side_effect=torch.OutOfMemoryError))
        for _ in range(3):
            inputs = batch(90, 70)
            assert_same_gradients(loss_and_gradients(model, **inputs), loss_and_gradients(dense, **inputs), 1e-4)
    plain(model, batch(90, 70))
    assert not replayed.called and not graphs_of(model).pools.bytes
    warm(model)


def test_recordings_that_are_lost_again_and_again_become_rare(build, monkeypatch):
    monkeypatch.setattr(replays, "_MOST_CREDIT", 2 * replays._PRICE)
    model, recorded = build()[0], 0
    for _ in range(8):
        plain(model, batch(5))
        recorded += graphs_of(model).recordings
        graphs_of(model).release()
    assert recorded == 2


@pytest.mark.parametrize(
    "finish", [lambda model: qtrain.set_phase(model, "generate"), lambda model: model.cpu(), qtrain.merge]
)
def test_the_pool_is_freed_though_losses_are_kept(finish, build):
    model = warm(build()[0])
    (loss := model(**batch(20, 9)).loss).backward()
    pool = weakref.ref(graphs_of(model).pools._pools[True])
    finish(model)
    assert pool() is None and loss.grad_fn


@GPU_ONLY
def test_released_pools_leave_the_gpu(build):
    model, held = build(dtype=torch.bfloat16)[0], []
    for _ in range(4):
        graphs_of(warm(model)).forget()
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert held[-1] <= held[0]


@GPU_ONLY
@pytest.mark.parametrize("compute", ["exact", "int8"])
def test_a_streamed_base_is_replayed(compute, build, replayed):
    model, _ = build(compute=compute, dtype=torch.bfloat16, sizes={"num_hidden_layers": 5})
    expected = learned(unreplayed(model), evaluating)
    assert relative_error(learned(qtrain.set_phase(model, "train", backend="stream"), evaluating), expected) < 0.02
    assert replayed.call_count == 3
