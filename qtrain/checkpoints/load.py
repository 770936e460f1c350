"""Loads a checkpoint into a transformers model, one layer at a time."""

import os
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qtrain.checkpoints.bare_weights import bypass_fused_kernels, needed_dense
from qtrain.checkpoints.checkpoint import open_checkpoint
from qtrain.checkpoints.classifier import as_classifier
from qtrain.checkpoints.dense import fill, refuse_unplaced
from qtrain.checkpoints.folder import at_revision
from qtrain.checkpoints.hub import pinned_revisions
from qtrain.checkpoints.identity import Identity
from qtrain.checkpoints.messages import brief_errors
from qtrain.checkpoints.record import Record, keep_record
from qtrain.checkpoints.rounding import parse_rounding, rounded_weights
from qtrain.checkpoints.sharding import refuse_old_fsdp
from qtrain.checkpoints.skeleton import build_skeleton, describes_a_classifier, router_shapes
from qtrain.checkpoints.tensors import Tensors
from qtrain.errors import QtrainError, first_line, located
from qtrain.formats.base import Weight, decode_transposed
from qtrain.layers.embedding import QuantEmbedding
from qtrain.layers.experts.packed import pack, require_packed
from qtrain.layers.experts.share import Share
from qtrain.layers.linear import QuantLinear, stored_weight
from qtrain.model_parts import is_classifier
from qtrain_kernels.runtime import gpu_info

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def load(
    source: str | os.PathLike[str],
    quantize: str | Mapping[str, str | None] | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    revision: str | None = None,
    expert_parallel: int = 1,
    num_labels: int | None = None,
) -> PreTrainedModel:
    """Load a quantized or dense causal language model or classifier, with any towers, frozen and in evaluation mode.

    Args:
        source: a Hub id, a folder, or a .gguf file, which on the Hub is "owner/repository/file.gguf".
        quantize: "int4", "int8", "nf4" or "fp8", to round a dense checkpoint's linear layers and experts as they
            load, but for the head, routers and any tower. Or rules by name, as `{"down_proj": "int8", "*": "nf4"}`.
        dtype: for activations and for whatever is not quantized. By default float32 on a CPU, and on a GPU bfloat16
            if it has that, else float16.
        device: by default this process's GPU, if there is one.
        revision: a branch, tag or commit on the Hub. `source` can name one too, as in "owner/name@revision".
        expert_parallel: read only this rank's share of the experts, for `enable_expert_parallel` in groups of so many.
        num_labels: make a language model a sequence classifier, with a new head of so many outputs; 1 for rewards.

    Raises:
        QtrainError: a file or tensor is missing, misshapen or unsupported.
    """
    if num_labels is not None and not (type(num_labels) is int and num_labels > 0):
        raise QtrainError(f"num_labels is {num_labels!r}, but must be a whole number above 0")
    source, device = at_revision(source, revision), resolve_device(device)
    model = load_through(source, quantize, dtype, device, device, expert_parallel, num_labels, may_classify=True)
    refuse_old_fsdp(model)
    return model


@pinned_revisions()
@torch.inference_mode(False)  # or nothing could be trained over it
def load_through(
    source: str | os.PathLike[str],
    quantize: str | Mapping[str, str | None] | None,
    dtype: torch.dtype | str | None,
    worker: torch.device,
    device: torch.device,
    expert_parallel: int = 1,
    num_labels: int | None = None,
    may_classify: bool = False,
) -> PreTrainedModel:
    """`worker` rounds the layers, one at a time, and `device` keeps them."""
    rounding = parse_rounding(quantize)
    dtype, share = resolve_dtype(dtype, worker), None if expert_parallel == 1 else Share.of_this_rank(expert_parallel)

    with located(source), brief_errors():
        checkpoint = open_checkpoint(source)
        if checkpoint.is_quantized and rounding:
            raise QtrainError(f"this checkpoint is quantized already; leave out quantize={quantize!r}")
        model = build_skeleton(checkpoint.config, dtype, may_classify and describes_a_classifier(checkpoint.config))
        bypass_fused_kernels(model)
        packed, tensors = checkpoint.read(model, worker, share)
        dense = needed_dense(model).union(router_shapes(model))
        for name, weight in rounded_weights(model, tensors, rounding, worker) if rounding else packed:
            if not isinstance(weight, Weight):
                path, _, projection = name.rpartition(".")
                with located(path):
                    pack(model.get_submodule(path), projection, [stack.to(device) for stack in weight], dtype)
            elif name in dense:  # which the checkpoint's tool quantized all the same
                tensors.add(f"{name}.weight", decode_transposed([weight], torch.float32).T.contiguous())
                if not _has_bias(model.get_submodule(name)):
                    tensors.drop_spare_bias(name)
            else:
                model.set_submodule(name, _packed_layer(model, name, weight, tensors, dtype).to(device))
        if share:
            require_packed(model)
        _record_tie(model)
        fill(model, tensors, dtype, device)
        refuse_unplaced(model, tensors.remaining())
        record = Record(Identity.of(checkpoint), checkpoint.commit, str(rounding or "none"))
        model = as_classifier(model, num_labels, dtype) if num_labels else model
        if not is_classifier(model):
            model.generation_config = checkpoint.generation_config() or model.generation_config
        keep_record(model, record)

    if checkpoint.is_quantized or rounding:
        model.save_pretrained = types.MethodType(_save_adapter_only, model)
    return model.to(device).eval()


def default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Under a launcher each rank takes its own GPU, even if nothing has selected it yet.
    local_rank = int(os.environ.get("LOCAL_RANK", -1))
    index = local_rank % torch.cuda.device_count() if local_rank >= 0 else torch.cuda.current_device()
    return torch.device("cuda", index)


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    try:
        return default_device() if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # torch asserts where it was built without CUDA
        raise QtrainError(f"device is {device!r}, which cannot be used here: {first_line(error)}") from error


def resolve_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    if dtype is None:
        if device.type != "cuda":
            return torch.float32
        # Preferred even for float16 checkpoints: small gradients underflow in float16.
        return torch.bfloat16 if torch.version.hip or gpu_info(device).capability >= (8, 0) else torch.float16
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise QtrainError(f"dtype is {dtype!r}; choose bfloat16, float16 or float32")
    return DTYPES[name]


def _packed_layer(model: PreTrainedModel, name: str, weight: Weight, tensors: Tensors, dtype: torch.dtype) -> nn.Module:
    if isinstance(module := model.get_submodule(name), nn.Embedding):
        return QuantEmbedding(weight, dtype, module.padding_idx, getattr(module, "embed_scale", None))
    return QuantLinear(weight, _take_bias(tensors, name, module, dtype), dtype)


def _record_tie(model: PreTrainedModel) -> None:
    """A packed head is tied only if it has the embedding's own tensors. `tie_weights` must look for those."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if not isinstance(head, QuantLinear):
        return
    model.config.tie_word_embeddings = (
        isinstance(embedding, QuantEmbedding) and head.first_tensor is embedding.first_tensor
    )
    if model.config.tie_word_embeddings:
        paths = {module: path for path, module in model.named_modules()}
        names = stored_weight(head).format.tensor_names
        ties = {f"{paths[head]}.{name}": f"{paths[embedding]}.{name}" for name in names}
        model._tied_weights_keys, model.all_tied_weights_keys = ties, dict(ties)


def _take_bias(tensors: Tensors, name: str, module: Any, dtype: torch.dtype) -> Tensor | None:
    if _has_bias(module):
        return tensors.take_floats(f"{name}.bias", module.bias.shape).to(dtype)
    tensors.drop_spare_bias(name)
    return None


def _has_bias(module: nn.Module) -> bool:
    return isinstance(getattr(module, "bias", None), Tensor)


def _save_adapter_only(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """transformers would write the packed tensors, and open that folder with every such layer initialised at random."""
    if not getattr(model, "_hf_peft_config_loaded", False):
        raise QtrainError(
            "a quantized base cannot be saved with save_pretrained. Save the PEFT model, which writes the adapter, "
            "or qtrain.merge(model), which is dense."
        )
    type(model).save_pretrained(model, *args, **kwargs)
