"""A model that is right on whole rows and wrong on split ones is refused, even if only long rows would show it."""

from unittest import mock

import pytest
import torch
from transformers.models.ministral3 import modeling_ministral3 as ministral3

import qtrain
from qtrain.engine import proof
from qtrain.engine.engine import engine_of
from qtrain.engine.simulated_ranks import on_simulated_ranks
from qtrain.fused import causal_lm
from support.cases import SLOW
from support.experts import tiny_mixture
from support.models import tiny_model
from sweep_models import dense_model

DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}


@pytest.fixture(autouse=True)
def own_verdicts(monkeypatch):
    """These tests change code, which a verdict's key does not hold."""
    monkeypatch.setattr(proof, "_verdicts", {})


def fused(model):
    engine = engine_of(qtrain.optimize(model.requires_grad_(False)))
    assert "attention" in engine.report().fused
    return engine


def test_optimize_does_not_prove_it(monkeypatch):
    monkeypatch.setattr(proof, "why_not_split", spy := mock.Mock(return_value=None))
    engine = fused(tiny_model())
    assert not spy.called
    assert not (engine.why_not_split() or engine.why_not_split()) and spy.call_count == 1


def test_convolutions_and_the_delta_rule_pass():
    assert fused(dense_model("qwen3_5_text")).why_not_split() is None


def test_a_layer_that_counts_its_own_tokens_is_refused(monkeypatch):
    scale = ministral3.get_llama_4_attn_scale  # which is 1 for thousands of tokens

    def by_count(positions, *settings):
        return scale(torch.arange(positions.shape[1])[None], *settings)

    monkeypatch.setattr(ministral3, "get_llama_4_attn_scale", by_count)
    reason = fused(tiny_model("ministral3")).why_not_split()
    assert reason.startswith("a model that numbers its tokens without position_ids, and on split rows gives another")


def test_rope_that_goes_by_a_parts_last_position_is_refused():
    engine = fused(tiny_model(rope_parameters=DYNAMIC_ROPE))
    assert engine.fusion.position_tables == ("rotary_emb",)
    engine.fusion = engine.fusion._replace(position_tables=())
    assert "on split rows gives another output" in engine.why_not_split()


@SLOW
def test_an_auxiliary_loss_of_the_wrong_tokens_is_refused(monkeypatch):
    join = causal_lm.join_outputs

    def with_rows_swapped(run, split, output):
        join(run, split, output)
        if output.get("router_logits"):
            output["router_logits"] = tuple(logits.flip(0) for logits in output["router_logits"])

    monkeypatch.setattr(causal_lm, "join_outputs", with_rows_swapped)
    assert "on split rows gives another" in fused(tiny_mixture("mixtral")).why_not_split()


def test_a_simulated_rank_that_fails_leaves_none_waiting():
    def work(group):
        if group.rank == 1:
            raise ValueError("of the second rank")
        return group.total(torch.ones(()))

    with pytest.raises(ValueError, match="of the second rank"):
        on_simulated_ranks(3, work)


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_the_tokens_before_a_part_may_come_from_several_ranks(count):
    row = torch.arange(8.0).view(1, 8, 1)
    found = on_simulated_ranks(4, lambda group: group.preceding(group.part(row), count).flatten().tolist())
    assert found == [list(range(max(0, start - count), start)) for start in (0, 2, 4, 6)]
