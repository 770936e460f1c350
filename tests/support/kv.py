"""Random codes, and what they mean, by transformers' own RoPE and in float64."""

import torch
from transformers import AttentionInterface, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half

from qtrain.kv.codebooks import Codebooks
from qtrain.kv.geometry import Geometry

ROPES = {
    "default": {},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 128},  # it also scales cos and sin
}


def rope_parameters(kind):
    return {"rope_type": kind, "rope_theta": 500000.0} | ROPES[kind]


def rotary_module(head_size, kind="llama3"):
    config = LlamaConfig(head_dim=head_size, max_position_embeddings=512, rope_parameters=rope_parameters(kind))
    return LlamaRotaryEmbedding(config)


def rotated(x, rotary, positions):
    """`x` is `[B, heads, T, D]`."""
    cos, sin = (table[:, None].double().to(x.device) for table in rotary(torch.zeros(()), positions.cpu()))
    return x.double() * cos + rotate_half(x.double()) * sin


def random_codes(groups, channels, *shape, entries=256, device="cpu"):
    """A codebook `[G, E, c]`, codes `[G, *shape]`, and their vectors `[*shape, G * c]`."""
    codebook = torch.randn(groups, entries, channels, device=device).half()
    codes = torch.randint(entries, (groups, *shape), dtype=torch.uint8, device=device)
    vectors = torch.cat([table[own.long()] for table, own in zip(codebook, codes, strict=True)], dim=-1)
    return codebook, codes, vectors.double()


def by_head(vectors, head_size):
    return vectors.unflatten(2, (-1, head_size)).transpose(1, 2)


def write_codebooks(path, model, bits=2):
    """Random ones, of about the size of a tiny model's keys and values. Returns them."""
    layers, heads, head_dim = geometry = Geometry.of(model)
    codebooks = Codebooks(*torch.randn(2, layers, heads * head_dim * bits // 8, 256, 8 // bits).half(), geometry)
    codebooks.save(path)
    return codebooks


def coded_logits(dense, codebooks, ids, window, exact_prompt=0):
    """One unpadded row's logits, if each token saw the others through the codes but for the first and its window.

    The first `exact_prompt` tokens see each other exactly. Nothing of qtrain's cache or kernels is used.
    """
    rotary, positions = dense.base_model.rotary_emb, torch.arange(len(ids))[None]
    query, key = positions.T, positions
    is_exact = (key == 0) | (key > query - window) | (query < exact_prompt)

    def nearest(states, codebook):
        pieces = states[0].transpose(0, 1).reshape(len(ids), len(codebook), -1).transpose(0, 1)
        chosen = codebook.double().take_along_dim(torch.cdist(pieces, codebook.double()).argmin(2)[..., None], 1)
        return by_head(chosen.transpose(0, 1).flatten(1)[None], states.shape[3])

    def attention(module, q, k, v, mask, scaling, sliding_window=None, **_):
        before = rotated(k, rotary, -positions) / rotary.attention_scaling**2
        coded_k = rotated(nearest(before, codebooks.keys[module.layer_idx]), rotary, positions)
        coded_v = nearest(v.double(), codebooks.values[module.layer_idx])
        group = q.shape[1] // k.shape[1]
        k, v, coded_k, coded_v = (x.double().repeat_interleave(group, 1) for x in (k, v, coded_k, coded_v))
        scores = torch.where(is_exact, q.double() @ k.mT, q.double() @ coded_k.mT) * scaling
        weights = scores.masked_fill((key > query) | (key <= query - (sliding_window or len(ids))), -torch.inf).softmax(
            -1
        )
        return ((weights * is_exact) @ v + (weights * ~is_exact) @ coded_v).transpose(1, 2).to(q.dtype), None

    AttentionInterface.register("coded_in_float64", attention)
    dense.set_attn_implementation("coded_in_float64")
    with torch.no_grad():
        logits = dense(input_ids=ids.cpu()[None], use_cache=False).logits[0]
    dense.set_attn_implementation("sdpa")
    return logits
