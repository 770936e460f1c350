"""Moves an adapter that was trained on a multimodal checkpoint's text model alone onto the whole model.

`AutoModelForCausalLM` loads some such checkpoints, as Qwen3.5's, without their tower. The decoder is then at `model`,
and not at `model.language_model`.
"""

import copy
from typing import Any

from peft import PeftConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor
from transformers import PreTrainedModel

from qtrain.checkpoints.patterns import require_quick_adapter_patterns
from qtrain.checkpoints.text_model import decoder_path, text_modules, towers

_PEFT_PREFIX = "base_model.model."
_ALONE = "model."


def fit_paths(
    config: PeftConfig, weights: dict[str, Tensor], base: PreTrainedModel
) -> tuple[PeftConfig, dict[str, Tensor]]:
    """Any other adapter is returned as it is. Either way its patterns have been tried, and are safe to give to PEFT."""
    require_quick_adapter_patterns(config, dict(base.named_modules()))
    if not towers(base) or config.is_prompt_learning:
        return config, weights
    decoder = f"{decoder_path(base)}."
    # By a module's path in the text model alone.
    paths = {path.replace(decoder, _ALONE, 1): path for path in text_modules(base)}
    parts = tuple(f"{_PEFT_PREFIX}{alone}." for alone in paths.keys() - dict(base.named_modules()).keys())
    if not any(name.startswith(parts) for name in weights):
        return config, weights
    moved = {name.replace(_PEFT_PREFIX + _ALONE, _PEFT_PREFIX + decoder, 1): own for name, own in weights.items()}
    names = [name for name, _ in base.named_parameters() if name.startswith(decoder)]
    parameters = {name.replace(decoder, _ALONE, 1): name for name in names}
    require_quick_adapter_patterns(config, paths | parameters)
    return _with_whole_paths(config, paths, parameters, moved), moved


def _with_whole_paths(
    config: Any, paths: dict[str, str], parameters: dict[str, str], weights: dict[str, Tensor]
) -> PeftConfig:
    """Less than a whole path could match in a tower too."""
    fields: dict[str, Any] = dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
    if getattr(config, "target_modules", None):
        fields["target_modules"] = {path for alone, path in paths.items() if check_target_module_exists(config, alone)}
    adapted = {}
    if targets := tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ()):
        adapted = {alone: path for alone, path in parameters.items() if f".{alone}".endswith(targets)}
        fields["target_parameters"] = list(adapted.values())
    if saved := tuple(getattr(config, "modules_to_save", None) or ()):
        # PEFT's releases differ on whether "norm" names `input_layernorm` too. The weights show what this one did.
        named = [path for alone, path in paths.items() if alone.endswith(saved)]
        fields["modules_to_save"] = [path for path in named if any(f"{path}." in name for name in weights)]
    for name in ("rank_pattern", "alpha_pattern"):
        if values := getattr(config, name, None):
            keys = {path: get_pattern_key(values, alone) for alone, path in (paths | adapted).items()}
            fields[name] = {path: values[key] for path, key in keys.items() if key in values}
    if isinstance(rows := getattr(config, "trainable_token_indices", None), dict):
        fields["trainable_token_indices"] = {paths.get(name, name): ids for name, ids in rows.items()}
    moved = copy.copy(config)
    vars(moved).update({name: value for name, value in fields.items() if hasattr(config, name)})
    return moved
