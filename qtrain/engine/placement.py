"""Gives each quantized layer its back ends, and puts its tensors where those need them."""

import itertools
import re
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from qtrain.errors import QtrainError
from qtrain.layers.backends import BACKENDS, ON_HOST, Backend, why_not_backend
from qtrain.layers.embedding import QuantEmbedding
from qtrain.layers.packed import Packed
from qtrain.layers.placed import Placed, backend_of, set_backends
from qtrain.layers.prefetch import Slot, WeightPrefetcher
from qtrain.model_parts import decoder_layers
from qtrain.rules import Rules


@dataclass(frozen=True)
class Placement:
    """Choosing one checks everything and changes nothing."""

    backends: dict[Placed, tuple[str, str]]  # for calls of many tokens, and of one
    device: torch.device

    @classmethod
    def choose(cls, model: nn.Module, backend: object, prefill: object, device: torch.device) -> Self:
        modules = model.named_modules()
        layers = {_name_in_rules(name): part for name, part in modules if isinstance(part, Placed)}
        per_token = _by_layer("backend", backend, layers, device)
        general = per_token | ({} if prefill is None else _by_layer("prefill", prefill, layers, device))
        backends = {layer: (general.get(name, "auto"), per_token.get(name, "auto")) for name, layer in layers.items()}

        tables = {part.first_tensor for part in model.modules() if isinstance(part, QuantEmbedding)}
        for layer, names in backends.items():
            if layer.first_tensor in tables:  # a tied head stays with its embedding
                first, second = ("auto" if name in ON_HOST else name for name in names)
                backends[layer] = first, second
        placement = cls(backends, device)
        on_host = placement.on_host
        hosted = {layer.first_tensor for layer in on_host}
        if torn := [name for name, layer in layers.items() if layer.first_tensor in hosted and layer not in on_host]:
            raise QtrainError(f"{torn[0]} shares its matrix with a layer that stays on the host; give both one rule")
        return placement

    @property
    def on_host(self) -> set[Placed]:
        return {layer for layer, names in self.backends.items() if set(names) & set(ON_HOST)}

    def apply(self, model: nn.Module) -> None:
        on_host, before = self.on_host, device_of(model)
        for prefetcher in prefetchers_of(model):
            prefetcher.release()
        blocks = [[part for part in block.modules() if part in on_host] for block in decoder_layers(model).values()]
        blocks = [block for block in blocks if block]
        prefetcher = WeightPrefetcher([_tensors_of(block) for block in blocks], self.device)
        indices = {layer: index for index, block in enumerate(blocks) for layer in block}

        for layer, names in self.backends.items():
            slot = Slot(prefetcher, indices.get(layer)) if layer in on_host else None
            set_backends(layer, *(Backend(name, slot) for name in names))
        if on_host or before != self.device or any(layer.first_tensor.device != before for layer in self.backends):
            model.to(self.device)
        if before.type == "cuda" and (on_host or before != self.device):
            torch.cuda.empty_cache()


def keeps_any_on_host(**settings: str | None) -> bool:
    """Given rules for back ends, each under its setting's name."""
    rules = [Rules.parse(name, given, BACKENDS) for name, given in settings.items() if given is not None]
    return any(choice in ON_HOST for each in rules for choice in each.choices.values())


def device_of(model: nn.Module) -> torch.device:
    """Where it computes."""
    for module in model.modules():
        if isinstance(module, Packed):
            return module.weight.device
        for tensor in itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False)):
            return tensor.device
    return torch.device("cpu")


def hosted_layers(model: nn.Module) -> list[Placed]:
    return [part for part in model.modules() if isinstance(part, Placed) and backend_of(part).slot]


def hosted_tensors(model: nn.Module) -> list[Tensor]:
    return _tensors_of(hosted_layers(model))


def prefetchers_of(model: nn.Module) -> set[WeightPrefetcher]:
    return {slot.prefetcher for part in model.modules() if (slot := backend_of(part).slot)}


def _tensors_of(layers: list[Placed]) -> list[Tensor]:
    return list(dict.fromkeys(tensor for layer in layers for tensor in layer._tensors()))


def _name_in_rules(path: str) -> str:
    """As in the stock model."""
    return re.sub(r"_stack$", "_proj", path.replace(".base_layer", ""))


def _by_layer(setting: str, given: object, layers: dict[str, Placed], device: torch.device) -> dict[str, str]:
    rules = Rules.parse(setting, given, BACKENDS)
    if not layers and set(rules.choices.values()) - {"auto"}:
        raise QtrainError(f"{setting} is {given!r}, but back ends are for quantized layers, and this model has none")
    chosen = rules.choose(layers)
    for name, choice in chosen.items():
        if reason := why_not_backend(choice, layers[name].format, device):
            raise QtrainError(f"{name}: the back end {reason}" if name else f"the back end {reason}")
    return chosen
