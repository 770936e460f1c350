"""TRL's trainers over a qtrain model, judged by the same over a dense one with the same weights."""

import copy
import itertools
import math
import runpy
import sys
from unittest import mock

import peft
import pytest

import qtrain
from qtrain.engine import sampling
from qtrain.engine.engine import engine_of
from qtrain.layers.matmul.eight_bit import Rotated8Bit
from support.cases import crossed
from support.compare import relative_error
from support.experts import tiny_mixture
from support.fusing import assert_ran_fused
from support.graphs import graphs_on_the_cpu
from support.models import classifier_twins, trained, twins, with_adapters
from support.processes import ROOT
from support.runs import adapter_of, flags, write_model
from support.tokenizer import tiny_tokenizer

trl = pytest.importorskip("trl", minversion="1.20")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.usefixtures("own_accelerate_state")

PROMPTS = [f"Question {'no ' * index}{index}:" for index in range(8)]
PAIRS = [{"prompt": prompt, "chosen": " yes" * (1 + len(prompt) % 3), "rejected": " never"} for prompt in PROMPTS]
VOTES = [{"prompt": prompt, "completion": f" it is {n}", "label": n % 3 > 0} for n, prompt in enumerate(PROMPTS)]
SAMPLING = {"num_generations": 2, "max_completion_length": 5, "beta": 0.1}


def high_ids(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


OBJECTIVES = {
    "DPO": (PAIRS, {}, {}),
    "KTO": (VOTES, {}, {}),
    "GRPO": ([{"prompt": prompt} for prompt in PROMPTS], SAMPLING, {"reward_funcs": high_ids}),
}


def outcome(objective, model, folder, device, peft_config=None, settings=None, **inputs):
    """The losses, and how each trained tensor changed. Plain SGD makes that the sum of its gradients."""
    rows, options, more = OBJECTIVES.get(objective, (PAIRS, {}, {}))
    options = (
        options
        | (settings or {})
        | {"bf16": False, "max_steps": 4, "learning_rate": 0.02, "optim": "sgd", "logging_steps": 1}
    )
    options |= {"per_device_train_batch_size": 4, "use_cpu": device.type == "cpu", "report_to": []}
    arguments = getattr(trl, f"{objective}Config")(output_dir=str(folder), disable_tqdm=True, **options)
    inputs |= {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tiny_tokenizer()}
    trainer = getattr(trl, f"{objective}Trainer")(model, args=arguments, peft_config=peft_config, **inputs, **more)
    before = {name: tensor.detach().clone() for name, tensor in trained(trainer.model).items()}
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return losses, {name: (tensor.detach() - before[name]).cpu() for name, tensor in trained(trainer.model).items()}


def assert_same_outcome(actual, expected):
    assert actual[0] == pytest.approx(expected[0], rel=1e-4, abs=1e-6)
    for name, change in expected[1].items():
        assert change.norm() > 0 and relative_error(actual[1][name], change) < 2e-3, name


@pytest.mark.sampled
@pytest.mark.parametrize(("objective", "reference"), crossed(OBJECTIVES, ["the base", "an earlier adapter"]))
def test_replayed_steps_give_the_dense_models_adapter(objective, reference, device, tmp_path, monkeypatch):
    """TRL disables a new adapter for the reference. One that it is given, it copies, and then switches between."""
    graphs_on_the_cpu(monkeypatch.setattr)
    monkeypatch.setattr(sampling, "Rollout", rollouts := mock.Mock(wraps=sampling.Rollout))
    model, dense = twins(tmp_path / "base", device=device)
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    if reference != "the base":
        (model, dense), config = with_adapters(model, dense), None
    expected = outcome(objective, dense, tmp_path, device, copy.deepcopy(config))
    actual = outcome(objective, qtrain.optimize(model), tmp_path, device, config)

    assert_same_outcome(actual, expected)
    assert_ran_fused(model)
    graphs = engine_of(model).graphs
    assert graphs.recordings and len(graphs._setups) <= 3  # the policy's, the reference's, and one before they settle
    assert rollouts.called == (objective == "GRPO")


def test_the_reward_trainer_gives_the_dense_models_adapter(device, tmp_path, monkeypatch, shapes):
    graphs_on_the_cpu(monkeypatch.setattr)
    model, dense = classifier_twins(tmp_path / "base", device=device)
    config = peft.LoraConfig(target_modules="all-linear", task_type="SEQ_CLS")
    expected = outcome("Reward", dense, tmp_path, device, copy.deepcopy(config))
    assert_same_outcome(outcome("Reward", qtrain.optimize(model), tmp_path, device, config), expected)
    assert any("score" in name for name in expected[1]) and engine_of(model).graphs.recordings
    assert shapes == {(1, 128)}


# Two models keep the same channels in 16 bits only if their first batches are the same.
REFERENCES = [*itertools.product(["the base", "an earlier adapter"], [False, True]), ("a model of its own", False)]


@pytest.mark.sampled
@pytest.mark.parametrize(("reference", "is_precomputed"), REFERENCES)
def test_a_policy_and_its_reference_round_alike(reference, is_precomputed, device, tmp_path, monkeypatch):
    graphs_on_the_cpu(monkeypatch.setattr)
    model, dense = twins(tmp_path / "base", device=device)
    config, inputs = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"), {}
    if reference == "an earlier adapter":
        model, config = with_adapters(model, dense)[0].eval(), None
    elif reference == "a model of its own":
        inputs["ref_model"] = qtrain.optimize(copy.deepcopy(model), "int8")
    # In other batches, attention sums in another order, and a few codes flip.
    settings = {"precompute_ref_log_probs": is_precomputed, "train_sampling_strategy": "sequential"}
    losses, _ = outcome("DPO", qtrain.optimize(model, "int8"), tmp_path, device, config, settings, **inputs)
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5) != losses[-1]
    assert Rotated8Bit in engine_of(model).report().matmuls.values()
    assert not inputs or not engine_of(inputs["ref_model"]).graphs.pools.bytes  # which the policy would not count


@pytest.mark.parametrize("quantize", ["int4", "experts=int4,none"])
def test_vllm_is_refused_the_packed_weights(quantize, tmp_path):
    from trl.generation.vllm_generation import VLLMGeneration

    tiny_mixture().save_pretrained(tmp_path)
    model = peft.get_peft_model(qtrain.load(tmp_path, quantize), peft.LoraConfig(target_modules=["q_proj"]))
    sampler = mock.MagicMock(model=model, **{"_dist.is_fsdp": False})
    with pytest.raises(qtrain.QtrainError, match="use_vllm would give vLLM the packed weights"):
        list(VLLMGeneration._iter_model_params(sampler))


@pytest.mark.parametrize(("recipe", "measure"), [("dpo", "loss: 0.693"), ("grpo", "reward: 0.00")])
def test_a_recipe_trains_and_saves_an_adapter(recipe, measure, tmp_path, monkeypatch, capsys):
    write_model(tmp_path / "base", num_hidden_layers=1)
    given = flags(model=tmp_path / "base", quantize="none", max_steps=1, output_dir=tmp_path / "run")
    monkeypatch.setattr(sys, "argv", [f"{recipe}.py", *given])
    runpy.run_path(str(ROOT / "recipes" / f"{recipe}.py"), run_name="__main__")
    assert f"Held-out {measure} before" in capsys.readouterr().out and len(adapter_of(tmp_path / "run")) == 14
