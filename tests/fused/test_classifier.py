"""Sequence classifiers load, train fused and merge."""

import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification

import qtrain
from qtrain.engine.engine import engine_of
from qtrain.engine.host_embedding import can_move_embedding
from qtrain.layers.matmul.eight_bit import Rotated8Bit
from support.cases import slow
from support.models import (
    assert_as_dense,
    classifier_twins,
    joined,
    loss_and_gradients,
    random_ids,
    tiny_model,
    with_adapters,
)
from support.runs import qtrain_command, write_model
from support.shared import fixture_folder
from sweep_models import dense_model

pytestmark = pytest.mark.filterwarnings("error:qtrain.optimize left", "error:This training call")

MASK = torch.tensor([[0] * 9 + [1] * 11, [1] * 20, [1] * 4 + [0] * 16])


def batch(labels=(2, 0, 1)):
    return {"input_ids": random_ids(3, 20).where(MASK == 1, 1), "attention_mask": MASK, "labels": torch.tensor(labels)}


def adapted(folder, *args, **options):
    return with_adapters(*classifier_twins(folder, *args, **options), task_type="SEQ_CLS")


@pytest.mark.parametrize("family", ["llama", "gemma3_text", *map(slow, ["qwen3", "mistral", "gpt_neox"])])
def test_it_trains_fused_with_the_dense_models_gradients(family, shapes, device, tmp_path):
    model, dense = adapted(tmp_path, family, 3, device)
    qtrain.optimize(model, cuda_graphs=False).gradient_checkpointing_enable()
    assert_as_dense(model, dense, **(inputs := batch()))
    assert shapes == {(1, 35)} and not engine_of(model).report().unfused

    exact, rounded = (loss_and_gradients(qtrain.optimize(model, mode), **inputs)[1] for mode in ("exact", "int8"))
    assert 0.95 < torch.cosine_similarity(joined(exact), joined(rounded), dim=0) < 1
    assert_as_dense(qtrain.optimize(model, memory_gib=1), dense, **inputs)


def test_its_head_does_not_tie_the_embedding_to_the_gpu(tmp_path):
    assert can_move_embedding(classifier_twins(tmp_path, tie_word_embeddings=True)[0])


@torch.no_grad()
def test_it_merges_into_a_checkpoint_that_loads_again(tmp_path):
    model, dense = (each.eval() for each in adapted(tmp_path / "base", tie_word_embeddings=True))
    inputs = batch() | {"labels": None}
    qtrain.merge(qtrain.optimize(model)).save_pretrained(merged := tmp_path / "merged")
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(qtrain.load(tmp_path / "base", num_labels=1), tmp_path / "adapter")
    for each in (AutoModelForSequenceClassification.from_pretrained(merged), qtrain.load(merged), again):
        torch.testing.assert_close(each(**inputs).logits, dense(**inputs).logits, atol=1e-4, rtol=0)

    rounded = qtrain.optimize(qtrain.load(merged, quantize="int8", num_labels=1), "int8")
    torch.testing.assert_close(rounded(**inputs).logits, qtrain.merge(rounded)(**inputs).logits, atol=1e-4, rtol=0)
    assert type(rounded.score) is torch.nn.Linear and Rotated8Bit not in engine_of(rounded).report().matmuls.values()
    with pytest.raises(qtrain.QtrainError, match="num_labels is 2, but this classifier has 1"):
        qtrain.load(merged, num_labels=2)


def test_a_new_head_is_the_same_at_every_load(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    first, second = (qtrain.load(tmp_path, num_labels=2).score.weight for _ in range(2))
    assert torch.equal(first, second) and 0.05 < first.std() < 0.2


@pytest.mark.usefixtures("stock_qwen3_5_on_the_cpu")
@pytest.mark.parametrize("family", ["gemma3", *map(slow, ["qwen3_5", "qwen3_5_text", "qwen3_moe"])])
def test_towers_hybrids_and_mixtures(family, tmp_path):
    dense_model(family).save_pretrained(tmp_path)
    model, ids = qtrain.load(tmp_path, num_labels=2), random_ids(1, 9)
    hidden = qtrain.load(tmp_path).base_model(input_ids=ids).last_hidden_state
    for each in (qtrain.merge(model), qtrain.optimize(model)):
        torch.testing.assert_close(each(input_ids=ids).logits, model.score(hidden[:, -1]), atol=1e-4, rtol=0)


def test_a_gguf_file_becomes_one():
    path, ids = min(fixture_folder("gguf-q4_k_m").glob("*.gguf")), random_ids(1, 9)
    model = qtrain.load(path, num_labels=1)
    hidden = qtrain.load(path).base_model(input_ids=ids).last_hidden_state
    torch.testing.assert_close(qtrain.merge(model)(input_ids=ids).logits, model.score(hidden[:, -1]), atol=1e-4, rtol=0)


def test_a_row_is_never_scored_at_its_padding(tmp_path):
    model = qtrain.optimize(classifier_twins(tmp_path, pad_token_id=0)[0])
    with pytest.raises(qtrain.QtrainError, match="The config's pad_token_id is 0"):
        model(**batch())


def test_what_cannot_be_done_is_refused(tmp_path):
    write_model(base := tmp_path / "base")
    for labels in (0, 1.5, True):
        with pytest.raises(qtrain.QtrainError, match="must be a whole number above 0"):
            qtrain.load(base, num_labels=labels)
    model = peft.get_peft_model(qtrain.load(base, num_labels=1), peft.LoraConfig(task_type="SEQ_CLS"))
    with pytest.raises(qtrain.QtrainError, match="choose exact or int8"):
        qtrain.optimize(model, "auto")

    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(SystemExit, match="a classifier's adapter"):
        qtrain_command("merge", adapter=tmp_path / "adapter", output_dir=tmp_path / "merged")
    qtrain.merge(model).save_pretrained(base)
    with pytest.raises(SystemExit, match="this is a sequence classifier"):
        qtrain_command("generate", model=base, prompt="Hello")

    dense_model("lfm2").save_pretrained(tmp_path / "other")
    with pytest.raises(qtrain.QtrainError, match="transformers has no sequence classifier for lfm2"):
        qtrain.load(tmp_path / "other", num_labels=1)
