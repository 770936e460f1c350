import json
import math
import re

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from qtrain.training.adapter_files import save_adapter
from support.gptq import edited_json
from support.models import tiny_model, twins, with_adapters
from support.processes import ROOT, run_python
from support.quip import write_official_folder
from support.ranks import run_program
from support.runs import flags, metrics, qtrain_command, sums, write_model, write_rows
from support.tokenizer import tiny_tokenizer


def test_data_prints_a_line_for_each_example(dense_twin, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Say: ", "completion": "no"}, {"text": ""}])
    qtrain_command("data", model=tmp_path / "model", data=rows)
    printed = capsys.readouterr()
    assert json.loads(printed.out) == {"text": "Say: no<|im_end|>", "trained": "no<|im_end|>"}
    assert "1 examples, 8 tokens, 3 of them trained" in printed.err and "rows.jsonl, line 2" in printed.err


@pytest.mark.parametrize(
    "in_yaml",
    [None, "columns: prompt=Frage,completion=Die Antwort", "columns: {prompt: Frage, completion: Die Antwort}"],
)
def test_columns_are_named_by_flag_or_in_yaml(in_yaml, tmp_path, capsys):
    write_model(tmp_path / "model", gptq=False)
    (tmp_path / "rows.csv").write_text("Export\nfrage;DIE ANTWORT;completion\nSay: ;no;other\n")
    (tmp_path / "job.yaml").write_text(in_yaml or "")
    flag = {} if in_yaml else {"columns": "prompt=Frage, completion=Die Antwort"}
    qtrain_command("data", config=tmp_path / "job.yaml", model=tmp_path / "model", data=tmp_path / "rows.csv", **flag)
    printed = capsys.readouterr()
    assert json.loads(printed.out) == {"text": "Say: no<|im_end|>", "trained": "no<|im_end|>"}
    assert "columns not used: completion" in printed.err


def test_columns_apply_to_eval_data_too(train, tmp_path):
    renamed = write_rows(tmp_path / "own.jsonl", [{"q": row["question"], "a": row["answer"]} for row in sums(10)])
    usual = train("usual", eval_data=tmp_path / "data.jsonl", max_steps=1)
    own = train("own", data=renamed, eval_data=renamed, columns="question=q,answer=a", max_steps=1)
    assert metrics(own, "eval_loss") == pytest.approx(metrics(usual, "eval_loss"), rel=1e-3)


@pytest.mark.parametrize("command", ["train", "eval", "generate", "merge", "merge source"])
def test_a_tokenizer_that_outruns_the_embeddings_is_named(command, tmp_path):
    write_model(tmp_path / "model", gptq=False, vocab_size=8)
    rows, out = write_rows(tmp_path / "rows.jsonl", sums(2)), tmp_path / "out"
    settings = {
        "train": {"data": rows, "output_dir": out},
        "eval": {"data": rows},
        "generate": {"prompt": "Hello"},
        "merge": {"output_dir": out},
        "merge source": {"eval_data": rows, "output_dir": out, "format": "source", "quantize": "int4"},
    }
    with pytest.raises(SystemExit, match="ids beyond the model's 8 embeddings"):
        qtrain_command(command.split()[0], model=tmp_path / "model", **settings[command])
    assert not out.exists()


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("config.json", {"max_position_embeddings": 256.0, "pad_token_id": -1}),
        ("generation_config.json", {"pad_token_id": -1, "length_penalty": 1.2, "early_stopping": True, "top_h": 0.5}),
        ("generation_config.json", {"num_beams": 2, "num_return_sequences": 2, "no_repeat_ngram_size": 1}),
    ],
)
def test_a_bases_odd_settings_change_no_greedy_answer_and_stop_no_merge(file, fields, dense_twin, tmp_path, capsys):
    def answer(name, temperature=0):
        qtrain_command(
            "generate",
            model=tmp_path / name,
            prompt="1 + 1",
            max_new_tokens=30,
            temperature=temperature,
            dtype="float32",
        )
        return capsys.readouterr().out

    expected, path = answer("model"), tmp_path / "model" / file
    (tmp_path / "model" / "generation_config.json").unlink(missing_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))
    assert answer("model") == answer("model", temperature=1e-40) == expected
    qtrain_command("merge", model=tmp_path / "model", output_dir=tmp_path / "merged", dtype="float32")
    saved = json.loads((tmp_path / "merged" / "generation_config.json").read_text())
    assert saved.get("num_beams") == fields.get("num_beams") and "length_penalty" not in saved


def test_a_file_given_as_the_adapter_is_named(train, tmp_path):
    file = train("run", max_steps=1) / "adapter_model.safetensors"
    with pytest.raises(SystemExit, match=r"safetensors: this is a file; give the adapter's folder"):
        qtrain_command("generate", model=tmp_path / "model", adapter=file, prompt="Hello")


def test_eval_steps_with_nothing_to_evaluate_is_named(train, capsys):
    train("run", max_steps=1, eval_steps=1)
    assert "eval_steps is set, but there is no eval_data" in capsys.readouterr().err


def test_a_template_that_is_not_utf_8_is_named(tmp_path):
    write_model(tmp_path / "model", gptq=False)
    (tmp_path / "chat.jinja").write_text("{{ messages }}", "utf-16")
    with pytest.raises(SystemExit, match=r"chat\.jinja is not UTF-8 text"):
        qtrain_command("data", model=tmp_path / "model", chat_template=tmp_path / "chat.jinja")


def test_eval_gives_the_dense_models_loss(dense_twin, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("Some words to predict.")
    qtrain_command("eval", model=tmp_path / "model", data=tmp_path / "text.txt", dtype="float32")
    ids = torch.tensor([tiny_tokenizer().encode("Some words to predict.<|im_end|>")])
    loss = dense_twin(ids, labels=ids).loss.item()
    expected = {"loss": loss, "perplexity": math.exp(loss), "tokens": ids.numel() - 1}
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, rel=1e-4)


def test_the_2_bit_recipe_over_an_official_folder_with_no_tokenizer(dense_twin, tmp_path, capsys):
    write_official_folder(tiny_model(intermediate_size=192, max_position_embeddings=2048), base := tmp_path / "quip")
    with edited_json(base / "config.json") as config:
        config["_name_or_path"] = str(tmp_path / "model")
    rows, run = write_rows(tmp_path / "rows.jsonl", sums(8)), tmp_path / "run"
    recipe = ROOT / "recipes" / "quip_2bit.yaml"
    qtrain_command("train", config=recipe, model=base, data=rows, eval_data=rows, max_steps=12, output_dir=run)
    qtrain_command("merge", adapter=run, output_dir=tmp_path / "merged")
    capsys.readouterr()

    qtrain_command("eval", model=tmp_path / "merged", data=rows)
    before, after = metrics(run, "eval_loss").values()
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(after, rel=0.01) and after < before - 0.1


@pytest.mark.parametrize("command", ["merge", "quantize"])
def test_a_folder_that_cannot_be_replaced_is_refused_at_the_start(command, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    (tmp_path / "left" / "over.partial").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "empty")
    more = {"adapter": "absent"} if command == "merge" else {"data": "absent", "method": "gptq", "bits": 4}
    for folder in (".", tmp_path / "left"):
        with pytest.raises(SystemExit, match="name a new folder inside it"):
            qtrain_command(command, model="absent", output_dir=folder, **more)


def test_generate_and_merge_can_use_the_base_that_the_run_rounded(train, tmp_path, capsys):
    write_model(tmp_path / "dense", gptq=False)
    rows = write_rows(tmp_path / "one.jsonl", [{"question": "007: yes", "answer": "null"}])
    folder = train("run", model=tmp_path / "dense", data=rows, eval_data=rows, max_steps=30)
    capsys.readouterr()
    qtrain_command("generate", adapter=folder, prompt="007: yes")
    assert capsys.readouterr().out == "null\n"

    qtrain_command("merge", adapter=folder, quantize="int4", output_dir=tmp_path / "merged")
    assert float(re.search(r"logit gap.*: (\S+)", capsys.readouterr().out)[1]) < 1e-4
    merged, tokenizer = (kind.from_pretrained(tmp_path / "merged") for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "007: yes"}], add_generation_prompt=True)
    ids = torch.tensor([prompt["input_ids"] + tokenizer.encode("null<|im_end|>")])
    loss = merged(ids, labels=ids.masked_fill(torch.arange(ids.numel()) < ids.numel() - 5, -100)).loss
    assert loss.item() == pytest.approx(metrics(folder, "eval_loss")[30], rel=1e-3)

    with pytest.raises(SystemExit, match="not empty"):
        qtrain_command("merge", adapter=folder, output_dir=tmp_path / "merged")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}, "no place for _orig_mod"),
        (lambda tensors: dict(list(tensors.items())[1:]), "it lacks"),
        (lambda tensors: {name: tensor[1:].clone() for name, tensor in tensors.items()}, "has shape"),
    ],
)
def test_an_adapter_that_does_not_fit_is_an_error(train, change, message):
    path = train("run", max_steps=1) / "adapter_model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)
    with pytest.raises(SystemExit, match=message):
        qtrain_command("generate", adapter=path.parent, prompt="Hello")


def test_a_compiled_model_saves_plain_keys(tmp_path):
    model, dense = with_adapters(*twins(tmp_path / "base"))
    save_adapter(torch.compile(model, backend="eager"), tmp_path / "adapter")
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    torch.testing.assert_close(saved, peft.get_peft_model_state_dict(dense))


def test_the_recipe_under_accelerate_gives_an_adapter_for_stock_peft(dense_twin, tmp_path):
    settings = {"model": tmp_path / "model", "data": write_rows(tmp_path / "data.jsonl", sums(4)), "max_steps": 2}
    settings |= {"output_dir": tmp_path / "run", "config": ROOT / "recipes" / "gptq_8b.yaml"}
    run_program(
        "-m", "accelerate.commands.launch", "--num_processes=1", ROOT / "recipes" / "qlora.py", *flags(**settings)
    )
    model = peft.PeftModel.from_pretrained(dense_twin, tmp_path / "run")
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


@pytest.mark.slow
def test_an_adapter_loads_in_a_process_without_qtrain(train, dense_twin, tmp_path):
    dense_twin.save_pretrained(tmp_path / "dense")
    train("run", max_steps=2)
    program = f"""
import sys, peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path / "dense")!r})
model = peft.PeftModel.from_pretrained(base, {str(tmp_path / "run")!r})
print("qtrain" in sys.modules, all(p.any() for name, p in model.named_parameters() if "lora_B" in name))
"""
    assert run_python("-c", program).split() == ["False", "True"]


def test_the_bundled_task_needs_no_data(dense_twin, tmp_path, capsys):
    qtrain_command("train", model=tmp_path / "model", max_steps=1, output_dir=tmp_path / "run")
    assert "bundled train.jsonl: 96 examples" in capsys.readouterr().err
    assert list(metrics(tmp_path / "run", "eval_loss")) == [0, 1]


def test_the_comparison_with_plain_peft_follows_a_packed_run(train):
    printed = run_program(
        ROOT / "recipes" / "benchmarks" / "compare_with_peft.py", train("run", max_steps=4, max_length=200)
    )
    assert json.loads(printed)["steps"] == 4 and json.loads(printed)["largest_loss_gap"] < 1e-3


def test_a_merged_model_stops_where_it_was_trained_to(train, tmp_path):
    (tmp_path / "model" / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.9, "top_p": 0.6}')
    qtrain_command("merge", adapter=train("run", max_steps=1), output_dir=tmp_path / "merged")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "merged").generation_config.eos_token_id == [0, 2]


def test_generate_stops_at_the_end_of_a_position_table(tmp_path, capsys):
    write_model(tmp_path, "gpt2", gptq=False, n_positions=16)
    qtrain_command("generate", "--raw", model=tmp_path, prompt="a" * 15)
    assert len(capsys.readouterr().out) <= len(" yes\n")
    with pytest.raises(SystemExit, match="fill all this model's positions"):
        qtrain_command("generate", "--raw", model=tmp_path, prompt="a" * 16)


def test_a_learned_prompt_from_elsewhere_is_evaluated_unpacked(tmp_path, capsys):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(write_model(tmp_path / "dense", gptq=False), config).save_pretrained(tmp_path / "adapter")
    settings = {"model": tmp_path / "dense", "adapter": tmp_path / "adapter", "dtype": "float32"}
    for max_length in (100, 500):
        qtrain_command("eval", **settings, data=write_rows(tmp_path / "data.jsonl", sums(4)), max_length=max_length)
    printed = capsys.readouterr()
    assert len(set(printed.out.splitlines())) == 1
    assert "does not say how its base was rounded" in printed.err
