"""Quantizing mixtures of experts: the folder, and each expert's error on tokens that calibration did not see."""

import json
import re
import statistics

import pytest
import torch
from torch import nn

import qtrain
from qtrain.checkpoints.tensors import Tensors
from qtrain.formats.base import decode_transposed
from qtrain.formats.grouped_int import round_to_nearest
from qtrain.layers.experts.packed import in_order
from qtrain.layers.experts.stacks import is_experts, packed_stacks, projection_names
from qtrain.quantize import draft
from qtrain.quantize.blockwise import BlockCall, Window
from qtrain.quantize.experts import Routed, shrunk_hessian
from qtrain.quantize.gptq import Gptq
from support.cases import SLOW
from support.experts import FAMILIES, tiny_mixture
from support.gptq import edited_tensors
from support.quantizing import LENGTH, logit_error, on_test_text, prose, stored_tensors
from support.tokenizer import tiny_tokenizer

QUICK = ["qwen3_moe", "gpt_oss", "granitemoe", "deepseek_v3"]


@pytest.fixture
def mixture(tmp_path, stock_qwen3_5_moe_on_the_cpu):
    def write(family="qwen3_moe", **options):
        """Returns its folder and the model."""
        (dense := tiny_mixture(family, **options)).save_pretrained(folder := tmp_path / family)
        tiny_tokenizer().save_pretrained(folder)
        return folder, dense

    return write


def dense_projections(model):
    modules = [(name, module) for name, module in model.named_modules() if is_experts(module)]
    assert modules
    return {
        f"{name}.{own}"
        for name, module in modules
        for own in projection_names(module)
        if not packed_stacks(module, own)
    }


@pytest.mark.sampled
@pytest.mark.parametrize("family", [pytest.param(name, marks=() if name in QUICK else SLOW) for name in FAMILIES])
def test_the_folder_opens_packed_and_the_report_is_its_own(family, mixture, quantize):
    source, dense = mixture(family, **{"linear_num_value_heads": 4} if family == "qwen3_5_moe_text" else {})
    folder, report = quantize(model=source, bits=8, group_size=64)
    model = qtrain.load(folder, dtype="float32")
    assert not dense_projections(model)
    assert report["perplexity_before"] == pytest.approx(on_test_text(dense).loss.exp().item(), rel=1e-4)
    assert report["perplexity_after"] == pytest.approx(on_test_text(model).loss.exp().item(), rel=1e-4)
    assert logit_error(folder, dense) < 0.15  # a few tokens change their experts

    before, after = stored_tensors(source), stored_tensors(folder)
    routers = [name for name in before if re.search(r"router|gate\.", name)]
    assert routers and all(torch.equal(before[name], after[name]) for name in routers)


@pytest.mark.parametrize(
    ("family", "module", "parts"),
    [
        ("qwen3_moe", "mlp.experts", ["gate_proj", "up_proj", "down_proj"]),
        pytest.param("mixtral", "block_sparse_moe.experts", ["w1", "w2", "w3"], marks=SLOW),
        pytest.param("granitemoe", "block_sparse_moe.experts", ["gate_proj", "up_proj", "down_proj"], marks=SLOW),
        pytest.param("gpt_oss", "mlp.experts", ["gate_up_proj", "down_proj"], marks=SLOW),
    ],
)
def test_each_expert_is_stored_as_ordinary_layers(family, module, parts, mixture, quantize):
    folder, report = quantize(model=mixture(family, num_hidden_layers=1)[0])
    stored, start = stored_tensors(folder), f"model.layers.0.{module}.3."
    keys = ["weight_packed", "weight_scale", "weight_zero_point", "weight_shape"]
    keys = ["qweight", "qzeros", "scales", "g_idx"] if family == "gpt_oss" else keys
    expected = {f"{start}{part}.{key}" for part in parts for key in keys}
    assert {name for name in stored if name.startswith(start)} == expected
    size = sum(stored[name].nbytes for name in stored if name.rpartition(".")[2] in keys)
    assert report["bits_per_weight"] == size / sum(stored[name].numel() for name in stored if keys[0] in name)


@pytest.mark.parametrize(
    ("family", "settings", "kept"),
    [
        ("qwen3_moe", {"keep_dense": "layers.0.*.down_proj"}, r"layers\.0.*down_proj"),
        pytest.param("granitemoe", {"keep_dense": "layers.1"}, r"layers\.1", marks=SLOW),
        pytest.param("mixtral", {"keep_dense": "experts", "method": "quip", "tune_epochs": 1}, "experts", marks=SLOW),
    ],
)
def test_experts_stay_dense_only_if_asked(family, settings, kept, mixture, quantize):
    source, dense = mixture(family)
    folder, report = quantize(model=source, **settings, layout=None if "method" in settings else "gptq")
    model = qtrain.load(folder, dtype="float32")
    expected = {name for name in dense_projections(dense) if re.search(kept, name)}
    assert dense_projections(model) == expected
    assert all(torch.equal(model.get_parameter(name).cpu(), dense.get_parameter(name)) for name in expected)
    assert report["perplexity_after"] == pytest.approx(on_test_text(model).loss.exp().item(), rel=1e-4)
    if "method" not in settings:  # other readers go by the settings
        rules = json.loads((folder / "quantize_config.json").read_text())["dynamic"]
        for name in filter(re.compile(r"experts\.\d+\.\w+\.q?weight").search, stored_tensors(folder)):
            layer, _, key = name.rpartition(".")
            assert any(re.match(rule.removeprefix("-:"), layer) for rule in rules) == (key == "weight")


def test_starved_experts_are_counted_and_a_continued_run_agrees(mixture, quantize, monkeypatch, caplog):
    source, _ = mixture("glm4_moe", first_k_dense_replace=0, n_group=1)
    with edited_tensors(source) as tensors:
        tensors["model.layers.0.mlp.gate.e_score_correction_bias"][:3] = -1e4  # so that these are never chosen
    unbroken, expected = quantize("unbroken", model=source)

    model, counts = qtrain.load(unbroken, dtype="float32"), []
    for experts in filter(is_experts, model.modules()):
        experts.register_forward_pre_hook(
            lambda _, *given: counts.append(in_order(*given)[1].flatten().bincount(minlength=8)), with_kwargs=True
        )
    model(torch.tensor(tiny_tokenizer().encode(prose(12 * LENGTH))[: 10 * LENGTH], device=model.device).view(10, -1))
    assert not counts[0][:3].any() and expected["starved_experts"] == (torch.cat(counts) < 64).sum() < 16
    assert f"{expected['starved_experts']} of 16 experts were starved" in caplog.text

    write_shard = draft.Draft.write_shard

    def stop_after(*arguments):
        write_shard(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(draft.Draft, "write_shard", stop_after)
        quantize(model=source)
    folder, report = quantize(model=source)
    assert "1 of 2 blocks are done" in caplog.text and report == pytest.approx(expected)
    torch.testing.assert_close(stored_tensors(folder), stored_tensors(unbroken), rtol=0, atol=0)


def test_the_routers_loss_is_no_part_of_the_perplexity(mixture, quantize):
    source, dense = mixture(num_hidden_layers=1, output_router_logits=True, router_aux_loss_coef=1.0)
    dense.config.output_router_logits = False
    _, report = quantize(model=source)
    assert report["perplexity_before"] == pytest.approx(on_test_text(dense).loss.exp().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({}, {"method": "quip"}, "quip does not quantize experts; use --method gptq, or --keep_dense experts"),
        ({"moe_intermediate_size": 20}, {}, "gate_up_proj has 20 outputs, .* --keep_dense gate_up_proj,down_proj$"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(options, settings, message, mixture, quantize, tmp_path):
    with pytest.raises(SystemExit, match=message):
        quantize(model=mixture(**options)[0], **settings)
    assert not list(tmp_path.glob("out*"))


class RoutedBy(nn.Module):
    """A block whose routing is given."""

    def __init__(self, experts, choices, weights):
        super().__init__()
        self.experts, self.routing = experts, (choices, weights)

    def forward(self, hidden):
        return self.experts(hidden, *self.routing)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_an_experts_hessian_is_that_of_its_own_weighted_tokens(family, device, monkeypatch):
    """The last projection's inputs are judged by the module's own output, with the identity for that projection."""
    monkeypatch.setattr("qtrain.quantize.experts._CHUNK", 64)
    monkeypatch.setattr("qtrain.quantize.experts.shrunk_hessian", lambda own, _: sum(rows.T @ rows for rows in own))
    experts = tiny_mixture(family, intermediate_size=64, moe_intermediate_size=64).model.layers[0].mlp.experts
    experts.to(device).down_proj[:] = torch.eye(64)
    if experts.has_bias:
        experts.down_proj_bias.zero_()
    x, weights = torch.randn(300, 64, device=device), torch.rand(300, 2, device=device)
    choices = torch.rand(300, 4, device=device).topk(2).indices
    call = BlockCall(RoutedBy(experts, choices, weights), 0, (), {}, {}, torch.device(device))
    routed, own = Routed(call, experts, [Window(x.cpu())]), weights * (choices == 2)
    for projection, rows in [("gate_up_proj", x * own.sum(1, keepdim=True)), ("down_proj", experts(x, choices, own))]:
        torch.testing.assert_close(routed.hessian(projection, 2), rows.T @ rows, rtol=1e-4, atol=1e-3)


def error_beside_nearest(hessian, unseen):
    """The squared error of a layer's outputs, as a share of that with each weight rounded to the nearest."""
    weight, method = torch.randn(96, len(hessian)), Gptq(4, 64, act_order=True, symmetric=False, damping=0.01)
    [stored] = method.quantize([weight], hessian, torch.Generator())
    tensors = Tensors.of({f"layer.{name}": tensor for name, tensor in stored.items()})
    [(_, calibrated)] = method.reader.read_weights(tensors, {"layer": weight.shape})
    both = calibrated, round_to_nearest(weight, bits=4, group_size=64)
    ours, theirs = ((unseen @ (decode_transposed([own], torch.float32) - weight.T)).square().sum() for own in both)
    return float(ours / theirs)


def activations(*counts, inputs=128):
    """Sparse, and of very unequal sizes: some sets from an expert's own kind of token, and one from the layer's."""
    gate, up = torch.randn(2, 48, inputs) / 48**0.5

    def draw(count, kind):
        x = torch.randn(count, 48) + kind
        return (x @ gate - 1).relu().square() * (x @ up)

    own = 0.5 * torch.randn(48)
    return [draw(count, own) for count in counts], draw(2000, 0)


@pytest.mark.parametrize("tokens", [0, 1, 10, 100, 10_000])
def test_experts_lose_less_than_by_rounding_to_the_nearest_however_few_their_tokens(tokens):
    experts = [activations(tokens, 5000) for _ in range(4)]
    errors = [error_beside_nearest(shrunk_hessian(iter([seen]), others), unseen) for (seen, unseen), others in experts]
    assert statistics.mean(errors) < (0.85 if tokens > 100 else 1)


def test_without_the_prior_a_starved_expert_would_lose_more():
    (seen, unseen), _ = activations(30, 5000)
    assert error_beside_nearest(seen.T @ seen, unseen) > 1.5


def test_an_expert_whose_inputs_are_all_zero_has_the_identity():
    hessian = shrunk_hessian(iter([torch.zeros(5, 8)]), torch.zeros(20, 8))
    assert torch.equal(hessian / hessian[0, 0], torch.eye(8))
