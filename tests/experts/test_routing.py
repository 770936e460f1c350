"""The routers' loss, replays, and what `auto` makes of a changed choice."""

import pytest
from torch.nn.functional import cosine_similarity

import qtrain
from qtrain.engine import autotune
from qtrain.engine.engine import engine_of
from qtrain.engine.graphs import outlet
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.engine.trial import Trial
from qtrain.fused.mix import INT8
from qtrain.layers.matmul import choice, grouped
from support.compare import relative_error
from support.experts import adapted_twins
from support.graphs import graphs_on_the_cpu
from support.models import assert_same_gradients, joined, loss_and_gradients, random_ids
from support.replays import DEVICE, batch, graphs_of


@pytest.mark.sampled
@pytest.mark.filterwarnings("error:This training call")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_the_auxiliary_loss_is_the_stock_models_with_padding_dropped_and_in_replays(family, recomputes, monkeypatch):
    graphs_on_the_cpu(monkeypatch.setattr)
    model, dense = adapted_twins(family, DEVICE, sizes={"router_aux_loss_coef": 5.0})
    qtrain.optimize(model)
    MemoryPlan(0, 2 * recomputes, 0).apply(engine_of(model))
    for each in (model, dense):  # as TRL does, after `optimize`
        each.config.output_router_logits = True
    for length in (20, 14, 25, 11):
        inputs = batch(length, 9)
        assert_same_gradients(loss_and_gradients(model, **inputs), loss_and_gradients(dense, **inputs), 1e-4)
    assert graphs_of(model).recordings
    output, expected = model(**inputs), dense(**{name: x.cpu() for name, x in inputs.items()})
    assert output.logits is None and relative_error(output.aux_loss.detach(), expected.aux_loss.detach()) < 1e-5


@pytest.mark.sampled
@pytest.mark.parametrize(("rank", "tile"), [(4, 8192), (1, 8192), (4, 50)])  # rank 1's gradients are not contiguous
def test_replays_follow_the_routing(rank, tile, monkeypatch):
    graphs_on_the_cpu(monkeypatch.setattr)
    monkeypatch.setattr(outlet, "BUNDLE_BYTES", 16384)  # the experts' gradients then go alone
    model, dense = adapted_twins(device=DEVICE, r=rank)
    MemoryPlan(0, 2 * (tile < 8192), 0, tile).apply(engine_of(qtrain.optimize(model)))
    for step in range(4):
        inputs = batch(40, 9)
        inputs["input_ids"][:] = 7 if step == 2 else inputs["input_ids"]  # so that two experts take nearly all
        actual, expected = (loss_and_gradients(each, **inputs) for each in (model, dense))
        assert relative_error(joined(actual[1]), joined(expected[1])) < 1e-4
    assert graphs_of(model).recordings == 1


def test_experts_that_first_get_many_rows_run_as_python_once_more(monkeypatch):
    """Which calibrates their 8 bits."""
    graphs_on_the_cpu(monkeypatch.setattr)
    monkeypatch.setattr(choice, "MANY_ROWS", 100)
    model, recordings = qtrain.optimize(adapted_twins(device=DEVICE)[0], "int8"), []
    for length in (40, 40, 200, 200):
        loss_and_gradients(model, **batch(length, 9))
        recordings.append(graphs_of(model).recordings)
    assert recordings == [0, 1, 1, 2]


def test_auto_tries_the_experts_on_a_short_batch_too(device, monkeypatch):
    model, tried, in_8_bits = adapted_twins(device=device)[0], [], grouped.in_8_bits
    monkeypatch.setattr(grouped, "in_8_bits", lambda *args: tried.append(in_8_bits(*args)))
    loss_and_gradients(qtrain.optimize(model, "auto"), input_ids=random_ids())
    assert tried


def test_auto_does_not_count_another_choice_of_experts_as_error(device, monkeypatch):
    monkeypatch.setattr(choice, "MANY_ROWS", 1)
    model, _ = adapted_twins(device=device, sizes={"num_experts": 32, "num_hidden_layers": 3})
    for name, weight in model.named_parameters():
        if name.endswith("gate.weight"):
            weight.data *= 0.01  # near ties
    ids, found, cosine = random_ids(4, 32), [], Trial.cosine
    exact, rounded = (
        joined(loss_and_gradients(qtrain.optimize(model, mode), input_ids=ids)[1]) for mode in ("exact", "int8")
    )

    monkeypatch.setattr(Trial, "cosine", lambda trial, mix: found.append((mix, cosine(trial, mix))) or found[-1][1])
    monkeypatch.setattr(autotune, "int8_speedup", lambda *_: 2.0)
    loss_and_gradients(qtrain.optimize(model, "auto"), input_ids=ids)
    assert [mix for mix, _ in found] == [INT8] == [engine_of(model).mix]
    assert 1 - found[0][1] < (1 - cosine_similarity(exact, rounded, dim=0)) / 5
