"""Mixing data, holding rows out, keeping the best adapter, going on from one, and adding tokens."""

import json
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
from accelerate.utils import LoggerType
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import qtrain
from qtrain.cli.merge_report import choose_text
from qtrain.data.encoding import Encoder
from qtrain.settings import MergeSettings
from qtrain.training import inputs, run
from qtrain.training.origins import Origin
from qtrain.training.output.publishing import latest_adapter
from support.runs import adapter_bytes, adapter_of, metrics, names_in, qtrain_command, sums, write_model, write_rows

USUAL = {"max_length": 64, "sample_tokens": 0, "learning_rate": 0.02, "compute": "exact", "dtype": "float32"}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "base", gptq=False, tie_word_embeddings=True, num_hidden_layers=1)
    write_rows(tmp_path / "sums.jsonl", sums(20))
    return tmp_path


def train(folder, *bare_flags, **settings):
    given = {} if "--resume" in bare_flags else USUAL | {"data": "sums.jsonl"}
    given |= {} if "--resume" in bare_flags or "adapter" in settings else {"model": "base"}
    qtrain_command("train", *bare_flags, **given | settings, output_dir=folder)


def evaluated(capsys, **settings):
    capsys.readouterr()
    qtrain_command("eval", **settings, dtype=USUAL["dtype"])
    return json.loads(capsys.readouterr().out)["loss"]


@pytest.fixture
def held_out_losses(monkeypatch):
    """Sets each evaluation's, by step."""

    def setting(losses):
        def evaluate(self, done, stock=run.Run.evaluate):
            with mock.patch.object(self, "_loss_on", return_value=losses[done]):
                return stock(self, done)

        monkeypatch.setattr(run.Run, "evaluate", evaluate)

    return setting


def test_a_whole_job(here, capsys):
    """It mixes two files, holds rows out, stops early, goes on from the best adapter with a new token, and merges."""
    write_rows(here / "words.jsonl", [{"question": f"word {n}?", "answer": "abcdefgh"[n:] * 2} for n in range(6)])
    mixing = {"eval_split": 0.2, "patience": 2, "eval_steps": 3, "max_steps": 300}
    train("first", "--data", "words.jsonl", data_weights="3,1", **mixing)
    losses = metrics(here / "first", "eval_loss")
    best, last = min(losses, key=losses.get), max(losses)
    assert 0 < best == last - 6 < 290 and f"{losses[best]:.4f}: the best\n" in capsys.readouterr().out
    assert adapter_bytes(here / "first") == adapter_bytes(here / "first" / f"checkpoint-{best}")
    assert evaluated(capsys, adapter="first") == pytest.approx(losses[best], rel=1e-5)

    write_rows(here / "tool.jsonl", [{"question": f"{n}?", "answer": "[call]"} for n in range(8)])
    gently = {"learning_rate": 0.005, "max_steps": 60}  # at the usual rate, some seeds only ever repeat the token
    train("second", adapter="first", data="tool.jsonl", eval_data="sums.jsonl", new_tokens="[call]", **gently)
    before = evaluated(capsys, adapter="first", data="sums.jsonl")
    assert metrics(here / "second", "eval_loss")[0] == pytest.approx(before, rel=0.01)  # one more logit

    qtrain_command("generate", adapter="second", prompt="3?")
    assert capsys.readouterr().out.strip() == "[call]"
    qtrain_command("merge", adapter="second", output_dir="merged", quantize="int4")
    tokenizer, model = AutoTokenizer.from_pretrained("merged"), AutoModelForCausalLM.from_pretrained("merged")
    (token,) = tokenizer.encode("[call]", add_special_tokens=False)
    assert token < model.config.vocab_size and model.lm_head.weight is model.model.embed_tokens.weight
    assert evaluated(capsys, model="merged", data="tool.jsonl") == pytest.approx(
        evaluated(capsys, adapter="second", data="tool.jsonl"), abs=1e-3
    )


def test_the_best_adapter_outlasts_pruning_and_resuming(here, held_out_losses, capsys):
    held_out_losses([9, 5, 3, 4, 4, 6, 7, 2, 8])
    train("run", eval_split=0.2, keep_best=True, eval_steps=1, save_steps=1, max_steps=5)
    assert names_in(here / "run", "checkpoint-*") == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]
    best = adapter_bytes(here / "run" / "checkpoint-2")
    train("run", "--resume", max_steps=8, patience=4)
    assert adapter_bytes(here / "run") == best and max(metrics(here / "run")) == 6
    assert latest_adapter("run") == "run"
    train("run", "--resume")  # which has nothing left to do
    assert adapter_bytes(here / "run") == best and max(metrics(here / "run")) == 6
    train("run", "--resume", patience=9)
    assert names_in(here / "run", "checkpoint-*") == ["checkpoint-7", "checkpoint-8"]
    assert adapter_bytes(here / "run") == adapter_bytes(here / "run" / "checkpoint-7") != best


def test_losses_on_other_data_are_not_compared(here):
    write_rows(here / "other.jsonl", sums(3))
    train("run", eval_data="other.jsonl", keep_best=True, max_steps=1)
    write_rows(here / "other.jsonl", sums(4))
    with pytest.raises(SystemExit, match="the held-out data is not what it was"):
        train("run", "--resume", max_steps=2)
    train("run", "--resume", max_steps=2, keep_best=False)
    with pytest.raises(SystemExit, match="the held-out data is not what it was"):
        train("run", "--resume", max_steps=3, patience=2)


def test_only_the_runs_own_held_out_rows_are_scored(here, capsys):
    train("run", eval_split=0.2, max_steps=1)
    qtrain_command("merge", adapter="run", output_dir="merged", format="source", data="sums.jsonl", dtype="float32")
    report = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert report["loss_adapter"] == pytest.approx(metrics(here / "run", "eval_loss")[1], rel=1e-4)
    write_rows(here / "sums.jsonl", sums(40))
    train("run", "--resume", "--allow_other_data", max_steps=2)
    with pytest.raises(SystemExit, match="the data has changed since run was trained"):
        qtrain_command("eval", adapter="run", chat_template="base")


@pytest.mark.parametrize("held_out", [{"eval_split": 0.2}, {"eval_data": "sums.jsonl"}])
def test_a_merge_calibrates_on_no_row_that_it_measures(held_out, here):
    (here / "dated.jinja").write_text('{{ strftime_now("%F") }}' + AutoTokenizer.from_pretrained("base").chat_template)
    train("run", chat_template="dated.jinja", template_date="2020-01-02", max_steps=1, max_length=128, **held_out)
    settings = MergeSettings(adapter="run", output_dir="merged", format="source", data="sums.jsonl", max_length=96)
    tokenizer = AutoTokenizer.from_pretrained("run")
    windows, measured = choose_text(inputs.resolve(settings), Encoder(tokenizer), Origin.of("run"))
    seen, texts = tokenizer.decode(windows.flatten()), [tokenizer.decode(each.ids[10:]) for each in measured]
    assert len(texts) == (4 if "eval_split" in held_out else 3) and not any(text in seen for text in texts)


def test_a_held_out_folder_is_scored_again(here, capsys):
    (here / "kept").mkdir()
    write_rows(here / "kept" / "rows.jsonl", sums(3))
    (here / "set").mkdir()
    for split, count in [("train", 9), ("test", 2)]:
        write_rows(here / "set" / f"{split}.jsonl", sums(count))
    train("run", "--eval_data", "kept", "set", max_steps=1)
    assert evaluated(capsys, adapter="run") == pytest.approx(metrics(here / "run", "eval_loss")[1], rel=1e-5)


@pytest.mark.parametrize("column", ["text", "input_ids"])
@pytest.mark.parametrize("is_chat", [True, False])
def test_rows_that_are_in_the_template_already_count_as_chats(column, is_chat, here):
    tokenizer = AutoTokenizer.from_pretrained("base")
    chat = [{"role": "user", "content": "1?"}, {"role": "assistant", "content": "2"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False) if is_chat else f"1? 2{tokenizer.eos_token}"
    write_rows(here / "rows.jsonl", [{column: text if column == "text" else tokenizer.encode(text)}])
    train("run", data="rows.jsonl", max_steps=1)
    assert json.loads((here / "run" / "qtrain.json").read_text())["layout"] == ("chat" if is_chat else "raw")


def test_the_data_command_takes_a_runs_settings(here, capsys):
    train("run", eval_split=0.2, data_weights="2", new_tokens="<a>", max_steps=1)
    capsys.readouterr()
    qtrain_command("data", config="run/settings.yaml")
    shown = capsys.readouterr().out.splitlines()
    assert (len(shown), len(set(shown))) == (32, 16)


TABLES = {
    "rows": {},
    "whole tables": {"modules_to_save": "embed_tokens,lm_head"},
    "the embedding": {"modules_to_save": "embed_tokens"},
}


@pytest.mark.sampled
@pytest.mark.parametrize("tables", TABLES)
def test_tokens_are_added_twice_and_a_resumed_run_needs_no_earlier_adapter(tables, here, tolerance):
    """The vocabulary has no spare rows."""
    size = len(AutoTokenizer.from_pretrained("base"))
    write_model(here / "base", gptq=False, tie_word_embeddings=True, num_hidden_layers=1, vocab_size=size)
    write_rows(here / "tags.jsonl", [{"question": f"{n}?", "answer": f"<a>{n}[b]"} for n in range(8)])
    train("first", data="tags.jsonl", new_tokens="<a>", max_steps=2, lora_rank=4, **TABLES[tables])
    again = {"adapter": "first", "data": "tags.jsonl", "new_tokens": "[b]", "embedding_learning_rate": 0.001}
    train("unbroken", max_steps=3, **again)
    train("second", max_steps=2, **again)
    shutil.rmtree(here / "first")
    train("second", "--resume", max_steps=3)
    torch.testing.assert_close(adapter_of(here / "second"), adapter_of(here / "unbroken"), rtol=0, atol=tolerance)

    base = qtrain.load("base", quantize="int4", device="cpu")
    base.resize_token_embeddings(size + 2)
    assert f"resize_token_embeddings({size + 2})" in (here / "second" / "README.md").read_text()
    stock, ids = peft.PeftModel.from_pretrained(base, "second"), torch.tensor([[5, size, 7, size + 1]])
    for form, more in {"dense": {}, "source": {"data": "tags.jsonl"}}.items():
        qtrain_command(
            "merge", adapter="second", output_dir=form, quantize="int4", format=form, dtype="float32", **more
        )
    merged = AutoModelForCausalLM.from_pretrained("dense")
    assert merged.config.tie_word_embeddings and merged.config.vocab_size == size + 2
    torch.testing.assert_close(merged(input_ids=ids).logits, stock(input_ids=ids).logits, atol=1e-4, rtol=0)
    assert torch.equal(qtrain.load("source", device="cpu").lm_head.weight, merged.lm_head.weight)


def test_a_tokenizer_that_is_longer_than_its_tables_takes_new_tokens(here, capsys):
    (tokenizer := AutoTokenizer.from_pretrained("base")).add_tokens(["<image>"], special_tokens=True)
    write_model(here / "base", gptq=False, num_hidden_layers=1, vocab_size=len(tokenizer) - 1)
    tokenizer.save_pretrained("base")
    train("run", new_tokens=" yes yes", eval_split=0.2, max_steps=1)
    assert evaluated(capsys, adapter="run") == pytest.approx(metrics(here / "run", "eval_loss")[1], rel=1e-5)


def test_a_new_token_starts_as_its_spelling_in_a_spare_row_of_a_trained_table(here):
    tokenizer = AutoTokenizer.from_pretrained("base")
    train("first", modules_to_save="embed_tokens", max_steps=1)
    train("second", adapter="first", new_tokens="<a>", learning_rate=1e-9, max_steps=1)
    table = next(weight for name, weight in adapter_of(here / "second").items() if "embed_tokens" in name)
    pieces = tokenizer.encode("<a>", add_special_tokens=False)
    spelling = load_file("base/model.safetensors")["model.embed_tokens.weight"][pieces]
    torch.testing.assert_close(table[len(tokenizer)], spelling.mean(0))


def test_the_summary_admits_that_training_did_not_help(here, held_out_losses, capsys):
    held_out_losses([1, 3, 2, 4])
    train("run", eval_split=0.2, patience=3, eval_steps=1, max_steps=9)
    assert "2.0000: the best that was saved, but worse than step 0" in capsys.readouterr().out


def test_going_on_starts_from_the_adapters_own_loss(here, capsys):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], rank_pattern={"up_proj": 2})
    config.init_lora_weights = False
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config).save_pretrained("foreign")
    train("run", adapter="foreign", eval_data="sums.jsonl", max_steps=1)
    expected = evaluated(capsys, adapter="foreign", data="sums.jsonl")
    assert metrics(here / "run", "eval_loss")[0] == pytest.approx(expected, rel=1e-5)
    train("run", "--resume", max_steps=2)
    assert {name: x.shape for name, x in adapter_of(here / "run").items()} == {
        name: x.shape for name, x in adapter_of(here / "foreign").items()
    }
    with pytest.raises(SystemExit, match="lora_rank is 8, but foreign decides that"):
        train("other", adapter="foreign", lora_rank=8)


def test_going_on_has_its_own_dropout_and_resumes_with_the_same_flags(here):
    train("first", lora_rank=4, lora_dropout=0.1, max_steps=1)
    for steps in (1, 2):
        train("run", "--resume", **USUAL, adapter="first", data="sums.jsonl", lora_rank=16, max_steps=steps)
    config = peft.PeftConfig.from_pretrained("run")
    assert (config.r, config.lora_dropout, max(metrics(here / "run"))) == (4, 0, 2)


def test_embeddings_have_a_learning_rate_of_their_own(here):
    """AdamW's first update moves each weight by its learning rate."""
    train("run", modules_to_save="embed_tokens", embedding_learning_rate=0.001, max_steps=1)
    weights, before = adapter_of(here / "run"), load_file("base/model.safetensors")["model.embed_tokens.weight"]
    table = next(weight for name, weight in weights.items() if "embed_tokens" in name)
    assert (table - before).abs().max() == pytest.approx(0.001, rel=0.01)
    assert max(x.abs().max() for name, x in weights.items() if "lora_B" in name) == pytest.approx(0.02, rel=0.01)


def test_a_share_of_an_epoch_and_of_the_run_to_warm_up(here):
    train("run", packing=False, batch_size=5, epochs=1.5, warmup_ratio=0.3)
    assert list(metrics(here / "run", "learning_rate").values()) == pytest.approx([0.01] + [0.02] * 5)
    train("run", "--resume", epochs=6)
    assert list(metrics(here / "run", "learning_rate").values()) == pytest.approx([0.01] + [0.02] * 23)


def test_a_trackers_run_is_named_and_goes_on(here, monkeypatch):
    wandb = mock.MagicMock()
    wandb.init.return_value = SimpleNamespace(id="its-id", log=mock.Mock(), finish=mock.Mock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    for module in ("accelerate.tracking", "qtrain.training.launch"):
        monkeypatch.setattr(f"{module}.get_available_trackers", lambda: [LoggerType.WANDB])
    train("run", trackers="wandb", project="mine", max_steps=1)
    train("run", "--resume", max_steps=2)
    named = {"project": "mine", "name": "run"}
    assert [call.kwargs for call in wandb.init.call_args_list] == [named, named | {"id": "its-id", "resume": "allow"}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_split": 1.5}, "a share must be above 0 and below 1"),
        ({"eval_split": 5}, "or a share such as 0.05"),
        ({"eval_split": 0.1, "eval_data": "sums.jsonl"}, "but eval_data is set too"),
        ({"patience": 2}, "patience needs held-out data"),
        ({"data_weights": "1,2"}, "data_weights has 2 values, but data has 1 sources"),
        ({"data_weights": "many"}, "must be a list of numbers"),
        ({"data_weights": "0"}, "leaves nothing to train on"),
        ({"data": "none-*.jsonl"}, "none matches it"),
        ({"data": "s*.jsonl", "eval_data": "sums.jsonl"}, "is also among the files of"),
        ({"warmup_ratio": 0.1, "warmup_steps": 2}, "keep one"),
        ({"new_tokens": "Müller"}, "takes some of those characters for bytes"),
        ({"new_tokens": "<a>", "teacher": "base"}, "a teacher cannot teach new_tokens"),
        ({"epochs": 0}, "must be above 0"),
        ({"embedding_learning_rate": 0.1}, "nothing in the embedding or the head is trained"),
        ({"new_tokens": "<a>", "target_modules": "embed_tokens"}, "LoRA on embed_tokens"),
    ],
)
def test_what_cannot_be_meant_is_refused_before_anything_is_written(settings, message, here):
    with pytest.raises(SystemExit, match=message):
        train("run", **settings)
    assert not (here / "run").exists()
