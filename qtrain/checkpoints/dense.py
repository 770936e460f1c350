"""Fills a skeleton's empty parameters from a checkpoint's ordinary tensors."""

from collections.abc import Container, Iterable, Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qtrain.checkpoints.skeleton import is_spare, stays_float32
from qtrain.checkpoints.tensors import Tensors, is_finite
from qtrain.errors import QtrainError

_PACKED_SUFFIXES = (
    *(".qweight", ".Qidxs", ".weight_packed", ".weight.absmax", ".weight_scale", ".weight_scale_inv"),
    "_proj_blocks",
)


def fill(
    model: PreTrainedModel,
    tensors: Tensors,
    dtype: torch.dtype,
    device: torch.device,
    only: Container[str] | None = None,
) -> None:
    for placeholder, names, stored in read_dense(model, tensors, only):
        value = _placed(stored, placeholder, torch.float32 if stays_float32(model, names[0], dtype) else dtype, device)
        if value.dtype == torch.float16 != stored.dtype and not is_finite(value) and is_finite(stored):
            raise QtrainError(f"{names[0]} holds values too large for float16; use dtype bfloat16 or float32")
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, value)

    if not getattr(model.config, "tie_word_embeddings", True):
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def read_dense(
    model: PreTrainedModel, tensors: Tensors, only: Container[str] | None = None
) -> Iterator[tuple[Tensor, list[str], Tensor]]:
    """Each empty placeholder, the names that share a tensor for it, and that tensor as it is stored."""
    aliases: dict[Tensor, list[str]] = {}  # tied weights are one placeholder under several names
    for name, placeholder in model.state_dict(keep_vars=True).items():
        is_empty = placeholder.is_meta or (not isinstance(placeholder, nn.Parameter) and name in tensors)
        if is_empty and (only is None or name in only):
            aliases.setdefault(placeholder, []).append(name)

    for placeholder, names in aliases.items():
        stored = {name: _take(tensors, name, placeholder) for name in [n for n in names if n in tensors] or names}
        first = next(iter(stored.values()))
        apart = [name for name, tensor in stored.items() if tensor is not first and not torch.equal(tensor, first)]
        yield placeholder, [name for name in names if name not in apart], first
        for name in apart:  # the head was trained apart from the embedding, whatever the config says
            model.config.tie_word_embeddings = False
            yield placeholder, [name], stored[name]


def refuse_packed(tensors: Tensors) -> None:
    """For a checkpoint whose settings name no quantization."""
    if packed := [name for name in tensors.remaining() if name.endswith(_PACKED_SUFFIXES)]:
        raise QtrainError(f"{packed[0]} is in the checkpoint, but config.json has no quantization_config")


def refuse_unplaced(model: PreTrainedModel, names: Iterable[str]) -> None:
    if unplaced := [name for name in names if not is_spare(model, name)]:
        more = f" and {len(unplaced) - 1} more" if len(unplaced) > 1 else ""
        raise QtrainError(f"the model that config.json describes has no place for the tensor {unplaced[0]}{more}")


def _take(tensors: Tensors, name: str, placeholder: Tensor) -> Tensor:
    # The model itself may hold infinity in a buffer, as a limit that is not set.
    may_be_infinite = not placeholder.is_meta and placeholder.isinf().any() and not tensors.peek(name).isnan().any()
    take = tensors.take_floats if placeholder.is_floating_point() and not may_be_infinite else tensors.take_shaped
    return take(name, placeholder.shape)


def _placed(tensor: Tensor, placeholder: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(placeholder, nn.Parameter):
        return nn.Parameter(tensor.to(device, dtype, copy=True), requires_grad=False)
    return tensor.to(device, placeholder.dtype, copy=True)
