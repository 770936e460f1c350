"""Finds the way around a transformers model, inside any wrappers."""

import inspect
from typing import Any, NamedTuple, Self

from torch import nn
from transformers import PreTrainedModel

from qtrain.errors import QtrainError

CLASSIFIER = "ForSequenceClassification"  # how their classes' names end


class ModelParts(NamedTuple):
    """Of a causal language model or a classifier on its decoder. It may also have towers for images or sound."""

    model: Any
    backbones: tuple[Any, ...]  # the models inside it that text passes through, outermost first
    layers_path: str  # in the decoder

    @classmethod
    def of(cls, adapted: nn.Module) -> Self:
        model = language_model_of(adapted)
        embedding = model.get_input_embeddings()
        models = [part for part in model.modules() if isinstance(part, PreTrainedModel) and embedding in part.modules()]
        towers = {part for part in models[-1].modules() if isinstance(part, PreTrainedModel)}.difference(models)
        in_towers = {part for tower in towers for part in tower.modules()}
        named = models[-1].named_modules()
        lists = {path: part for path, part in named if isinstance(part, nn.ModuleList) and part not in in_towers}
        if len(models) == 1 or not lists or head_of(model) is None:
            raise QtrainError(f"{type(model).__name__} is not a decoder with a list of layers and a head")
        return cls(model, tuple(models[1:]), max(lists, key=lambda path: len(list(lists[path].modules()))))

    @property
    def decoder(self) -> Any:
        return self.backbones[-1]

    @property
    def layer_list(self) -> Any:
        return self.decoder.get_submodule(self.layers_path)

    @property
    def layers(self) -> list[Any]:
        return [unwrapped(layer) for layer in self.layer_list]

    @property
    def embedding(self) -> Any:
        return self.model.get_input_embeddings()

    @property
    def head(self) -> Any:
        return head_of(self.model)


def is_classifier(model: nn.Module) -> bool:
    return type(model).__name__.endswith(CLASSIFIER) and "score" in model._modules


def head_of(model: Any) -> Any:
    return model.score if is_classifier(model) else model.get_output_embeddings()


def unwrapped(module: Any) -> Any:
    """What PEFT, or torch's activation checkpointing or offloading, has wrapped."""
    for name in ("base_layer", "original_module", "token_adapter", "_checkpoint_wrapped_module"):
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner)
    return module


def language_model_of(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside any wrappers: PEFT's, DDP's or the compiler's."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise QtrainError(f"expected a transformers or PEFT model, got {type(model).__name__}")


def cache_argument(model: nn.Module) -> str:
    """Its name differs among transformers' releases."""
    return "cache" if "cache" in inspect.signature(language_model_of(model).forward).parameters else "past_key_values"


def decoder_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By transformers' own list of the blocks that must stay in one piece."""
    kinds = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    return {name: module for name, module in model.named_modules() if type(module).__name__ in kinds}


def untied_tables(model: Any) -> list[nn.Module]:
    """The embedding and the head, unless they share a weight, which cannot be in two units."""
    tables = [model.get_input_embeddings(), head_of(model)]
    return [] if set(tables[0].parameters()) & set(tables[1].parameters()) else tables
