"""The model's forward for whole sequences: embedding, fused layers, and a loss without the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from qtrain.errors import QtrainError
from qtrain.fused.documents import Documents
from qtrain.fused.loss import head_forward
from qtrain.fused.members import has_hooks
from qtrain.fused.norm import add_and_norm
from qtrain.fused.policy import policy_of
from qtrain.fused.swap import Forward, swap_forward
from qtrain.fused.trial import settle_compute
from qtrain.fused.zero3 import is_zero3_sharded
from qtrain_kernels.cross_entropy import IGNORED

# The leading arguments of transformers' causal models. Later releases call the fourth `cache`.
_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds", "labels", "use_cache")


@torch.compiler.disable
def causal_lm_forward(model: Any, stock_forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """Calls that need a cache, attention maps or an arbitrary mask run transformers' own code."""
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    inputs = [given[name] for name in ("input_ids", "inputs_embeds") if given.get(name) is not None]
    has_cache = given.get("past_key_values") is not None or given.get("cache") is not None
    if has_cache or len(inputs) != 1 or isinstance(given.get("attention_mask"), dict):
        return stock_forward(*args, **kwargs)

    position_ids, attention_mask = given.get("position_ids"), given.get("attention_mask")
    batch, length = inputs[0].shape[:2]
    documents = given.get("documents") or Documents.find(batch, length, position_ids, attention_mask)
    if documents is None:
        return stock_forward(*args, **kwargs)
    if given.get("use_cache") or _option(model, given, "output_attentions") or _is_customised(model):
        if documents.starts is not None and (attention_mask is None or attention_mask.all()):
            raise QtrainError(
                "packed sequences would see each other: use_cache, output_attentions, hooks on self_attn or the "
                "backbone and a custom loss_function need transformers' own code. Drop those, or pad instead"
            )
        return stock_forward(*args, **kwargs)

    is_training = model.training and torch.is_grad_enabled()
    if is_training and policy_of(model).compute == "auto" and (targets := _targets(given, documents)) is not None:
        count = (targets != IGNORED).sum().to(model.device)
        settle_compute(model, lambda: _whole_sequences(model, documents, given).loss, batch * length, count)
    output = _whole_sequences(model, documents, given)
    return output if _option(model, given, "return_dict") else output.to_tuple()


def _is_customised(model: Any) -> bool:
    """Whether the user has attached code to a part that the fused pass does not call."""
    backbone_is_hooked = has_hooks(model.model) and not is_zero3_sharded(model.model)
    attention_is_hooked = any(has_hooks(layer.self_attn) for layer in model.model.layers)
    return backbone_is_hooked or attention_is_hooked or hasattr(model, "_loss_function")


def _option(model: Any, given: dict[str, Any], name: str) -> bool:
    return getattr(model.config, name) if given.get(name) is None else given[name]


def _whole_sequences(model: Any, documents: Documents, given: dict[str, Any]) -> CausalLMOutputWithPast:
    backbone = model.model
    hidden, position_ids = given.get("inputs_embeds"), given.get("position_ids")
    if hidden is None:
        hidden = backbone.embed_tokens(given["input_ids"])
    if position_ids is None:
        position_ids = torch.arange(hidden.shape[1], device=hidden.device)[None]
    rotation = backbone.rotary_emb(hidden, position_ids=position_ids)

    if parking := policy_of(model).parking:
        parking.clear()
    layer_inputs = []
    for layer in backbone.layers:
        if _option(model, given, "output_hidden_states"):
            layer_inputs.append(hidden)
        hidden = layer(hidden, position_embeddings=rotation, documents=documents)
    hidden, _ = add_and_norm(backbone.norm, hidden)

    loss = logits = None
    if (targets := _targets(given, documents)) is not None:
        count = given.get("num_items_in_batch")
        count = (targets != IGNORED).sum() if count is None else torch.as_tensor(count, device=hidden.device)
        swap_forward(model.lm_head, head_forward)  # resizing the vocabulary builds a new head
        loss = model.lm_head(hidden, targets=targets.to(hidden.device)) / count.clamp(min=1)
    if loss is None or not torch.is_grad_enabled():
        keep = given.get("logits_to_keep", 0)
        logits = model.lm_head(hidden[:, slice(-keep, None) if isinstance(keep, int) else keep])
    hidden_states = (*layer_inputs, hidden) if layer_inputs else None
    return CausalLMOutputWithPast(loss=loss, logits=logits, hidden_states=hidden_states)


def _targets(given: dict[str, Any], documents: Documents) -> Tensor | None:
    """What each position must predict. Nothing predicts the first token of a document."""
    if (shifted := given.get("shift_labels")) is not None:
        return shifted
    if (labels := given.get("labels")) is None:
        return None
    if documents.starts is not None:
        labels = labels.masked_fill(documents.starts.to(labels.device), IGNORED)
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)
