import copy

import pytest
import torch

import qtrain
from qtrain import QtrainError
from qtrain.kv import CodebookCache, chunks
from qtrain.kv.codebooks import Codebooks
from qtrain.kv.geometry import Geometry
from qtrain.model_parts import cache_argument
from support.compare import relative_error
from support.fusing import assert_ran_fused
from support.kv import coded_logits, rope_parameters, write_codebooks
from support.models import FUSED_FAMILIES, random_ids, tiny_model, twins, with_adapters

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # the name that every release takes
WINDOW = 3
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "return_dict_in_generate": True}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kv.safetensors"


@torch.no_grad()
def feed(model, cache, ids, sizes, mask=None):
    """The logits of `ids`, given in calls of those sizes."""
    device, logits, end = next(model.parameters()).device, [], 0
    for chunk in ids.to(device).split(sizes, dim=1):
        inputs, end = {"input_ids": chunk, cache_argument(model): cache}, end + chunk.shape[1]
        if mask is not None:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, end - chunk.shape[1] : end]
            inputs |= {"attention_mask": mask[:, :end].to(device), "position_ids": positions.to(device)}
        logits.append(model(**inputs, use_cache=True).logits.cpu())
    return torch.cat(logits, dim=1)


def assert_matches(logits, expected, device):
    """The kernel turns keys in float16, which can move a later layer's piece to its second nearest entry."""
    errors = (logits.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    if device.type == "cpu":
        assert errors.max() < 1e-4
    else:
        assert errors.median() < 2e-3 and errors.max() < 0.1


@pytest.mark.parametrize("sizes", [1, [14], [5, 1, 1, 6, 1]], ids=str)
@pytest.mark.parametrize("family", FUSED_FAMILIES)
def test_any_split_into_calls_gives_the_coded_logits(family, sizes, path, device, monkeypatch):
    monkeypatch.setattr(chunks, "_QUERIES_AT_ONCE", 4)
    dense, ids = tiny_model(family), random_ids(2, 14)
    codebooks = write_codebooks(path, dense)
    expected = torch.stack([coded_logits(dense, codebooks, row, WINDOW) for row in ids])
    assert relative_error(expected, dense(ids).logits.detach()) > 0.05  # or the codes would not be on trial
    model = dense.to(device)
    cache = CodebookCache.load(path, model, window=WINDOW, exact_prompt=False)
    assert_matches(feed(model, cache, ids, sizes), expected, device)


@pytest.mark.parametrize(("rope", "bits", "window"), [("llama3", 4, 0), ("yarn", 1, 1), ("default", 2, 50)])
def test_scaled_rope_and_every_width(rope, bits, window, path, device):
    dense, ids = tiny_model(head_dim=64, rope_parameters=rope_parameters(rope)), random_ids(1, 12)
    expected = coded_logits(dense, write_codebooks(path, dense, bits), ids[0], window, exact_prompt=6)
    cache = CodebookCache.load(path, dense.to(device), window=window, exact_prompt=True)
    assert_matches(feed(dense, cache, ids, [6, *[1] * 6])[0], expected, device)


@pytest.mark.slow
def test_the_kernels_serve_a_model(path, triton_device):
    """With one layer, no rounding can change a code."""
    dense, ids = tiny_model(head_dim=64, num_hidden_layers=1), random_ids(1, 9)
    expected = coded_logits(dense, write_codebooks(path, dense, bits=1), ids[0], WINDOW)
    cache = CodebookCache.load(path, dense.to(triton_device), window=WINDOW, exact_prompt=False)
    assert relative_error(feed(dense, cache, ids, [7, 1, 1])[0], expected) < 1e-3


@pytest.mark.parametrize("sizes", [1, [2, 2, 7, 1]], ids=str)
def test_padding_changes_nothing_even_where_whole_calls_are_padding(sizes, path, device):
    dense, ids, padding = tiny_model(), random_ids(3, 12), [0, 1, 5]
    codebooks = write_codebooks(path, dense)
    expected = [coded_logits(dense, codebooks, row[pads:], WINDOW) for row, pads in zip(ids, padding, strict=True)]
    cache = CodebookCache.load(path, dense.to(device), window=WINDOW, exact_prompt=False)
    mask = (torch.arange(12) >= torch.tensor(padding)[:, None]).long()
    assert_matches(feed(dense, cache, ids, sizes, mask)[mask.bool()], torch.cat(expected), device)


@pytest.mark.parametrize("kind", ["quantized", "adapted", "fused"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_generate_over_a_left_padded_batch(family, kind, path, tmp_path, device, monkeypatch):
    model, dense = twins(tmp_path / "model", family, device=device)
    if kind != "quantized":
        model, dense = with_adapters(model, dense)
        model, dense = model.eval(), dense.merge_and_unload().eval()
    if kind == "fused":
        qtrain.set_phase(qtrain.optimize(model), "generate")
    codebooks, ids, padding = write_codebooks(path, dense), random_ids(2, 8).to(device), [0, 3]
    mask = (torch.arange(8) >= torch.tensor(padding)[:, None]).long().to(device)

    cache = CodebookCache.load(path, model, window=WINDOW)
    out = model.generate(
        input_ids=ids, attention_mask=mask, past_key_values=cache, max_new_tokens=6, output_logits=True, **GREEDY
    )
    assert cache.get_seq_length() == 13
    if kind == "fused":
        assert_ran_fused(model)
    for row, logits, pads in zip(out.sequences, torch.stack(out.logits, dim=1), padding, strict=True):
        assert_matches(logits, coded_logits(dense, codebooks, row[pads:-1], WINDOW, 8 - pads)[-6:], device)


def test_beams_keep_their_own_tokens(path, device):
    dense, ids, padding = tiny_model(), random_ids(2, 7), [2, 0]
    codebooks, model = write_codebooks(path, dense), copy.deepcopy(dense).to(device)
    mask = (torch.arange(7) >= torch.tensor(padding)[:, None]).long()
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0, "output_scores": True} | GREEDY
    cache = CodebookCache.load(path, model, window=WINDOW)
    out = model.generate(
        ids.to(device), attention_mask=mask.to(device), past_key_values=cache, max_new_tokens=8, **options
    )
    assert (out.beam_indices[:, 2:] != out.beam_indices[:, 1:-1]).any()
    for index, (row, score) in enumerate(zip(out.sequences.cpu(), out.sequences_scores.tolist(), strict=True)):
        pads = padding[index // 3]
        logs = coded_logits(dense, codebooks, row[pads:-1], WINDOW, 7 - pads)[-8:].log_softmax(1)
        assert score == pytest.approx(logs[range(8), row[-8:]].sum().item(), rel=1e-5 if device.type == "cpu" else 5e-3)


@pytest.mark.filterwarnings("error:crop")
def test_a_draft_that_is_cropped_leaves_no_trace(path):
    model, ids = tiny_model(), random_ids(1, 14)
    expected = coded_logits(model, write_codebooks(path, model), ids[0], WINDOW)
    cache = CodebookCache.load(path, model, window=WINDOW, exact_prompt=False)
    feed(model, cache, torch.cat([ids[:, :9], random_ids(1, 64)], dim=1), 73)
    cache.crop(-64)
    assert relative_error(feed(model, cache, ids[:, 9:], [1, 4])[0], expected[9:]) < 1e-5
    cache.crop(-14)
    assert relative_error(feed(model, cache, ids, 14)[0], expected) < 1e-5


def test_a_crop_that_empties_the_window_says_so(path):
    write_codebooks(path, model := tiny_model())
    feed(model, cache := CodebookCache.load(path, model, window=WINDOW), random_ids(1, 12), 1)
    with pytest.warns(UserWarning, match="reads codes until it refills"):
        cache.crop(-5)


def test_drafts_from_the_prompt_give_the_same_answer(path):
    model, ids = tiny_model(), random_ids(1, 4).repeat(1, 3)
    write_codebooks(path, model)
    answers = [
        model.generate(ids, past_key_values=cache, max_new_tokens=40, prompt_lookup_num_tokens=draft, **GREEDY)
        for draft in (None, 10)
        for cache in [CodebookCache.load(path, model, window=WINDOW, exact_prompt=False)]
    ]
    assert torch.equal(answers[0].sequences, answers[1].sequences)


def test_a_prompts_cache_can_be_copied_repeated_and_reset(path):
    model, ids = tiny_model(), random_ids(2, 10)
    write_codebooks(path, model)
    cache = CodebookCache.load(path, model, window=WINDOW)
    feed(model, cache, ids[:, :8], 8)
    copied = copy.deepcopy(cache)
    expected = feed(model, cache, ids[:, 8:], 1)
    copied.batch_repeat_interleave(2)
    copied.batch_select_indices(torch.tensor([3, 0, 1]))
    assert relative_error(feed(model, copied, ids[[1, 0, 0], 8:], 1), expected[[1, 0, 0]]) < 1e-5
    with pytest.raises(QtrainError, match=r"holds 3 rows, but this call has 2; reset\(\)"):
        feed(model, copied, ids, 1)
    copied.reset()
    assert torch.equal(feed(model, copied, ids, [8, 1, 1])[:, 8:], expected)


def test_a_copy_follows_frequencies_that_change(path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model, ids = tiny_model(max_position_embeddings=16, rope_parameters=rope), random_ids(1, 40)
    write_codebooks(path, model)
    feed(model, cache := CodebookCache.load(path, model, window=WINDOW), ids[:, :8], 8)
    copied = copy.deepcopy(cache)
    assert torch.equal(*(feed(model, each, ids[:, 8:], 32) for each in (cache, copied)))


def test_a_prompt_from_inference_mode_can_be_continued(path):
    model, ids = tiny_model(), random_ids(1, 10)
    expected = coded_logits(model, write_codebooks(path, model), ids[0], WINDOW, exact_prompt=8)
    with torch.inference_mode():
        feed(model, cache := CodebookCache.load(path, model, window=WINDOW, exact_prompt=True), ids[:, :8], 8)
    assert relative_error(feed(model, cache, ids[:, 8:], 1)[0], expected[8:]) < 1e-5


def test_a_window_of_any_length_is_exact(path):
    model, ids = tiny_model(), random_ids(1, 10)
    write_codebooks(path, model)
    logits = feed(model, CodebookCache.load(path, model, window=10**20, exact_prompt=False), ids, [5, 4, 1])
    assert relative_error(logits, model(ids).logits.detach()) < 1e-5


@pytest.mark.parametrize(("capacity", "moves"), [(0, 1), (300, 0)])
def test_appending_writes_in_place_and_growing_loses_nothing(capacity, moves, path):
    model, ids = tiny_model(num_hidden_layers=1), random_ids(1, 260)
    expected = coded_logits(model, write_codebooks(path, model), ids[0], WINDOW)
    cache = CodebookCache.load(path, model, window=WINDOW, exact_prompt=False, capacity=capacity)
    logits, buffers = [], []
    for chunk in ids.split([240, *[1] * 20], dim=1):
        logits.append(feed(model, cache, chunk, 240)[0])
        buffers.append(cache.layers[0]._tokens.coded()[0].codes)
    assert len({codes.data_ptr() for codes in buffers}) == 1 + moves
    assert relative_error(torch.cat(logits), expected) < 1e-5


def test_nbytes_counts_codes_positions_exact_tokens_and_codebooks(path):
    model = tiny_model()
    write_codebooks(path, model)
    cache = CodebookCache.load(path, model, window=WINDOW)
    feed(model, cache, random_ids(1, 240), [239, 1])
    channels, room = 2 * 64, 256  # of keys and values
    assert cache.nbytes == 2 * (room * (channels // 4 + 4) + (1 + WINDOW) * channels * 4 + 4 + 256 * channels * 2)


def test_the_model_is_unchanged_for_other_caches(path, tmp_path):
    model, ids = tiny_model("mistral"), random_ids(2, 9)
    options = {"attention_mask": (torch.arange(9) >= torch.tensor([[0], [2]])).long(), "output_logits": True} | GREEDY
    before = model.generate(ids, max_new_tokens=3, **options).logits
    write_codebooks(path, model)
    CodebookCache.load(path, model)
    assert all(map(torch.equal, model.generate(ids, max_new_tokens=3, **options).logits, before))
    model.save_pretrained(tmp_path / "saved")
    assert "qtrain" not in (tmp_path / "saved" / "config.json").read_text()
    assert qtrain.merge(model).config._attn_implementation == "sdpa"


def test_16_bits_and_autocast_stay_close(path, device):
    dense, ids = tiny_model(num_hidden_layers=1), random_ids(1, 10)
    expected = coded_logits(dense, write_codebooks(path, dense, bits=4), ids[0], WINDOW, exact_prompt=6)
    options = {"window": WINDOW, "exact_prompt": True}
    with torch.autocast(device.type, torch.bfloat16):
        cast = feed(dense.to(device), CodebookCache.load(path, dense, **options), ids, [6, 1, 1, 2])
    half = feed(dense.half(), CodebookCache.load(path, dense, **options), ids, [6, 1, 1, 2])
    assert relative_error(cast[0], expected) < 0.05 and relative_error(half[0], expected) < 0.02


def test_backward_raises(path):
    model, ids = tiny_model(), random_ids()
    write_codebooks(path, model)
    loss = model(ids, labels=ids, **{cache_argument(model): CodebookCache.load(path, model)}).loss
    with pytest.raises(QtrainError, match="has no gradient"):
        loss.backward()


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", {}, "needs one RoPE for all layers, which this gpt2 model does not have"),
        ("gpt_neox", {}, "RoPE turns 4 channels, but heads have 16"),
        ("llama", {"attn_implementation": "eager"}, 'needs attn_implementation="sdpa"'),
        ("gemma2", {"attn_implementation": "eager"}, "caps its scores"),
        ("phi3", {"original_max_position_embeddings": 32}, "past 32 tokens this model's generate drops the cache"),
    ],
)
def test_an_unsupported_model_is_refused(family, options, message, path):
    model = tiny_model(family, **options)
    write_codebooks(path, model)
    with pytest.raises(QtrainError, match=message):
        feed(model, CodebookCache.load(path, model), random_ids(), 11)


def test_misuse_is_named(path):
    model, ids = tiny_model(), random_ids()
    write_codebooks(path, model)
    with pytest.raises(QtrainError, match="window is -1"):
        CodebookCache.load(path, model, window=-1)
    with pytest.raises(QtrainError, match="the very model that will use the cache"):
        feed(tiny_model(), CodebookCache.load(path, model), ids, 11)
    with pytest.raises(QtrainError, match="caps its scores"):  # as Gemma 2 asks for it
        model(ids, softcap=50.0, **{cache_argument(model): CodebookCache.load(path, model)})
    with pytest.raises(QtrainError, match="a padding mask, or a boolean one"):
        model(ids, torch.zeros(2, 1, 11, 11), **{cache_argument(model): CodebookCache.load(path, model)})


@pytest.mark.parametrize("other", [{"num_hidden_layers": 3}, {"num_key_value_heads": 4, "head_dim": 16}])
def test_codebooks_for_another_geometry_are_refused(other, path):
    write_codebooks(path, model := tiny_model(**other))
    assert Codebooks.read(path).geometry == Geometry.of(model)
    expected = (
        f"{path}: these codebooks were made for {Geometry.of(model)}, but this model has 2 layers with 2 key heads"
    )
    with pytest.raises(QtrainError, match=expected):
        CodebookCache.load(path, tiny_model())
