"""A checkpoint's settings: the architecture, the quantization and the generation defaults."""

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig

from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.gptq import GptqSettings
from qtrain.errors import QtrainError


def read_config(folder: Folder) -> tuple[PreTrainedConfig, GptqSettings | None]:
    """The config is returned without its quantization block, which would send PEFT looking for GPTQ libraries."""
    if (fields := folder.read_json("config.json")) is None:
        if folder.find("adapter_config.json"):
            raise QtrainError("this is an adapter; load its base model, then call peft.PeftModel.from_pretrained")
        raise QtrainError("config.json is missing")

    quantization = fields.pop("quantization_config", None) or {}
    if (method := str(quantization.get("quant_method", "gptq")).lower()) != "gptq":
        raise QtrainError(f"the quantization method {method!r} is not supported; qtrain reads GPTQ and dense models")
    # Early AutoGPTQ wrote only the side file; later tools write both, and the side file can say more.
    quantization = (folder.read_json("quantize_config.json") or {}) | quantization

    if (model_type := fields.get("model_type")) not in CONFIG_MAPPING:
        raise QtrainError(f"transformers does not know the model_type {model_type!r}, and qtrain runs no remote code")
    try:
        config = CONFIG_MAPPING[model_type].from_dict(fields)
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise QtrainError(f"config.json: {' '.join(str(error).split())}") from error
    config.name_or_path = folder.source
    return config, GptqSettings.parse(quantization) if quantization else None


def read_generation_config(folder: Folder) -> GenerationConfig | None:
    fields = folder.read_json("generation_config.json")
    try:
        return None if fields is None else GenerationConfig.from_dict(fields)
    except (ValueError, TypeError) as error:
        raise QtrainError(f"generation_config.json: {error}") from error
