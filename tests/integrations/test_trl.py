"""TRL's SFTTrainer over a qtrain model, judged by the same trainer over a dense float32 model with the same weights."""

from unittest import mock

import peft
import pytest
import torch

import qtrain
from qtrain.engine.engine import engine_of
from support.cases import crossed, slow
from support.compare import relative_error
from support.fusing import assert_ran_fused
from support.gguf_files import write_gguf
from support.graphs import graphs_on_the_cpu
from support.models import joined, tiny_model, trained, twins, with_adapters
from support.tokenizer import tiny_tokenizer

trl = pytest.importorskip("trl", minversion="1.20")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.usefixtures("own_accelerate_state")

ANSWERS = ["yes", "no, not at all", "perhaps so", "it is 7", "never", "ask me again later", "so it is", "why"]
TEXTS = [{"text": f"Question {index}: {answer}"} for index, answer in enumerate(ANSWERS)]
COMPLETIONS = [{"prompt": "Q" * (1 + index), "completion": f" {answer}"} for index, answer in enumerate(ANSWERS)]
CHATS = [{"messages": [{"role": "user", "content": "So?"}, {"role": "assistant", "content": a}]} for a in ANSWERS]
METRICS = ("loss", "grad_norm", "entropy", "mean_token_accuracy", "eval_loss", "eval_entropy")


def trainer_for(model, folder, device, rows=TEXTS, peft_config=None, **options):
    """Plain SGD makes an adapter's change the sum of its gradients."""
    options = {"bf16": False, "max_steps": 2, "learning_rate": 0.05, "optim": "sgd", "logging_steps": 1} | options
    arguments = trl.SFTConfig(
        folder, per_device_train_batch_size=2, use_cpu=device.type == "cpu", report_to=[], disable_tqdm=True, **options
    )
    data = datasets.Dataset.from_list(rows)
    inputs = {"train_dataset": data, "eval_dataset": data, "processing_class": tiny_tokenizer()}
    return trl.SFTTrainer(model, arguments, peft_config=peft_config, **inputs)


def outcome(trainer, **options):
    """What was logged, and how each trained tensor changed."""
    before = {name: tensor.detach().clone() for name, tensor in trained(trainer.model).items()}
    trainer.train(**options)
    trainer.evaluate()
    logged = [line[name] for line in trainer.state.log_history for name in METRICS if name in line]
    return logged, {name: (tensor.detach() - before[name]).cpu() for name, tensor in trained(trainer.model).items()}


def assert_same_outcome(actual, expected):
    assert actual[0] == pytest.approx(expected[0], rel=1e-4)
    assert actual[1].keys() == expected[1].keys()
    for name, change in expected[1].items():
        assert relative_error(actual[1][name], change) < 1e-3, name  # a difference of float32 weights


def cosine(actual, expected):
    return torch.cosine_similarity(joined(actual[1]), joined(expected[1]), dim=0)


@pytest.mark.sampled
@pytest.mark.filterwarnings("error:This training call runs transformers' own layers")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rows": COMPLETIONS, "gradient_accumulation_steps": 2, "loss_type": "dft"},
        {"rows": CHATS, "gradient_checkpointing": False},
        {"packing": True, "max_length": 48},
        slow({"padding_free": True, "max_length": None}),  # as packing is
    ],
    ids=["defaults", "completions", "chats", "packing", "padding_free"],
)
def test_training_and_evaluation_follow_the_dense_model(options, device, tmp_path):
    for fused in (False, True):
        torch.manual_seed(0)
        model, dense = with_adapters(*twins(tmp_path / "base", device=device))
        if not fused:
            expected = outcome(trainer_for(dense, tmp_path, device, **options))
        model = qtrain.optimize(model) if fused else model
        assert_same_outcome(outcome(trainer_for(model, tmp_path, device, **options)), expected)
    assert_ran_fused(model)


def test_its_steps_are_replayed(tmp_path, monkeypatch):
    graphs_on_the_cpu(monkeypatch.setattr)
    device, options = torch.device("cuda" if torch.cuda.is_available() else "cpu"), {"max_steps": 4}
    model, dense = with_adapters(*twins(tmp_path / "base", device=device))
    expected = outcome(trainer_for(dense, tmp_path, device, **options))
    assert_same_outcome(outcome(trainer_for(qtrain.optimize(model), tmp_path, device, **options)), expected)
    assert engine_of(model).graphs.recordings == 1


@pytest.mark.parametrize("fused", [False, True])
def test_packed_samples_do_not_see_each_other(fused, device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, device=device))
    packed = trainer_for(qtrain.optimize(model) if fused else model, tmp_path, device, packing=True, max_length=48)
    assert len(packed.eval_dataset) < len(TEXTS)
    apart = trainer_for(dense, tmp_path, device)
    assert packed.evaluate()["eval_loss"] == pytest.approx(apart.evaluate()["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_trainer_may_add_the_adapter(when, device, tmp_path):
    def trainer(base):
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        return trainer_for(base, tmp_path, device, peft_config=config)

    model, dense = twins(tmp_path, device=device)
    ours = trainer(qtrain.optimize(model) if when == "before" else model)
    if when == "after":
        qtrain.optimize(ours.model)
    assert_same_outcome(outcome(ours), outcome(trainer(dense)))
    assert_ran_fused(ours.model)


@pytest.mark.sampled
@pytest.mark.parametrize(("fused", "tied"), crossed([False, True], [False, True]))
def test_a_gguf_base_with_a_packed_head_trains_and_resumes(fused, tied, device, tmp_path):
    def adapted():
        torch.manual_seed(0)
        dense = write_gguf(tmp_path / "m.gguf", tie_word_embeddings=tied)
        model, dense = with_adapters(qtrain.load(tmp_path / "m.gguf", dtype=torch.float32, device=device), dense)
        assert isinstance(model.get_output_embeddings(), qtrain.QuantLinear)
        return qtrain.optimize(model) if fused else model, dense

    model, dense = adapted()
    expected = outcome(trainer_for(dense, tmp_path / "dense", device))
    assert_same_outcome(outcome(trainer_for(model, tmp_path / "run", device, save_steps=1)), expected)
    resumed = trainer_for(adapted()[0], tmp_path / "again", device)
    assert_same_outcome(outcome(resumed, resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1")), expected)


@pytest.mark.parametrize("compute", [None, slow("exact"), "auto", slow("int8")])
def test_trls_default_precision_keeps_adapters_in_float32(compute, device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, device=device, dtype=torch.bfloat16))
    expected = outcome(trainer_for(dense, tmp_path, device))
    model = qtrain.optimize(model, compute) if compute else model
    assert cosine(outcome(trainer_for(model, tmp_path, device, bf16=None)), expected) > 0.99
    assert {tensor.dtype for tensor in trained(model).values()} == {torch.float32}
    assert compute != "auto" or not engine_of(model).tuner.is_due


def test_a_budget_overrules_trls_default_checkpointing(device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, device=device))
    expected = outcome(trainer_for(dense, tmp_path, device))
    trainer = trainer_for(qtrain.optimize(model, memory_gib=1), tmp_path, device, gradient_checkpointing=True)
    with mock.patch("qtrain.fused.layer.recomputed", side_effect=AssertionError):
        assert_same_outcome(outcome(trainer), expected)


def test_a_rounded_head(device, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    base = qtrain.load(tmp_path, "lm_head=int8,nf4", torch.float32, device)
    model, dense = with_adapters(base, qtrain.merge(base))
    assert_same_outcome(outcome(trainer_for(model, tmp_path, device)), outcome(trainer_for(dense, tmp_path, device)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_loss_that_needs_the_logits(device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, device=device))
    trainers = (trainer_for(m, tmp_path, device, label_smoothing_factor=0.1) for m in (qtrain.optimize(model), dense))
    assert_same_outcome(*map(outcome, trainers))
