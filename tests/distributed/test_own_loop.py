"""A user's own loop, in which Accelerate wraps the optimized model, against the dense model in one process."""

import os

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.fsdp import FSDPModule

import qtrain
from qtrain.checkpoints.load import default_device
from qtrain.distributed import enable_sequence_parallel
from qtrain.engine import autotune, budget
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.layers.matmul.eight_bit import Rotated8Bit
from support.compare import relative_error
from support.fusing import only_fused
from support.models import MIXED_GROUP, joined, random_ids, trained, twins, with_adapters
from support.ranks import join_as_on_gpus, launcher_variables, run_ranks, shard_tiny_models
from support.watched import round_nothing


def accelerator_that_shards_on_cpus():
    join_as_on_gpus()
    if plugin := (accelerator := Accelerator()).state.deepspeed_plugin:
        plugin.deepspeed_config |= {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0}
        shard_tiny_models(plugin)
    return accelerator


def own_loop(folder, splits):
    round_nothing()
    autotune.int8_speedup, autotune.TRIALS = lambda *_: 2.0, (0, 2)
    model, dense = with_adapters(*twins(folder / os.environ["RANK"], layouts=MIXED_GROUP))
    accelerator = accelerator_that_shards_on_cpus()
    budget.free_bytes = lambda *_: (2**40, 1)[dist.get_rank()]
    enable_sequence_parallel(qtrain.optimize(model, "auto", memory_gib=1), 2 if splits else 1, "none")
    optimizer, dense_optimizer = (torch.optim.SGD(trained(each).values(), 0.05) for each in (model, dense))
    heads = model.lm_head, dense.lm_head
    model, optimizer = accelerator.prepare(model, optimizer)

    for step in range(5):
        for head in heads if step == 3 else ():
            head.register_forward_hook(lambda _, __, logits: logits.tanh())
        torch.manual_seed(step)
        ids = random_ids(4, 11)
        own = ids if splits else ids.chunk(2)[dist.get_rank()]
        with only_fused(model, loss=step < 3):
            accelerator.backward(loss := model(input_ids=own, labels=own).loss)
        (expected := dense(input_ids=ids, labels=ids).loss).backward()
        for each in (optimizer, dense_optimizer):
            each.step()
            each.zero_grad()
        torch.testing.assert_close(accelerator.reduce(loss.detach(), "mean"), expected.detach(), rtol=1e-5, atol=0)
    assert all(layer.recomputation for layer in engine_of(model).layers)
    assert set(engine_of(model).report().matmuls.values()) == {Rotated8Bit}
    return "FSDPModule" if isinstance(model, FSDPModule) else type(model).__name__


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("launch", "splits", "wrapper"),
    [
        (("fsdp2",), True, "FSDPModule"),
        (("fsdp2", "--fsdp_activation_checkpointing=true"), False, "FSDPModule"),
        (("zero3",), True, "DeepSpeedEngine"),
    ],
    ids=["fsdp2", "fsdp2 with checkpointing", "zero3"],
)
def test_accelerates_own_wrapping(launch, splits, wrapper, tmp_path):
    if launch[0] == "fsdp2" and torch.__version__ < "2.13":
        pytest.skip("outside the trainer, FSDP2 in torch 2.11 refuses integer parameters")
    assert run_ranks(2, own_loop, tmp_path, splits, variables=launcher_variables(*launch)) == [wrapper] * 2


def update_from_hidden_states(folder):
    """One rank takes its MLPs in tiles, and so finishes their gradients in another order."""
    model, dense = with_adapters(*twins(folder / os.environ["RANK"]))
    accelerator, ids = accelerator_that_shards_on_cpus(), random_ids(2, 40)
    MemoryPlan(0, 2, 0, tile=(16, 8192)[dist.get_rank()]).apply(engine_of(qtrain.optimize(model)))
    before, optimizer = joined(trained(dense)).detach(), torch.optim.SGD(trained(model).values(), 1)
    wrapped, optimizer = accelerator.prepare(model, optimizer)

    def loss(model, ids):
        return model(input_ids=ids, output_hidden_states=True).hidden_states[-1][..., 0].square().mean()

    accelerator.backward(loss(wrapped, ids.chunk(2)[dist.get_rank()]))
    loss(dense, ids).backward()
    return relative_error(before - joined(trained(model)), joined({name: x.grad for name, x in trained(dense).items()}))


@pytest.mark.slow
def test_zero2_sums_like_with_like_whichever_output_the_loss_reads(tmp_path):
    assert max(run_ranks(2, update_from_hidden_states, tmp_path, variables=launcher_variables("zero2"))) < 1e-4


def test_each_rank_loads_onto_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert default_device() == torch.device("cuda", 3)
