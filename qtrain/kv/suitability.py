"""Which models a codebook cache can serve. Calibration asks too, so that it writes no file that cannot be used."""

from torch import nn

from qtrain.errors import QtrainError
from qtrain.kv.geometry import rotary_module_of
from qtrain.layers.deferred import ATTENTION
from qtrain.model_parts import language_model_of


def require_suitable(adapted: nn.Module) -> None:
    """All that can be told without running it."""
    model = language_model_of(adapted)
    config = model.config.get_text_config()
    rotary_module_of(model)
    if getattr(config, "attn_logit_softcapping", None):
        raise unsupported("caps its scores")
    if any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        raise unsupported("has sinks")
    if (current := model.config._attn_implementation) not in ("sdpa", ATTENTION):
        raise QtrainError(f'a CodebookCache needs attn_implementation="sdpa", but this model uses "{current}"')
    short = getattr(config, "original_max_position_embeddings", None)
    if config.model_type.startswith("phi") and short and short < config.max_position_embeddings:
        raise QtrainError(f"past {short} tokens this model's generate drops the cache that it was given, for its own")


def unsupported(trait: str) -> QtrainError:
    return QtrainError(f"this model's attention {trait}, which a CodebookCache does not support")
