"""Whatever is done to a model after `optimize`, it computes what stock PEFT does under the same change."""

import contextlib
import copy
import functools
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

import qtrain
from qtrain import QtrainError
from qtrain.engine import generation
from qtrain.engine.engine import engine_of
from qtrain.engine.graphs import replays
from qtrain.fused.stock import stock_class
from support.cases import slow
from support.compare import relative_error
from support.fusing import only_fused
from support.models import (
    VOCABULARY,
    assert_same_gradients,
    loss_and_gradients,
    random_ids,
    twins,
    with_adapters,
)

pytestmark = pytest.mark.filterwarnings("ignore:This training call", "ignore:Full backward hook")

LAYER, MLP, ATTENTION = "model.layers.1", "model.layers.1.mlp", "model.layers.1.self_attn"
UP = f"{MLP}.up_proj"
# One of each kind of module that fused code skips, or calls in a way of its own.
PARTS = [
    "lm_head",
    "model.norm",
    f"{LAYER}.input_layernorm",
    f"{ATTENTION}.k_norm",
    f"{ATTENTION}.v_proj",
    MLP,
    f"{MLP}.act_fn",
    f"{MLP}.down_proj",
    f"{UP}.base_layer",
    f"{UP}.lora_A.default",
    f"{UP}.lora_B.default",
    f"{UP}.lora_dropout.default",
]


def bend(x):
    """It is not linear and mixes tokens, so it tells logits from a loss, and whole rows from chunks."""
    return x + 0.3 * x.tanh() + 0.1 * x.mean(1, keepdim=True)


def bend_first(values):
    return bend(values) if torch.is_tensor(values) else (bend(values[0]), *values[1:])


def bending(forward):
    return functools.wraps(forward)(lambda *args, **kwargs: bend_first(forward(*args, **kwargs)))


class Bend(nn.Module):
    def forward(self, x):
        return x + 0.3 * x.tanh()


def subclass(module):
    module.__class__ = type(type(module).__name__, (type(module),), {"forward": bending(type(module).forward)})


ATTACHMENTS = {
    "forward hook": lambda part: part.register_forward_hook(lambda _, args, out: bend_first(out)),
    "pre-hook": lambda part: part.register_forward_pre_hook(lambda _, args: bend_first(args)),
    "backward hook": lambda part: part.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)),
    "backward pre-hook": lambda part: part.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],)),
    "own forward": lambda part: setattr(part, "forward", bending(part.forward)),
    "subclass": subclass,
}


def on(path, change):
    return lambda model: change(model.get_submodule(path))


def setting(path, name, value):
    """`value` may be a function that builds it."""

    def change(model):
        holder = model.config if path == "config" else model.get_submodule(path)
        setattr(holder, name, value() if isinstance(value, functools.partial) else value)

    return change


def patched_class(path):
    def change(model):
        stock = stock_class(type(model.get_submodule(path)))
        return mock.patch.object(stock, "forward", bending(stock.forward))

    return change


def only_activations(hook):
    return lambda module, *values: hook(*values) if "SiLU" in type(module).__name__ else None


def bent_attention(name):
    @contextlib.contextmanager
    def change(model):
        model.config._attn_implementation = name
        with (
            mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, {name: bending(ALL_ATTENTION_FUNCTIONS["sdpa"])}),
            mock.patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, {name: ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]}),
        ):
            yield

    return change


def unrotated(module, args, kwargs):
    cos, sin = kwargs["position_embeddings"]
    return args, kwargs | {"position_embeddings": (cos, sin * torch.linspace(0, 1, sin.shape[-1]))}


def blind_to_the_first_token(module, args, kwargs):
    if (length := args[0].shape[1]) == 1:
        return None
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).tril()
    mask[..., 1:, 0] = False
    return args, kwargs | {"attention_mask": mask}


def parametrized(part):
    parametrize.register_parametrization(part, "weight", Bend())


def new_layer(model):
    stock = next(c for c in reversed(type(model.model.layers[1]).__mro__) if c.__name__.endswith("DecoderLayer"))
    layer = stock(model.config, 1)
    layer._modules.update(model.model.layers[1]._modules)
    model.model.layers[1] = layer


def trained_frequencies(rotary):
    rotary.inv_freq = nn.Parameter(rotary.inv_freq.clone())


def window_in_the_config(model):
    model.config.sliding_window, model.model.has_sliding_layers = 3, True
    model.config.layer_types = ["full_attention", "sliding_attention"]


def smoothed(logits, labels, **_):
    return nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.5)


CHANGES = {f"{kind} on {path}": on(path, attach) for kind, attach in ATTACHMENTS.items() for path in PARTS} | {
    **{
        f"{kind} on {ATTENTION}": on(ATTENTION, ATTACHMENTS[kind])
        for kind in ("forward hook", "own forward", "subclass")
    },
    **{f"{kind} on {LAYER}": on(LAYER, attach) for kind, attach in ATTACHMENTS.items()},
    **{f"patched class of {path}": patched_class(path) for path in (LAYER, ATTENTION, MLP, UP, "model.norm")},
    **{f"parametrized {path}": on(path, parametrized) for path in ("lm_head", "model.norm", f"{UP}.lora_B.default")},
    "hook on the embedding": on("model.embed_tokens", ATTACHMENTS["forward hook"]),
    "hook on the rotary tables": on(
        "model.rotary_emb",
        lambda part: part.register_forward_hook(lambda _, __, out: (out[0], out[1] * torch.linspace(0, 1, 32))),
    ),
    "hook on the backbone": on(
        "model",
        lambda part: part.register_forward_hook(lambda _, __, out: setattr(out, "last_hidden_state", bend(out[0]))),
    ),
    "hook on a layer's tables": on(LAYER, lambda part: part.register_forward_pre_hook(unrotated, with_kwargs=True)),
    "hook on a layer's mask": on(
        LAYER, lambda part: part.register_forward_pre_hook(blind_to_the_first_token, with_kwargs=True)
    ),
    "global forward hook": lambda _: every_module.register_module_forward_hook(only_activations(lambda _, y: bend(y))),
    "global pre-hook": lambda _: every_module.register_module_forward_pre_hook(only_activations(bend_first)),
    "another activation": setting(MLP, "act_fn", nn.GELU()),
    "another norm": setting("model", "norm", functools.partial(lambda: GemmaRMSNorm(64).requires_grad_(False))),
    "another dropout": setting(f"{UP}.lora_dropout", "default", Bend()),
    "a factor with a bias": setting(f"{UP}.lora_A", "default", functools.partial(nn.Linear, 64, 4)),
    "another head": setting("", "lm_head", functools.partial(lambda: nn.Sequential(nn.Linear(64, VOCABULARY), Bend()))),
    "another layer": new_layer,
    "a module that nothing calls": setting("model.layers.0.mlp", "spare", Bend()),
    "trained frequencies": on("model.rotary_emb", trained_frequencies),
    "attention that is not causal": setting(ATTENTION, "is_causal", False),
    "attention dropout": setting(ATTENTION, "attention_dropout", 0.5),
    "attention's scale": setting(ATTENTION, "scaling", 0.5),
    "a window on the module": setting(ATTENTION, "sliding_window", 3),
    "a window in the config": window_in_the_config,
    "is_causal in the config": setting("config", "is_causal", False),
    "fewer layers": setting("config", "num_hidden_layers", 1),
    "heads in the config": setting("config", "num_attention_heads", 2),
    "another attention": bent_attention("bent"),
    "another attention under a known name": bent_attention("sdpa"),
    "loss_function": setting("", "loss_function", smoothed),
    "loss_type": setting("", "loss_type", "ForMaskedLM"),
}
# Every run puts two of the attachments on each part.
KINDS = list(ATTACHMENTS)
SLOW_CHANGES = {f"{kind} on {path}" for n, path in enumerate(PARTS) for kind in KINDS if kind not in KINDS[n % 3 :: 3]}
ARGUMENTS = {
    "is_causal": {"is_causal": False},
    "ignore_index": {"ignore_index": 7, "labels": torch.tensor([[7, 8, 7, 9, 7, 7, 3, 4, 5, 7, 6, *range(6)]] * 2)},
    "one that only attention knows": {"position_bias": torch.linspace(-3, 3, 17 * 17).view(1, 1, 17, 17).sin()},
    "labels for the last logits": {"logits_to_keep": 3, "shift_labels": torch.tensor([[5, 6, 7], [8, 9, 10]])},
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    torch.manual_seed(0)
    return with_adapters(*twins(tmp_path_factory.mktemp("base"), "qwen3"))


@pytest.fixture
def models(originals):
    model, dense = copy.deepcopy(originals)
    return qtrain.optimize(model), dense


@contextlib.contextmanager
def changed(model, change):
    torch.manual_seed(1)
    undoable = change(model.get_base_model())
    with undoable if hasattr(undoable, "__exit__") else contextlib.nullcontext():
        yield


def outcome(model, **inputs):
    """The loss and the gradients that there are, evaluation's loss and logits, and those of a step with a cache."""
    (loss := model(**inputs, use_cache=False).loss).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    with torch.no_grad():
        evaluation, ids = model.eval()(**inputs, use_cache=False), inputs["input_ids"]
        cache = model(ids, use_cache=True).to_tuple()[1]
        step = model(ids[:, :1], None, past_key_values=cache, use_cache=True)
    return (loss.detach(), gradients), (evaluation.loss, evaluation.logits, step.logits)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("case", [slow(case) if case in SLOW_CHANGES else case for case in (*CHANGES, *ARGUMENTS)])
def test_training_evaluation_and_generation_follow_stock_peft(case, models):
    ids, outcomes = random_ids(), []
    for model in models:
        with changed(model, CHANGES.get(case, lambda _: None)):
            outcomes.append(outcome(model, **{"input_ids": ids, "labels": ids} | ARGUMENTS.get(case, {})))
    (gradients, outputs), (expected_gradients, expected_outputs) = outcomes
    assert_same_gradients(gradients, expected_gradients)
    for output, expected in zip(outputs, expected_outputs, strict=True):
        assert relative_error(output, expected) < 2e-5


@pytest.mark.parametrize("case", [f"forward hook on {path}" for path in ("lm_head", f"{MLP}.act_fn", ATTENTION)])
def test_packed_documents_stay_apart(case, models):
    for model in models:
        model.get_base_model().get_submodule(case.split()[-1]).register_forward_hook(
            lambda _, __, out: Bend()(out) if torch.is_tensor(out) else (Bend()(out[0]), *out[1:])
        )
    ids, positions = random_ids(2, 5), torch.arange(5).repeat(2)[None]
    packed = {"input_ids": ids.view(1, 10), "position_ids": positions, "attention_mask": torch.ones_like(positions)}
    assert_same_gradients(loss_and_gradients(models[0], **packed), loss_and_gradients(models[1], input_ids=ids))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"is_causal": False}, "is_causal=False"),
        ({"novel": 1, "attention_mask": torch.tensor([[1, 1, 1, 1, 1, 0]])}, "the argument novel.*padding"),
    ],
)
def test_packed_documents_that_cannot_stay_apart_are_refused(options, cause, models):
    with pytest.raises(QtrainError, match=f"packed sequences would see each other: {cause}"):
        models[0](random_ids(1, 6), position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]), **options)


def test_a_training_call_that_steps_aside_names_the_cause(models):
    with pytest.warns(UserWarning, match="own attention.*the argument novel"):
        loss_and_gradients(models[0], input_ids=random_ids(), novel=1)
    with pytest.warns(UserWarning, match="all its logits.*ignore_index"):
        loss_and_gradients(
            models[0], input_ids=random_ids(), ignore_index=1, labels=random_ids(), shift_labels=random_ids()
        )


@pytest.mark.parametrize("compute", ["exact", "auto"])
def test_a_hook_on_the_head_sees_the_logits_once_over_fused_layers(compute, models):
    model, shapes = qtrain.optimize(models[0], compute), []
    model.lm_head.register_forward_hook(lambda _, __, out: shapes.append(out.shape))
    with only_fused(model, loss=False):
        loss_and_gradients(model, input_ids=random_ids())
    assert shapes == [(2, 17, VOCABULARY)]


def test_outputs_that_are_asked_for_in_rarer_ways(models):
    ids = random_ids()
    for options in ({"shift_labels": ids}, {"output_hidden_states": [1]}):
        actual, expected = (model(ids, use_cache=False, **options).to_tuple() for model in models)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "case",
    [
        f"forward hook on {LAYER}",
        "forward hook on lm_head",
        f"subclass on {MLP}.act_fn",
        f"backward hook on {UP}.lora_A.default",
        "hook on the embedding",
        "global pre-hook",
        "another attention",
    ],
)
def test_no_graph_is_recorded_over_code_that_a_replay_would_skip(case, models, monkeypatch):
    for module in (replays, generation):
        monkeypatch.setattr(module, "has_graphs", lambda device: True)
    engine = engine_of(model := qtrain.set_phase(models[0], "generate"))
    assert engine.graphs.why_not(engine) is None and generation.options_for_graph(model, 8)
    with changed(model, CHANGES[case]):
        assert not generation.options_for_graph(model, 8)
        assert bool(engine.graphs.why_not(engine)) == ("lm_head" not in case)  # a training graph ends before the head


def with_trainer(model, folder):
    rows = [{"input_ids": ids, "labels": ids, "token_type_ids": 0 * ids} for ids in random_ids(2)]
    options = {"use_cpu": True, "max_steps": 1, "gradient_checkpointing": True, "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(folder, report_to=[], save_strategy="no", **options)
    transformers.Trainer(model, arguments, train_dataset=rows).train()


def with_a_flattening_collator(model, _):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    loss_and_gradients(model, **collator([{"input_ids": ids} for ids in random_ids().tolist()]))


def with_streaming(model, _):
    qtrain.set_phase(qtrain.set_phase(model, "unloaded"), "train", backend="stream")
    loss_and_gradients(model, input_ids=random_ids(), attention_mask=torch.ones(2, 17), is_causal=True)


def with_ddp(model, _):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        loss_and_gradients(nn.parallel.DistributedDataParallel(model), input_ids=random_ids())
    finally:
        dist.destroy_process_group()


def with_a_second_adapter(model, _):
    model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1))
    model.set_adapter("second")
    loss_and_gradients(model, input_ids=random_ids())


@pytest.mark.usefixtures("own_accelerate_state")
@pytest.mark.filterwarnings("error:This training call")
@pytest.mark.parametrize(
    "use", [with_trainer, with_a_flattening_collator, with_streaming, with_ddp, with_a_second_adapter]
)
def test_ordinary_training_is_fused(use, models, tmp_path, monkeypatch):
    """TRL's and the sharded cases are with their own tests."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    models[0].eval()(random_ids(), output_hidden_states=True, use_cache=True)  # which leaves transformers' hooks behind
    with only_fused(models[0]):
        use(models[0].train(), tmp_path)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_ordinary_generation_is_fused_after_the_prompt(cache, models):
    with contextlib.ExitStack() as stack:

        def after_the_prompt(ids, scores):
            if ids.shape[1] == 17:
                stack.enter_context(only_fused(models[0], loss=False))
            return scores

        options = {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0, "cache_implementation": cache}
        text = models[0].eval().generate(random_ids(), logits_processor=[after_the_prompt], **options)
    assert text.shape == (2, 20)
