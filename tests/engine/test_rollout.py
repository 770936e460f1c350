"""`generate` over a batch of prompts gives the dense model's tokens, from a pool of keys."""

import contextlib
import copy
import gc
import logging
from unittest import mock

import peft
import pytest
import torch
from accelerate import Accelerator
from transformers import DynamicCache, StoppingCriteria

import qtrain
from qtrain.engine import rollout
from qtrain.engine.engine import engine_of
from qtrain.engine.graphs import capture
from qtrain.engine.graphs.capture import NotReplayable
from qtrain.layers.matmul.eight_bit import Rotated8Bit
from qtrain.model_parts import language_model_of
from qtrain.ops.key_pool import KeyPool
from support.cases import crossed, slow
from support.experts import adapted_twins
from support.graphs import graphs_on_the_cpu
from support.models import random_ids, tiny_model, twins, with_adapters
from sweep_models import dense_model
from sweep_models import twins as family_twins


@pytest.fixture
def calls(monkeypatch):
    """The shape of the ids of each of a rollout's."""
    seen, call = [], rollout.Rollout._call
    monkeypatch.setattr(
        rollout.Rollout, "_call", lambda self, **given: seen.append(given["input_ids"].shape) or call(self, **given)
    )
    return seen


@pytest.fixture
def graphs(monkeypatch):
    """Counts the recordings."""
    graphs_on_the_cpu(monkeypatch.setattr)
    monkeypatch.setattr(rollout, "_LEAST_REPLAYS", 2)
    with mock.patch.object(rollout.Rollout, "_record", autospec=True, side_effect=rollout.Rollout._record) as record:
        yield record


def prompts(lengths=(11, 7), copies=3):
    ids = random_ids(len(lengths), max(lengths))
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).repeat(copies, 1), "attention_mask": mask.repeat(copies, 1)}


class Nudge:
    """Notes the logits, and then steers rows apart alike on any device."""

    def __init__(self):
        self.logits, self.generator = [], torch.Generator().manual_seed(0)

    def __call__(self, ids, scores):
        self.logits.append(scores.cpu().clone())
        return scores.add_(5 * torch.randn(scores.shape, generator=self.generator).to(scores))


class EndsAt(StoppingCriteria):
    def __init__(self, *lengths):
        self.lengths = torch.tensor(lengths)

    def __call__(self, ids, scores, **_):
        return (self.lengths <= ids.shape[1]).to(ids.device)


def generated(model, inputs, **options):
    nudge, options = Nudge(), {"max_new_tokens": 9, "pad_token_id": 1, "eos_token_id": 2} | options
    torch.manual_seed(0)
    ids = model.generate(
        **{name: x.to(model.device) for name, x in inputs.items()}, logits_processor=[nudge], **options
    )
    return ids.cpu(), torch.stack(nudge.logits, 1)


def assert_as_dense(model, dense, inputs, **options):
    (ids, logits), (expected_ids, expected) = (generated(each, inputs, **options) for each in (model, dense))
    assert torch.equal(ids, expected_ids)
    is_live = ids[:, inputs["input_ids"].shape[1] :] != 1
    torch.testing.assert_close(logits[is_live], expected[:, : logits.shape[1]][is_live], atol=3e-4, rtol=0)


@pytest.fixture
def pair(device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, "mistral", device=device))
    return qtrain.optimize(model), dense


PROMPTS = {"groups": ((11, 7), 3), "unlike": ((9, 2, 1), 1), "whole rows": ((6, 6), 1), "one token": ((1,), 2)}


@pytest.mark.parametrize(("family", "kind"), crossed(["llama", "mistral", "gemma3_text"], PROMPTS))
def test_it_gives_the_dense_models_logits(family, kind, calls, device, tmp_path, monkeypatch):
    """Over several legs."""
    monkeypatch.setattr(rollout, "_STEPS", 3)
    monkeypatch.setattr(rollout, "_STEPS_OF_A_GRAPH", 3)
    model, dense = with_adapters(*twins(tmp_path, family, device=device))
    assert_as_dense(qtrain.optimize(model), dense, prompts(*PROMPTS[kind]))
    assert len(calls) == 9


@pytest.mark.parametrize(
    "family",
    ["gemma4_text", "granite_swa", *map(slow, ["gemma2", "gemma3", "ministral3", "qwen3_vl", "phi3", "gpt2"])],
)
def test_families_replay(family, graphs, device):
    model, dense = (each.eval() for each in family_twins(dense_model(family), device=device))
    assert_as_dense(qtrain.optimize(model), dense, prompts())
    assert graphs.call_count == 1


@pytest.mark.sampled
@pytest.mark.usefixtures("stock_qwen3_5_on_the_cpu")
@pytest.mark.parametrize(("family", "kind"), crossed(["qwen3_5_text", "lfm2", "qwen3_5"], PROMPTS))
def test_hybrids_replay_and_drop_rows(family, kind, graphs, device, monkeypatch):
    monkeypatch.setattr(rollout, "_ROWS_OF_A_TILE", 1)
    model, dense = (each.eval() for each in family_twins(dense_model(family), device=device))
    rows, length = (inputs := prompts(*PROMPTS[kind]))["input_ids"].shape
    ends = EndsAt(*[length + 4] * (rows - 1), length + 99)
    assert_as_dense(qtrain.optimize(model), dense, inputs, max_new_tokens=12, stopping_criteria=[ends])
    assert graphs.call_count == 2


def test_experts_replay(graphs, device):
    model, dense = (each.eval() for each in adapted_twins(device=device))
    assert_as_dense(qtrain.optimize(model), dense, prompts())
    assert graphs.call_count == 1


def test_sampling_draws_the_stock_loops_tokens(calls, tmp_path):
    model, dense = with_adapters(*twins(tmp_path))
    options = {"do_sample": True, "temperature": 3.0, "top_p": 0.9, "repetition_penalty": 1.3, "max_new_tokens": 30}
    options |= {"num_return_sequences": 4, "eos_token_id": list(range(2, 30))}
    assert_as_dense(qtrain.optimize(model), dense, prompts(copies=1), **options)
    assert calls[0] == (8, 11) and calls[-1][0] < 4


def test_a_groups_prompt_is_computed_and_held_once(shapes, tmp_path):
    model = qtrain.optimize(twins(tmp_path)[0])
    with mock.patch.object(KeyPool, "start_step", autospec=True, side_effect=KeyPool.start_step) as step:
        generated(model, prompts(), eos_token_id=None)
    assert shapes == {(1, 11 + 7), (6, 1)}
    assert [len(layer.keys) for layer in step.call_args.args[0]._layers] == [11 + 7 + 6 * 8] * 2


def test_finished_rows_are_dropped_and_the_rest_recorded_anew(pair, calls, graphs, monkeypatch):
    monkeypatch.setattr(rollout, "_ROWS_OF_A_TILE", 3)
    assert_as_dense(*pair, prompts(), max_new_tokens=30, stopping_criteria=[EndsAt(15, 16, 27, 14, 20, 20)])
    assert [rows for rows, _ in calls] == [6] * 6 + [3] * 11 and graphs.call_count == 2


def test_rows_write_on_where_there_is_no_end_of_text(pair):
    assert_as_dense(*pair, prompts(), eos_token_id=None, stopping_criteria=[EndsAt(12, 12, 12, 12, 12, 18)])


@pytest.mark.parametrize("length", [1, 2])
def test_the_shortest_answers(length, pair, calls):
    assert_as_dense(*pair, prompts(), max_new_tokens=length)
    assert len(calls) == length


@pytest.mark.usefixtures("own_accelerate_state")
@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
def test_a_step_that_cannot_be_recorded_runs_as_python(graphs, device, tmp_path, monkeypatch):
    """The failed capture has cast DoRA's weights, and autocast must not remember that."""
    model = qtrain.optimize(with_adapters(*twins(tmp_path, device=device), use_dora=True)[0].eval(), cuda_graphs=False)
    model = language_model_of(model)
    Accelerator(cpu=device.type == "cpu", mixed_precision="bf16").prepare(model)
    expected = generated(model, inputs := prompts())

    @contextlib.contextmanager
    def capturing(self, stock=capture.Capturer.capturing):
        with stock(self) as replay:
            yield replay
            raise NotReplayable("it waits")

    monkeypatch.setattr(capture.Capturer, "capturing", capturing)
    with pytest.warns(UserWarning, match="generate runs without a CUDA graph: it waits"):
        torch.testing.assert_close(generated(qtrain.optimize(model), inputs), expected, atol=0.1, rtol=0)
    assert graphs.call_count == 1


def test_no_step_is_taken_past_a_table_of_positions(calls, tmp_path):
    dense = tiny_model("gpt2", n_positions=32)
    model = qtrain.optimize(copy.deepcopy(dense))
    assert_as_dense(model, dense, prompts((29, 20)), max_new_tokens=50, stopping_criteria=[EndsAt(*[33] * 6)])
    assert len(calls) == 4


def test_layers_that_share_keys_share_their_slots():
    model = qtrain.optimize(dense_model("gemma4_text").eval())
    with mock.patch.object(KeyPool, "start_step", autospec=True, side_effect=KeyPool.start_step) as step:
        generated(model, prompts())
    own = model.config.num_hidden_layers - model.config.num_kv_shared_layers
    assert len(step.call_args.args[0]._layers) == own < model.config.num_hidden_layers


@pytest.mark.parametrize("family", ["youtu", slow("moshi")])
def test_a_cache_that_holds_less_than_the_keys_stays(family, calls):
    dense = dense_model(family).eval()
    assert_as_dense(qtrain.optimize(copy.deepcopy(dense)), dense, prompts())
    assert not calls


def test_it_is_exact_in_training_too_and_leaves_nothing_behind(pair, graphs):
    model, dense = pair
    qtrain.optimize(model, "int8").gradient_checkpointing_enable()
    gc.collect()
    gc.disable()
    try:
        with mock.patch.object(rollout.Rollout, "_record", rollout.Rollout._record.side_effect), torch.inference_mode():
            assert_as_dense(model, dense, prompts())
        assert not [each for each in gc.get_objects() if type(each) is KeyPool and each._is_real.is_inference()]
    finally:
        gc.enable()
    assert Rotated8Bit not in engine_of(model).report().matmuls.values()


def by_row(module):
    module.register_forward_hook(lambda _, __, out: out * torch.arange(1.0, 7.0, device=out.device)[:, None, None])


LEFT_TO_TRANSFORMERS = {
    "a single row": {"inputs": prompts((7,), 1)},
    "prompts that are not padded on the left": {"inputs": {name: x.flip(1) for name, x in prompts().items()}},
    "the cache": {"cache_implementation": "static", "disable_compile": True},
    "the argument inputs_embeds": {"inputs": prompts() | {"inputs_embeds": torch.randn(6, 11, 64)}},
    "Linear with hooks": {"change": lambda model: by_row(model.lm_head)},
    "would not call MistralRMSNorm": {"change": lambda model: by_row(model.model.norm)},
}


@pytest.mark.parametrize("cause", LEFT_TO_TRANSFORMERS)
def test_other_calls_take_the_stock_loop(cause, pair, calls, caplog):
    options = dict(LEFT_TO_TRANSFORMERS[cause])
    change, inputs = options.pop("change", id), options.pop("inputs", prompts())
    for each in pair:
        change(language_model_of(each))
    with caplog.at_level(logging.DEBUG, "qtrain"):
        assert_as_dense(*pair, inputs, **options)
    assert not calls and cause in caplog.text


def test_a_cache_that_the_caller_keeps_is_filled(tmp_path):
    model, cache = qtrain.optimize(twins(tmp_path)[0]), DynamicCache()
    generated(model, prompts(), past_key_values=cache)
    output = model.generate(**prompts(), max_new_tokens=2, return_dict_in_generate=True, pad_token_id=1)
    assert cache.get_seq_length() == 19 and [x.get_seq_length() for x in output.values() if type(x) is DynamicCache]


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_prompt_that_is_learned_after_optimize_is_kept(config, calls, tmp_path):
    model, dense = twins(tmp_path)
    model, dense = (
        peft.get_peft_model(each, config(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
        for each in (qtrain.optimize(model), dense)
    )
    model.prompt_encoder.load_state_dict(dense.prompt_encoder.state_dict())
    assert_as_dense(model, dense, prompts((6, 6)))
    assert not calls
