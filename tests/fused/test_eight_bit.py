"""8-bit gradients, against plain PEFT over a dense float32 model with the same weights."""

import itertools

import peft
import pytest
import torch

import qtrain
from qtrain.engine import autotune
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.errors import QtrainError
from qtrain.formats.base import decode_transposed
from qtrain.fused.mix import QUANT_DTYPES, Mix
from qtrain.layers.linear import stored_weight
from qtrain.layers.matmul.eight_bit import OutlierState, Rotated8Bit
from qtrain.model_parts import language_model_of
from qtrain.training.planning import set_checkpointing
from qtrain_kernels.eight_bit.quantize import LARGEST_CODE
from qtrain_kernels.runtime import GpuInfo
from support.compare import relative_error
from support.eight_bit import (
    MODES,
    assert_is_quantized_from,
    follow,
    round_projections,
    scheme_for,
    skip_unless_it_runs,
)
from support.gptq import Gptq
from support.models import (
    FUSED_FAMILIES,
    MIXED_GROUP,
    assert_same_gradients,
    joined,
    loss_and_gradients,
    quip_twins,
    random_ids,
    tiny_model,
    twins,
    with_adapters,
)


@pytest.fixture(params=["lossless", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    """With float32 for codes nothing is rounded, so the whole 8-bit path must give the dense gradients themselves."""
    if request.param == "lossless":
        monkeypatch.setitem(QUANT_DTYPES, "int8", torch.float32)
        monkeypatch.setitem(LARGEST_CODE, torch.float32, 1.0)
    return torch.device(request.param.replace("lossless", "cpu"))


LINEARS_OF = {"qkv": ("q_", "k_", "v_"), "o": ("o_",), "gate_up": ("gate_", "up_"), "down": ("down_",)}
MIXES = [["qkv", "down"], ["o", "gate_up"], list(LINEARS_OF)]


def assert_earns_its_error(model, dense, compute="int8", ids=None, exact_forwards=()):
    """Tiny random models amplify rounding, so the measure is the error that a plain emulation makes on the same one.
    The second pass has the weights' scales cached."""
    ids, codes = random_ids() if ids is None else ids, QUANT_DTYPES[compute]
    expected = loss_and_gradients(dense, input_ids=ids)
    follow(model, Mix(compute, frozenset(itertools.product(range(2), exact_forwards))))
    results = [loss_and_gradients(model, 1024, input_ids=ids) for _ in range(2)]
    if codes == torch.float32:
        assert_same_gradients(results[1], expected)
        return

    exact_linears = [f".{start}proj" for group in exact_forwards for start in LINEARS_OF[group]]
    emulated = loss_and_gradients(round_projections(dense, codes, exact_linears), input_ids=ids)[1]
    worst = max(relative_error(emulated[name], gradient) for name, gradient in expected[1].items())
    whole = relative_error(joined(emulated), joined(expected[1]))
    for actual in results:
        assert_same_gradients(actual, expected, 2 * worst)
        assert 0.1 < relative_error(joined(actual[1]), joined(expected[1])) / whole < 1.5


@pytest.mark.parametrize("family", FUSED_FAMILIES)
def test_each_family(family, where, tmp_path):
    assert_earns_its_error(
        *with_adapters(*twins(tmp_path, family, device=where, num_hidden_layers=1, intermediate_size=128))
    )


@pytest.mark.sampled
@pytest.mark.parametrize("exact_forwards", MIXES, ids=str)
def test_a_mix(exact_forwards, where, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, device=where, intermediate_size=128))
    set_checkpointing(model, "o" in exact_forwards)
    assert_earns_its_error(model, dense, exact_forwards=exact_forwards)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("write", [twins, quip_twins])
def test_with_every_forward_matmul_exact_so_is_the_loss(family, write, tmp_path):
    model, ids = with_adapters(*write(tmp_path, family=family))[0], random_ids()
    loss, gradients = loss_and_gradients(qtrain.optimize(model), input_ids=ids)
    sites = frozenset((layer.index, name) for layer in engine_of(model).layers for name in layer.matmuls)
    own_loss, own = loss_and_gradients(follow(model, Mix("int8", sites)), input_ids=ids)
    assert own_loss == loss and 1e-3 < relative_error(joined(own), joined(gradients)) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("exact_forwards", [[], *MIXES], ids=str)
def test_on_the_kernels(exact_forwards, triton_device, tmp_path):
    pair = twins(tmp_path, device=triton_device, num_hidden_layers=1, intermediate_size=64)
    assert_earns_its_error(*with_adapters(*pair), ids=random_ids(1, 36), exact_forwards=exact_forwards)


@pytest.mark.parametrize("compute", ["int8", "fp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_mode_in_16_bits(compute, dtype, device, tmp_path):
    skip_unless_it_runs(device, dtype, QUANT_DTYPES[compute])
    assert_earns_its_error(*with_adapters(*twins(tmp_path, device=device, dtype=dtype, intermediate_size=128)), compute)


@pytest.mark.parametrize("where", ["lossless", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
class TestVariants:
    @pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj", "up_proj"], ["down_proj"]])
    @pytest.mark.parametrize("checkpointing", [False, True])
    def test_a_group_whose_linears_differ(self, targets, checkpointing, where, tmp_path):
        model, dense = with_adapters(*twins(tmp_path, "qwen2", MIXED_GROUP, where), target_modules=targets)
        set_checkpointing(model, checkpointing)
        assert_earns_its_error(model, dense)

    def test_recomputation_in_tiles(self, where, tmp_path):
        model, dense = with_adapters(*twins(tmp_path, device=where))
        MemoryPlan(0, 2, 0, tile=5).apply(engine_of(qtrain.optimize(model)))
        assert_earns_its_error(model, dense)

    @pytest.mark.filterwarnings("ignore:qtrain.optimize left")
    def test_trained_biases_and_norms(self, where, tmp_path):
        pair = twins(tmp_path, device=where, attention_bias=True, mlp_bias=True)
        assert_earns_its_error(*with_adapters(*pair, bias="all", modules_to_save=["input_layernorm"]))


@pytest.mark.parametrize("where", ["lossless"], indirect=True)
def test_dropout_follows_the_exact_path_with_the_same_masks(where, tmp_path):
    model, ids, results = with_adapters(*twins(tmp_path), lora_dropout=0.3)[0], random_ids(), []
    for compute in ("int8", "exact"):
        torch.manual_seed(1)
        results.append(loss_and_gradients(qtrain.optimize(model, compute), input_ids=ids))
    assert_same_gradients(*results)


@pytest.mark.parametrize("is_rollout", [False, True])
def test_evaluation_and_generation_are_exact(is_rollout, device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, device=device))
    ids = random_ids()
    with torch.no_grad():
        logits = qtrain.optimize(model, "int8").train(is_rollout)(ids.to(device), use_cache=is_rollout).logits
        torch.testing.assert_close(logits.cpu(), dense(ids).logits, atol=1e-4, rtol=0)


def test_the_loudest_channels_of_the_first_batch_stay_the_outliers(tmp_path):
    model = qtrain.optimize(with_adapters(*twins(tmp_path))[0], "int8")
    base, loud = language_model_of(model), torch.arange(16) * 3
    weight = base.model.layers[0].input_layernorm.weight
    for channels in (loud, loud + 1):
        weight.data = torch.ones(64).index_fill(0, channels, 100)
        loss_and_gradients(model, input_ids=random_ids())
        assert torch.equal(engine_of(model).state_dict()["kept_channels"][0]["qkv"], loud)


@pytest.mark.parametrize(("dtype", "codes"), MODES, ids=str)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("layout", [{}, {"act_order": True}, {"bits": 3, "group_size": 16}])
@pytest.mark.slow
def test_a_groups_weight_decodes_straight_to_codes(dtype, codes, backward, layout, any_device):
    skip_unless_it_runs(any_device, dtype, codes)

    def layer(outputs):
        weight = Gptq.random(outputs, 160, **layout)
        return qtrain.QuantLinear.from_gptq(**weight.tensors(), bits=weight.bits).to(any_device)

    layers, outliers = [layer(64), layer(96)], OutlierState()
    scheme = scheme_for(codes, 160, any_device, keeps=not backward)
    for reloads in (False, False, True, False):
        if reloads:
            state = layer(64).state_dict()
            state["scale_bytes"] = (state["scale_bytes"].view(torch.float16) * 4).view(torch.uint8)
            layers[0].load_state_dict(state)
        weights = [stored_weight(linear) for linear in layers]
        exact = decode_transposed(weights, torch.float32)
        stored = [tensor for weight in weights for tensor in weight.tensors]
        assert_is_quantized_from(
            outliers.quantize_weight(weights, stored, scheme, dtype, backward), exact if backward else exact.T, dtype
        )


def test_8_bits_are_refused_where_they_cannot_run(monkeypatch):
    with pytest.raises(QtrainError, match="needs a fused model, but it learns a prompt"):
        prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        qtrain.optimize(peft.get_peft_model(tiny_model(), prompt), "int8")
    monkeypatch.setattr(autotune, "gpu_info", lambda device: GpuInfo((8, 0), 108))
    assert autotune.why_not_compute("int8", torch.device("cuda")) is None
    assert "8.9, and this GPU has 8.0" in autotune.why_not_compute("fp8", torch.device("cuda"))


def test_in_evaluation_mode_only_a_reference_rounds_and_only_as_its_policy_does(tmp_path):
    model, ids = qtrain.optimize(with_adapters(*twins(tmp_path))[0], "int8"), random_ids()

    def rounds(**inputs):
        with torch.no_grad():
            model.eval()(input_ids=ids, **inputs)
        return Rotated8Bit in engine_of(model).report().matmuls.values()

    for after_training in (True, False):
        model.train()(input_ids=ids)
        assert after_training or not rounds()
        with model.disable_adapter():
            assert (rounds(), rounds(labels=ids), rounds()) == (after_training, False, after_training)
    model.train()(input_ids=ids)
    model.requires_grad_(False)  # as an adapter is that was loaded to be served
    assert not rounds()
