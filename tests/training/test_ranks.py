"""The trainer on real processes over gloo on loopback, under each of the recipes' configurations, against one."""

import contextlib
import io
import json
import re
import runpy
import sys
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from qtrain.engine import autotune, memory_plan
from qtrain.kv.codebooks import Codebooks
from qtrain.training.strategies import base
from support.cases import crossed, only, slow
from support.experts import tiny_mixture
from support.gptq import write_gptq_folder
from support.graphs import replaying
from support.models import MIXED_GROUP, QUIP_LAYOUTS, tiny_model
from support.processes import ROOT
from support.ranks import launcher_variables, run_ranks
from support.runs import adapter_of, assert_same_run, metrics, qtrain_command, sums, write_model, write_rows
from support.tokenizer import tiny_tokenizer
from support.trainer import with_two_layers
from support.watched import rank, round_nothing, train_on_ranks
from sweep_models import dense_model

WRAPPERS = {
    "ddp": "DistributedDataParallel",
    "fsdp2": "FSDPModule",
    "zero1": "DeepSpeedEngine 1",
    "zero2": "DeepSpeedEngine 2",
    "zero3": "DeepSpeedEngine 3",
}
SHARDED = ["fsdp2", "zero3"]


@pytest.fixture
def settings(tmp_path, dense_twin, layers):
    """Nine rows in steps of four: the last step leaves a rank with none."""
    write_gptq_folder(tiny_model(num_hidden_layers=layers), tmp_path / "model", MIXED_GROUP)
    files = {"model": tmp_path / "model", "data": write_rows(tmp_path / "nine.jsonl", sums(9))}
    files["eval_data"] = write_rows(tmp_path / "three.jsonl", sums(3))
    return files | {"lora_rank": 4, "learning_rate": 1e-3, "packing": False, "max_length": 128, "sample_tokens": 2}


def assert_wrapped(seen, config, ranks=2):
    for each in seen:
        assert (each.world_size, each.wrapper, each.is_intact) == (ranks, WRAPPERS[config], True)
    shares = [each.share for each in seen]
    if config in SHARDED:  # a tiny model's scales have too few rows to divide evenly
        assert sum(shares) == pytest.approx(1, abs=0.01) and max(shares) < 1 / ranks + 0.05
    else:
        assert shares == [1] * ranks


@pytest.mark.sampled
@pytest.mark.parametrize("config", only(["ddp", "zero2", *SHARDED], WRAPPERS))
@with_two_layers
def test_two_ranks_that_stop_and_resume_make_one_processs_run(config, settings, train, tmp_path):
    two = partial(train_on_ranks, config, **settings, grad_accum=2, output_dir=tmp_path / "two")
    assert_wrapped(two(max_steps=2), config)
    assert_wrapped(two("--resume", max_steps=5), config)
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=4, max_steps=5))


@pytest.mark.parametrize(("config", "tables"), only([], product(["ddp", "zero2", *SHARDED], ["[]", "embed_tokens"])))
def test_new_tokens_tied_tables_and_the_best_adapter(config, tables, settings, train, tmp_path):
    write_model(tmp_path / "tied", tie_word_embeddings=True, vocab_size=len(tiny_tokenizer()))
    settings |= {"model": tmp_path / "tied", "modules_to_save": tables, "new_tokens": " yes yes", "keep_best": True}
    settings |= {"embedding_learning_rate": 3e-3, "eval_steps": 1}
    two = partial(train_on_ranks, config, **settings, grad_accum=2, output_dir=tmp_path / "two")
    two(max_steps=2)
    two("--resume", max_steps=4)
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=4, max_steps=4))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("config", "recomputes"),
    only([("ddp", False), ("zero3", True)], [*product(WRAPPERS, [False]), *product(["ddp", *SHARDED], [True])]),
)
@with_two_layers
def test_8_bit_matmuls_and_recomputation(config, recomputes, settings, train, tmp_path):
    settings |= {"gradient_checkpointing": recomputes, "packing": True, "max_length": 64, "max_steps": 3}
    seen = train_on_ranks(config, prelude=round_nothing, **settings, compute="int8", output_dir=tmp_path / "two")
    assert_wrapped(seen, config)
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=2, compute="exact"))


OTHER_MODELS = {
    "saved modules": ("llama", {}, {"modules_to_save": "embed_tokens,lm_head,norm"}),
    "tied and rounded": ("llama", {"tie_word_embeddings": True, "gptq": False}, {"gradient_checkpointing": True}),
    "dora": ("qwen3", {"tie_word_embeddings": True}, {"dora": True}),
    "leaf by leaf": ("gemma", {}, {"gradient_checkpointing": True}),
}


@pytest.mark.sampled
@pytest.mark.parametrize(("config", "other"), crossed(SHARDED, OTHER_MODELS))
def test_other_models_and_adapters_shard(config, other, settings, layers, train, tmp_path):
    family, model, more = OTHER_MODELS[other]
    write_model(tmp_path / "other", family, num_hidden_layers=layers, **model)
    settings |= more | {"model": tmp_path / "other", "max_steps": 3}
    assert_wrapped(train_on_ranks(config, **settings, output_dir=tmp_path / "two"), config)
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=2))


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ddp", *SHARDED])
@pytest.mark.parametrize(("family", "recomputes"), [("qwen3_moe", False), ("gpt_oss", True)])
def test_packed_experts_and_their_adapters(config, family, recomputes, settings, train, tmp_path):
    count = {"num_experts": 11} if family == "qwen3_moe" else {}  # which two ranks cannot share evenly
    tiny_mixture(family, **count).save_pretrained(tmp_path / "experts")
    tiny_tokenizer().save_pretrained(tmp_path / "experts")
    settings |= {"model": tmp_path / "experts", "gradient_checkpointing": recomputes}
    two = partial(train_on_ranks, config, **settings, output_dir=tmp_path / "two")
    assert_wrapped(two(max_steps=1), config)
    assert_wrapped(two("--resume", max_steps=3), config)
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=2, max_steps=3))
    assert any(".experts." in name for name in adapter_of(tmp_path / "two"))


@pytest.mark.parametrize(
    ("config", "layout"), [("fsdp2", "official"), slow("zero3", "official"), slow("fsdp2", "4 bits, per channel")]
)
def test_quip_bases_shard(config, layout, settings, layers, train, tmp_path):
    QUIP_LAYOUTS[layout](tiny_model(intermediate_size=192, num_hidden_layers=layers), tmp_path / "model")
    settings |= {"gradient_checkpointing": True, "max_steps": 3}
    seen = train_on_ranks(config, prelude=round_nothing, **settings, compute="int8", output_dir=tmp_path / "two")
    assert_wrapped(seen, config)
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=2, compute="exact"))


@pytest.mark.slow
@pytest.mark.parametrize("config", SHARDED)
@pytest.mark.parametrize(("family", "quantize"), [("bert", "int4"), ("zamba", "none")])
def test_weights_that_several_units_read(config, family, quantize, settings, train, tmp_path):
    dense_model(family).save_pretrained(tmp_path / "other")
    tiny_tokenizer().save_pretrained(tmp_path / "other")
    settings |= {"model": tmp_path / "other", "quantize": quantize, "max_steps": 2, "sample_tokens": 0}
    run_ranks(
        2,
        partial(qtrain_command, "train", **settings, output_dir=tmp_path / "two"),
        variables=launcher_variables(config),
    )
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=2), 1e-3)


def proving_nothing():
    sys.modules["qtrain.engine.optimize"].learns_a_prompt = lambda _: True


@pytest.mark.slow
@pytest.mark.parametrize("config", SHARDED)
def test_a_model_on_the_plain_path_shards(config, settings, train, tmp_path):
    assert_wrapped(train_on_ranks(config, prelude=proving_nothing, **settings, output_dir=tmp_path / "two"), config)
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=2))


def finding_adapters_large():
    base.MOST_REPLICATED = 0


@pytest.mark.parametrize(
    ("config", "ranks", "shard_over", "prelude"),
    [
        ("fsdp2", 2, 2, finding_adapters_large),
        slow("zero3", 2, "null", finding_adapters_large),
        slow("fsdp2", 4, 2, finding_adapters_large),
        slow("fsdp2", 4, 2, None),
        slow("fsdp2", 2, 1, None),
    ],
)
def test_large_adapters_and_replicas_of_shards(config, ranks, shard_over, prelude, settings, train, tmp_path):
    own = {"ranks": ranks, "prelude": prelude, "shard_over": shard_over, "output_dir": tmp_path / "many"}
    train_on_ranks(config, **settings, **own, max_steps=1)
    seen = train_on_ranks(config, "--resume", **settings, **own, max_steps=3)
    shards = ranks if shard_over == "null" else shard_over
    assert all(each.is_intact and each.share == pytest.approx(1 / shards, abs=0.01) for each in seen)
    assert_same_run(tmp_path / "many", train("one", **settings, batch_size=ranks, max_steps=3))


def check_every_mode():
    with contextlib.redirect_stdout(printed := io.StringIO()):
        sys.argv = [str(ROOT / "recipes" / "check_gpus.py")]
        runpy.run_path(sys.argv[0], run_name="__main__")
    return printed.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_check_of_several_gpus(ranks):
    table = run_ranks(ranks, check_every_mode, variables=launcher_variables("ddp"), timeout=900)[0]
    rows = {
        name: figures for name, *figures in re.findall(r"^(\S.*?) +([\d.]+) +([\d.]+) +[\d,]+ +([\d.]+)$", table, re.M)
    }
    for name in ("DDP", "FSDP2", "Rows split, none", "Experts shared, none"):
        assert rows[name][:2] == ["1.00000", "1.0000"], table
    sent = {name: float(figures[2]) for name, figures in rows.items()}
    assert 0 < sent["Experts shared, fp8"] < sent["Experts shared, none"] and 0 < sent["DDP"] < sent["FSDP2"], table


@pytest.mark.parametrize("config", only(["fsdp2"], ["ddp", *SHARDED]))
def test_two_sequence_parallel_groups_of_two(config, settings, train, tmp_path):
    settings |= {"packing": True, "max_length": 63, "max_steps": 3, "gradient_checkpointing": config != "ddp"}
    split = {"sequence_parallel": 2, "sp_codec": "none", "batch_size": 2}
    assert_wrapped(train_on_ranks(config, ranks=4, **settings, **split, output_dir=tmp_path / "four"), config, ranks=4)
    assert_same_run(tmp_path / "four", train("one", **settings, batch_size=4))


def test_a_split_run_logs_its_bytes(settings, tmp_path):
    for codec in ("none", "int8"):
        split = {"sequence_parallel": 2, "sp_codec": codec, "compute": "exact"}
        train_on_ranks("ddp", **settings, **split, max_steps=2, output_dir=tmp_path / codec)
    plain, sent, saved = (
        metrics(tmp_path / "none", "bytes_sent"),
        *(metrics(tmp_path / "int8", f"bytes_{key}") for key in ("sent", "saved")),
    )
    assert set(metrics(tmp_path / "none", "bytes_saved").values()) == {0}
    for step in (1, 2):  # heads of 32 float32 values become 36 bytes
        assert plain[step] - saved[step] == plain[step] * 36 / 128 == pytest.approx(sent[step], rel=0.03)


@pytest.mark.parametrize("configs", ["zero1 zero3 fsdp2", slow("zero1 zero3 fsdp2 zero2 ddp")])
def test_a_run_resumes_under_another_wrapper_on_ranks_that_divide_nothing(configs, settings, train, tmp_path):
    settings |= {"compute": "exact", "sample_tokens": 0}
    for steps, config in enumerate(configs.split(), start=1):
        train_on_ranks(config, "--resume", ranks=3, **settings, max_steps=steps, output_dir=tmp_path / "three")
    assert_same_run(tmp_path / "three", train("one", **settings, batch_size=3, max_steps=steps))


@pytest.mark.parametrize("config", only(["fsdp2"], SHARDED))
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(config, settings, tmp_path):
    two = partial(train_on_ranks, config, **settings, lora_dropout=0.2, compute="int8", dtype="bfloat16")
    two(max_steps=3, output_dir=tmp_path / "unbroken")
    two(max_steps=1, output_dir=tmp_path / "broken")
    assert_wrapped(two("--resume", max_steps=3, output_dir=tmp_path / "broken"), config)
    torch.testing.assert_close(adapter_of(tmp_path / "broken"), adapter_of(tmp_path / "unbroken"), rtol=0, atol=0)
    assert {tensor.dtype for tensor in adapter_of(tmp_path / "broken").values()} == {torch.float32}


def test_a_users_own_deepspeed_file(settings, train, tmp_path, capsys):
    """In the usual style, as Windows saves it. With no prefetching, a weight that nothing fetched would show."""
    zero = {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": 0, "overlap_comm": True}
    config = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, "gradient_accumulation_steps": 8}
    config |= {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}, "train_batch_size": "auto"}
    (tmp_path / "zero.json").write_text(json.dumps(config, indent=2), "utf-8-sig", newline="\r\n")
    variables = {"ACCELERATE_DEEPSPEED_CONFIG_FILE": tmp_path / "zero.json", "ACCELERATE_CONFIG_DS_FIELDS": ""}
    settings |= {"modules_to_save": "lm_head"}
    assert_wrapped(train_on_ranks("zero3", variables=variables, **settings, output_dir=tmp_path / "two"), "zero3")
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=2))

    qtrain_command("eval", adapter=tmp_path / "two", data=settings["eval_data"], dtype="float32")
    reloaded = json.loads(capsys.readouterr().out.splitlines()[-1])["loss"]
    assert reloaded == pytest.approx(metrics(tmp_path / "two", "eval_loss")[5], rel=1e-4)


def first_rank_replaying(sign):
    if rank() == 0:
        replaying(sign)


@pytest.mark.sampled
@pytest.mark.parametrize("config", only(["ddp", "zero2", *SHARDED], WRAPPERS))
def test_ranks_need_not_all_replay(config, settings, train, tmp_path):
    settings |= {"packing": True, "max_length": 48, "grad_accum": 2, "max_steps": 4, "compute": "exact"}
    prelude = partial(first_rank_replaying, tmp_path / "replayed")
    train_on_ranks(config, prelude=prelude, **settings, output_dir=tmp_path / "two")
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=2))
    assert (tmp_path / "replayed").exists()


def first_rank_replaying_large_adapters(sign):
    finding_adapters_large()
    first_rank_replaying(sign)


@pytest.mark.slow
@pytest.mark.parametrize("config", SHARDED)
def test_recording_gathers_nothing_of_an_adapted_head(config, settings, train, tmp_path):
    settings |= {"packing": True, "max_length": 48, "max_steps": 4, "target_modules": "q_proj,lm_head"}
    prelude = partial(first_rank_replaying_large_adapters, tmp_path / "replayed")
    train_on_ranks(config, prelude=prelude, **settings, output_dir=tmp_path / "two")
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=2))
    assert (tmp_path / "replayed").exists()


def first_rank_in_tiles():
    memory_plan.MemoryPlan.apply = lambda plan, state, apply=memory_plan.MemoryPlan.apply: apply(
        replace(plan, tile=(16, 8192)[rank()]), state
    )


@pytest.mark.parametrize("config", only(["zero2"], WRAPPERS))
def test_ranks_need_not_all_take_tiles(config, settings, train, tmp_path):
    settings |= {"gradient_checkpointing": True, "max_steps": 3}
    train_on_ranks(config, prelude=first_rank_in_tiles, **settings, output_dir=tmp_path / "two")
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=2))


def pretend_speedups(*speedups):
    autotune.int8_speedup = lambda *_: speedups[rank()]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("config", "slowest", "compute"),
    [("ddp", 0.5, "exact"), slow("ddp", 1.5, "int8"), ("fsdp2", 1.5, "int8"), slow("zero3", 1.5, "int8")],
)
def test_ranks_settle_auto_alike(config, slowest, compute, settings, tmp_path):
    train_on_ranks(
        config, prelude=partial(pretend_speedups, 2.0, slowest), **settings, max_steps=1, output_dir=tmp_path / "two"
    )
    ranks = torch.load(tmp_path / "two" / "checkpoint-1" / "state.pt")["compute"]
    assert ranks[0]["tuner"] == ranks[1]["tuner"] and ranks[0]["tuner"]["mix"] == (compute, [])


def gate_just_above_int8():
    def fastest_mix(trial, cosine, sizes, stock=autotune._fastest_mix):
        autotune.LEAST_COSINE = 1 - 0.8 * (1 - cosine)
        return stock(trial, cosine, sizes)

    pretend_speedups(2.0, 2.0)
    autotune._fastest_mix, autotune.TRIALS = fastest_mix, (0, 2)


@pytest.mark.parametrize("config", [slow("ddp"), "fsdp2", slow("zero3")])
def test_ranks_find_one_mix_in_the_middle_of_a_run(config, settings, tmp_path):
    train_on_ranks(config, prelude=gate_just_above_int8, **settings, max_steps=3, output_dir=tmp_path / "two")
    first, second = (rank["tuner"] for rank in torch.load(tmp_path / "two" / "checkpoint-3" / "state.pt")["compute"])
    assert first == second and first["passes"] == 3 and first["mix"][0] == "int8" and first["mix"][1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "ranks", "more"),
    [
        ("fsdp2", 1, {"compute": "auto"}),
        ("fsdp2", 1, {"dtype": "float16"}),
        ("zero2", 1, {}),
        ("zero3", 1, {"compute": "auto"}),
        ("zero3", 1, {"compute": "int8", "gradient_checkpointing": True}),
        ("fsdp2", 1, {"compute": "int8", "gradient_checkpointing": True}),
        ("ddp", 2, {"sequence_parallel": 2, "sp_codec": "none", "gradient_checkpointing": True}),
        ("fsdp2", 2, {"sequence_parallel": 2, "sp_codec": "none"}),
        ("fsdp2", 2, {}),
    ],
    ids=str,
)
def test_on_a_gpu(config, ranks, more, settings, train, tmp_path):
    """Ranks that share a card talk over gloo."""
    settings |= {"packing": True, "max_steps": 4, "dtype": "bfloat16", "compute": "exact"} | more
    prelude = partial(replaying, tmp_path / "replayed")
    seen = train_on_ranks(config, ranks=ranks, prelude=prelude, gpu=True, **settings, output_dir=tmp_path / "ranks")
    assert (tmp_path / "replayed").exists() == ("sequence_parallel" not in more)
    assert_wrapped(seen, config, ranks)
    assert seen[0].backend == ("gloo" if ranks > torch.cuda.device_count() else "nccl")
    assert seen[0].loaded_on == ("cpu" if config in SHARDED else "cuda")
    state = torch.load(tmp_path / "ranks" / "checkpoint-4" / "state.pt")
    chosen = state["compute"][0]["compute"]  # auto goes by timing
    groups = ranks // more.get("sequence_parallel", 1)
    one = train("one", **settings | {"sequence_parallel": 1, "compute": chosen, "batch_size": groups})
    for key in ("loss", "grad_norm", "eval_loss"):
        assert metrics(tmp_path / "ranks", key) == pytest.approx(metrics(one, key), rel=0.03)


@pytest.mark.parametrize("config", only(["zero3"], SHARDED))
def test_a_sharded_run_ends_with_codebooks(config, settings, layers, tmp_path):
    settings |= {"data": write_rows(tmp_path / "more.jsonl", sums(30)), "max_steps": 1, "kv_bits": 1}
    train_on_ranks(config, **settings, output_dir=tmp_path / "two")
    assert Codebooks.read(tmp_path / "two" / "kv_codebook.safetensors").keys.shape == (layers, 8, 256, 8)
