"""A checkpoint's settings: the architecture, the quantization and the generation defaults."""

import copy
from collections.abc import Callable
from typing import Any

from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig

from qtrain.checkpoints.auto_round import AutoRoundSettings
from qtrain.checkpoints.awq import AwqSettings
from qtrain.checkpoints.bitsandbytes import BitsandbytesSettings
from qtrain.checkpoints.block_fp8 import BlockFp8Settings
from qtrain.checkpoints.compressed_tensors import CompressedTensorsSettings
from qtrain.checkpoints.config_rules import GENERATION_RULES, MODEL_RULES, check_attention, vetted
from qtrain.checkpoints.folder import Folder, split_revision
from qtrain.checkpoints.gptq import GptqSettings
from qtrain.checkpoints.messages import brief_errors, library_errors_as
from qtrain.checkpoints.mxfp4 import Mxfp4Settings
from qtrain.checkpoints.quantization import Quantization
from qtrain.checkpoints.quip_for_all import QuipForAllSettings
from qtrain.checkpoints.quip_official import OfficialQuipSettings
from qtrain.errors import QtrainError, located

# By quant_method.
_PARSERS: dict[str, Callable[[dict[str, Any]], Quantization]] = {
    "gptq": GptqSettings.parse,
    "awq": AwqSettings.parse,
    "auto-round": AutoRoundSettings.parse,
    "compressed-tensors": CompressedTensorsSettings.parse,
    "bitsandbytes": BitsandbytesSettings.parse,
    "fp8": BlockFp8Settings.parse,
    "mxfp4": Mxfp4Settings.parse,
    "quip": QuipForAllSettings.parse,
}
QUANTIZATION_KEYS = ("quip_params", "quantization_config")
SIDE_FILES = ("quantization_config.json", "quantize_config.json", "quant_config.json")
# Old files have no quant_method, and are known by a key of their own. Without one they are GPTQ.
_TELLING_KEYS = {"codebook": "quip", "w_bit": "awq", "load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes"}
_MODES = ("do_sample", "num_beams", "use_cache", "return_dict_in_generate")  # which decide what other options do


@brief_errors()
def read_config(folder: Folder) -> tuple[PreTrainedConfig, Quantization | None]:
    """The config is returned without its quantization block, which would send PEFT looking for GPTQ libraries."""
    if (fields := folder.read_json("config.json")) is None:
        if folder.find("adapter_config.json"):
            raise QtrainError("this is an adapter; pass it as --adapter, or to peft.PeftModel.from_pretrained")
        raise QtrainError("config.json is missing")

    quantization = _take_quantization(folder, fields)
    with located("config.json"):
        config = build_config(fields)
    config.name_or_path = split_revision(folder.source)[0]  # PEFT writes this as an adapter's base
    return config, quantization


def build_config(fields: dict[str, Any]) -> PreTrainedConfig:
    """From transformers' own classes and any that the program has registered, never from a checkpoint's `auto_map`."""
    if not isinstance(model_type := fields.get("model_type"), str) or model_type not in CONFIG_MAPPING:
        if fields.get("auto_map"):
            raise QtrainError(
                f"the model_type {model_type!r} needs the checkpoint's own Python code, and qtrain runs no remote "
                "code; use a version of the model that transformers supports"
            )
        raise QtrainError(f"transformers does not know the model_type {model_type!r}; a newer release may")
    with library_errors_as("transformers refuses it"):
        config = CONFIG_MAPPING[model_type].from_dict(vetted(fields, MODEL_RULES))
        check_attention(config)
    return config


def _take_quantization(folder: Folder, fields: dict[str, Any]) -> Quantization | None:
    official, block = (_take_object(fields, name) for name in QUANTIZATION_KEYS)
    if official:
        return OfficialQuipSettings.parse(official, fields.get("_name_or_path"))
    if block:
        return _parse_quantization(folder, block)
    for name in SIDE_FILES:
        if side_block := folder.or_cache().read_json(name):  # packed weights without it are refused
            with located(name):
                return _parse_quantization(folder, side_block)
    return None


def _parse_quantization(folder: Folder, block: dict[str, Any]) -> Quantization:
    guess = next((method for key, method in _TELLING_KEYS.items() if key in block), "gptq")
    if (method := str(block.get("quant_method") or guess).lower()) not in _PARSERS:
        raise QtrainError(f"the quantization method {method!r} is not supported; qtrain reads {', '.join(_PARSERS)}")
    if method == "gptq":  # later tools write both the block and the side file, which can say more
        beside = folder.or_cache() if "checkpoint_format" in block else folder  # a wrong layout would go unnoticed
        block = (beside.read_json("quantize_config.json") or {}) | block
    return _PARSERS[method](block)


def _take_object(fields: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(value := fields.pop(name, None) or {}, dict):
        raise QtrainError(f"{name} in config.json must be a JSON object")
    return value


def read_generation_config(folder: Folder) -> GenerationConfig | None:
    if (fields := folder.read_json("generation_config.json")) is None:
        return None
    with located("generation_config.json"), library_errors_as("transformers refuses it"):
        fields = vetted(fields, GENERATION_RULES)
        # `generate` refuses whole numbers for these.
        fields |= {name: float(fields[name]) for name in ("repetition_penalty", "temperature") if fields.get(name)}
        return GenerationConfig.from_dict(fields)


def fit_to_save(given: GenerationConfig) -> GenerationConfig:
    """transformers loads options with no effect, such as a temperature without sampling, but will not save them."""
    kept = GenerationConfig()
    for name in sorted(given.to_diff_dict(), key=lambda name: name not in _MODES):
        before = getattr(kept, name, None)
        setattr(kept, name, copy.deepcopy(getattr(given, name, None)))
        try:
            kept.validate(strict=True)
        except ValueError:
            setattr(kept, name, before)
    return kept
