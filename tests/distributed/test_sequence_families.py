"""Split rows in families other than Llama's, among real processes, against stock PEFT over a dense twin."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import GraniteMoeModel

import qtrain
import tiny_models
from qtrain.distributed import enable_sequence_parallel
from qtrain.engine import autotune
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.engine.proof import without_kernel_packages
from qtrain.layers.matmul.eight_bit import Rotated8Bit
from support.cases import SLOW, only
from support.compare import relative_error
from support.models import assert_same_gradients, joined, loss_and_gradients, random_ids, trained
from support.ranks import joined_ranks
from support.watched import round_nothing
from sweep_models import dense_model, twins

TOLERANCE = 1e-4  # as for the same families on whole rows
LENGTHS = ((2, 9, 1, 7), (10, 9))  # 19 tokens, which divide by neither 2 nor 3
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
SCALED_QUERIES = {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 0.5}
# Without these, nothing in a tiny model would show the mistake that each invites.
SETTINGS = {
    "gpt_oss": {"num_attention_heads": 9, "num_key_value_heads": 3},  # its sinks are padded too
    "gemma2": {"attn_logit_softcapping": 0.5},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 12},
    "ministral3": {"rope_parameters": SCALED_QUERIES | {"original_max_position_embeddings": 4}},
    "smollm3": {"no_rope_layers": [1, 0]},
    "qwen3_5_text": {"linear_num_key_heads": 3, "linear_num_value_heads": 6},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
}
FAMILIES = [
    *("gemma2", "gemma3", "gemma3n_text", "gemma4", "gemma4_text", "qwen3_5", "qwen3_5_text", "qwen3_vl", "phi3"),
    *("granite", "olmo3", "smollm3", "ministral3", "glm4", "lfm2", "gpt2"),
    *("qwen3_moe", "gpt_oss", "deepseek_v3", "mixtral", "granitemoe", "qwen3_5_moe_text"),
]
ROUTED = ["qwen3_moe", "gpt_oss", "mixtral", "qwen3_5_moe_text"]  # with an auxiliary loss
if "router_logits" in GraniteMoeModel._can_record_outputs:  # in transformers 5.17 its own forward fails on them
    ROUTED.append("granitemoe")


def on_ranks(count, check, family, *arguments):
    return joined_ranks(count, with_twins, check, family, *arguments)


def with_twins(check, family, *arguments):
    settings = SETTINGS.get(family, {}) | ({"router_aux_loss_coef": 1.0} if family in ROUTED else {})
    with (
        mock.patch.dict(tiny_models.EXCEPTIONS, {family: tiny_models.EXCEPTIONS.get(family, {}) | settings}),
        mock.patch.object(dist, "is_initialized", lambda: False),  # or transformers would save on rank 0 alone
    ):
        model, dense = twins(tempered(dense_model(family)))
    warnings.filterwarnings("error", "This training call")
    with without_kernel_packages({type(module).__module__ for module in dense.modules()}):
        return check(qtrain.optimize(model), dense, family, *arguments)


def tempered(model):
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # or a state would fade before it reached the next rank
            weight.data -= 3
        elif name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):  # its scores' only scale
            weight.data *= len(weight) ** -0.5
    return model


def averaged(model, **inputs):
    exchange = engine_of(model).sequence_group.exchange
    sent, (loss, gradients) = exchange.sent, loss_and_gradients(model, **inputs)
    assert exchange.sent > sent, "the rows stayed whole"
    for gradient in gradients.values():
        dist.all_reduce(gradient.div_(dist.get_world_size()))
    return loss, gradients


def assert_like_dense(model, dense, inputs, dense_inputs=None):
    expected = loss_and_gradients(dense, **dense_inputs or inputs, use_cache=False)
    assert_same_gradients(averaged(model, **inputs), expected, TOLERANCE)


def padded_batch():
    ids = random_ids(2, 19)
    mask = torch.ones_like(ids)
    mask[0, 8:] = mask[1, :3] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask * mask.cumsum(1) < 2, -100)}


def packed_and_apart():
    ids, positions = random_ids(2, 19), torch.stack([torch.cat([torch.arange(n) for n in row]) for row in LENGTHS])
    documents = ids.flatten().split([n for row in LENGTHS for n in row])
    apart = torch.nn.utils.rnn.pad_sequence(documents, batch_first=True, padding_value=-100)
    return {"input_ids": ids, "position_ids": positions}, {"input_ids": apart.clamp(min=3), "labels": apart}


def check_gradients(model, dense, family):
    enable_sequence_parallel(model, codec="none")
    routers = {"output_router_logits": True} if family in ROUTED else {}
    assert_like_dense(model, dense, {"input_ids": random_ids(3, 4)} | routers)  # on 3 ranks, the last has only filler
    assert_like_dense(model, dense, padded_batch() | routers)
    MemoryPlan(0, len(engine_of(model).layers), 0, tile=7, saves_attention=True).apply(engine_of(model))
    with mock.patch("qtrain.ops.attention.LEAST_SPAN", 1):
        assert_like_dense(model, dense, *packed_and_apart())

    with torch.no_grad():
        inputs = {"input_ids": random_ids(2, 19), "output_hidden_states": True, "use_cache": False} | routers
        actual, expected = (each.eval()(**inputs) for each in (model, dense))
    for name in ("logits", "hidden_states", *(("router_logits", "aux_loss") if routers else ())):
        torch.testing.assert_close(actual[name], expected[name], rtol=TOLERANCE, atol=TOLERANCE)


@pytest.mark.parametrize(("family", "ranks"), only([("gpt_oss", 2)], [(f, n) for f in FAMILIES for n in (2, 3)]))
def test_gradients_match_one_process(family, ranks):
    on_ranks(ranks, check_gradients, family)


def check_trained_weights(model, dense, family, names):
    for each in (model, dense):
        for name, weight in each.named_parameters():
            weight.requires_grad |= name.endswith(names)
    assert all(any(name.endswith(end) for name in trained(model)) for end in names)
    assert_like_dense(enable_sequence_parallel(model, codec="none"), dense, *packed_and_apart())


@SLOW
@pytest.mark.parametrize(
    ("family", "names"),
    [("gpt_oss", ("sinks",)), ("qwen3_5_text", ("conv1d.weight", "A_log", "dt_bias")), ("gpt2", ("wpe.weight",))],
)
def test_weights_of_heads_channels_and_positions_can_be_trained(family, names):
    on_ranks(3, check_trained_weights, family, names)


def check_eight_bits(model, dense, family):
    packed, apart = packed_and_apart()
    expected = loss_and_gradients(dense, **apart, use_cache=False)
    for codec in ("fp8", "int8"):
        actual = averaged(enable_sequence_parallel(model, codec=codec), **packed)
        assert 1e-3 < relative_error(joined(actual[1]), joined(expected[1])) < 0.2, codec  # a cosine of 0.98

    round_nothing()
    autotune.int8_speedup = lambda *_: 2.0
    enable_sequence_parallel(model, codec="none")
    for compute in ("auto", "int8"):
        own = qtrain.optimize(copy.deepcopy(model), compute, memory_gib=1)
        assert_same_gradients(averaged(own, **packed), expected, TOLERANCE)
        assert Rotated8Bit in engine_of(own).report().matmuls.values()


@SLOW
@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_text", "gpt_oss", "deepseek_v3", "lfm2"])
def test_codecs_8_bit_matmuls_and_a_budget(family):
    on_ranks(2, check_eight_bits, family)


def check_images(model, dense, family):
    ids = random_ids(1, 9)
    enable_sequence_parallel(model, codec="none")
    for name, value in {"pixel_values": torch.randn(1, 3, 32, 32), "token_type_ids": torch.ones_like(ids)}.items():
        with pytest.raises(qtrain.QtrainError, match=f"splits only text, but this call has {name}"):
            model(input_ids=ids, **{name: value})
    assert_like_dense(model, dense, {"input_ids": ids, "token_type_ids": torch.zeros_like(ids)})


@SLOW
def test_images_are_refused():
    on_ranks(2, check_images, "gemma3")


def check_refusal(model, _, family):
    with pytest.raises(qtrain.QtrainError, match="Mixer at mixer in layer 0, which mixes tokens in its own way"):
        enable_sequence_parallel(model)
    assert not engine_of(enable_sequence_parallel(model, 1)).sequence_group


@SLOW
@pytest.mark.parametrize("family", ["nemotron_h", "mamba"])
def test_other_recurrent_layers_are_refused_on_every_rank(family):
    on_ranks(2, check_refusal, family)
