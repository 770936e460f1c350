"""A sample of what a model computes, by which codebooks know it again.

A hash would not do, since the same model may come rounded, merged, in another dtype or with its adapter further on.

It holds the embeddings, keys and values of 64 fixed tokens, taken with and without the adapter.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Self

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import DynamicCache

from qtrain.errors import QtrainError
from qtrain.kv.geometry import rotary_module_of, rotation_at
from qtrain.model_parts import cache_argument, language_model_of
from qtrain_kernels.kv.rotation import rotate_reference

_PROBE = range(1000, 1064)  # token ids: common ones in most vocabularies, and none of the user's data
_CHANNELS = 32

# Rounding to 3 bits moves keys and values further than instruction tuning does, but only the tuning moves the
# embedding too. So that decides how far they may be. docs/kv-cache.md has the measurements.
_SAME_EMBEDDING = 0.03
_FURTHEST_WITH_IT, _FURTHEST_WITHOUT = 1.1, 0.28


class Signature(NamedTuple):
    """The first axis of the samples is the model as it was calibrated, and then its base if it had adapters."""

    ids: Tensor  # int64 [T]
    embeddings: Tensor  # bfloat16 [1 or 2, T, channels]
    states: Tensor  # bfloat16 [1 or 2, 2 * layers, T - 1, channels]: keys before RoPE, and values

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        ids = torch.tensor(_PROBE) % _vocabulary(model)
        embeddings, states = (torch.stack(each).bfloat16() for each in zip(*_samples(model, ids), strict=True))
        return cls(ids, embeddings, states)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], layers: int) -> Self:
        if tensors.keys() == set(cls._fields):
            ids, embeddings, states = signature = cls(**tensors)
            count, shapes = ids.numel(), tuple(tensor.shape for tensor in signature)
            allowed = [((count,), (n, count, _CHANNELS), (n, 2 * layers, count - 1, _CHANNELS)) for n in (1, 2)]
            if shapes in allowed and ids.dtype == torch.int64 and embeddings.dtype == states.dtype == torch.bfloat16:
                return signature
        raise QtrainError("this is damaged: the signature of its model is incomplete or misshapen")

    def matches(self, model: nn.Module) -> bool:
        for embeddings, states in _samples(model, self.ids % _vocabulary(model)):
            if states.shape != self.states.shape[1:]:
                return False
            is_kept = distance(self.embeddings, embeddings) <= _SAME_EMBEDDING
            furthest = torch.where(is_kept, _FURTHEST_WITH_IT, _FURTHEST_WITHOUT)
            if (distance(self.states, states).mean(1) <= furthest).any():
                return True
        return False


def distance(first: Tensor, second: Tensor) -> Tensor:
    """Between matrices, relative to their size: 0 for equal ones, and about 1.41 for unrelated ones."""
    first, second = first.float(), second.float()
    size = (first.square() + second.square()).sum((-2, -1)) / 2
    return ((first - second).square().sum((-2, -1)) / size.clamp(min=torch.finfo().tiny)).sqrt()


def _vocabulary(model: nn.Module) -> int:
    return language_model_of(model).config.get_text_config().vocab_size


def _samples(model: nn.Module, ids: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    yield _sample(model, ids)
    if adapted := next((part for part in model.modules() if isinstance(part, PeftModel)), None):
        with _keeping_flags(adapted), adapted.disable_adapter():
            sample = _sample(model, ids)
        yield sample


@torch.no_grad()
def _sample(adapted: nn.Module, ids: Tensor) -> tuple[Tensor, Tensor]:
    model, cache = language_model_of(adapted), DynamicCache()
    ids, positions = ids.to(model.device)[None], torch.arange(len(ids), device=model.device)[None]
    with _keeping_flags(model):
        model.eval()
        model(input_ids=ids, position_ids=positions, use_cache=True, **{cache_argument(model): cache})
        embeddings = model.get_input_embeddings()(ids)[0]
    rotation = rotation_at(rotary_module_of(model), positions)
    pairs = [(rotate_reference(layer.keys, rotation, inverse=True), layer.values) for layer in cache.layers]
    # The first token is left out: it is never coded, and its values can dwarf the rest.
    states = [_thinned(state[0, :, 1:].transpose(0, 1).flatten(1)) for pair in pairs for state in pair]
    return _thinned(embeddings), torch.stack(states)


def _thinned(rows: Tensor) -> Tensor:
    return rows[:, torch.linspace(0, rows.shape[1] - 1, _CHANNELS).long()].float().cpu()


@contextmanager
def _keeping_flags(model: nn.Module) -> Iterator[None]:
    """The model may be in training, and PEFT's switching of adapters sets what is trained."""
    modes = {module: module.training for module in model.modules()}
    trained = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for parameter, is_trained in trained.items():
            parameter.requires_grad_(is_trained)
