from itertools import product

import pytest
import torch

from qtrain_kernels.kv import lookup
from qtrain_kernels.kv.attention import Exact, attend
from qtrain_kernels.kv.codes import Coded
from qtrain_kernels.kv.encode import encode
from qtrain_kernels.kv.rotation import Rotation
from support.cases import SLOW_TO_INTERPRET, only
from support.compare import relative_error, strided
from support.kv import by_head, random_codes, rotary_module, rotated

HEADS, SCALE = 2, 0.17
PADDING = [0, 5, 270]
OFFSETS = [100_000, -5, -270]


def coded_heads(head_size, channels, length, device, entries=256, spare=40):
    """In a buffer with room to spare, as a cache has."""
    codebook, codes, vectors = random_codes(
        HEADS * head_size // channels, channels, len(PADDING), length + spare, entries=entries, device=device
    )
    codes = codes.unflatten(0, (HEADS, -1)).permute(2, 0, 3, 1).contiguous()[:, :, :length]
    return Coded(codes, codebook.unflatten(0, (HEADS, -1))), by_head(vectors[:, :length], head_size).clone()


def rotation_for(rotary, length, device):
    positions = torch.tensor(OFFSETS, dtype=torch.int32)[:, None] + torch.arange(length, dtype=torch.int32)
    return Rotation(rotary.inv_freq.to(device), positions.to(device), rotary.attention_scaling)


def check(device, head_size=64, channels=4, group=3, length=300, window=7, dtype=torch.float32, **options):
    """Returns the keys. The exact tokens' codes are random, so reading one of those would show."""
    rotary, layout = rotary_module(head_size, options.get("rope", "llama3")), options.get("layout", lambda x: x)
    (keys, k), (values, v) = (
        coded_heads(head_size, channels, length, device, options.get("entries", 256)) for _ in "kv"
    )
    rotation = rotation_for(rotary, length, device)
    k = rotated(k, rotary, rotation.positions)

    is_padded = options.get("padded", True)
    first = torch.tensor(PADDING, dtype=torch.int32, device=device).clamp(max=length * is_padded)
    mask = torch.arange(length, device=device) >= first[:, None]
    mask[0, length // 3 : length // 2] = not is_padded
    exact = []
    for dense in (k, v):
        true = torch.randn_like(dense).to(dtype)
        exact.append(
            torch.cat([true[range(3), :, first.clamp(max=length - 1)][:, :, None], true[:, :, length - window :]], 2)
        )
        is_exact = (torch.arange(length, device=device) == first[:, None]) | (
            torch.arange(length, device=device) >= length - window
        )
        dense.copy_(true.where(is_exact[:, None, :, None], dense))

    queries = torch.randn(3, HEADS * group, head_size, device=device).to(dtype)
    scores = torch.einsum("bhd,bhtd->bht", queries.double(), k.repeat_interleave(group, 1)) * SCALE
    weights = scores.masked_fill(~mask[:, None], -torch.inf).softmax(-1).nan_to_num()
    expected = torch.einsum("bht,bhtd->bhd", weights, v.repeat_interleave(group, 1))

    keys, values = (coded._replace(codes=layout(coded.codes)) for coded in (keys, values))
    rotation, mask = rotation._replace(positions=layout(rotation.positions)), layout(mask) if is_padded else None
    out = attend(strided(queries), keys, values, rotation, Exact(*exact, first), mask, SCALE)
    assert out.dtype == dtype
    for actual, row in zip(out, expected, strict=True):  # keys are turned in float16
        assert (actual - row).norm() <= (2e-3 + torch.finfo(dtype).eps) * row.norm()
    return keys


@pytest.mark.parametrize(
    ("head_size", "channels"),
    only([(64, 2), (128, 4), (256, 8)], [*product([64, 128], [2, 4, 8]), (256, 8)], SLOW_TO_INTERPRET),
)
def test_matches_dense_attention_through_the_fast_lookup(head_size, channels, any_device):
    assert lookup.has_runs(check(any_device, head_size, channels))


@pytest.mark.parametrize(
    ("head_size", "channels"), only([(16, 8), (80, 4)], [(16, 8), (32, 1), (80, 4), (256, 2)], SLOW_TO_INTERPRET)
)
def test_matches_it_at_other_head_sizes(head_size, channels, any_device):
    assert not lookup.has_runs(check(any_device, head_size, channels, length=280))


@pytest.mark.parametrize(
    "case",
    [
        {"layout": strided},
        {"group": 1, "padded": False, "dtype": torch.bfloat16},
        {"group": 7, "rope": "yarn", "dtype": torch.float16},
        {"group": 20, "entries": 100},
        {"window": 0},
        {"window": 70},  # the third row's first token is inside it
        {"length": 7},  # nothing is coded, and the third row has only padding
        {"length": 1, "window": 1},
    ],
    ids=lambda case: ", ".join(f"{name} {getattr(value, '__name__', value)}" for name, value in case.items()),
)
def test_matches_it_at_the_edges(case, any_device):
    check(any_device, **case)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [2, 4, 8])
def test_matches_it_over_many_parts(channels):
    check("cuda", 128, channels, group=4, length=40_001, window=32, dtype=torch.bfloat16)


@pytest.mark.parametrize("rope", ["llama3", "yarn"])
def test_encoding_undoes_rope(rope, any_device):
    rotary, (keys, k) = rotary_module(16, rope), coded_heads(16, 4, 13, any_device)
    rotation = rotation_for(rotary, 13, any_device)
    out = keys._replace(codes=strided(torch.zeros_like(keys.codes)))
    encode(strided(rotated(k, rotary, rotation.positions).float()), out, rotation)
    assert torch.equal(out.codes, keys.codes)


def test_a_masked_token_may_hold_anything(any_device):
    keys, _ = coded_heads(64, 4, 9, any_device)
    exact = torch.randn(3, HEADS, 5, 64, device=any_device)
    mask = (torch.arange(9, device=any_device) != 7).expand(3, 9)
    rest = torch.zeros(3, dtype=torch.int32, device=any_device), mask, SCALE
    queries, rotation = torch.randn(3, HEADS, 64, device=any_device), rotation_for(rotary_module(64), 9, any_device)
    expected = attend(queries, keys, keys, rotation, Exact(exact, exact, rest[0]), *rest[1:])
    exact[:, :, 3] = 1e30
    assert relative_error(attend(queries, keys, keys, rotation, Exact(exact, exact, rest[0]), *rest[1:]), expected) == 0
