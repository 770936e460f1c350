"""Today's families, under transformers' own forward, against stock PEFT over a dense twin with random norms."""

import copy

import peft
import pytest
import torch

import qtrain
from qtrain.engine import autotune
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.fused.linears import Linear
from qtrain.layers.matmul.eight_bit import Rotated8Bit
from support.cases import slow
from support.compare import relative_error
from support.fusing import only_fused
from support.graphs import graphs_on_the_cpu
from support.models import assert_same_gradients, joined, loss_and_gradients, random_ids
from support.watched import round_nothing
from sweep_models import dense_model, twins

pytestmark = [
    pytest.mark.filterwarnings("error:qtrain.optimize left", "error:This training call"),
    pytest.mark.usefixtures("stock_qwen3_5_on_the_cpu"),
]

FAMILIES = [
    *("gemma2", "gemma3", "gemma4_text", "qwen3_5_text", "phi3", "granite"),
    *("olmo3", "smollm3", "ministral3", "glm4", "lfm2"),
    "nemotron_h",  # Mamba-2
    "youtu",  # latent attention
    "granite_swa",  # sinks
    *map(slow, ("gemma3_text", "gemma3n_text", "gemma4", "qwen3_5", "mistral3", "qwen3_vl", "gpt2", "zamba")),
]
LENGTHS = (9, 1, 14, 3, 13)  # in two rows, below


def pair(family, device="cpu", dtype=torch.float32):
    return twins(dense_model(family), device=device, dtype=dtype)


def packed_and_padded():
    """The same documents both ways."""
    documents = [random_ids(1, length)[0] for length in LENGTHS]
    rows = [documents[:3], [*documents[3:], documents[0][:8]]]
    positions = torch.stack([torch.cat([torch.arange(len(each)) for each in row]) for row in rows])
    padded = torch.nn.utils.rnn.pad_sequence([*rows[0], *rows[1]], batch_first=True, padding_value=-100)
    packed = {"input_ids": torch.stack([torch.cat(row) for row in rows]), "position_ids": positions}
    return packed, {"input_ids": padded.clamp(min=3), "labels": padded, "use_cache": False}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_packs_recomputes_and_multiplies_in_8_bits(family, device, monkeypatch):
    (model, dense), (packed, padded) = pair(family, device), packed_and_padded()
    expected, engine = loss_and_gradients(dense, **padded), engine_of(qtrain.optimize(model))
    assert not engine.report().unfused
    assert_same_gradients(loss_and_gradients(model, **packed), expected, 1e-4)

    MemoryPlan(0, len(engine.layers), 0, tile=20).apply(engine)
    assert_same_gradients(loss_and_gradients(model, **packed), expected, 1e-4)

    rounded = loss_and_gradients(qtrain.optimize(model, "int8"), **packed)
    assert 0.95 < torch.cosine_similarity(joined(rounded[1]), joined(expected[1]), dim=0) < 1
    exact_groups = {
        f"layers.{index}.{leaf.group[0]}"
        for index, layer in enumerate(engine.layers)
        for leaf in layer.leaves.values()
        if isinstance(leaf, Linear) and leaf.is_narrow
    }
    matmuls = engine.report().matmuls
    assert {name for name, matmul in matmuls.items() if matmul is not Rotated8Bit} == exact_groups != matmuls.keys()
    if device.type == "cpu":
        round_nothing(monkeypatch.setitem)
        assert_same_gradients(loss_and_gradients(model, **packed), expected, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES[:14])
def test_bfloat16_is_no_worse_than_the_plain_path(family):
    model, dense = pair(family, "cuda", torch.bfloat16)
    ids = random_ids(16, 128)
    exact = joined(loss_and_gradients(dense, input_ids=ids, use_cache=False)[1])
    plain = relative_error(joined(loss_and_gradients(model, input_ids=ids, use_cache=False)[1]), exact)
    qtrain.optimize(model).gradient_checkpointing_enable()
    packed = {"input_ids": ids.view(4, -1), "position_ids": torch.arange(128).repeat(4, 4)}
    for inputs in ({"input_ids": ids}, packed):
        assert relative_error(joined(loss_and_gradients(model, **inputs)[1]), exact) < 1.25 * plain


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the name that transformers 5.17 has too
@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text"])
def test_in_a_users_loop_with_left_padding_checkpointing_and_two_passes_at_once(family, device):
    (model, dense), ids, mask = pair(family, device), random_ids(), torch.ones(2, 17, dtype=torch.long)
    mask[0, :4] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask.cumsum(1) <= 1, -100)}
    qtrain.optimize(model).gradient_checkpointing_enable()
    other = model(input_ids=ids.flip(1).to(device), labels=ids.flip(1).to(device)).loss
    assert_same_gradients(
        loss_and_gradients(model, **inputs), loss_and_gradients(dense, **inputs, use_cache=False), 1e-4
    )
    for _ in range(2):
        model.zero_grad()
        other.backward(retain_graph=True)
    actual = other.detach().cpu(), {name: w.grad.cpu() for name, w in model.named_parameters() if w.requires_grad}
    assert_same_gradients(actual, loss_and_gradients(dense, input_ids=ids.flip(1), use_cache=False), 1e-4)


@pytest.mark.parametrize("family", ["gemma2", "gemma4_text", "qwen3_5", "lfm2"])
def test_evaluation_and_generation_give_the_stock_logits(family, device):
    (model, dense), ids = pair(family, device), random_ids(2, 9)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    actual = qtrain.set_phase(qtrain.optimize(model), "generate").generate(input_ids=ids.to(device), **options)
    expected = dense.eval().generate(input_ids=ids, **options)
    assert relative_error(torch.stack(actual.logits).cpu(), torch.stack(expected.logits)) < 1e-4
    assert engine_of(model).report().matmuls
    with torch.no_grad():
        actual, expected = model(input_ids=ids.to(device), labels=ids.to(device)), dense(input_ids=ids, labels=ids)
    assert (
        relative_error(actual.logits.cpu(), expected.logits) < 1e-4 > relative_error(actual.loss.cpu(), expected.loss)
    )


def with_an_image(family, config):
    ids = random_ids(2, 12).clamp(min=20)
    if family == "gemma3":
        ids[:, 3 : 3 + config.mm_tokens_per_image] = config.image_token_id
        size = config.vision_config.image_size
        image = {"pixel_values": torch.randn(2, 3, size, size), "token_type_ids": (ids == config.image_token_id).long()}
    else:
        vision = config.vision_config
        ids[:, 3 : 3 + 16 // vision.spatial_merge_size**2] = config.image_token_id
        image = {
            "pixel_values": torch.randn(32, 3 * vision.temporal_patch_size * vision.patch_size**2),
            "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
            "mm_token_type_ids": (ids == config.image_token_id).long(),
        }
    return {"input_ids": ids, "labels": ids.masked_fill(ids == config.image_token_id, -100), "use_cache": False} | image


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", slow("qwen3_vl")])
def test_images_give_the_stock_loss_and_gradients_of_a_towers_adapters_too(family):
    model, dense = pair(family)
    for each in (model, dense):
        torch.manual_seed(1)
        tower = [
            path
            for path, part in each.get_base_model().named_modules()
            if "vis" in path and type(part) is torch.nn.Linear
        ]
        each.add_adapter("tower", peft.LoraConfig(r=2, target_modules=tower[:2], init_lora_weights=False))
        each.base_model.set_adapter(["default", "tower"])
    inputs = with_an_image(family, dense.config)
    qtrain.optimize(model).gradient_checkpointing_enable({"use_reentrant": False})
    with pytest.warns(UserWarning, match="transformers' own attention.*the argument"), only_fused(model):
        actual = loss_and_gradients(model, **inputs)
    assert_same_gradients(actual, loss_and_gradients(dense, **inputs), 1e-4)
    assert any(".tower." in name for name in actual[1])


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5", slow("nemotron_h")])
def test_auto_finds_nearly_the_true_cosine_and_leaves_no_trace(family, monkeypatch, capsys):
    monkeypatch.setattr(autotune, "int8_speedup", lambda *_: 0.5)
    model, ids = pair(family)[0], random_ids(4, 32)
    exact, rounded, auto = (
        loss_and_gradients(qtrain.optimize(copy.deepcopy(model), compute), input_ids=ids)
        for compute in ("exact", "int8", "auto")
    )
    torch.testing.assert_close(auto, exact)
    found = float(capsys.readouterr().err.split("exact one is ")[1].split(",")[0])
    true = float(torch.cosine_similarity(joined(exact[1]), joined(rounded[1]), dim=0))
    assert abs(found - true) < 0.5 * (1 - true) + 1e-4


@pytest.mark.parametrize("family", ["opt", "bloom", slow("mpt"), slow("recurrent_gemma")])
def test_older_attention_packs_by_its_masks_or_a_document_at_a_time(family):
    (model, dense), (packed, padded) = pair(family), packed_and_padded()
    with pytest.warns(UserWarning, match="plain path: attention, because[^;]*$"):
        qtrain.optimize(model)
    assert_same_gradients(loss_and_gradients(model, **packed), loss_and_gradients(dense, **padded), 1e-4)


def test_auto_says_so_where_it_cannot_follow_the_layers(capsys):
    loss_and_gradients(qtrain.optimize(pair("gemma3n_text")[0], "auto"), input_ids=random_ids())
    assert "Compute is exact: this model's layers are no simple chain" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"logits_to_keep": 3}, {"mm_token_type_ids": torch.zeros(2, 4, dtype=torch.long)}])
def test_arguments_that_reach_attention(options):
    (model, dense), ids = pair("gemma4_text"), random_ids(2, 4)
    actual, expected = (
        each(input_ids=ids, use_cache=False, **options).logits for each in (qtrain.optimize(model), dense)
    )
    assert relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("form", ["four axes of positions", "a mask of one's own"])
def test_a_hybrid_keeps_documents_apart_however_they_are_given(form):
    (model, dense), ids, positions = pair("qwen3_5_text"), random_ids(2, 6), torch.arange(6).repeat(1, 2)
    mask = torch.block_diag(*[torch.ones(6, 6).tril()] * 2).bool()[None, None]
    given = (
        {"position_ids": positions, "attention_mask": mask}
        if "mask" in form
        else {"position_ids": positions.expand(4, 1, 12)}
    )
    logits = qtrain.optimize(model).eval()(input_ids=ids.view(1, 12), **given).logits
    assert relative_error(logits.view(2, 6, -1), dense(input_ids=ids, use_cache=False).logits) < 1e-4


def test_embeddings_after_generating():
    (model, dense), ids, logits = pair("qwen3_5"), random_ids(2, 5), []
    for each in (qtrain.optimize(model), dense):
        each.eval().generate(input_ids=ids, max_new_tokens=1, pad_token_id=0)
        logits.append(each(inputs_embeds=dense.get_input_embeddings()(ids), use_cache=False).logits)
    assert relative_error(*logits) < 1e-4


def test_a_changed_recurrent_module_refuses_packed_rows():
    model, dense = pair("qwen3_5_text")
    packed, padded = packed_and_padded()
    mixer = qtrain.optimize(model).get_base_model().model.layers[0].linear_attn
    mixer.forward = lambda *args, **kwargs: type(mixer).__mro__[1].forward(mixer, *args, **kwargs)
    with pytest.warns(UserWarning, match="forward of its own in layer 0"):
        assert_same_gradients(loss_and_gradients(model, **padded), loss_and_gradients(dense, **padded), 1e-4)
        with pytest.raises(qtrain.QtrainError, match="packed sequences would see each other"):
            loss_and_gradients(model, **packed)


def test_a_cap_that_changes_afterwards_is_followed():
    (model, dense), ids = pair("gemma2"), random_ids()
    for each in (qtrain.optimize(model), dense):
        each.config.final_logit_softcapping = 0.5
    with pytest.warns(UserWarning, match="a final_logit_softcapping that changed"):
        assert_same_gradients(*(loss_and_gradients(each, input_ids=ids) for each in (model, dense)), 1e-4)


@pytest.mark.parametrize(
    "family", ["gemma3", "qwen3_5_text", "lfm2", *map(slow, ("gemma4_text", "qwen3_5", "qwen3_vl"))]
)
def test_it_is_replayed(family, monkeypatch):
    graphs_on_the_cpu(monkeypatch.setattr)
    model, dense = pair(family, "cuda" if torch.cuda.is_available() else "cpu")
    engine = engine_of(qtrain.optimize(model))
    MemoryPlan(0, 1, len(engine.layers) - 1).apply(engine)
    for length in (20, 31, 9):
        ids = random_ids(2, length)
        assert_same_gradients(loss_and_gradients(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids), 1e-4)
    assert engine.graphs.recordings == 1
