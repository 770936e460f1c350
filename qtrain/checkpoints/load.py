"""Loads a checkpoint into a transformers model, one layer at a time."""

import os
import types
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qtrain.checkpoints import gptq
from qtrain.checkpoints.config import read_config, read_generation_config
from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.skeleton import build_skeleton, is_spare, linear_shape, tensor_renamer
from qtrain.checkpoints.tensors import Tensors, weight_files
from qtrain.errors import QtrainError, located
from qtrain.formats.base import Weight
from qtrain.formats.grouped_int import round_to_nearest
from qtrain.layers.linear import QuantLinear

# Bits and group size. At 4 bits, groups of 64 lose more than NF4 does (docs/checkpoints.md).
ROUNDINGS = {"int4": (4, 32), "int8": (8, 128)}
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def load(
    source: str | os.PathLike[str],
    quantize: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
) -> PreTrainedModel:
    """Load a GPTQ or dense causal language model, frozen and in evaluation mode.

    Args:
        source: a Hub id or a folder.
        quantize: "int4" or "int8", to round a dense checkpoint's linear layers as they load. The head stays dense.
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
    quantize: str | None,
    dtype: torch.dtype | str | None,
    worker: torch.device,
    device: torch.device,
) -> PreTrainedModel:
    """`worker` rounds the layers, one at a time, and `device` keeps them."""
    if quantize is not None and quantize not in ROUNDINGS:
        raise QtrainError(f"quantize is {quantize!r}; choose 'int4', 'int8' or None")
    dtype = resolve_dtype(dtype, worker)

    with located(source):
        folder = Folder(source)
        config, settings = read_config(folder)
        if settings and quantize:
            raise QtrainError(f"this checkpoint is quantized already; leave out quantize={quantize!r}")
        model = build_skeleton(config, dtype)
        stems = ["model", *([settings.file_stem] if settings else []), "pytorch_model"]
        tensors = Tensors(weight_files(folder, stems), tensor_renamer(model))

        _load_quantized_layers(model, tensors, settings, quantize, dtype, worker, device)
        _load_dense_tensors(model, tensors, dtype, device)
        if unplaced := [name for name in tensors.remaining() if not is_spare(model, name)]:
            more = f" and {len(unplaced) - 1} more" if len(unplaced) > 1 else ""
            raise QtrainError(f"the model that config.json describes has no place for the tensor {unplaced[0]}{more}")
        model.generation_config = read_generation_config(folder) or model.generation_config

    if settings or quantize:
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


def _load_quantized_layers(
    model: PreTrainedModel,
    tensors: Tensors,
    settings: gptq.GptqSettings | None,
    quantize: str | None,
    dtype: torch.dtype,
    worker: torch.device,
    device: torch.device,
) -> None:
    """Any linear may have been left dense, so each is decided by the tensors that it has."""
    head = model.get_output_embeddings()
    for name, module in list(model.named_modules()):
        if (shape := linear_shape(module)) is None:
            continue
        if settings and f"{name}.weight" not in tensors and (module is not head or f"{name}.qweight" in tensors):
            weight = gptq.read_weight(tensors, name, shape, settings)
        elif f"{name}.qweight" in tensors:
            problem = f"so is {name}.weight" if settings else "there is no quantization_config or quantize_config.json"
            raise QtrainError(f"{name}.qweight is in the checkpoint, but {problem}")
        elif quantize and module is not head:
            weight = _round(tensors, name, module, quantize, worker)
        else:
            continue
        bias = _take_bias(tensors, name, module, dtype)
        model.set_submodule(name, QuantLinear(weight, bias, dtype).to(device))
        if module is head:
            model.config.tie_word_embeddings = False


def _round(tensors: Tensors, name: str, module: nn.Module, quantize: str, device: torch.device) -> Weight:
    dense = _take_like(tensors, f"{name}.weight", module.get_parameter("weight")).to(device)
    with located(name):
        return round_to_nearest(dense.T if isinstance(module, Conv1D) else dense, *ROUNDINGS[quantize])


def _take_bias(tensors: Tensors, name: str, module: nn.Module, dtype: torch.dtype) -> Tensor | None:
    if isinstance(module.bias, Tensor):
        return _take_like(tensors, f"{name}.bias", module.bias).to(dtype)
    # Early AutoGPTQ stored zeros for every layer that has no bias.
    if (spare := tensors.take_optional(f"{name}.bias")) is not None and spare.any():
        raise QtrainError(f"{name}.bias is not zero, but the model that config.json describes has no bias there")
    return None


def _load_dense_tensors(model: PreTrainedModel, tensors: Tensors, dtype: torch.dtype, device: torch.device) -> None:
    aliases: dict[Tensor, list[str]] = {}  # tied weights are one placeholder under several names
    for name, placeholder in model.state_dict(keep_vars=True).items():
        if placeholder.is_meta or (not isinstance(placeholder, nn.Parameter) and name in tensors):
            aliases.setdefault(placeholder, []).append(name)

    for placeholder, names in aliases.items():
        stored = {name: _take_like(tensors, name, placeholder) for name in [n for n in names if n in tensors] or names}
        first = next(iter(stored.values()))
        shared = _placed(first, placeholder, dtype, device)
        for name in names:
            value = shared
            if name in stored and stored[name] is not first and not torch.equal(stored[name], first):
                # The head was trained apart from the embedding, whatever the config says.
                value, model.config.tie_word_embeddings = _placed(stored[name], placeholder, dtype, device), False
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, value)

    if not getattr(model.config, "tie_word_embeddings", True):
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def _placed(tensor: Tensor, placeholder: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(placeholder, nn.Parameter):
        return nn.Parameter(tensor.to(device, dtype, copy=True), requires_grad=False)
    return tensor.to(device, placeholder.dtype, copy=True)


def _take_like(tensors: Tensors, name: str, placeholder: Tensor) -> Tensor:
    tensor = tensors.take(name)
    if tensor.shape != placeholder.shape:
        raise QtrainError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(placeholder.shape)}")
    if placeholder.is_floating_point() and tensor.dtype not in (*DTYPES.values(), torch.float64):
        raise QtrainError(f"{name} is {tensor.dtype}, a storage that qtrain does not read")
    return tensor


def _save_adapter_only(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """transformers would write the packed tensors, and open that folder with every such layer initialised at random."""
    if not getattr(model, "_hf_peft_config_loaded", False):
        raise QtrainError(
            "a quantized base cannot be saved with save_pretrained. Save the PEFT model, which writes the adapter, "
            "or qtrain.merge(model), which is dense."
        )
    type(model).save_pretrained(model, *args, **kwargs)
