"""The six operations, against their formulas in float64 with transformers' own RoPE."""

import pytest
import torch

from qtrain import QtrainError
from qtrain.kv import ProductQuantizer
from support.cases import SLOW_TO_INTERPRET
from support.compare import FLOATS, assert_rounded_once, relative_error, strided
from support.kv import by_head, random_codes, rotary_module, rotated

HEADS, BATCH, LENGTH = 2, 3, 70
LAST_POSITIONS = [[130_998, 130_999], [68, 69], [9, 10]]  # far along, at the start, and left-padded
SIZES = pytest.mark.parametrize(("head_size", "channels", "entries"), [(64, 4, 256), (80, 8, 100), (4, 1, 3)])


def quantizer_with_codes(device, head_size=16, channels=4, entries=256, rope="llama3"):
    groups, rotary = HEADS * head_size // channels, rotary_module(head_size, rope)
    codebook, codes, vectors = random_codes(groups, channels, BATCH, LENGTH, entries=entries, device=device)
    return ProductQuantizer(strided(codebook), head_size, rotary), strided(codes), by_head(vectors, head_size), rotary


def positions_up_to(position_ids):
    return torch.arange(LENGTH) if position_ids is None else position_ids.cpu()[:, -1:] + torch.arange(1 - LENGTH, 1)


@SIZES
@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=SLOW_TO_INTERPRET), torch.bfloat16])
def test_encode_finds_the_nearest_entry(head_size, channels, entries, dtype, any_device):
    codebook = torch.randn(head_size // channels, entries, channels, device=any_device).half()
    x = torch.randn(5, 7, head_size, device=any_device).to(dtype)
    codes = ProductQuantizer(codebook, head_size).encode(strided(x))
    assert codes.dtype == torch.uint8 and codes.shape == (len(codebook), 5, 7)
    distances = torch.cdist(x.double().view(35, -1, channels).transpose(0, 1), codebook.double())
    assert torch.equal(codes.flatten(1).long(), distances.argmin(2))


def test_encode_tells_entries_apart_far_from_zero(any_device):
    """Qwen2's keys have biases in the hundreds."""
    codebook = (500 + torch.cartesian_prod(*[torch.arange(16.0)] * 2) / 4).half().expand(2, 256, 2).to(any_device)
    codes = torch.arange(256, dtype=torch.uint8, device=any_device).expand(2, 256)
    quantizer = ProductQuantizer(codebook, 4)
    assert torch.equal(quantizer.encode(quantizer.decode(codes, torch.float32) + 0.12), codes)


def test_nan_gets_a_code_that_exists(any_device):
    quantizer, *_ = quantizer_with_codes(any_device, entries=5)
    assert quantizer.encode(torch.full((3, 32), torch.nan, device=any_device)).max() < 5


@SIZES
def test_decode_joins_the_entries(head_size, channels, entries, any_device):
    quantizer, codes, vectors, _ = quantizer_with_codes(any_device, head_size, channels, entries)
    assert torch.equal(by_head(quantizer.decode(codes), head_size), vectors.half())
    assert torch.equal(quantizer.decode(codes[:, 1, 2], torch.float32), vectors[1, :, 2].flatten().float())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rope", "last"), [("default", None), ("llama3", LAST_POSITIONS), ("yarn", [[500]])])
def test_decode_rope_follows_the_models_rope(rope, last, dtype, any_device):
    quantizer, codes, vectors, rotary = quantizer_with_codes(any_device, 48, rope=rope)
    position_ids = last and torch.tensor(last, device=any_device)
    expected = rotated(vectors, rotary, positions_up_to(position_ids).expand(BATCH, -1))
    assert_rounded_once(by_head(quantizer.decode_rope(codes, position_ids, dtype), 48), expected)


@SIZES
@pytest.mark.parametrize(
    ("group", "rope", "last"),
    [pytest.param(1, "default", None, marks=SLOW_TO_INTERPRET), (9, "llama3", LAST_POSITIONS), (2, "yarn", [[7, 300]])],
)
def test_scores_are_dot_products_with_the_rotated_keys(head_size, channels, entries, group, rope, last, any_device):
    quantizer, codes, vectors, rotary = quantizer_with_codes(any_device, head_size, channels, entries, rope)
    position_ids = last and torch.tensor(last, device=any_device)
    queries = torch.randn(BATCH, 2, HEADS * group, head_size, device=any_device).bfloat16().transpose(1, 2)
    keys = rotated(vectors, rotary, positions_up_to(position_ids).expand(BATCH, -1))
    scores = quantizer.scores(codes, strided(queries), position_ids)
    assert scores.dtype == torch.float32
    assert_rounded_once(scores, queries.double() @ keys.repeat_interleave(group, 1).mT)


@SIZES
@pytest.mark.parametrize(("group", "skip_last"), [(1, 0), (9, 5), (2, LENGTH)])
def test_weighted_sum_leaves_out_the_last(head_size, channels, entries, group, skip_last, any_device):
    quantizer, codes, values, _ = quantizer_with_codes(any_device, head_size, channels, entries)
    weights = torch.randn(BATCH, HEADS * group, 2, LENGTH, device=any_device).softmax(-1)
    counted = weights.double() * (torch.arange(LENGTH, device=any_device) < LENGTH - skip_last)
    out = quantizer.weighted_sum(codes, strided(weights), skip_last)
    assert_rounded_once(out, counted @ values.repeat_interleave(group, 1))


def test_autocast_changes_nothing(device):
    quantizer, codes, _, _ = quantizer_with_codes(device)
    x, queries = torch.randn(9, 32, device=device), torch.randn(BATCH, HEADS, 1, 16, device=device)
    expected = quantizer.encode(x), quantizer.scores(codes, queries)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(quantizer.encode(x), expected[0])
        assert relative_error(quantizer.scores(codes, queries), expected[1]) == 0


def test_no_tokens_give_empty_results(any_device):
    quantizer, codes, _, _ = quantizer_with_codes(any_device)
    none, queries = codes[:, :, :0], torch.ones(BATCH, HEADS, 1, 16, device=any_device)
    assert quantizer.encode(quantizer.decode(none)).shape == none.shape
    assert quantizer.decode_rope(none).shape == (BATCH, 0, 32)
    assert not quantizer.weighted_sum(none, quantizer.scores(none, queries)).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(4, 257, 4), 16), "257 entries"),
        ((torch.zeros(4, 4), 16), r"\[groups, entries, channels\]"),
        ((torch.zeros(5, 8, 4), 16), "20 channels are no whole number of heads"),
        ((torch.zeros(4, 8, 3), 12), "groups of 3 channels"),
        ((torch.zeros(1, 8, 8), 8), "divides half a head"),
        ((torch.full((4, 8, 4), 1e5), 16), "too large for float16"),
        ((torch.zeros(4, 8, 4), 16, rotary_module(8)), "turns 8 channels, but heads have 16"),
        ((torch.zeros(4, 8, 4), 16, torch.nn.Identity()), "model.model.rotary_emb"),
    ],
)
def test_a_bad_codebook_is_refused(arguments, message):
    with pytest.raises(QtrainError, match=message):
        ProductQuantizer(*arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, codes: q.encode(torch.zeros(3, 31)), r"x must be .* \[..., 32\], not"),
        (lambda q, codes: q.encode(torch.zeros(3, 32, device="meta")), "x is on meta"),
        (lambda q, codes: q.decode(codes.long()), "codes must be torch.uint8"),
        (lambda q, codes: q.decode(codes.transpose(0, 1)), r"of shape \[8, ...\]"),
        (lambda q, codes: q.decode(torch.full_like(codes, 100)), "holds 100, but the codebook has only 100"),
        (lambda q, codes: q.decode(codes, torch.int8), "dtype is torch.int8"),
        (lambda q, codes: q.decode_rope(codes[:, 0]), r"\[8, batch, tokens\]"),
        (lambda q, codes: q.decode_rope(codes, torch.zeros(2, 1).long()), r"position_ids .* \[3 or 1, queries\]"),
        (lambda q, codes: q.scores(codes, torch.zeros(3, 3, 1, 16)), "a multiple of 2"),
        (lambda q, codes: q.weighted_sum(codes, torch.zeros(3, 2, 1, 69)), r"queries, 70\]"),
        (lambda q, codes: q.weighted_sum(codes, torch.zeros(3, 2, 1, 70), 71), "skip_last is 71"),
        (lambda q, codes: ProductQuantizer(torch.zeros(8, 256, 4), 16).decode_rope(codes), "its rotary module"),
    ],
)
def test_a_bad_argument_is_refused(call, message):
    with pytest.raises(QtrainError, match=message):
        call(*quantizer_with_codes("cpu", entries=100)[:2])
