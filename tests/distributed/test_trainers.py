"""A user's script around transformers' Trainer or TRL's, under the recipes' configurations, against one process."""

import os
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import compare_versions
from packaging.version import parse
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule

import qtrain
from qtrain.checkpoints import sharding
from qtrain.checkpoints.record import RECORD_FILE
from qtrain.distributed.units import held_bytes
from qtrain.model_parts import ModelParts
from support.cases import SLOW, only
from support.compare import relative_error
from support.experts import ATTENTION, EXPERTS, tiny_mixture
from support.fusing import assert_ran_fused
from support.gguf_files import write_gguf
from support.graphs import replaying
from support.models import tiny_model
from support.ranks import RankFailed, join_as_on_gpus, launcher_variables, run_ranks, shard_tiny_models
from support.tokenizer import tiny_tokenizer
from support.watched import round_nothing
from sweep_models import dense_model

trl = pytest.importorskip("trl", minversion="1.20")
datasets = pytest.importorskip("datasets")

TEXTS = [f"Q{index % 10}: " + "so it is " * (1 + index * 5 % 7) for index in range(24)]
HELD_OUT = [0, 1, 7, 8]  # two batches with as many tokens each, since `Trainer` weights them only across ranks
METRICS = ("loss", "grad_norm", "eval_loss")

BASES = {
    "llama": lambda path: tiny_model().save_pretrained(path),
    "tied": lambda path: tiny_model(tie_word_embeddings=True).save_pretrained(path),
    "mixture": lambda path: tiny_mixture().save_pretrained(path),
    "with a tower": lambda path: dense_model("gemma3").save_pretrained(path),
    "untied.gguf": lambda path: write_gguf(path, tie_word_embeddings=False),
    "tied.gguf": lambda path: write_gguf(path, tie_word_embeddings=True),
}


@dataclass(frozen=True)
class Script:
    base: str = "llama"
    uses_trl: bool = True
    bf16: bool = False
    optimizes: bool = True
    compute: str = "exact"
    trl_adds_the_adapter: bool = False
    lora: dict = field(default_factory=lambda: {"target_modules": "all-linear"})
    resumes_from: Path | None = None
    replays: bool = False  # on the second rank alone

    def run(self, folder, name):
        """Return what was logged."""
        os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", None)  # left by an earlier test of our own trainer
        join_as_on_gpus()
        round_nothing()
        if self.replays and os.environ["RANK"] == "1":
            replaying(folder / "replayed")
        arguments = self._arguments(folder / name)  # first, so that transformers knows of ZeRO-3 during the load
        quantize = None if self.base.endswith(".gguf") else "int4"
        model = qtrain.load(folder / self.base, quantize, torch.bfloat16 if self.bf16 else torch.float32)
        torch.manual_seed(0)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", **self.lora)
        model = model if self.trl_adds_the_adapter else peft.get_peft_model(model, lora)
        trainer = self._trainer(qtrain.optimize(model, self.compute) if self.optimizes else model, arguments, lora)

        layers = ModelParts.of(model).layers
        whole = bytes_in(layers)
        trainer.train(resume_from_checkpoint=self.resumes_from and str(self.resumes_from))
        assert_spread_as_launched(trainer, layers, whole)
        if self.optimizes:
            assert_ran_fused(model)
        trainer.evaluate()
        trainer.save_model(str(folder / name / "adapter"))
        return [float(line[key]) for line in trainer.state.log_history for key in METRICS if key in line]

    def _arguments(self, folder):
        """So large an epsilon makes AdamW's updates follow the gradients' size, which it would otherwise hide."""
        options = {"max_steps": 3, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.2, "adam_epsilon": 1.0}
        options |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "bf16": self.bf16}
        options |= {"gradient_accumulation_steps": 4 // int(os.environ["WORLD_SIZE"]), "report_to": []}
        options |= {"use_cpu": True, "accelerator_config": {"use_configured_state": True}}
        arguments = (trl.SFTConfig if self.uses_trl else transformers.TrainingArguments)(str(folder), **options)
        if arguments.deepspeed_plugin:
            shard_tiny_models(arguments.deepspeed_plugin)
        return arguments

    def _trainer(self, model, arguments, lora):
        tokenizer = tiny_tokenizer()
        rows = datasets.Dataset.from_dict({"input_ids": tokenizer(TEXTS).input_ids})
        data = {"train_dataset": rows, "eval_dataset": rows.select(HELD_OUT)}
        if not self.uses_trl:
            collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
            return transformers.Trainer(model, arguments, collator, **data)
        lora = lora if self.trl_adds_the_adapter else None
        return trl.SFTTrainer(model, arguments, processing_class=tokenizer, peft_config=lora, **data)


def bytes_in(layers):
    return sum(held_bytes(weight) for layer in layers for weight in layer.parameters() if not weight.requires_grad)


def assert_spread_as_launched(trainer, layers, whole):
    """A wrong launch would train all the same."""
    ranks, stage = int(os.environ["WORLD_SIZE"]), os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE")
    is_fsdp = "ACCELERATE_USE_FSDP" in os.environ
    assert trainer.accelerator.num_processes == ranks
    if is_fsdp:
        assert all(isinstance(layer, FSDPModule) for layer in layers)
    elif stage:
        assert trainer.model_wrapped.zero_optimization_stage() == int(stage)
    elif ranks > 1:
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert (bytes_in(layers) < 0.7 * whole) == (is_fsdp or stage == "3")


def launched(launch):
    if launch.startswith("fsdp2") and torch.__version__ < "2.13":
        pytest.skip("outside the trainer, FSDP2 needs torch 2.13")
    return launcher_variables(*launch.split())


def assert_same_adapter(folder, expected_folder, tolerance):
    """B starts at zero, so its error is that of all that was learnt."""
    actual, expected = (load_file(each / "adapter_model.safetensors") for each in (folder, expected_folder))
    assert actual.keys() == expected.keys()
    for name, weight in expected.items():
        assert relative_error(actual[name].float(), weight.float()) <= tolerance, name
    assert (folder / RECORD_FILE).read_text() == (expected_folder / RECORD_FILE).read_text()


def assert_follows_one_process(script, launch, folder):
    variables, tolerance = launched(launch), 2**-7 if script.bf16 else 1e-5  # the first is bfloat16's epsilon
    BASES[script.base](folder / script.base)
    (expected,) = run_ranks(1, script.run, folder, "one")
    for logged in run_ranks(2, script.run, folder, "two", variables=variables):
        assert logged == pytest.approx(expected, rel=tolerance)
    for saved in ("checkpoint-2", "adapter"):
        assert_same_adapter(folder / "two" / saved, folder / "one" / saved, tolerance)
    assert (folder / "replayed").exists() == script.replays


def test_trls_defaults_under_fsdp2(tmp_path):
    assert_follows_one_process(Script(bf16=True), "fsdp2", tmp_path)


@SLOW
@pytest.mark.parametrize("bf16", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("launch", ["ddp", "fsdp2", "zero1", "zero2", "zero3"])
def test_trl_follows_one_process_and_resumes(launch, bf16, tmp_path):
    assert_follows_one_process(script := Script(bf16=bf16), launch, tmp_path)
    resumed = replace(script, resumes_from=tmp_path / "two" / "checkpoint-2")
    run_ranks(2, resumed.run, tmp_path, "resumed", variables=launched(launch))
    assert_same_adapter(tmp_path / "resumed" / "adapter", tmp_path / "two" / "adapter", tolerance=0)


ON_EXPERTS = {"target_modules": ATTENTION, "target_parameters": EXPERTS}
SCRIPTS = {
    "Trainer": Script(uses_trl=False, bf16=True),
    "tied": Script("tied"),
    "8 bits": Script(uses_trl=False, compute="int8"),
    "experts": Script("mixture", lora=ON_EXPERTS),
    "experts with no router loss": Script("mixture", uses_trl=False, lora=ON_EXPERTS),
    "tower": Script("with a tower", uses_trl=False, lora={"target_modules": r".*language_model.*\.[qv]_proj"}),
    "plain path": Script(optimizes=False),
    "TRL's adapter": Script(trl_adds_the_adapter=True),
    "packed head": Script("untied.gguf", uses_trl=False),
    "packed tied head": Script("tied.gguf", uses_trl=False),
}


@SLOW
@pytest.mark.parametrize("launch", ["fsdp2", "zero3"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_other_scripts_and_bases(script, launch, tmp_path):
    assert_follows_one_process(
        replace(SCRIPTS[script], replays=script not in ("experts", "plain path")), launch, tmp_path
    )


@pytest.mark.parametrize("launch", only(["zero3"], ["zero1", "zero2", "zero3"]))
def test_a_rank_that_replays_keeps_in_step(launch, tmp_path):
    assert_follows_one_process(Script(uses_trl=False, replays=True), launch, tmp_path)


@SLOW
@pytest.mark.parametrize(
    "flag",
    [
        "--fsdp_transformer_layer_cls_to_wrap=LlamaDecoderLayer,LlamaMLP,LlamaAttention,LlamaRMSNorm",
        "--fsdp_cpu_ram_efficient_loading=true",
    ],
    ids=["units inside a layer", "sent from the first rank"],
)
def test_other_fsdp2_settings(flag, tmp_path):
    assert_follows_one_process(Script(), f"fsdp2 {flag}", tmp_path)


@SLOW
@pytest.mark.parametrize(("launch", "base"), [("fsdp2", "tied.gguf"), ("zero3", "tied.gguf"), ("zero3", "untied.gguf")])
def test_trl_reads_a_packed_head_without_calling_it(launch, base, tmp_path):
    assert_follows_one_process(Script(base), launch, tmp_path)


@SLOW
def test_trl_cannot_read_an_untied_packed_head_under_fsdp2(tmp_path):
    BASES[(script := Script("untied.gguf")).base](tmp_path / script.base)
    for result in run_ranks(2, script.run, tmp_path, "two", variables=launched("fsdp2"), may_fail=True):
        assert isinstance(result, RankFailed) and "Run TRL under ZeRO-3 or DDP" in str(result)


def build_with_zero3_configured(folder):
    import deepspeed

    join_as_on_gpus()
    Accelerator()
    assert transformers.integrations.is_deepspeed_zero3_enabled()
    model = qtrain.load(folder, "int4")
    assert not any(hasattr(weight, "ds_id") for weight in model.parameters())
    with deepspeed.zero.Init(config_dict_or_path=transformers.integrations.deepspeed_config()):
        for build in (lambda: qtrain.load(folder), lambda: qtrain.optimize(model)):
            with pytest.raises(qtrain.QtrainError, match=r"zero\.Init is active"):
                build()


def test_zero3_partitions_nothing_that_is_being_built(tmp_path):
    BASES["with a tower"](tmp_path)
    run_ranks(1, build_with_zero3_configured, tmp_path, variables=launched("zero3"))


@pytest.mark.parametrize(("version", "remedy"), [("1", "set fsdp_version to 2"), ("2", "Upgrade torch")])
def test_an_fsdp_that_takes_packed_weights_for_floats_is_refused(version, remedy, tmp_path, monkeypatch):
    BASES["llama"](tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_VERSION", version)
    monkeypatch.setattr(sharding, "is_torch_version", partial(compare_versions, parse("2.11.0")))
    qtrain.load(tmp_path)
    with pytest.raises(qtrain.QtrainError, match=remedy):
        qtrain.load(tmp_path, "int4")
