"""The trainer on mixtures of experts."""

import copy
import json
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
import yaml
from packaging.version import Version
from transformers import AutoModelForCausalLM

import qtrain
from qtrain import QtrainError
from qtrain.cli.flags import parse_settings
from qtrain.layers.experts.stacks import is_experts
from qtrain.settings import TrainSettings
from qtrain.training import expert_adapters
from qtrain.training.adapter_files import load_adapter, save_adapter
from qtrain.training.adapters import add_adapters, add_adapters_of
from qtrain.training.strategies.fsdp import Fsdp
from support.cases import only
from support.compare import relative_error
from support.experts import EXPERTS, FAMILIES, packed_twin, tiny_mixture
from support.models import random_ids, tiny_model, trained
from support.ranks import ROOT
from support.runs import adapter_bytes, metrics, qtrain_command, sums, write_rows
from support.tokenizer import tiny_tokenizer
from support.wrappers import write_family

pytestmark = pytest.mark.usefixtures("stock_qwen3_5_moe_on_the_cpu")

ADAPTS_SHARED_EXPERTS = Version(peft.__version__) >= Version("0.22")


@pytest.fixture
def dense_twin(tmp_path, layers):
    """Unrounded. The trainer rounds it to int4."""
    (dense := tiny_mixture(num_hidden_layers=layers)).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    return dense


def targets_of(run):
    return sorted(json.loads((run / "adapter_config.json").read_text())["target_parameters"] or ())


def choice_of(run):
    return yaml.safe_load((run / "settings.yaml").read_text())["adapt_experts"]


@pytest.mark.parametrize("family", only(["qwen3_moe", "deepseek_v3"], FAMILIES))
@pytest.mark.parametrize("adapt_experts", [True, False])
def test_all_but_the_routers_get_the_plain_rank_and_open_in_stock_peft(family, adapt_experts, tmp_path):
    dense = tiny_mixture(family)
    base, settings = packed_twin(dense), TrainSettings(lora_rank=3, adapt_experts=adapt_experts)
    model = add_adapters(copy.deepcopy(base), settings).eval()
    layers = {path: part for path, part in model.named_modules() if isinstance(part, peft.tuners.lora.LoraLayer)}
    assert {(part.r["default"], part.scaling["default"]) for part in layers.values()} == {(3, 32 / 3)}
    assert not any("router" in path or path.endswith(".gate") for path in layers)
    wrapped = sum(is_experts(part.get_base_layer()) for part in layers.values())
    assert wrapped == 2 * adapt_experts * sum(map(is_experts, dense.modules()))
    if family == "deepseek_v3":
        assert any(path.endswith("shared_experts.up_proj") for path in layers) == ADAPTS_SHARED_EXPERTS

    for weight in trained(model).values():
        weight.data += 0.05 * torch.randn_like(weight)
    save_adapter(model, tmp_path)
    assert trained(add_adapters_of(tmp_path, copy.deepcopy(base))).keys() == trained(model).keys()
    ids = random_ids()
    for loaded in (peft.PeftModel.from_pretrained(dense, tmp_path), load_adapter(base, str(tmp_path))):
        assert relative_error(loaded(ids).logits, model(ids).logits) < 1e-5


def test_a_long_list_of_layers_is_saved_so_that_peft_reads_it_alike(tmp_path):
    dense = tiny_mixture(num_hidden_layers=7, mlp_only_layers=[0, 1] * ADAPTS_SHARED_EXPERTS)
    paths = [path for path, _ in dense.named_modules() if path.endswith("_proj") and ".6." not in path]
    model = add_adapters(copy.deepcopy(dense), TrainSettings(target_modules=paths))
    save_adapter(model, tmp_path)
    assert trained(peft.PeftModel.from_pretrained(dense, tmp_path, is_trainable=True)).keys() == trained(model).keys()


def test_a_run_adapts_the_experts_says_so_resumes_and_is_evaluated(train, tmp_path, capsys, caplog, tolerance):
    held_out = write_rows(tmp_path / "held_out.jsonl", sums(2))
    whole = train("whole", max_steps=2, eval_data=held_out)
    assert targets_of(whole) == sorted(EXPERTS) and choice_of(whole) is True
    names = "q_proj, k_proj, v_proj, o_proj, experts.down_proj, experts.gate_up_proj"
    assert f"Adapting {names}." in caplog.text and f"| Adapted | {names} |" in (whole / "README.md").read_text()

    train("parts", max_steps=1, eval_data=held_out)
    parts = train("parts", "--resume", max_steps=2, eval_data=held_out)
    assert metrics(parts) == pytest.approx(metrics(whole), rel=tolerance, abs=0)
    assert tolerance or adapter_bytes(parts) == adapter_bytes(whole)

    capsys.readouterr()
    qtrain_command("eval", adapter=whole, dtype="float32")
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(metrics(whole, "eval_loss")[2], rel=1e-4)
    qtrain_command("generate", adapter=whole, prompt="1 + 1?", max_new_tokens=3)
    assert capsys.readouterr().out


def test_experts_that_do_not_fit_are_left_out_even_once_they_would(train, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(expert_adapters, "_BYTES_PER_PARAMETER", 2**30)
        run, forced = train("run", max_steps=1), train("forced", "--adapt_experts", max_steps=1)
    assert "The experts get no adapters, since those would take" in caplog.text
    assert targets_of(forced) == sorted(EXPERTS)
    train("run", "--resume", max_steps=2, adapt_experts="null")
    assert not targets_of(run) and choice_of(run) is False


@pytest.mark.parametrize(("group_size", "fits"), [(None, True), (2, False)])
def test_only_the_ranks_that_share_a_copy_make_room_for_experts(group_size, fits, monkeypatch):
    monkeypatch.setenv("FSDP_VERSION", "2")
    strategy, base = Fsdp(SimpleNamespace(num_processes=64, device=torch.device("cpu")), 1, group_size), tiny_mixture()
    room = sum(weight.nbytes for weight in base.parameters()) / 2
    assert expert_adapters.choose_experts(base, TrainSettings(), strategy, room) is fits


@pytest.mark.parametrize("setting", [{"dora": True}, {"lora_dropout": 0.1}])
def test_what_peft_cannot_do_to_experts(setting):
    with pytest.raises(QtrainError, match=f"PEFT cannot adapt experts with {next(iter(setting))}"):
        TrainSettings(adapt_experts=True, **setting)
    assert not add_adapters(tiny_mixture(), TrainSettings(**setting)).peft_config["default"].target_parameters


def test_named_layers_take_the_experts_only_if_asked():
    def names(**settings):
        return {name.split(".")[6] for name in trained(add_adapters(tiny_mixture(), TrainSettings(**settings)))}

    assert names(target_modules=["q_proj"]) == {"q_proj"}
    assert names(target_modules=["q_proj"], adapt_experts=True) == {"q_proj", "experts"}
    assert names(target_modules=[], adapt_experts=True) == {"experts"}
    with pytest.raises(QtrainError, match=r"names up_proj.*adapt_experts"):
        names(target_modules=["q_proj", "up_proj"])
    with pytest.raises(QtrainError, match="llama has no experts"):
        add_adapters(tiny_model(), TrainSettings(adapt_experts=True))


def test_the_routers_loss_is_trained_on_but_not_held_out(train, dense_twin, tmp_path):
    """Its weight is the same however an update is split into passes."""
    row = write_rows(tmp_path / "row.jsonl", sums(1) * 2)
    run = partial(train, max_steps=1, data=row, packing=False, eval_data=write_rows(tmp_path / "held.jsonl", sums(2)))
    plain = run("plain", batch_size=2)
    dense_twin.config.update({"output_router_logits": True, "router_aux_loss_coef": 0.5})
    dense_twin.config.save_pretrained(tmp_path / "model")
    whole, split = run("whole", batch_size=2), run("split", grad_accum=2)
    assert metrics(whole, "eval_loss")[0] == pytest.approx(metrics(plain, "eval_loss")[0])
    assert 0.5 * 2 <= metrics(whole)[1] - metrics(plain)[1] < 0.5 * 5  # between even loads, and one expert's
    for key in ("loss", "grad_norm"):
        assert metrics(split, key) == pytest.approx(metrics(whole, key), rel=1e-4)


@pytest.mark.slow
def test_an_adapter_of_the_text_model_alone_opens_on_the_wrapper(tmp_path):
    write_family(tmp_path / "base", "qwen3_5_moe")
    targets = {"target_modules": ["q_proj"], "target_parameters": ["model.layers.1.mlp.experts.down_proj", EXPERTS[0]]}
    alone = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    alone, ids = peft.get_peft_model(alone, peft.LoraConfig(**targets, alpha_pattern={"gate_up_proj": 3})), random_ids()
    for weight in trained(alone).values():
        weight.data += 0.1 * torch.randn_like(weight)
    alone.save_pretrained(tmp_path / "adapter")
    model = load_adapter(qtrain.load(tmp_path / "base", device="cpu"), str(tmp_path / "adapter"))
    assert relative_error(model(input_ids=ids).logits, alone(input_ids=ids).logits) < 1e-5


@pytest.mark.parametrize("name", ["gpt_oss_20b", "qwen3_30b_a3b"])
def test_the_recipes_leave_the_experts_to_the_memory(name):
    settings = parse_settings("train", TrainSettings, ["--config", str(ROOT / "recipes" / f"{name}.yaml")])
    assert settings.adapt_experts is None and not settings.why_not_experts()
