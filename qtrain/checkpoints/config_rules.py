"""What a config's values must be, where transformers would take others and then hang, fail in a pass or give NaN."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from qtrain.errors import QtrainError

_DEEPEST = 32


class Rule(NamedTuple):
    keys: str  # a regular expression
    holds: Callable[[Any], bool]
    wanted: str
    is_whole: bool = False


def _whole(keys: str, least: int, most: int) -> Rule:
    wanted = f"a whole number from {least:,} to {most:,}"
    return Rule(keys, lambda value: type(value) is int and least <= value <= most, wanted, is_whole=True)


def _real(keys: str, least: float, most: float) -> Rule:
    wanted = f"a number from {least:g} to {most:g}"
    return Rule(keys, lambda value: type(value) in (int, float) and least <= value <= most, wanted)


def _are_token_ids(value: object) -> bool:
    """Old Llama configs pad with -1."""
    ids = value if isinstance(value, list) else [value]
    return bool(ids) and all(type(index) is int and abs(index) < 2**31 for index in ids)


_TOKEN_IDS = (
    _whole("(bos|pad)_token_id", -(2**31), 2**31 - 1),
    Rule("eos_token_id", _are_token_ids, "token ids", is_whole=True),
)
MODEL_RULES = (
    *_TOKEN_IDS,
    # Configs and models loop over these as they are built.
    _whole(r"n_layers?|num_(hidden_|transformer_)?(layers|blocks)|(de|en)coder_layers|depth", -1, 1024),
    _whole("num_labels", 0, 2**16),
    _whole("n_heads?", 1, 2**16),
    _whole("max_position_embeddings|n_positions", -1, 2**31 - 1),
    _real(r"\w*norm_eps(ilon)?", 0, 1),
    _real("rope_theta|rotary_emb_base", 1, 1e30),
    _real("factor|attention_factor", 0, 1e30),
    _real(r"(attn|final)_logit_softcapping|query_pre_attn_scalar", 1e-3, 1e30),
    _real(r"attention_dropout|partial_rotary_factor|rotary_pct", 0, 1),
)
GENERATION_RULES = (
    *_TOKEN_IDS,
    _whole("top_k|no_repeat_ngram_size|(min|max)_(length|new_tokens)", -1, 2**63 - 1),
    _whole("num_beams|num_return_sequences", 1, 1024),
    _real("temperature|(top|min|typical)_p", 0, 1e3),
    _real("repetition_penalty", 1e-3, 1e3),
    Rule("do_sample|use_cache", lambda value: type(value) is bool, "true or false"),
)

# How to run a model is the caller's choice. And the name of an implementation can be that of code on the Hub.
_NOT_FOLLOWED = re.compile(r"_?(attn|experts)_implementation(_internal)?|return_dict|output_(attentions|hidden_states)")


def vetted(content: Any, rules: tuple[Rule, ...], depth: int = 0) -> Any:
    """Checks the fields at every level, and returns them without those that a file may not set."""
    if depth > _DEEPEST:
        raise QtrainError(f"it is nested more than {_DEEPEST} deep")
    if isinstance(content, list):
        return [vetted(item, rules, depth + 1) for item in content]
    if not isinstance(content, dict):
        return content

    return {
        key: vetted(_checked(key, value, rules), rules, depth + 1)
        for key, value in content.items()
        if not _NOT_FOLLOWED.fullmatch(key) or (key == "attn_implementation" and value in ("eager", "sdpa"))
    }


def _checked(key: str, value: Any, rules: tuple[Rule, ...]) -> Any:
    if isinstance(value, float) and math.isnan(value):
        raise QtrainError(f"{key} is NaN")
    if value is None or not (rule := next((rule for rule in rules if re.fullmatch(rule.keys, key)), None)):
        return value
    meant = value
    if rule.is_whole:
        meant = list(map(_without_point, value)) if isinstance(value, list) else _without_point(value)
    if not rule.holds(meant):
        raise QtrainError(f"{key} is {value!r}, but must be {rule.wanted}")
    return meant


def _without_point(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def check_attention(config: PreTrainedConfig) -> None:
    """On the built config, since the defaults and the meaning of these fields differ by architecture."""
    text = config.get_text_config()
    if (is_causal := getattr(text, "is_causal", None)) is not None and is_causal is not True:
        raise QtrainError(f"is_causal is {is_causal!r}; qtrain supports causal language models only")
    kinds, window = getattr(text, "layer_types", None), getattr(text, "sliding_window", None)
    has_window = window is not None if kinds is None else "sliding_attention" in kinds
    if has_window and not (type(window) is int and 0 < window < 2**31):
        raise QtrainError(f"sliding_window is {window!r}, but must be a number of tokens")
