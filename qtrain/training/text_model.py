"""Finds the modules that text passes through, in a model that may also have towers for images or sound."""

from torch import nn
from transformers import PreTrainedModel

_MODALITIES = {"text_config", "vision_config", "audio_config"}


def text_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """By path. They are the head, and the innermost model that holds the embedding, less any tower inside that."""
    if _MODALITIES.isdisjoint(model.config.sub_configs):
        return dict(model.named_modules())
    embedding = model.get_input_embeddings()
    *_, decoder = (part for part in _models_in(model) if embedding in part.modules())
    children = [child for child in decoder.children() if not _models_in(child)]
    reached = {part for root in (*children, model.get_output_embeddings()) for part in root.modules()}
    return {path: module for path, module in model.named_modules() if module in reached}


def has_towers(model: PreTrainedModel) -> bool:
    in_text = {parameter for module in text_modules(model).values() for parameter in module.parameters(recurse=False)}
    return not in_text.issuperset(model.parameters())


def _models_in(module: nn.Module) -> list[PreTrainedModel]:
    return [part for part in module.modules() if isinstance(part, PreTrainedModel)]
