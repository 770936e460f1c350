"""Trains a model's codebooks on its own keys and values, weighted by how much the loss depends on each.

The method is Coupled Quantization's (Zhang et al., 2024): a piece's weight is the sum of its squared gradients.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm
from transformers import DynamicCache

from qtrain.errors import QtrainError
from qtrain.kv import kmeans
from qtrain.kv.codebooks import Codebooks
from qtrain.kv.geometry import Geometry, rotary_module_of, rotation_at
from qtrain.kv.quantizer import MOST_ENTRIES, check_group_size
from qtrain.kv.signature import Signature
from qtrain.kv.suitability import require_suitable
from qtrain.model_parts import cache_argument, language_model_of
from qtrain_kernels.kv.rotation import rotate_reference

_LEAST_WEIGHT = 1e-6  # of the mean. A window's last token has no gradient, and a dead head has none at all.
_PROBED_POSITION = 7


class _Samples(NamedTuple):
    pieces: Tensor  # float16 [G, N, c]
    weights: Tensor  # bfloat16 [G, N]


def check_model(adapted: nn.Module, bits: int) -> None:
    require_suitable(adapted)
    check_group_size(8 // bits, Geometry.of(adapted).head_dim)


def check_text(windows: Sequence[Tensor]) -> None:
    """A window's first token is never coded, so it is no sample."""
    if (samples := sum(len(window) - 1 for window in windows)) < MOST_ENTRIES:
        raise QtrainError(
            f"too little calibration text: {samples} tokens, besides each window's first, cannot train {MOST_ENTRIES} "
            "entries. Give at least that many, and preferably thousands"
        )


def calibrate(adapted: nn.Module, windows: Sequence[Tensor], bits: int, iterations: int, seed: int = 0) -> Codebooks:
    """The model must be in evaluation mode. Each window is a row of token ids."""
    model, geometry = language_model_of(adapted), Geometry.of(adapted)
    check_model(model, bits)
    check_text(windows)
    check_rotation(model, windows[0][:1])
    recorded = [_record(model, ids, 8 // bits) for ids in tqdm(windows, "Recording", unit="window") if len(ids) > 1]

    generator, codebooks = torch.Generator().manual_seed(seed), []
    for parts in tqdm(list(zip(*recorded, strict=True)), "Clustering", unit="codebook"):
        pieces, weights = (torch.cat(each, dim=1).to(model.device).float() for each in zip(*parts, strict=True))
        weights = weights / weights.mean(1, keepdim=True).clamp(min=torch.finfo().tiny) + _LEAST_WEIGHT
        codebooks.append(kmeans.fit(pieces, weights, MOST_ENTRIES, iterations, generator).cpu())
    return Codebooks(torch.stack(codebooks[0::2]), torch.stack(codebooks[1::2]), geometry, Signature.of(adapted))


@torch.enable_grad()
def _record(model: Any, ids: Tensor, channels: int) -> list[_Samples]:
    """Each layer's keys and then its values, on the host."""
    ids = ids.to(model.device, torch.int64)[None]
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    loss, states = _run(model, ids, positions, labels=ids)
    grads = torch.autograd.grad(loss * (ids.shape[1] - 1), states)  # of the sum, which float16 does not lose
    rotation = rotation_at(rotary_module_of(model), positions)

    samples = []
    for index, (state, grad) in enumerate(zip(states, grads, strict=True)):
        # A gradient turns back as its key does, but for a factor that all of them share.
        turning = None if index % 2 else rotation
        pieces, grad = (_in_groups(rotate_reference(x.detach(), turning, True), channels) for x in (state, grad))
        samples.append(_Samples(pieces.half().cpu(), grad.square().sum(2).bfloat16().cpu()))
        if not all(tensor.isfinite().all() for tensor in samples[-1]):
            raise QtrainError(
                f"layer {index // 2}'s {'values' if index % 2 else 'keys'} or their gradients are not finite, or too "
                "large for float16. If the model runs in float16, pass another dtype"
            )
    return samples


def _run(model: Any, ids: Tensor, positions: Tensor, **inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the loss, and the cache's tensors. Attention reads those very tensors, so they have gradients."""
    cache, embedded = DynamicCache(), model.get_input_embeddings()(ids).detach().requires_grad_()
    output = model(inputs_embeds=embedded, position_ids=positions, **{cache_argument(model): cache}, **inputs)
    return output.loss, [state for layer in cache.layers for state in (layer.keys, layer.values)]


def _in_groups(states: Tensor, channels: int) -> Tensor:
    """From `[1, H, T, D]` to `[G, T - 1, c]`."""
    return states[0, :, 1:].unflatten(2, (-1, channels)).transpose(1, 2).flatten(0, 1)


@torch.no_grad()
def check_rotation(adapted: nn.Module, token: Tensor) -> None:
    """A token on its own has the same keys at any position, but for RoPE. So undoing that must make them equal."""
    model = language_model_of(adapted)
    positions = torch.tensor([[0], [_PROBED_POSITION]], device=model.device)
    states = _run(model, token.to(model.device, torch.int64).expand(2, 1), positions)[1]
    layers, heads, head_dim = geometry = Geometry.of(model)
    if [state.shape for state in states] != [(2, heads, 1, head_dim)] * 2 * layers:
        raise QtrainError(f"this model does not cache keys and values for {geometry}, as its config suggests")
    for layer, keys in enumerate(states[0::2]):
        here, there = rotate_reference(keys, rotation_at(rotary_module_of(model), positions), inverse=True)
        if (here - there).norm() > 0.05 * here.norm():
            raise QtrainError(
                f"layer {layer} does not rotate its keys as Llama does, pairing channel i with i + {head_dim // 2}; "
                "codebooks support no other kind of RoPE"
            )
