"""A loop trains the same adapter with graphs as without."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import qtrain
from qtrain.engine.engine import engine_of
from qtrain.engine.graphs import outlet, replays
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.fused.unpadded import bucket_of
from qtrain.model_parts import language_model_of
from qtrain.training.planning import set_checkpointing
from support.compare import relative_error
from support.models import (
    assert_same_gradients,
    joined,
    loss_and_gradients,
    random_ids,
    trained,
)
from support.replays import (
    DEVICE,
    LOOPS,
    accumulating,
    batch,
    evaluating,
    graphs_of,
    in_autocast,
    learned,
    plain,
    two_forwards,
    unreplayed,
    warm,
)


@pytest.mark.sampled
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
        ids = 3 + torch.randperm(250)[None, :40]  # so that none begin alike
        positions = torch.cat([torch.arange(size) for size in sizes])[None]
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


@pytest.mark.sampled
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_learns_what_it_would_without_graphs(loop, build, replayed):
    model, _ = build()
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"], init_lora_weights=False))
    expected = learned(qtrain.optimize(copy.deepcopy(model), cuda_graphs=False), loop)
    assert not replayed.called and expected.norm() > 0
    assert relative_error(learned(model, loop), expected) < (0.03 if loop is in_autocast else 1e-4)
    assert replayed.call_count >= 3


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("loop", "compute", "dtype", "plan"),
    [
        (two_forwards, "exact", torch.float32, MemoryPlan(0, 0, 2)),
        (two_forwards, "exact", torch.float32, MemoryPlan(0, 2, 0, tile=50)),
        (plain, "int8", torch.float32, MemoryPlan(0, 1, 1)),
        *(
            pytest.param(loop, compute, torch.bfloat16, MemoryPlan(1, 0, 1), marks=pytest.mark.gpu)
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


@pytest.mark.sampled
@pytest.mark.parametrize("loop", [accumulating, two_forwards])
def test_gradients_leave_the_pool_alone_or_in_bundles(loop, build, replayed, monkeypatch):
    monkeypatch.setattr(outlet, "BUNDLE_BYTES", 6000)
    model = build()[0]
    assert relative_error(*(learned(each, loop) for each in (unreplayed(model), model))) < 1e-4
    assert replayed.call_count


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


@pytest.mark.parametrize("plan", [MemoryPlan(0, 0, 2), MemoryPlan(0, 2, 0, tile=16)], ids=["kept", "in tiles"])
def test_embeddings_get_their_gradient_and_hooks_on_weights_run_once(plan, build, replayed):
    model, dense = build(modules_to_save=["norm"])
    plan.apply(engine_of(model))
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


@pytest.mark.gpu
@pytest.mark.parametrize("compute", ["exact", "int8"])
def test_a_streamed_base_is_replayed(compute, build, replayed):
    model, _ = build(compute=compute, dtype=torch.bfloat16, sizes={"num_hidden_layers": 5})
    expected = learned(unreplayed(model), evaluating)
    assert relative_error(learned(qtrain.set_phase(model, "train", backend="stream"), evaluating), expected) < 0.02
    assert replayed.call_count == 3
