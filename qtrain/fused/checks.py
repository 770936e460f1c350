"""The arguments, settings and modules that the fused pass knows. Anything else is left to transformers' own code.

Each function returns what it does not know, in words, or None. Projections, norms and the MLP are judged where they
run, since each can step aside alone.
"""

from typing import Any

from torch import nn
from transformers import Cache
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from qtrain.distributed.units import is_zero3_sharded
from qtrain.fused import stock
from qtrain.fused.swap import Swapped
from qtrain.layers.deferred import ATTENTION
from qtrain.layers.linear import QuantLinear
from qtrain_kernels.cross_entropy import IGNORED

CACHES = ("past_key_values", "cache")  # its name differs by release

_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "documents", "use_cache", *CACHES}
_OUTPUTS = {"labels", "shift_labels", "num_items_in_batch", "ignore_index", "logits_to_keep", "return_dict"}
_UNREAD = {"token_type_ids", "cache_position", "output_router_logits"}  # by these families
_KNOWN_ARGUMENTS = _INPUTS | _OUTPUTS | _UNREAD
_REPEATS_POSITIONS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
# An argument or else the config sets these. Each has the values that the fused pass serves.
_OPTIONS = {
    "is_causal": (True,),
    "output_attentions": (False,),
    "output_hidden_states": (False, True),  # and not the indices of some
    "tie_last_hidden_states": (True,),
}
_ATTENTIONS = ("sdpa_attention_forward", "flash_attention_forward", "flex_attention_forward")


def option(model: Any, given: dict[str, Any], name: str) -> Any:
    return getattr(model.config, name, None) if given.get(name) is None else given[name]


def running_layers(backbone: Any) -> list[Any]:
    return list(backbone.layers)[: backbone.config.num_hidden_layers]


def why_not_fused_layers(backbone: Any, given: dict[str, Any]) -> str | None:
    """`given` is the call's arguments, by name."""
    family = stock.library_class(backbone).__name__.removesuffix("Model")
    if family not in stock.FAMILIES:
        return stock.described(backbone)
    if reason := _unknown_argument(backbone, given) or unknown_attention_function(backbone):
        return reason
    # The kernel reads half of each table, and gives them no gradient.
    if not stock.family_of(rotary := backbone.rotary_emb, "RotaryEmbedding", may_be_sharded=True):
        return stock.described(rotary)
    if rotary.inv_freq.requires_grad:
        return "trained rotary frequencies"
    for index, layer in enumerate(running_layers(backbone)):
        if reason := _unknown_in_layer(layer, family, index, backbone.config):
            return f"{reason} in layer {index}"
    return None


def why_not_fused_loss(model: Any, given: dict[str, Any]) -> str | None:
    """To standing in for the model's own forward: its call of the backbone, the head and the loss."""
    if stock.library_class(model) is stock.Unknown:
        return stock.described(model)
    # ZeRO-3 hooks every module, but has nothing to gather for this one.
    if stock.plain_class(model.model, may_be_sharded=is_zero3_sharded(model.model)) is stock.Unknown:
        return stock.described(model.model)

    # The head is called, so sharding gathers it. But it is given chunks of rows, and returns a loss.
    head = stock.library_class(model.lm_head)
    if head not in (nn.Linear, QuantLinear) and not head.__module__.startswith("peft."):
        return f"{stock.described(model.lm_head)} as the head"
    for part in model.lm_head.modules():
        if stock.plain_class(part, may_be_sharded=True) is stock.Unknown:
            return f"{stock.described(part)} in the head"

    if given.get("labels") is None:
        return None
    if given.get("ignore_index") not in (None, IGNORED):
        return "the argument ignore_index"
    keep = given.get("logits_to_keep")
    if given.get("shift_labels") is not None and keep is not None and not (isinstance(keep, int) and keep == 0):
        return "shift_labels for only the logits_to_keep"
    return unknown_loss_function(model)


def unknown_loss_function(model: Any) -> str | None:
    return None if model.loss_function is ForCausalLMLoss else "a custom loss_function"


def unknown_attention_function(model: Any) -> str | None:
    """By what is registered under the implementation's name, since anything can be."""
    name = model.config._attn_implementation
    attention, mask = ALL_ATTENTION_FUNCTIONS.get(name), ALL_MASK_ATTENTION_FUNCTIONS.get(name)
    is_known = name in ("eager", ATTENTION) or getattr(attention, "__name__", None) in _ATTENTIONS
    if is_known and mask is not None and stock.is_library_code(attention, mask):
        return None
    return f"the attention implementation {name}"


def why_not_packed(backbone: Any, given: dict[str, Any]) -> str | None:
    """Why transformers' own layers would not keep documents apart by their `position_ids`."""
    if given.get("use_cache"):
        return "use_cache"
    if option(backbone, given, "is_causal") is False:
        return "is_causal=False"
    if (mask := given.get("attention_mask")) is not None and not mask.all():
        return "padding"
    return unknown_attention_function(backbone)


def _unknown_argument(backbone: Any, given: dict[str, Any]) -> str | None:
    for name in given.keys() - _KNOWN_ARGUMENTS - _OPTIONS.keys():
        if given[name] is not None and not (name in _REPEATS_POSITIONS and given.get("position_ids") is not None):
            return f"the argument {name}"
    for name, served in _OPTIONS.items():
        if (value := option(backbone, given, name)) is not None and not (isinstance(value, bool) and value in served):
            return f"{name}={value}"
    for cache in map(given.get, CACHES):
        if cache is not None and not (isinstance(cache, Cache) and stock.is_library_code(type(cache).update)):
            return f"{type(cache).__name__} as the cache"
    return None


def _unknown_in_layer(layer: Any, family: str, index: int, config: Any) -> str | None:
    """The layer is called, so its hooks run. But it gets other keyword arguments than transformers would pass."""
    if stock.has_hooks_on_keywords(layer):
        return stock.described(layer)
    if (inner := layer._modules.get("_checkpoint_wrapped_module")) is not None:  # torch's activation checkpointing
        return _unknown_in_layer(inner, family, index, config)
    if stock.library_class(layer).__name__ != f"{family}DecoderLayer":
        return stock.described(layer)
    if not issubclass(type(layer), Swapped):
        return f"a {type(layer).__name__} that came after optimize"

    if stock.family_of(block := layer.self_attn, "Attention") != family:
        return stock.described(block)
    if not block.is_causal:
        return "is_causal=False"
    if block.training and block.attention_dropout:
        return "attention dropout"
    if block.config is not config:
        return "attention with a config of its own"
    if family.startswith("Qwen"):  # masks follow the config, and flash attention the module
        window = config.sliding_window if config.layer_types[index] == "sliding_attention" else None
        if window != block.sliding_window:
            return "a sliding window other than the config's"
    return None
