import json

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file

from support.cases import crossed
from support.compare import relative_error
from support.gptq import edited_tensors
from support.runs import metrics, qtrain_command, sums, write_model, write_rows
from support.tokenizer import CHATML, tiny_tokenizer
from support.trainer import with_two_layers


@with_two_layers
def test_follows_a_hand_written_peft_loop_with_a_short_last_step(train, dense_twin):
    folder = train("run", shuffle=False, packing=False, batch_size=2, grad_accum=2)

    torch.manual_seed(0)
    model = peft.get_peft_model(dense_twin, peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"))
    optimizer, tokenizer, losses, norms = (
        torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0),
        tiny_tokenizer(),
        [],
        [],
    )
    for first in (0, 4, 8):
        token_losses = []
        for row in sums(10)[first : first + 4]:
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": row["question"]}], add_generation_prompt=True
            )
            answer = tokenizer.encode(row["answer"] + "<|im_end|>")
            logits = model(torch.tensor([prompt["input_ids"] + answer])).logits[0, -len(answer) - 1 : -1]
            token_losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none"))
        (loss := torch.cat(token_losses).mean()).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()

    assert list(metrics(folder).values()) == pytest.approx(losses, rel=1e-4)
    assert list(metrics(folder, "grad_norm").values()) == pytest.approx(norms, rel=1e-3)
    saved, expected = load_file(folder / "adapter_model.safetensors"), peft.get_peft_model_state_dict(model)
    assert saved.keys() == expected.keys()
    assert all(relative_error(saved[name], tensor) < 0.01 for name, tensor in expected.items())


@pytest.mark.parametrize(
    "layout",
    [
        {"batch_size": 1, "grad_accum": 10},
        {"batch_size": 3, "grad_accum": 4, "gradient_checkpointing": True},
        {"batch_size": 5, "packing": True, "max_length": 200},
    ],
)
def test_the_same_rows_give_the_same_update_however_they_are_batched(train, layout):
    common = {"packing": False, "max_steps": 2}
    one_batch, other = train("one", **common, batch_size=10), train("other", **common | layout)
    for key in ("loss", "grad_norm"):
        assert metrics(other, key) == pytest.approx(metrics(one_batch, key), rel=1e-4)


def test_a_run_reports_and_records_itself(train, tmp_path, capsys):
    folder = train(
        "run", eval_data=tmp_path / "data.jsonl", max_steps=5, eval_steps=2, save_steps=1, trackers="tensorboard"
    )
    held_out = metrics(folder, "eval_loss")
    assert list(held_out) == [0, 2, 4, 5] and held_out[5] < held_out[0]
    assert all(list(metrics(folder, key)) == [1, 2, 3, 4, 5] for key in ("loss", "grad_norm", "tokens_per_s"))
    assert sorted(path.name for path in folder.glob("checkpoint*")) == ["checkpoint-4", "checkpoint-5"]
    assert list(folder.rglob("events.out.tfevents*"))
    assert yaml.safe_load((folder / "settings.yaml").read_text())["quantize"] == "none"
    printed = capsys.readouterr().out
    assert f"Before training: held-out loss {held_out[0]:.4f}" in printed and printed.count("Answer:") == 2

    qtrain_command("eval", adapter=folder, data=tmp_path / "data.jsonl", dtype="float32")
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(held_out[5], rel=1e-5)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [1, 2, 2, 2, 2]), ("linear", [1, 2, 2, 4 / 3, 2 / 3]), ("cosine", [1, 2, 2, 1.5, 0.5])],
)
def test_schedules(train, schedule, expected):
    folder = train("run", max_steps=5, warmup_steps=2, schedule=schedule, learning_rate=2e-3)
    assert [1e3 * rate for rate in metrics(folder, "learning_rate").values()] == pytest.approx(expected)


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
def test_other_architectures_train_packed(train, family, tmp_path, capsys):
    write_model(tmp_path / family, family, gptq=False)
    folder = train("run", model=tmp_path / family, eval_data=tmp_path / "data.jsonl", batch_size=2)
    first, last = metrics(folder, "eval_loss").values()
    assert last < first and len(metrics(folder)) == 3
    assert "each row holds one example" not in capsys.readouterr().err


def test_a_model_whose_documents_would_leak_trains_unpacked(train, tmp_path, capsys):
    write_model(tmp_path / "base", "roberta", gptq=False, is_decoder=True, pad_token_id=1)
    assert len(metrics(train("run", model=tmp_path / "base", batch_size=2))) == 5
    assert "would see each other in this model, so each row holds one example" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.gpu)])
def test_trained_weights_are_float32_in_a_16_bit_run(train, dtype, tmp_path):
    folder = train(
        "run", dtype=dtype, modules_to_save="lm_head,embed_tokens", eval_data=tmp_path / "data.jsonl", epochs=4
    )
    assert {tensor.dtype for tensor in load_file(folder / "adapter_model.safetensors").values()} == {torch.float32}
    first, last = metrics(folder, "eval_loss").values()
    assert last < first


@pytest.mark.sampled
@pytest.mark.parametrize(("tied", "untrained"), crossed([False, True], ["zero", "alike"]))
def test_chat_tokens_that_a_base_model_never_learnt_are_trained(train, tied, untrained, tmp_path, capsys):
    write_model(tmp_path / "base", tie_word_embeddings=tied)
    tiny_tokenizer(chat_template=None).save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "chat_template.jinja").unlink()
    (tmp_path / "chat.jinja").write_text(CHATML)
    with edited_tensors(tmp_path / "base") as tensors:
        tensors["model.embed_tokens.weight"][:3] = 0 if untrained == "zero" else 0.1

    folder = train(
        "run", model=tmp_path / "base", chat_template=tmp_path / "chat.jinja", eval_data=tmp_path / "data.jsonl"
    )
    assert "never learnt the tokens <|im_start|>, <|im_end|>" in capsys.readouterr().err
    if tied:
        with pytest.raises(SystemExit, match="add embed_tokens to modules_to_save"):
            train("head", model=tmp_path / "base", chat_template=tmp_path / "chat.jinja", modules_to_save="lm_head")
    qtrain_command("merge", adapter=folder, output_dir=tmp_path / "merged")
    start, end = load_file(tmp_path / "merged" / "model.safetensors")["model.embed_tokens.weight"][1:3]
    assert not torch.allclose(start, end, atol=1e-3)
    qtrain_command("eval", model=tmp_path / "merged", data=tmp_path / "data.jsonl", dtype="float32")
    merged_loss = json.loads(capsys.readouterr().out.splitlines()[-1])["loss"]
    assert merged_loss == pytest.approx(list(metrics(folder, "eval_loss").values())[-1], rel=1e-4)


def test_a_loss_that_is_not_finite_stops_the_run_and_reaches_no_checkpoint(train, tmp_path, monkeypatch):
    monkeypatch.setattr("qtrain.checkpoints.tensors.is_finite", lambda _: True)  # the NaN stands for an overflow
    with edited_tensors(tmp_path / "model") as tensors:
        tensors["model.embed_tokens.weight"][tiny_tokenizer().convert_tokens_to_ids("9")] = torch.nan
    with pytest.raises(SystemExit, match="step 10: the loss is nan"):
        train("run", shuffle=False, packing=False, save_steps=1)
    adapter = load_file(tmp_path / "run" / "checkpoint-9" / "adapter_model.safetensors")
    assert all(tensor.isfinite().all() for tensor in adapter.values())
    assert not (tmp_path / "run" / "checkpoint-10").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rate": 0}, "learning_rate is 0"),
        ({"learning_rate": "fast"}, "learning_rate"),
        ({"batch_size": -1}, "batch_size is -1"),
        ({"lora_dropout": 1}, "lora_dropout"),
        ({"lerning_rate": 1}, "lerning_rate"),
        ({"compute": "fast"}, "compute"),
        ({"quantize": "int4"}, "quantized already"),
        ({"target_modules": "q_proj,vproj"}, "target_modules names vproj"),
        ({"target_modules": "input_layernorm"}, "PEFT cannot add"),
        ({"modules_to_save": "mlp"}, "quantized and cannot be trained"),
        ({"target_modules": "all-linear,lm_head"}, "all-linear only on its own"),
        ({"seed": 2**40}, "seed must be"),
        ({"eval_data": ""}, "eval_data is empty"),
        ({"chat_template": "absent.jinja"}, "No such file.*absent.jinja"),
        ({"data_split": "test"}, "data_split is test, but .*data.jsonl has no splits"),
        ({"eval_split": "validation"}, "eval_split is validation, but .*pass --eval_data"),
        ({"data_subset": "main"}, "data_subset is main, but .*data.jsonl has no subsets"),
        ({"data": "null", "data_subset": "main"}, "data_subset is main, but .*pass --data"),
        ({"encoding": "hex"}, "encoding is 'hex'"),
        ({"trackers": "abacus"}, "trackers names abacus"),
        ({"encoding": "morse"}, "encoding is 'morse'"),
        ({"eval_data": "absent.jsonl"}, "absent.jsonl: there is no such file"),
        ({"max_length": 8}, "max_length=8"),
    ],
)
def test_a_bad_setting_is_named_and_nothing_is_written(train, settings, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        train("run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_saved_data_set_refuses_the_parts_that_it_cannot_have(train, tmp_path):
    datasets, saved = pytest.importorskip("datasets"), tmp_path / "saved"
    datasets.DatasetDict(extra=datasets.Dataset.from_list(sums(4))).save_to_disk(saved)
    with pytest.raises(SystemExit, match="extra has no splits"):
        train("run", data=saved / "extra", data_split="test")
    with pytest.raises(SystemExit, match="saved has no subsets"):
        train("run", data=saved, data_split="extra", data_subset="main")
    assert (train("run", data=saved, data_split="extra", max_steps=1) / "adapter_config.json").exists()


def test_a_subset_may_be_meant_for_one_source_alone(train, tmp_path):
    pytest.importorskip("datasets")
    (folder := tmp_path / "set").mkdir()
    write_rows(folder / "sums.jsonl", sums(4))
    card = {"configs": [{"config_name": "sums", "data_files": [{"split": "test", "path": "sums.jsonl"}]}]}
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
    assert (train("run", eval_data=folder, data_subset="sums", max_steps=1) / "adapter_config.json").exists()


def test_data_with_no_targets_is_an_error(train, tmp_path):
    with pytest.raises(SystemExit, match="nothing to train on"):
        train("run", data=write_rows(tmp_path / "empty.jsonl", [{"question": "Why?", "answer": ""}]))


def test_flags_override_a_config_file_and_a_runs_settings_are_one(train, tmp_path):
    (tmp_path / "config.yaml").write_text("max_steps: 3\nweight_decay: 1e-2\ntarget_modules: [q_proj]\n")
    first = train("first", "--config", str(tmp_path / "config.yaml"), "--rslora", max_steps=2)
    recorded = yaml.safe_load((first / "settings.yaml").read_text())
    assert [recorded[key] for key in ("max_steps", "weight_decay", "target_modules", "rslora")] == [
        2,
        0.01,
        ["q_proj"],
        True,
    ]

    qtrain_command("train", config=first / "settings.yaml", output_dir=tmp_path / "second")
    assert metrics(tmp_path / "second") == pytest.approx(metrics(first), rel=1e-5)
