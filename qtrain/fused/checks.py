"""Whether a call is still one that the proof covers. Anything else is left to transformers' own code.

Each function returns what it does not know, in words, or None. Linears, norms and MLPs are judged where they run, since
each can step aside alone.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import Cache
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from qtrain.attachments import attached
from qtrain.fused import arguments, stock
from qtrain.fused.attention import Attention
from qtrain.fused.by_document import ByDocument
from qtrain.fused.leaf import modules_at
from qtrain.fused.recurrent import Recurrent
from qtrain.fused.state import LayerState, ModelState
from qtrain.layers.deferred import ATTENTION
from qtrain.layers.linear import QuantLinear
from qtrain.model_parts import ModelParts
from qtrain_kernels.cross_entropy import IGNORED

_STATEFUL = Recurrent, ByDocument  # leaves that documents would leak through, whatever the mask
_ATTENTIONS = ("sdpa_attention_forward", "flash_attention_forward", "flex_attention_forward")


def option(model: Any, given: dict[str, Any], name: str) -> Any:
    return getattr(model.config, name, None) if given.get(name) is None else given[name]


def has_router_loss(state: ModelState, given: dict[str, Any]) -> bool:
    return any(option(part, given, "output_router_logits") for part in (state.model, state.parts.decoder))


def settings_of(parts: ModelParts) -> dict[str, Any]:
    return vars(parts.model.config) | vars(parts.decoder.config) | vars(parts.model)


def why_not_attention(state: ModelState, given: dict[str, Any]) -> str | None:
    """To ours standing in for transformers' masks and attention function. `given` is the call's arguments, by name."""
    parts = state.parts
    for backbone in parts.backbones:
        if stock.library_class(backbone) is stock.Unknown or stock.has_hooks_on_keywords(backbone):
            return stock.described(backbone)
    return (
        state.fusion.why_not_attention
        or _unknown_argument(state, given)
        or unknown_attention_function(parts.decoder)
        or _changed(state.fusion.mask_settings, parts)
        or _why_not_mixers(parts, (Attention, *_STATEFUL), sees_masks=True)
    )


def why_not_packed_by_masks(state: ModelState, given: dict[str, Any]) -> str | None:
    """Why transformers' own attention would not keep documents apart by their `position_ids`."""
    if given.get("use_cache"):
        return "use_cache"
    if option(state.parts.decoder, given, "is_causal") is False:
        return "is_causal=False"
    if (mask := given.get("attention_mask")) is not None and not mask.all():
        return "padding"
    return (
        state.fusion.why_not_packed_by_masks
        or unknown_attention_function(state.parts.decoder)
        or why_not_recurrent(state)
    )


def known_obstacle_to_splitting(state: ModelState) -> str | None:
    """Ranks can exchange tokens only where the code that mixes them is ours."""
    for kind in state.fusion.kinds:
        for path, leaf in kind.leaves.items():
            if isinstance(leaf, ByDocument):
                where = f"{leaf.snapshot.kind.__name__} at {path} in layer {kind.indices[0]}"
                return f"the {where}, which mixes tokens in its own way"
    return why_not_attention(state, {})


def input_besides_text(given: dict[str, Any]) -> str | None:
    """The name of an argument that brings or marks images, sound or the like."""
    for name, value in given.items():
        if name not in arguments.KNOWN and any(isinstance(x, Tensor) for x in tree_leaves(value)):
            return name
    return next((name for name in arguments.TOKEN_TYPES if given.get(name) is not None and given[name].any()), None)


def why_not_fused_loss(state: ModelState, given: dict[str, Any]) -> str | None:
    """To the head's returning the loss, in place of logits."""
    model, head = state.model, state.parts.head
    if reason := state.fusion.why_not_loss or _changed(state.fusion.loss_settings, state.parts):
        return reason
    if stock.library_class(model) is stock.Unknown:
        return stock.described(model)

    # The head is called, so sharding gathers it. But it returns no logits.
    if (kind := stock.library_class(head)) not in (nn.Linear, QuantLinear) and not kind.__module__.startswith("peft."):
        return f"{stock.described(head)} as the head"
    if (part := stock.first_unknown(head, may_be_sharded=True)) is not None:
        return f"{stock.described(part)} in the head"

    if has_router_loss(state, given) and "loss_function" not in names_read_by(model):
        return "output_router_logits"
    if given.get("ignore_index") not in (None, IGNORED):
        return "the argument ignore_index"
    keep = given.get("logits_to_keep")
    if given.get("shift_labels") is not None and keep is not None and not (isinstance(keep, int) and keep == 0):
        return "shift_labels for only the logits_to_keep"
    return None


def names_read_by(model: Any) -> tuple[str, ...]:
    """In its stock forward."""
    return inspect.unwrap(stock.stock_class(model.__class__).forward).__code__.co_names


def unknown_attention_function(model: Any) -> str | None:
    """By what is registered under the implementation's name, since anything can be."""
    name = model.config._attn_implementation
    attention, mask = ALL_ATTENTION_FUNCTIONS.get(name), ALL_MASK_ATTENTION_FUNCTIONS.get(name)
    is_known = name in ("eager", ATTENTION) or getattr(attention, "__name__", None) in _ATTENTIONS
    if is_known and mask is not None and stock.is_library_code(attention, mask):
        return None
    return f"the attention implementation {name}"


def _changed(proved: Mapping[str, Any], parts: ModelParts) -> str | None:
    now = settings_of(parts)
    changed = (name.lstrip("_") for name, value in proved.items() if now.get(name) != value)
    return next((f"a {name} that changed after optimize" for name in changed), None)


def _unknown_argument(state: ModelState, given: dict[str, Any]) -> str | None:
    for name, value in given.items():
        if isinstance(value, Cache):
            if not stock.is_library_code(type(value).update):
                return f"{type(value).__name__} as the cache"
        elif value is not None and (name not in arguments.KNOWN or (name in arguments.TOKEN_TYPES and value.any())):
            return f"the argument {name}"
    for name, known in arguments.OPTIONS.items():
        if (value := option(state.parts.decoder, given, name)) is not None and value is not known:
            return f"{name}={value}"
    is_unplaced = given.get("inputs_embeds") is not None and given.get("position_ids") is None
    if is_unplaced and any(vars(backbone).get("rope_deltas") is not None for backbone in state.parts.backbones):
        return "positions that come from the mask"  # as Qwen's wrappers make them once they have generated
    return None


def why_not_recurrent(state: ModelState, has_cache: bool = False) -> str | None:
    """Why a module that mixes tokens without a mask would not keep documents apart."""
    is_hybrid = any(isinstance(leaf, _STATEFUL) for kind in state.fusion.kinds for leaf in kind.leaves.values())
    if not is_hybrid:
        return None
    return "use_cache" if has_cache else _why_not_mixers(state.parts, _STATEFUL, sees_masks=False)


def _why_not_mixers(parts: ModelParts, kinds: Any, sees_masks: bool) -> str | None:
    for index, layer in enumerate(parts.layers):
        if reason := _why_not_in_layer(layer, kinds, sees_masks):
            return f"{reason} in layer {index}"
    return None


def _why_not_in_layer(layer: Any, kinds: Any, sees_masks: bool) -> str | None:
    """Hooks run as ever. But those that take keywords would miss the mask."""
    if (state := attached(layer, LayerState)) is None:
        return f"a {type(layer).__name__} that came after optimize"
    if stock.library_class(layer) is stock.Unknown or (sees_masks and stock.has_hooks_on_keywords(layer)):
        return stock.described(layer)
    for path, leaf in state.leaves.items():
        if type(leaf) not in kinds:
            continue
        if (module := modules_at(layer, [path]).get(path)) is None:
            return f"another {path}"
        if "forward" in vars(module) or (sees_masks and stock.has_hooks_on_keywords(module)):
            return stock.described(module)
        if reason := leaf.why_not(module):
            return reason
    return None
