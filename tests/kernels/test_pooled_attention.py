import pytest
import torch

from qtrain_kernels.attention.pooled import pooled_attention
from support.compare import relative_error

# Heads, key heads, their sizes, a window, whether there are sinks, and a soft cap.
KINDS = {
    "grouped": (4, 2, 16, 16, None, False, None),
    "everything": (18, 1, 24, 10, 70, True, 2.0),
    "a window of one": (2, 2, 16, 16, 1, False, None),
    "too wide for a tile": (2, 1, 520, 520, None, False, None),
}
MODELS = {"llama": (32, 8, 128, 128, None, False, None), "gemma4": (8, 2, 512, 512, 100, False, None)}


def check(kind, device, dtype, tolerance):
    heads, key_heads, size, value_size, window, has_sinks, softcap = kind
    q, keys, values = (
        torch.randn(shape).to(device, dtype)
        for shape in [(3, 1, heads, size), (200, key_heads, size), (200, key_heads, value_size)]
    )
    slots, firsts, last = torch.randint(200, (3, 150)), [0, 140, 77], 140
    sinks = torch.randn(heads, device=device) if has_sinks else None
    where = (torch.as_tensor(x, dtype=torch.int32, device=device) for x in (slots, firsts, last))
    out = pooled_attention(q, keys, values, *where, window, sinks, size**-0.5, softcap)

    for row, first in enumerate(firsts):
        seen = slots[row, first : last + 1][-(window or 0) :]
        k, v = (x[seen].double().repeat_interleave(heads // key_heads, 1) for x in (keys, values))
        logits = torch.einsum("hd,nhd->hn", q[row, 0].double(), k) * size**-0.5
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        weights = (torch.cat([logits, sinks[:, None]], 1) if has_sinks else logits).softmax(1)[:, : len(seen)]
        assert relative_error(out[row, 0], torch.einsum("hn,nhd->hd", weights, v)) < tolerance


@pytest.mark.parametrize("kind", KINDS)
def test_it_matches_attention_to_each_rows_keys(kind, any_device):
    check(KINDS[kind], any_device, torch.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*KINDS, *MODELS])
def test_bfloat16(kind):
    check((KINDS | MODELS)[kind], "cuda", torch.bfloat16, 8e-3)
