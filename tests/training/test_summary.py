"""How a run ends: the summary, the loss plot and the model card."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from matplotlib.image import imread

from qtrain.cli import main
from qtrain.settings import TrainSettings
from qtrain.training.output.loss_plot import draw_losses
from qtrain.training.output.model_card import model_card
from qtrain.training.output.summary import Summary
from support.plots import draw_the_losses
from support.runs import metrics, names_in, write_model


def test_a_resumed_runs_summary_covers_it_all_and_its_commands_work(train, tmp_path, capsys, monkeypatch):
    draw_the_losses(monkeypatch.setattr)
    settings = {"eval_data": tmp_path / "data.jsonl", "packing": False, "batch_size": 5, "sample_tokens": 0}
    train("my run", **settings, max_steps=1)
    tokens = re.search(r"10 examples, ([\d,]+) tokens", capsys.readouterr().err)[1]
    folder = train("my run", "--resume", **settings, max_steps=2)
    rows = dict(re.findall(r"^(\w.*?)  +(.*)$", capsys.readouterr().out, re.MULTILINE))

    losses, held_out = metrics(folder), metrics(folder, "eval_loss")
    assert (rows["Steps"], rows["Tokens"], rows["Adapter"]) == ("2", tokens, str(folder))
    assert rows["Training loss"] == f"{losses[1]:.4f} at step 1, {losses[2]:.4f} at step 2"
    assert rows["Held-out loss"] == f"{held_out[0]:.4f} at step 0, {held_out[2]:.4f} at step 2"
    assert ("Peak GPU memory" in rows) == torch.cuda.is_available()
    assert rows["Held-out loss"] in Path(rows["Model card"]).read_text() and imread(rows["Loss plot"]).std() > 0
    assert {json.loads(line)["format_version"] for line in (folder / "metrics.jsonl").read_text().splitlines()} == {1}
    main([*shlex.split(rows["Try it"])[1:], "--max_new_tokens", "4"])
    main(shlex.split(rows["Export it"])[1:])
    assert (tmp_path / "my run-merged" / "model.safetensors").exists()


def test_speed_is_all_the_tokens_over_all_the_time():
    lines = [{"step": 1, "tokens": 1000, "seconds": 3000}, {"step": 2, "tokens": 9000, "seconds": 1000}]
    assert Summary(Path(), 2, lines, 3 * 2**29).results() == {
        "Steps": "2",
        "Tokens": "10,000",
        "Time in updates": "1:06:40",
        "Speed": "2.5 tokens/s",
        "Peak GPU memory": "1.50 GiB allocated",
    }


def test_the_cards_example_loads_the_model_that_was_trained(train, tmp_path):
    write_model(tmp_path / "dense", gptq=False)
    folder = train("run", model=tmp_path / "dense", quantize="nf4", max_steps=1)
    card = ModelCard.load(folder / "README.md")
    assert card.data.library_name == "peft" and "NF4, blocks of" in card.text and "`data.jsonl`" in card.text
    assert str(tmp_path) not in card.data.to_yaml() and not (folder / "checkpoint-1" / "README.md").exists()

    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1].replace("ADAPTER", str(folder)), names := {})
    layer = names["model"].base_model.model.model.layers[0].mlp.up_proj
    assert layer.base_layer.format.name.startswith("NF4") and layer.lora_B["default"].weight.any()


@pytest.mark.parametrize(("model", "base"), [("org/m", "org/m"), ("org/m/q4.gguf", "org/m"), ("/models/m", None)])
def test_the_cards_metadata_names_only_what_is_on_the_hub(model, base):
    settings = TrainSettings(model=model, data="org/set", quantize="none")
    card = ModelCard(model_card(Summary(Path("run"), 1, [], 0), settings, torch.nn.Identity(), {}).decode())
    assert (card.data.base_model, card.data.datasets) == (base, ["org/set"])


@pytest.mark.parametrize("steps", [0, 1, 200])
def test_the_plot_draws_every_loss(steps):
    lines = [{"step": 0, "eval_loss": 2.0}, *({"step": step, "loss": 1 / step} for step in range(1, steps + 1))]
    training, *means, held_out = draw_losses(Summary(Path(), steps, lines, 0)).axes[0].lines
    assert training.get_xydata().tolist() == [[line["step"], line["loss"]] for line in lines[1:]]
    assert held_out.get_xydata().tolist() == [[0, 2]]
    assert [mean.get_xydata()[0].tolist() for mean in means] == [pytest.approx([2.5, 25 / 48])] * (steps == 200)


def test_a_users_edits_outlive_a_resume(train, capsys):
    folder = train("run", max_steps=1)
    (folder / "chat_template.jinja").write_text("mine")
    for steps in (2, 3):
        (folder / "README.md").write_text(f"Notes {steps}")
        train("run", "--resume", max_steps=steps)
    assert "README.md had been edited; that version is now README.edited-2.md" in capsys.readouterr().err
    assert {name: (folder / name).read_text() for name in names_in(folder, "*edited*")} == {
        "README.edited-1.md": "Notes 2",
        "README.edited-2.md": "Notes 3",
        "chat_template.edited-1.jinja": "mine",
    }
    assert "| Steps | 3 |" in (folder / "README.md").read_text()
