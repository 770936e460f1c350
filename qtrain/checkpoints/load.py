"""Loads a checkpoint into a transformers model, one layer at a time."""

import os
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qtrain.checkpoints.config import read_config, read_generation_config
from qtrain.checkpoints.dense import fill, refuse_packed, refuse_unplaced
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.rounding import parse_rounding, rounded_weights
from qtrain.checkpoints.skeleton import build_skeleton, linear_shapes, tensor_renamer
from qtrain.checkpoints.tensors import Tensors, weight_files
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Weight
from qtrain.layers.linear import QuantLinear

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def load(
    source: str | os.PathLike[str],
    quantize: str | Mapping[str, str | None] | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
) -> PreTrainedModel:
    """Load a quantized or dense causal language model, frozen and in evaluation mode.

    Args:
        source: a Hub id or a folder.
        quantize: "int4", "int8", "nf4" or "fp8", to round a dense checkpoint's linear layers, but for the head, as they
            load. Or rules by module name, such as `{"down_proj": "int8", "layers.0": None, "*": "nf4"}`.
        dtype: for activations and for whatever is not quantized. By default float32 on a CPU, and on a GPU bfloat16
            if it has that, else float16.
        device: by default this process's GPU, if there is one.

    Raises:
        QtrainError: a file or tensor is missing, misshapen or unsupported.
    """
    device = _resolve_device(device)
    return load_through(source, quantize, dtype, device, device)


def load_through(
    source: str | os.PathLike[str],
    quantize: str | Mapping[str, str | None] | None,
    dtype: torch.dtype | str | None,
    worker: torch.device,
    device: torch.device,
) -> PreTrainedModel:
    """`worker` rounds the layers, one at a time, and `device` keeps them."""
    rounding = parse_rounding(quantize)
    dtype = resolve_dtype(dtype, worker)

    with located(source):
        folder = Folder(source)
        config, settings = read_config(folder)
        if settings and rounding:
            raise QtrainError(f"this checkpoint is quantized already; leave out quantize={quantize!r}")
        model = build_skeleton(config, dtype)
        tensors = Tensors.open(weight_files(folder, settings.file_stem if settings else None), tensor_renamer(model))

        # Any linear may have been left dense, so each is decided by the tensors that it has.
        if settings:
            weights = settings.read_weights(tensors, linear_shapes(model))
        else:
            refuse_packed(tensors)
            weights = rounded_weights(model, tensors, rounding, worker) if rounding else iter(())
        for name, weight in weights:
            _replace_linear(model, name, weight, tensors, dtype, device)
        fill(model, tensors, dtype, device)
        refuse_unplaced(model, tensors.remaining())
        model.generation_config = read_generation_config(folder) or model.generation_config

    if settings or rounding:
        model.save_pretrained = types.MethodType(_save_adapter_only, model)
    return model.to(device).eval()


def default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Under a launcher each rank takes its own GPU, even if nothing has selected it yet.
    local_rank = int(os.environ.get("LOCAL_RANK", -1))
    return torch.device(
        "cuda", local_rank % torch.cuda.device_count() if local_rank >= 0 else torch.cuda.current_device()
    )


def _resolve_device(device: torch.device | str | int | None) -> torch.device:
    try:
        return default_device() if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # torch asserts where it was built without CUDA
        raise QtrainError(f"device is {device!r}, which cannot be used here: {str(error).splitlines()[0]}") from error


def resolve_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    if dtype is None:
        if device.type != "cuda":
            return torch.float32
        # Preferred even for float16 checkpoints: small gradients underflow in float16.
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise QtrainError(f"dtype is {dtype!r}; choose bfloat16, float16 or float32")
    return DTYPES[name]


def _replace_linear(
    model: PreTrainedModel, name: str, weight: Weight, tensors: Tensors, dtype: torch.dtype, device: torch.device
) -> None:
    if (module := model.get_submodule(name)) is model.get_output_embeddings():
        model.config.tie_word_embeddings = False
    model.set_submodule(name, QuantLinear(weight, _take_bias(tensors, name, module, dtype), dtype).to(device))


def _take_bias(tensors: Tensors, name: str, module: nn.Module, dtype: torch.dtype) -> Tensor | None:
    if isinstance(module.bias, Tensor):
        return tensors.take_floats(f"{name}.bias", module.bias.shape).to(dtype)
    # Early AutoGPTQ stored zeros for every layer that has no bias.
    if (spare := tensors.take_optional(f"{name}.bias")) is not None and spare.any():
        raise QtrainError(f"{name}.bias is not zero, but the model that config.json describes has no bias there")
    return None


def _save_adapter_only(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """transformers would write the packed tensors, and open that folder with every such layer initialised at random."""
    if not getattr(model, "_hf_peft_config_loaded", False):
        raise QtrainError(
            "a quantized base cannot be saved with save_pretrained. Save the PEFT model, which writes the adapter, "
            "or qtrain.merge(model), which is dense."
        )
    type(model).save_pretrained(model, *args, **kwargs)
