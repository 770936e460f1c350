"""An adapter knows its base, its data's layout and its length, and gives away no path."""

import json
import pickle
import shlex
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GenerationConfig, Trainer, TrainingArguments

import qtrain
from support.cases import slow
from support.compare import relative_error
from support.gptq import edited_json
from support.models import random_ids, trained
from support.runs import metrics, qtrain_command, sums, write_model, write_rows
from support.tokenizer import tiny_tokenizer


def tuned(base):
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    for parameter in trained(model).values():
        parameter.data.normal_(0, 0.05)
    return model


@torch.no_grad()
def assert_merges_to(model, folder, /, **settings):
    qtrain_command("merge", **settings, dtype="float32", output_dir=folder)
    ids = random_ids()
    assert relative_error(AutoModelForCausalLM.from_pretrained(folder)(ids).logits, model(ids).logits) < 1e-4


def change_one_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.input_layernorm.weight"][7] += 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def change_config(folder):
    with edited_json(folder / "config.json") as config:
        config["rope_parameters"]["rope_theta"] = 500.0


@pytest.fixture
def loss_of(capsys):
    def run(**settings):
        capsys.readouterr()
        qtrain_command("eval", dtype="float32", **settings)
        return json.loads(capsys.readouterr().out)["loss"]

    return run


@pytest.mark.parametrize("quantize", ["int4", {"layers.[0,1].mlp": "int8", "q_proj": None, "*": "nf4"}])
def test_an_adapter_saved_from_python_knows_its_rounding_and_stops(quantize, tmp_path, capsys):
    write_model(tmp_path / "dense", gptq=False)
    model = tuned(qtrain.load(tmp_path / "dense", quantize, device="cpu"))
    model.generation_config.eos_token_id = [2, 9]
    model.save_pretrained(tmp_path / "adapter")
    assert_merges_to(model, tmp_path / "merged", adapter=tmp_path / "adapter")
    assert GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id == [2, 9]
    assert "--quantize none merges onto the original ones" in capsys.readouterr().out


def test_a_run_merges_onto_the_original_weights_and_names_the_rounded(train, tmp_path, capsys):
    dense = write_model(tmp_path / "dense", gptq=False)
    run = train("run", model=tmp_path / "dense", quantize="nf4", max_steps=2)
    assert_merges_to(peft.PeftModel.from_pretrained(dense, run), tmp_path / "merged", adapter=run)
    assert "original weights; --quantize nf4 gives the very model that was trained" in capsys.readouterr().out
    trained_model = peft.PeftModel.from_pretrained(qtrain.load(tmp_path / "dense", "nf4", device="cpu"), run)
    assert_merges_to(trained_model, tmp_path / "rounded", adapter=run, quantize="nf4")


def test_every_way_of_saving_writes_the_record(tmp_path):
    write_model(tmp_path / "dense", gptq=False)
    model = tuned(qtrain.load(tmp_path / "dense", "int4", device="cpu"))
    model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"]))
    Trainer(model, TrainingArguments(tmp_path / "trainer", use_cpu=True)).save_model()
    native = qtrain.load(tmp_path / "dense", "int4", device="cpu")
    native.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    native.save_pretrained(tmp_path / "native")
    for name in ("trainer", "trainer/second", "native"):
        assert json.loads((tmp_path / name / "qtrain.json").read_text())["quantize"] == "int4"


def test_an_adapter_that_is_taken_further_records_its_new_base(train, tmp_path):
    write_model(tmp_path / "dense", gptq=False)
    run = train("run", model=tmp_path / "dense", max_steps=1)
    base = qtrain.load(shutil.copytree(tmp_path / "dense", tmp_path / "copy"), "nf4", device="cpu")
    peft.PeftModel.from_pretrained(base, run, is_trainable=True).save_pretrained(run)
    assert json.loads((run / "qtrain.json").read_text())["quantize"] == "nf4"


def test_a_hub_id_is_not_taken_for_a_folder_near_the_adapter(hub, tmp_path):
    write_model(tmp_path / "base", gptq=False)
    hub.push("owner/base", tmp_path / "base")
    model = tuned(qtrain.load("owner/base", device="cpu"))
    model.save_pretrained(adapter := tmp_path / "owner" / "base", save_embedding_layers=False)
    (adapter / "qtrain.json").unlink()
    assert_merges_to(model, tmp_path / "merged", adapter=adapter)


def test_the_record_stays_with_its_own_base(tmp_path):
    other = write_model(tmp_path / "dense", gptq=False)
    model = tuned(pickle.loads(pickle.dumps(qtrain.load(tmp_path / "dense", device="cpu"))))
    model.save_pretrained(tmp_path / "own")
    other.name_or_path = "another"
    with pytest.warns(UserWarning, match="renamed"):
        reused = peft.get_peft_model(other, model.peft_config["default"])
    reused.save_pretrained(tmp_path / "other", save_embedding_layers=False)
    assert [(tmp_path / name / "qtrain.json").exists() for name in ("own", "other")] == [True, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [(change_one_weight, "its weights are others"), (change_config, "rope_theta was 10000.0 and is now 500.0")],
)
def test_every_command_refuses_another_base(change, message, train, tmp_path):
    run, data = train("run", max_steps=1), tmp_path / "data.jsonl"
    change(tmp_path / "model")
    with pytest.raises(SystemExit, match=message):
        train("run", "--resume", max_steps=2)
    shutil.rmtree(run / "checkpoint-1")
    for command, settings in {
        "eval": {"data": data},
        "generate": {"prompt": "1 + 1?"},
        "calibrate-kv": {"data": data, "bits": 2, "output": tmp_path / "kv.safetensors"},
        "merge": {"output_dir": tmp_path / "merged"},
    }.items():
        with pytest.raises(SystemExit, match=f"{message}.*--allow_other_base"):
            qtrain_command(command, adapter=run, **settings)
    qtrain_command("merge", "--allow_other_base", adapter=run, output_dir=tmp_path / "merged")


def test_a_copy_that_was_moved_and_saved_again_is_the_same_base(train, tmp_path, loss_of):
    dense = write_model(tmp_path / "dense", gptq=False)
    with edited_json(tmp_path / "dense" / "config.json") as config:
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    run = train("run", model=tmp_path / "dense", eval_data=tmp_path / "data.jsonl", max_steps=1)
    dense.config.use_cache = False
    dense.save_pretrained(tmp_path / "copy", max_shard_size="100KB")
    shutil.rmtree(tmp_path / "dense")
    assert loss_of(adapter=run, model=tmp_path / "copy") == pytest.approx(metrics(run, "eval_loss")[1], rel=1e-3)
    with pytest.raises(SystemExit, match="which is not there now; pass --model"):
        loss_of(adapter=run)


def test_an_adapter_without_a_tokenizer_needs_its_bases(tmp_path):
    write_model(tmp_path / "dense", gptq=False)
    tuned(qtrain.load(tmp_path / "dense", device="cpu")).save_pretrained(tmp_path / "adapter")
    tiny_tokenizer(adds="<s> $A").save_pretrained(tmp_path / "dense")
    with pytest.raises(SystemExit, match="its tokenizer is another"):
        qtrain_command("generate", adapter=tmp_path / "adapter", prompt="Hello")


@pytest.mark.parametrize("change", [{"format_version": 2}, {"base": None}, {"stop_tokens": ["2"]}, {"more": 1}])
def test_a_damaged_record_is_named(change, train):
    with edited_json((run := train("run", max_steps=1)) / "qtrain.json") as record:
        record |= change
    with pytest.raises(SystemExit, match=r"qtrain\.json (is damaged|has format version 2)"):
        qtrain_command("generate", adapter=run, prompt="Hello")


def test_an_adapter_stays_with_its_revision(hub, train, tmp_path):
    write_model(tmp_path / "first", gptq=False)
    commit = hub.push("owner/base", tmp_path / "first", branch="first")
    write_model(tmp_path / "second", gptq=False)
    hub.push("owner/base", tmp_path / "second")

    model = tuned(qtrain.load("owner/base", device="cpu", revision="first"))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").revision == commit
    (tmp_path / "adapter" / "qtrain.json").unlink()  # as another tool's
    hub.push("owner/adapter", tmp_path / "adapter")
    assert_merges_to(model, tmp_path / "merged", adapter="owner/adapter")
    assert_merges_to(model, tmp_path / "named", adapter="owner/adapter", model="owner/base")

    run = train("run", model="owner/base", max_steps=1)
    hub.push("owner/base", tmp_path / "first")
    qtrain_command("train", "--resume", output_dir=run, max_steps=2)
    assert len(metrics(run)) == 2 and "model: owner/base\n" in (run / "settings.yaml").read_text()
    with pytest.raises(SystemExit, match="its weights are others"):
        qtrain_command("generate", adapter=run, model="owner/base@main", prompt="Hello")


def test_a_run_that_went_on_and_stopped_gives_its_latest_adapter(train, tmp_path, loss_of):
    settings = {"eval_data": tmp_path / "data.jsonl"}
    shutil.copytree(train("longer", **settings, max_steps=1), stopped := tmp_path / "stopped")
    longer = train("longer", "--resume", **settings, max_steps=3)
    shutil.copytree(longer / "checkpoint-3", stopped / "checkpoint-3")
    shutil.rmtree(longer / "checkpoint-3")  # as one would a damaged one
    for run in (stopped, longer):
        assert loss_of(adapter=run) == pytest.approx(metrics(longer, "eval_loss")[3], rel=1e-3)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"prompt": "It's 'order' 7:\n", "completion": "sent"}, "sent"),
        ({"question": "Where's $7?", "answer": "sent"}, "sent"),
        ({"system": "Shout.", "question": "Where?", "answer": "SENT"}, "SENT"),
        ({"text": "Order 7 was sent"}, "was sent"),
    ],
)
def test_the_line_to_try_gives_the_trained_answer(row, answer, train, tmp_path, capsys):
    train("run", data=write_rows(tmp_path / "one.jsonl", [row]), max_steps=40)
    line = capsys.readouterr().out.partition("Try it")[2].partition("Export it")[0]
    qtrain_command(*shlex.split(line)[1:], dtype="float32")
    assert capsys.readouterr().out == answer + "\n"


def test_a_run_stops_where_its_turns_end(train, tmp_path):
    (tmp_path / "model" / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.5}')
    run = train("run", max_steps=1)
    for folder in (run, run / "checkpoint-1"):
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [0, 2]


def test_eval_reads_data_as_the_run_did(train, tmp_path, loss_of):
    rows = write_rows(tmp_path / "own.jsonl", [{"q": "Go.", "a": "yes " * 40}, {"q": "Stop.", "a": "no"}])
    run = train("run", data=rows, eval_data=rows, columns="question=q,answer=a", max_length=64, max_steps=1)
    for settings in ({}, {"data": rows, "columns": "question=q,answer=a"}):
        assert loss_of(adapter=run, **settings) == pytest.approx(metrics(run, "eval_loss")[1], rel=1e-3)
    with pytest.raises(SystemExit, match="no held-out data to score; pass --data"):
        loss_of(adapter=train("unmeasured", max_steps=1))


def test_a_run_holds_no_path_that_was_not_typed_and_works_from_anywhere(tmp_path, monkeypatch):
    (home := tmp_path / "alice").mkdir()
    monkeypatch.chdir(home)
    write_model(Path("models/base"), gptq=False)
    with edited_json(Path("models/base/config.json")) as config:
        config["_name_or_path"] = str(home / "older")
    write_rows(Path("rows.jsonl"), sums(3))
    qtrain_command("train", model="models/base", data="rows.jsonl", eval_data="rows.jsonl", max_steps=1)

    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("Another project's.")
    qtrain_command("train", "--resume", output_dir=(run := home / "runs" / "run-1"), max_steps=2)
    qtrain_command("eval", adapter=run)
    assert [path for path in run.rglob("*") if path.is_file() and b"alice" in path.read_bytes()] == []
    assert peft.PeftConfig.from_pretrained(run).base_model_name_or_path == "models/base"
    assert "base_model:" not in (run / "README.md").read_text()  # the Hub would take the path for an id


@pytest.mark.parametrize(
    ("command", "value", "message"),
    [
        ("generate", torch.nan, "holds NaN"),
        *(slow(command, torch.nan, "holds NaN") for command in ("eval", "merge")),
        *((command, 1e30, "NaN|nan|damaged|cannot merge") for command in ("generate", "eval", "merge")),
    ],
)
def test_a_broken_adapter_is_an_error(command, value, message, train, tmp_path):
    path = train("run", max_steps=1) / "adapter_model.safetensors"
    save_file({name: torch.full_like(tensor, value) for name, tensor in load_file(path).items()}, path)
    settings = {
        "generate": {"prompt": "Hello", "temperature": 1},
        "eval": {"data": tmp_path / "data.jsonl"},
        "merge": {"output_dir": tmp_path / "merged"},
    }
    with pytest.raises(SystemExit, match=message):
        qtrain_command(command, adapter=path.parent, **settings[command])


@pytest.mark.parametrize(
    ("given", "written"), [({}, "32"), ({"lora_alpha": 16}, "16"), ({"lora_alpha": 0.5}, "0.5")], ids=str
)
def test_a_whole_alpha_is_written_as_an_integer(train, given, written):
    folder = train("run", max_steps=1, **given)
    assert repr(json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]) == written
