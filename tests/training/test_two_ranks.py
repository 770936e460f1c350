"""Real processes over gloo on loopback, against one process on the same rows."""

import json
import socket
from importlib.util import find_spec

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file

from qtrain.training.data.batches import Batching
from support import replay, two_ranks
from support.models import MIXED_GROUP, twins
from support.processes import ROOT, run_python
from support.runs import flags, metrics, sums, write_rows


def launch(script, *arguments, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    run_python(*launcher, script, *arguments, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", **variables)


@pytest.mark.parametrize(
    ("wrapper", "kind", "share"),
    [("ddp", "DistributedDataParallel", 1.0), ("fsdp2", "FSDPModule", 0.5), ("zero3", "DeepSpeedEngine", 0.5)],
)
def test_an_optimized_model_makes_one_processs_updates(wrapper, kind, share, tmp_path):
    if wrapper == "zero3" and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    if wrapper == "fsdp2" and torch.__version__ < "2.13":
        pytest.skip("FSDP2 in torch 2.11 refuses integer parameters")
    twins(tmp_path, layouts=MIXED_GROUP)
    launch(two_ranks.__file__, wrapper, tmp_path)

    model = two_ranks.build_model(tmp_path)
    optimizer = two_ranks.sgd(model)
    expected = two_ranks.run_steps(Accelerator(cpu=True), model, optimizer, Batching(12, packing=False, batch_size=4))
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results) == len(two_ranks.VARIANTS) and len(expected) == 3
    for result in results:
        assert (result["world_size"], result["wrapper"], result["share"]) == (2, kind, share)
        torch.testing.assert_close(torch.tensor(result["updates"]), torch.tensor(expected), rtol=1e-4, atol=0)


def test_the_recipe_resumes_under_ddp(train, tmp_path):
    settings = {"model": tmp_path / "model", "data": tmp_path / "data.jsonl", "eval_data": tmp_path / "data.jsonl"}
    settings |= {"lora_rank": 4, "learning_rate": 0.01, "packing": False, "gradient_checkpointing": True}
    for bare_flags, steps in [([], 2), (["--resume"], 4)]:
        arguments = flags(**settings, batch_size=2, max_steps=steps, output_dir=tmp_path / "two")
        launch(ROOT / "recipes" / "qlora.py", *bare_flags, *arguments, ACCELERATE_USE_CPU="true")

    one, two = train("one", **settings, batch_size=4, max_steps=4), tmp_path / "two"
    assert len(torch.load(two / "checkpoint-4" / "state.pt")["generators"]) == 2
    assert metrics(two) == pytest.approx(metrics(one), rel=1e-4)
    assert metrics(two, "eval_loss")[4] == pytest.approx(metrics(one, "eval_loss")[4], rel=1e-4)
    assert load_file(two / "adapter_model.safetensors").keys() == load_file(one / "adapter_model.safetensors").keys()


def test_replayed_ranks_reduce_outside_the_graph(train, tmp_path):
    settings = {"model": tmp_path / "model", "data": tmp_path / "data.jsonl", "lora_rank": 4, "learning_rate": 0.01}
    settings |= {"max_length": 48, "grad_accum": 2, "max_steps": 4, "compute": "exact"}
    launch(replay.__file__, "train", *flags(**settings, output_dir=tmp_path / "two"), ACCELERATE_USE_CPU="true")
    one = train("one", **settings, batch_size=2)
    for key in ("loss", "grad_norm"):
        assert metrics(tmp_path / "two", key) == pytest.approx(metrics(one, key), rel=1e-4)


@pytest.mark.parametrize(("speedups", "compute"), [("2.0,1.5", "int8"), ("2.0,0.5", "exact")])
def test_ranks_settle_auto_alike(speedups, compute, dense_twin, tmp_path):
    script = tmp_path / "timed.py"
    script.write_text(
        "import os, qtrain.cli, qtrain.fused.trial\n"
        f"qtrain.fused.trial._speedup = lambda model, tokens: [{speedups}][int(os.environ['RANK'])]\n"
        "qtrain.cli.main()\n"
    )
    data = write_rows(tmp_path / "data.jsonl", sums(10))
    arguments = flags(model=tmp_path / "model", data=data, max_length=48, max_steps=1, output_dir=tmp_path / "two")
    launch(script, "train", *arguments, ACCELERATE_USE_CPU="true")
    ranks = torch.load(tmp_path / "two" / "checkpoint-1" / "state.pt")["compute"]
    assert [rank["compute"] for rank in ranks] == [compute, compute]
