"""The trainer with its experts shared among real processes, against one process."""

import os
import signal
from functools import partial

import pytest
import torch

from qtrain.training import run
from support.cases import slow
from support.experts import tiny_mixture
from support.ranks import RankFailed
from support.runs import adapter_of, assert_same_run, metrics, sums, write_rows
from support.tokenizer import tiny_tokenizer
from support.watched import rank, round_nothing, train_on_ranks

SHARED = {"expert_parallel": 2, "ep_codec": "none"}


def write_mixture(folder, family, is_skewed=False):
    """Skewed, every token takes the first two experts."""
    model = tiny_mixture(family, **{"num_experts": 8} if family == "qwen3_moe" else {})
    for layer in model.model.layers if is_skewed else ():
        layer.mlp.router.bias.data[:2] += 100
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def settings(tmp_path):
    """Nine rows: the last step of each pass leaves a rank with none."""
    files = {"data": write_rows(tmp_path / "nine.jsonl", sums(9))}
    files["eval_data"] = write_rows(tmp_path / "three.jsonl", sums(3))
    steps = {"learning_rate": 1e-3, "max_steps": 3, "max_grad_norm": 0.05}
    return files | steps | {"lora_rank": 4, "packing": False, "max_length": 128, "sample_tokens": 2}


@pytest.mark.parametrize(
    ("config", "ranks", "size", "family", "more"),
    [
        ("ddp", 2, 2, "skewed", {"gradient_checkpointing": True, "grad_accum": 2}),
        slow("ddp", 2, 2, "qwen3_moe", {}),
        slow("ddp", 2, 2, "qwen3_moe", {"adapt_experts": False}),
        slow("ddp", 2, 2, "qwen3_moe", {"adapt_experts": True, "target_modules": "[]"}),
        slow("ddp", 2, 2, "deepseek_v3", {"gradient_checkpointing": True, "compute": "int8"}),
        slow("ddp", 2, 2, "gemma4_text", {"gradient_checkpointing": True}),
        slow("ddp", 4, 4, "skewed", {}),
        slow("ddp", 4, 4, "qwen3_moe", {"gradient_checkpointing": True}),
        slow("ddp", 4, 2, "gpt_oss", {"grad_accum": 2}),
        slow("fsdp2", 2, 2, "skewed", {"gradient_checkpointing": True}),
        ("fsdp2", 4, 2, "qwen3_moe", {"grad_accum": 2}),
        slow("fsdp2", 4, 4, "mixtral", {"shard_over": 2}),
    ],
    ids=str,
)
def test_ranks_make_one_processs_run(config, ranks, size, family, more, settings, train, tmp_path):
    is_skewed = family == "skewed"
    settings["model"] = write_mixture(tmp_path / "model", "gpt_oss" if is_skewed else family, is_skewed)
    shared = SHARED | {"expert_parallel": size, "output_dir": tmp_path / "shared"}
    seen = train_on_ranks(config, ranks=ranks, prelude=round_nothing, **settings, **more, **shared)
    assert all(each.is_intact and each.experts == 1 / size for each in seen)
    alone = more | {"compute": "exact", "shard_over": "null"}
    assert_same_run(tmp_path / "shared", train("one", **settings, **alone, batch_size=ranks))
    assert any(".experts." in name for name in adapter_of(tmp_path / "shared")) == more.get("adapt_experts", True)


@pytest.mark.slow
@pytest.mark.parametrize(("config", "split", "size"), [("ddp", 2, 4), ("fsdp2", 4, 2), ("fsdp2", 2, 2)])
def test_rows_may_be_split_too(config, split, size, settings, train, tmp_path):
    settings |= {"model": write_mixture(tmp_path / "model", "gpt_oss"), "packing": True, "max_length": 63}
    own = SHARED | {"expert_parallel": size, "sequence_parallel": split, "sp_codec": "none"}
    train_on_ranks(config, ranks=4, **settings, **own, gradient_checkpointing=True, output_dir=tmp_path / "four")
    assert_same_run(tmp_path / "four", train("one", **settings, batch_size=4 // split))


def dying_at_the_third_update():
    update, count = run.Run.update, iter(range(1, 10))
    run.Run.update = lambda *args: (
        os.kill(os.getpid(), signal.SIGKILL) if next(count) == 3 and rank() else update(*args)
    )


@pytest.mark.parametrize(("ranks", "config"), [(2, "ddp"), slow(4, "fsdp2")])
def test_a_killed_run_resumes_bit_for_bit(ranks, config, settings, tmp_path):
    settings |= {"model": write_mixture(tmp_path / "model", "qwen3_moe"), "max_steps": 4, "save_steps": 2}
    shared = partial(train_on_ranks, config, ranks=ranks, **settings, expert_parallel=ranks)
    shared(output_dir=tmp_path / "unbroken")
    failures = shared(output_dir=tmp_path / "killed", prelude=dying_at_the_third_update, may_fail=True)
    assert all(isinstance(each, RankFailed) for each in failures) and (tmp_path / "killed" / "checkpoint-2").exists()
    shared("--resume", output_dir=tmp_path / "killed")
    torch.testing.assert_close(adapter_of(tmp_path / "killed"), adapter_of(tmp_path / "unbroken"), rtol=0, atol=0)
    assert all(
        0 < sent < metrics(tmp_path / "killed", "bytes_saved")[step]
        for step, sent in metrics(tmp_path / "killed", "bytes_sent").items()
    )


@pytest.mark.slow
def test_a_run_resumes_with_its_experts_shared_otherwise(settings, train, tmp_path):
    settings |= {"model": write_mixture(tmp_path / "model", "qwen3_moe"), "ep_codec": "none"}
    for steps, (config, size) in enumerate([("ddp", 2), ("zero3", 1), ("fsdp2", 2)], start=1):
        own = settings | {"max_steps": steps, "expert_parallel": size}
        train_on_ranks(config, "--resume", **own, output_dir=tmp_path / "two")
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "more", "message"),
    [
        ("zero2", {}, "use expert_parallel under DDP or FSDP2"),
        ("ddp", {"quantize": "none"}, "needs packed experts"),
        ("ddp", {"ranks": 3, "expert_parallel": 3}, "3 ranks cannot share 8 experts"),
    ],
)
def test_every_rank_refuses_what_cannot_be_shared(config, more, message, settings, tmp_path):
    settings |= {"model": write_mixture(tmp_path / "model", "qwen3_moe"), "output_dir": tmp_path / "run"}
    assert all(message in str(each) for each in train_on_ranks(config, may_fail=True, **settings | SHARED | more))


def test_the_size_must_divide_the_processes(train):
    with pytest.raises(SystemExit, match="expert_parallel is 2, which does not divide the number of processes, 1"):
        train("one", expert_parallel=2)
