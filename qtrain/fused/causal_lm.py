"""The model's forward for whole sequences: embedding, fused layers, and a loss without the logits."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from qtrain.attachments import attached
from qtrain.errors import QtrainError
from qtrain.fused.checks import CACHES, option, running_layers, why_not_fused_layers, why_not_fused_loss, why_not_packed
from qtrain.fused.head import head_forward
from qtrain.fused.leaves import run_norm
from qtrain.fused.model_inputs import ModelInputs
from qtrain.fused.state import ModelState
from qtrain.fused.swap import Forward, swap_forward
from qtrain.ops.documents import Documents
from qtrain_kernels.cross_entropy import IGNORED

# The leading arguments of transformers' causal models. Later releases call the fourth `cache`.
_INPUTS = ("input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds")
_POSITIONAL = (*_INPUTS, "labels", "use_cache", "logits_to_keep")
_BACKBONE_POSITIONAL = (*_INPUTS, "use_cache")
_STOCK_LAYERS = "runs transformers' own layers, with no fusing, 8-bit matmuls or splitting of rows"


@torch.compiler.disable
def causal_lm_forward(model: Any, stock_forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """Where this steps aside, transformers' own forward calls the backbone, whose layers may still be fused."""
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    if (documents := _documents(given)) is None:
        return stock_forward(*args, **kwargs)
    if reason := why_not_fused_loss(model, given):
        _warn(model, "holds all its logits at once", reason)
    if reason or _why_not_whole_sequences(model.model, given):
        if documents.starts is None or (labels := given.get("labels")) is None:
            return stock_forward(*args, **kwargs)
        starts, ignored = documents.starts.to(labels.device), given.get("ignore_index")
        labels = labels.masked_fill(starts, IGNORED if ignored is None else ignored)
        return _call_with(stock_forward, given, labels=labels)

    swap_forward(model.lm_head, head_forward)  # resizing the vocabulary builds a new head
    state = _state_of(model)
    inputs = ModelInputs.start(model, state.sequence_group, documents, given)
    if _awaits_autotuning(state) and inputs.targets is not None:
        state.autotune(inputs)
    output = _whole_sequences(model, state, inputs, given)
    return output if option(model, given, "return_dict") else output.to_tuple()


@torch.compiler.disable
def backbone_forward(backbone: Any, stock_forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """For callers that apply the head themselves, as TRL's trainers and transformers' own forward do."""
    state, given = _state_of(backbone), dict(zip(_BACKBONE_POSITIONAL, args, strict=False)) | kwargs
    model = state.model
    if _has_cache(given):
        _warn(backbone, _STOCK_LAYERS, "a cache")
        if not why_not_fused_layers(backbone, given):
            kwargs["may_fuse"] = True  # which transformers hands on to each layer
        return stock_forward(*args, **kwargs)
    if (documents := _documents(given)) is None:
        _warn(backbone, _STOCK_LAYERS, "a mask that is more than padding")
        return stock_forward(*args, **kwargs)
    reason = _why_not_whole_sequences(backbone, given) if model.model is backbone else "a backbone on its own"
    if reason:
        _warn(backbone, _STOCK_LAYERS, reason)
        if not _is_packed(documents, given):
            return stock_forward(*args, **kwargs)
        if clash := why_not_packed(backbone, given):
            raise QtrainError(
                f"packed sequences would see each other: {reason} needs transformers' own layers, which do not keep "
                f"them apart under {clash}. Drop that, or give each sequence a row of its own"
            )
        return _call_with(stock_forward, given, attention_mask=None, use_cache=False)  # only so does it read positions

    def start(labels: Tensor | None) -> ModelInputs:
        return ModelInputs.start(
            model, state.sequence_group, documents, given | {"labels": labels, "shift_labels": None}
        )

    if _awaits_autotuning(state) and (ids := given.get("input_ids")) is not None:
        # The caller keeps its labels, so autotuning predicts every token.
        mask = given.get("attention_mask")
        state.autotune(start(ids if mask is None else ids.masked_fill(mask == 0, IGNORED)))
    hidden, states = _layers(backbone, state, inputs := start(None), given)
    output = BaseModelOutputWithPast(last_hidden_state=_whole(state, inputs, hidden), hidden_states=states)
    return output if option(model, given, "return_dict") else output.to_tuple()


def _state_of(module: Any) -> ModelState:
    state = attached(module, ModelState)  # type: ignore[type-abstract]
    assert state is not None
    return state


def _awaits_autotuning(state: ModelState) -> bool:
    return state.compute is None and state.model.training and torch.is_grad_enabled()


def _has_cache(given: dict[str, Any]) -> bool:
    return any(given.get(name) is not None for name in CACHES)


def _documents(given: dict[str, Any]) -> Documents | None:
    """None unless the call is of whole sequences."""
    inputs = [given[name] for name in ("input_ids", "inputs_embeds") if given.get(name) is not None]
    if _has_cache(given) or len(inputs) != 1 or isinstance(attention_mask := given.get("attention_mask"), dict):
        return None
    batch, length = inputs[0].shape[:2]
    return given.get("documents") or Documents.find(batch, length, given.get("position_ids"), attention_mask)


def _is_packed(documents: Documents, given: dict[str, Any]) -> bool:
    """Whether a document follows another, and not only padding."""
    if documents.starts is None or (mask := given.get("attention_mask")) is None:
        return documents.cu_seqlens is not None
    return bool((documents.starts[:, 1:] & (mask[:, :-1] != 0)).any())


def _why_not_whole_sequences(backbone: Any, given: dict[str, Any]) -> str | None:
    return "use_cache" if given.get("use_cache") else why_not_fused_layers(backbone, given)


def _call_with(stock_forward: Forward, given: dict[str, Any], **changes: Any) -> Any:
    return stock_forward(**{name: value for name, value in (given | changes).items() if value is not None})


def _warn(module: Any, effect: str, cause: str) -> None:
    if module.training and torch.is_grad_enabled():
        warnings.warn(f"This training call {effect}. The cause is {cause}.", stacklevel=3)


def _whole_sequences(
    model: Any, state: ModelState, inputs: ModelInputs, given: dict[str, Any]
) -> CausalLMOutputWithPast:
    split, (hidden, states) = state.sequence_group, _layers(model.model, state, inputs, given)
    loss = logits = None
    if inputs.targets is not None:
        count = inputs.target_count if given.get("num_items_in_batch") is None else given["num_items_in_batch"]
        loss = model.lm_head(hidden, targets=inputs.targets)
        loss = (split.total(loss) if split else loss) / torch.as_tensor(count, device=hidden.device).clamp(min=1)
    if loss is None or not torch.is_grad_enabled():
        keep = given.get("logits_to_keep", 0)
        logits = model.lm_head(_whole(state, inputs, hidden)[:, slice(-keep, None) if isinstance(keep, int) else keep])
    return CausalLMOutputWithPast(loss=loss, logits=logits, hidden_states=states)


def _layers(
    backbone: Any, state: ModelState, inputs: ModelInputs, given: dict[str, Any]
) -> tuple[Tensor, tuple[Tensor, ...] | None]:
    """This rank's part of the head's input, and transformers' `hidden_states` if they are asked for."""
    hidden = inputs.hidden
    if state.offload:
        state.offload.clear()
    layer_inputs, wants_states = [], option(backbone, given, "output_hidden_states")
    for layer in running_layers(backbone):
        if wants_states:
            layer_inputs.append(hidden)
        hidden = layer(hidden, **inputs.layer_arguments, compute=state.compute or "exact")
    hidden = run_norm(backbone.norm, hidden)
    return hidden, tuple(_whole(state, inputs, part) for part in (*layer_inputs, hidden)) if layer_inputs else None


def _whole(state: ModelState, inputs: ModelInputs, part: Tensor) -> Tensor:
    return split.whole(part, inputs.length) if (split := state.sequence_group) else part
