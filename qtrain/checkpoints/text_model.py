"""Tells the modules that text passes through from the towers, which read images or sound, and their projectors."""

from collections.abc import Iterable
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

from qtrain.errors import QtrainError
from qtrain.model_parts import decoder_layers, head_of

_MODALITIES = {"text_config", "vision_config", "audio_config"}
_ABSENT = "this model's checkpoint holds only the text model, so it cannot read images or sound"


class AbsentTower(nn.Module):
    """Stands where the config has a tower and the checkpoint has none."""

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise QtrainError(_ABSENT)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the tower has no {name}: {_ABSENT}")


def decoder_path(model: PreTrainedModel) -> str:
    """Of the innermost model that holds the embedding."""
    embedding = model.get_input_embeddings()
    return [path for path, part in _models_in(model).items() if embedding in part.modules()][-1]


def text_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """By path. They are the head and the decoder, less any tower inside that."""
    if _MODALITIES.isdisjoint(model.config.sub_configs):
        return dict(model.named_modules())
    children = [child for child in model.get_submodule(decoder_path(model)).children() if not _models_in(child)]
    reached = {part for root in (*children, head_of(model)) for part in root.modules()}
    return {path: module for path, module in model.named_modules() if module in reached}


def text_blocks(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The decoder's layers, by path."""
    text = text_modules(model)
    return {path: block for path, block in decoder_layers(model).items() if path in text}


def towers(model: PreTrainedModel) -> list[str]:
    """The paths of the outermost modules that have weights, and none of the text model's."""
    in_text = set(text_modules(model).values())

    def within(module: nn.Module, prefix: str) -> Iterable[str]:
        for name, child in module.named_children():
            if not in_text.isdisjoint(child.modules()):
                yield from () if child in in_text else within(child, f"{prefix}{name}.")
            elif isinstance(child, AbsentTower) or list(child.parameters()):
                yield prefix + name

    return list(within(model, ""))


def drop_absent_towers(model: PreTrainedModel, stored: Iterable[str]) -> None:
    """If none of the tensors `stored` is a tower's. A checkpoint that lacks only some of those is damaged."""
    prefixes = tuple(f"{path}." for path in towers(model))
    if not any(name.startswith(prefixes) for name in stored):
        for prefix in prefixes:
            model.set_submodule(prefix[:-1], AbsentTower())


def _models_in(module: nn.Module) -> dict[str, PreTrainedModel]:
    return {path: part for path, part in module.named_modules() if isinstance(part, PreTrainedModel)}
