"""A module is known by what it computes, and what fails the proof stays unfused and is named."""

import types

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig
from transformers.models.granite import modeling_granite as granite

import qtrain
from qtrain import QtrainError
from qtrain.checkpoints.skeleton import build_skeleton
from qtrain.engine.engine import engine_of, packs, require_next_token_loss
from qtrain.engine.proof import prove
from support.models import assert_same_gradients, loss_and_gradients, random_ids
from sweep_models import dense_model, twins


def names(model):
    return {path: leaf.name for kind in prove(model).kinds for path, leaf in kind.leaves.items()}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gemma3_text", {"mlp": "gated MLP, gelu_tanh", "self_attn.k_norm": "RMSNorm, 1 + w"}),
        ("gemma4_text", {"self_attn.v_norm": "RMSNorm, no weight", "self_attn": "attention, with RoPE"}),
        ("glm4", {"mlp": "gated MLP, silu", "self_attn": "attention, with RoPE"}),
        ("lfm2", {"feed_forward": "gated MLP, silu", "conv": "convolution", "ffn_norm": "RMSNorm, w"}),
        ("qwen3_5_text", {"linear_attn": "convolution and delta rule", "linear_attn.norm": "gated RMSNorm, w"}),
        ("nemotron_h", {"norm": "RMSNorm, w", "mixer.q_proj": "linear, in a group of 3"}),
    ],
)
def test_what_is_recognised(family, expected):
    assert expected.items() <= names(dense_model(family)).items()


def test_a_published_size_is_proved_without_weights():
    fusion = prove(build_skeleton(AutoConfig.for_model("gemma2"), torch.bfloat16))
    assert [len(kind.indices) for kind in fusion.kinds] == [13, 13] and fusion.logits == (1, 30)
    assert not (fusion.why_not_attention or fusion.why_not_loss or any(kind.unfused for kind in fusion.kinds))


def new_in_transformers(kind):
    """As if a later release defined this class: only the libraries' code is ever replaced."""
    home = vars(granite) | {"F": F, "granite": granite}
    members = {
        name: types.FunctionType(part.__code__, home, name, part.__defaults__, part.__closure__)
        for name, part in vars(kind).items()
        if isinstance(part, types.FunctionType)
    }
    return type(kind.__name__, kind.__bases__, members | {"__module__": granite.__name__})


@new_in_transformers
class ClampedMlp(granite.GraniteMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=50)) * self.up_proj(x))


@new_in_transformers
class SwappedMlp(granite.GraniteMLP):
    def forward(self, x):
        return self.down_proj(F.gelu(self.up_proj(x)) * self.gate_proj(x))


@new_in_transformers
class CentredNorm(granite.GraniteRMSNorm):
    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, eps=self.variance_epsilon)


@new_in_transformers
class DetachedNorm(granite.GraniteRMSNorm):
    def forward(self, x):
        return self.weight * x * (x.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt().detach()


@new_in_transformers
class InPlaceMlp(granite.GraniteMLP):
    def forward(self, x):
        return self.down_proj(self.gate_proj(x).mul_(2).relu() * self.up_proj(x))


@new_in_transformers
class SummingMlp(granite.GraniteMLP):
    def forward(self, x):
        return self.down_proj(self.up_proj(x) + self.gate_proj(x)).cumsum(1)


@new_in_transformers
class SummingLayer(granite.GraniteDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        return granite.GraniteDecoderLayer.forward(self, hidden_states.cumsum(1), **kwargs)


def pair_with(path, kind):
    pair = twins(dense_model("granite"))
    for model in pair:
        model.get_base_model().model.get_submodule(path).__class__ = kind
    return pair


def assert_follows(model, dense):
    ids = random_ids()
    assert_same_gradients(*(loss_and_gradients(each, input_ids=ids) for each in (model, dense)), 1e-4)


@pytest.mark.filterwarnings("ignore:qtrain.optimize left these on the plain path. attention")
@pytest.mark.parametrize(
    ("path", "kind", "name"),
    [
        ("mlp", ClampedMlp, None),
        ("mlp", SwappedMlp, "gated MLP, gelu"),
        ("mlp", SummingMlp, "mixes tokens, a document at a time"),
        ("input_layernorm", CentredNorm, None),
    ],
)
def test_a_module_is_not_taken_for_its_look_alike(path, kind, name):
    model, dense = pair_with(f"layers.1.{path}", kind)
    leaf = engine_of(qtrain.optimize(model)).layers[1].leaves.get(path)
    assert (leaf and leaf.name) == name
    ids = random_ids()
    packed = {"input_ids": ids.view(1, -1), "position_ids": torch.arange(17).repeat(1, 2)}
    assert_same_gradients(loss_and_gradients(model, **packed), loss_and_gradients(dense, input_ids=ids), 1e-4)


@pytest.mark.parametrize(
    ("path", "kind", "failed", "reason"),
    [
        ("input_layernorm", DetachedNorm, "input_layernorm", "a fused RMSNorm, w gives another gradient"),
        ("mlp", InPlaceMlp, "mlp.up_proj", "a fused linear, in a group of 2 raises RuntimeError"),
    ],
)
def test_a_leaf_that_fails_stays_unfused_alone_and_is_named(path, kind, failed, reason):
    model, dense = pair_with(f"layers.1.{path}", kind)
    with pytest.warns(UserWarning, match=reason):
        assert list(engine_of(qtrain.optimize(model)).report().unfused) == [f"layers.1.{failed}"]
    assert_follows(model, dense)


def test_a_model_that_leaks_between_documents_is_found_and_refuses_them():
    model, dense = pair_with("layers.1", SummingLayer)
    with pytest.warns(UserWarning, match="packing, because of a model that on packed rows gives another output"):
        assert not packs(qtrain.optimize(model))
    assert_follows(model, dense)
    with pytest.raises(QtrainError, match="packed sequences would see each other"):
        model(input_ids=random_ids(1, 6), position_ids=torch.arange(3).repeat(1, 2))


def test_a_window_that_only_the_mask_knows_keeps_the_mask():
    stock = dense_model("ministral")
    stock.config.sliding_window = 4096  # which no small batch would reach
    for layer in stock.model.layers:
        layer.self_attn.sliding_window = None
    fusion = prove(stock)
    assert "without its masks gives another output" in fusion.why_not_attention
    assert not fusion.why_not_packed_by_masks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_torchs_global_settings_do_not_sway_it(dtype):
    model = dense_model("olmo2")
    model.config.rms_norm_eps *= dtype.itemsize  # so that no other test has proved it
    try:
        torch.set_default_dtype(dtype)
        torch.set_float32_matmul_precision("medium")
        fusion = prove(model)
        assert (torch.get_default_dtype(), torch.get_float32_matmul_precision()) == (dtype, "medium")
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
    assert not (fusion.why_not_attention or fusion.kinds[0].unfused) and "mlp" in fusion.kinds[0].leaves


def test_the_proof_leaves_no_trace():
    model, calls = dense_model("olmo3").to(torch.bfloat16), []
    model.config.rms_norm_eps *= 1.5  # so that no other test has proved it
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    weights, config, state = [w.clone() for w in model.parameters()], model.config.to_dict(), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert not prove(model).why_not_attention
    assert all(map(torch.equal, weights, model.parameters())) and torch.equal(state, torch.get_rng_state())
    assert model.config.to_dict() == config and not calls


@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
def test_the_trainer_refuses_a_loss_that_would_teach_copying():
    with pytest.raises(QtrainError, match="would learn to copy its input"):
        require_next_token_loss(qtrain.optimize(dense_model("bart")))
