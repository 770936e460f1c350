"""Every command, on wrappers and on decoders whose layers are not Llama's."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import qtrain
from qtrain.export.source_format import write_source_format
from qtrain.settings import TrainSettings
from qtrain.training.adapter_files import load_adapter
from qtrain.training.adapters import add_adapters
from support.cases import only
from support.compare import relative_error
from support.models import random_ids, trained
from support.runs import metrics, qtrain_command
from support.shared import fixture_folder
from support.tokenizer import tiny_tokenizer
from support.wrappers import DECODERS, WRAPPERS, write_family

pytestmark = pytest.mark.filterwarnings("ignore:qtrain.optimize left")


def stock(kind, folder):
    model, found = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(found.values()), found
    return model


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.usefixtures("stock_qwen3_5_on_the_cpu")
@pytest.mark.parametrize("family", only(["qwen3_5"], [*DECODERS, *WRAPPERS]))
def test_a_family_trains_evaluates_generates_and_merges(family, train, tmp_path, capsys):
    kind, data, ids = type(write_family(base := tmp_path / "base", family)), tmp_path / "data.jsonl", random_ids()
    (base / "preprocessor_config.json").write_text('{"size": 8}')
    run = train("run", model=base, quantize="int8", max_steps=1, eval_data=shutil.copy(data, tmp_path / "test.jsonl"))
    capsys.readouterr()
    qtrain_command("eval", adapter=run, dtype="float32")
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(metrics(run, "eval_loss")[1], rel=1e-4)

    model, tokenizer = load_adapter(qtrain.load(base, "int8", device="cpu"), str(run)), tiny_tokenizer()
    text = torch.tensor([tokenizer.encode("Is it so?")])
    for _ in range(4):  # without a cache
        text = torch.cat([text, model(input_ids=text, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    qtrain_command("generate", "--raw", adapter=run, prompt="Is it so?", max_new_tokens=4, dtype="float32")
    assert capsys.readouterr().out == tokenizer.decode(text[0, -4:], skip_special_tokens=True) + "\n"

    expected = model(input_ids=ids).logits.detach()
    qtrain.merge(model).save_pretrained(tmp_path / "python")
    qtrain_command("merge", adapter=run, quantize="int8", output_dir=tmp_path / "dense")
    for folder in (tmp_path / "python", tmp_path / "dense"):
        assert tensors_in(folder).keys() == tensors_in(base).keys()
        assert relative_error(stock(kind, folder)(ids).logits.detach(), expected) < 1e-4
    if family == "gemma3n_text":  # whose router is too narrow for GPTQ's words
        return

    qtrain_command("merge", adapter=run, format="source", data=data, dtype="float32", output_dir=tmp_path / "source")
    before = relative_error(qtrain.load(base, "int8", device="cpu")(ids).logits, expected)
    assert relative_error(qtrain.load(tmp_path / "source", device="cpu")(ids).logits, expected) < 0.5 * before
    for folder in (tmp_path / "dense", tmp_path / "source"):
        assert json.loads((folder / "preprocessor_config.json").read_text()) == {"size": 8}
        merged = tensors_in(folder)
        towers = {name: own for name, own in tensors_in(base).items() if "vis" in name or "projector" in name}
        assert bool(towers) == (family in WRAPPERS)
        assert all(torch.equal(merged[name], own) for name, own in towers.items())


@pytest.mark.parametrize("name", ["phi3-gptq", "gemma3-ct-w4a16", "qwen3_5-ct-w4a16"])
def test_a_merge_into_a_familys_fixture_keeps_its_names_and_the_update(name, tmp_path):
    source = fixture_folder(f"family-{name}")
    model = add_adapters(qtrain.load(source, dtype="float32", device="cpu"), TrainSettings()).eval()
    before = qtrain.merge(model).state_dict()
    for parameter in trained(model).values():
        parameter.data += 0.02 * torch.randn_like(parameter)
    write_source_format(model, str(source), tmp_path, None, torch.device("cpu"))
    assert tensors_in(tmp_path).keys() == tensors_in(source).keys()

    merged = qtrain.merge(qtrain.load(tmp_path, dtype="float32", device="cpu")).state_dict()
    for key, exact in qtrain.merge(model).state_dict().items():
        update, kept = exact - before[key], merged[key] - before[key]
        assert (kept * update).sum().item() == pytest.approx(update.square().sum().item(), rel=0.15), key
