"""The model's forward for whole sequences: embedding, fused layers, and a loss without the logits."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from qtrain.distributed.sequence import split_of
from qtrain.distributed.units import is_zero3_sharded
from qtrain.errors import QtrainError
from qtrain.fused.documents import Documents
from qtrain.fused.loss import head_forward
from qtrain.fused.members import has_hooks
from qtrain.fused.norm import add_and_norm
from qtrain.fused.passes import Pass
from qtrain.fused.policy import policy_of
from qtrain.fused.swap import Forward, swap_forward
from qtrain.fused.trial import settle_compute
from qtrain_kernels.cross_entropy import IGNORED

# The leading arguments of transformers' causal models. Later releases call the fourth `cache`.
_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds", "labels", "use_cache")
_BACKBONE_POSITIONAL = tuple(name for name in _POSITIONAL if name != "labels")
_UNFUSED_CALL = (
    "This training call runs transformers' own layers, with no fusing, 8-bit products or splitting of rows. The cause "
    "is a cache, output_attentions, a custom mask or loss, or hooks or sharding units on self_attn or the backbone."
)


def swap_model_forwards(model: Any) -> None:
    swap_forward(model, _causal_lm_forward)
    swap_forward(model.model, _backbone_forward)
    vars(model.model)["_qtrain_owner"] = model  # not by setattr, which would make the model its backbone's child


@torch.compiler.disable
def _causal_lm_forward(model: Any, stock_forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """Calls that need a cache, attention maps or an arbitrary mask run transformers' own code."""
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    if (documents := _documents(model, given)) is None:
        return stock_forward(*args, **kwargs)  # which calls the backbone, and that warns

    swap_forward(model.lm_head, head_forward)  # resizing the vocabulary builds a new head
    batch = Pass.start(model, documents, given)
    if _awaits_trial(model) and batch.targets is not None:
        settle_compute(model, batch)
    output = _whole_sequences(model, batch, given)
    return output if _option(model, given, "return_dict") else output.to_tuple()


@torch.compiler.disable
def _backbone_forward(backbone: Any, stock_forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """For callers that apply the head themselves, as TRL's trainers do."""
    model, given = backbone._qtrain_owner, dict(zip(_BACKBONE_POSITIONAL, args, strict=False)) | kwargs
    if (documents := _documents(model, given)) is None:
        if model.training and torch.is_grad_enabled():
            warnings.warn(_UNFUSED_CALL, stacklevel=2)
        return stock_forward(*args, **kwargs)

    if _awaits_trial(model) and (ids := given.get("input_ids")) is not None:
        # The caller keeps its labels, so the trial predicts every token.
        mask = given.get("attention_mask")
        labels = ids if mask is None else ids.masked_fill(mask == 0, IGNORED)
        settle_compute(model, Pass.start(model, documents, given | {"labels": labels}))
    batch = Pass.start(model, documents, given)
    hidden, states = _layers(model, batch, given)
    output = BaseModelOutputWithPast(last_hidden_state=_whole(model, batch, hidden), hidden_states=states)
    return output if _option(model, given, "return_dict") else output.to_tuple()


def _awaits_trial(model: Any) -> bool:
    return model.training and torch.is_grad_enabled() and policy_of(model).compute == "auto"


def _documents(model: Any, given: dict[str, Any]) -> Documents | None:
    """None if the fused pass cannot serve this call."""
    inputs = [given[name] for name in ("input_ids", "inputs_embeds") if given.get(name) is not None]
    has_cache = given.get("past_key_values") is not None or given.get("cache") is not None
    if has_cache or len(inputs) != 1 or isinstance(attention_mask := given.get("attention_mask"), dict):
        return None

    batch, length = inputs[0].shape[:2]
    documents = given.get("documents") or Documents.find(batch, length, given.get("position_ids"), attention_mask)
    if documents and (given.get("use_cache") or _option(model, given, "output_attentions") or _is_customised(model)):
        if documents.starts is not None and (attention_mask is None or attention_mask.all()):
            raise QtrainError(
                "packed sequences would see each other: use_cache, output_attentions, hooks on self_attn or the "
                "backbone and a custom loss_function need transformers' own code. Drop those, or pad instead"
            )
        return None
    return documents


def _is_customised(model: Any) -> bool:
    """Whether the user has attached code to a part that the fused pass does not call."""
    backbone_is_hooked = has_hooks(model.model) and not is_zero3_sharded(model.model)
    attention_is_hooked = any(has_hooks(layer.self_attn) for layer in model.model.layers)
    return backbone_is_hooked or attention_is_hooked or hasattr(model, "_loss_function")


def _option(model: Any, given: dict[str, Any], name: str) -> bool:
    return getattr(model.config, name) if given.get(name) is None else given[name]


def _whole_sequences(model: Any, batch: Pass, given: dict[str, Any]) -> CausalLMOutputWithPast:
    split, (hidden, states) = split_of(model), _layers(model, batch, given)
    loss = logits = None
    if batch.targets is not None:
        count = batch.target_count if given.get("num_items_in_batch") is None else given["num_items_in_batch"]
        loss = model.lm_head(hidden, targets=batch.targets)
        loss = (split.total(loss) if split else loss) / torch.as_tensor(count, device=hidden.device).clamp(min=1)
    if loss is None or not torch.is_grad_enabled():
        keep = given.get("logits_to_keep", 0)
        logits = model.lm_head(_whole(model, batch, hidden)[:, slice(-keep, None) if isinstance(keep, int) else keep])
    return CausalLMOutputWithPast(loss=loss, logits=logits, hidden_states=states)


def _layers(model: Any, batch: Pass, given: dict[str, Any]) -> tuple[Tensor, tuple[Tensor, ...] | None]:
    """This rank's part of the head's input, and transformers' `hidden_states` if they are asked for."""
    backbone, hidden = model.model, batch.hidden
    if parking := policy_of(model).parking:
        parking.clear()
    layer_inputs = []
    for layer in backbone.layers:
        if _option(model, given, "output_hidden_states"):
            layer_inputs.append(hidden)
        hidden = layer(hidden, **batch.layer_arguments)
    hidden, _ = add_and_norm(backbone.norm, hidden)
    return hidden, tuple(_whole(model, batch, part) for part in (*layer_inputs, hidden)) if layer_inputs else None


def _whole(model: Any, batch: Pass, part: Tensor) -> Tensor:
    return split.whole(part, batch.length) if (split := split_of(model)) else part
