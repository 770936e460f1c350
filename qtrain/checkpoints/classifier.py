"""Makes a sequence classifier, such as a reward model, of a loaded model."""

import torch
from torch import nn
from transformers import PreTrainedModel

from qtrain.checkpoints.skeleton import build_skeleton
from qtrain.errors import QtrainError
from qtrain.model_parts import is_classifier


def as_classifier(model: PreTrainedModel, num_labels: int, dtype: torch.dtype) -> PreTrainedModel:
    """A language model gives up its backbone. The new head is the same at every load, in case no adapter saves it."""
    if is_classifier(model):
        if model.config.num_labels != num_labels:
            raise QtrainError(f"num_labels is {num_labels}, but this classifier has {model.config.num_labels}")
        return model

    model.config.num_labels = num_labels
    classifier = build_skeleton(model.config, dtype, classifies=True)
    if type(classifier.base_model) is not type(model.base_model):
        raise QtrainError(f"{type(classifier).__name__} does not have the backbone of {type(model).__name__}")
    setattr(classifier, classifier.base_model_prefix, model.base_model)
    spread = getattr(model.config.get_text_config(), "initializer_range", 0.02)
    generator = torch.Generator().manual_seed(0)
    for name, empty in list(classifier.score.named_parameters()):
        value = torch.randn(empty.shape, generator=generator) * (spread if name == "weight" else 0)
        setattr(classifier.score, name, nn.Parameter(value.to(dtype), requires_grad=False))
    return classifier
