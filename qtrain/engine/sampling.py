"""`generate`'s loop for a batch of prompts, over a `Rollout`. It chooses each token as transformers' own loop does."""

import logging
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import Cache, DynamicCache

from qtrain.attachments import attached
from qtrain.engine.graphs.capture import why_python_must_run
from qtrain.engine.rollout import Rollout
from qtrain.fused import arguments
from qtrain.fused.checks import why_not_attention
from qtrain.fused.state import ModelState
from qtrain.fused.stock import (
    Unknown,
    described,
    first_unknown,
    has_hooks,
    has_registered_hooks,
    library_class,
    stock_class,
)
from qtrain.layers.streams import start_fetching

logger = logging.getLogger(__name__)

_ASK_FOR_MORE = ("return_dict_in_generate", "output_attentions", "output_hidden_states", "prefill_chunk_size")
_KNOWN = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *arguments.TOKEN_TYPES}
_WRAPPERS = ("qtrain.", "trl.", "accelerate.")  # whose forwards hand such calls on


def sample(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **given: Any,
) -> Any:
    """In place of the model's `_sample`, which serves greedy search too."""
    state, stock = attached(model, ModelState), stock_class(model.__class__)._sample  # type: ignore[type-abstract]
    reason = "synced_gpus" if synced_gpus else "a streamer" if streamer else _why_not_model(state, stock)
    if reason := reason or _why_not_call(state, input_ids, generation_config, given):
        logger.debug(f"generate runs transformers' own loop, because of {reason}.")
        options = input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer
        return stock(model, *options, **given)

    assert state
    ids, (is_real, positions) = input_ids, _mask_and_positions(input_ids, given)
    most_steps = (stopping_criteria.max_length or math.inf) - ids.shape[1] - 1
    rollout = Rollout(state, is_real, most_steps)
    logits = rollout.prefill(ids, positions).to(ids.device, torch.float32)
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)  # or finished rows write on
    is_live, was_live = torch.ones_like(is_real[:, 0]), torch.ones(len(ids), dtype=torch.bool)
    while True:
        # Finished rows take part, so that each row draws the same random numbers whenever the others end.
        scores = logits_processor(ids, logits.clone())
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if generation_config.do_sample else scores.argmax(-1)
        tokens = tokens.where(is_live, generation_config._pad_token_tensor.to(ids.device)) if pads else tokens
        ids = torch.cat([ids, tokens[:, None]], dim=1)
        is_live = is_live & ~stopping_criteria(ids, None)
        if ids.shape[1] - input_ids.shape[1] > most_steps:
            return ids
        fetch = start_fetching(is_live)
        stepped = rollout.step(tokens, was_live)  # before it is known to be needed, so that the GPU never waits
        logits.index_copy_(0, rollout.rows, stepped.to(logits))
        if not fetch().any():
            return ids
        was_live = fetch() if pads else was_live


def _why_not_model(state: ModelState | None, stock: Any) -> str | None:
    if not (state and state.fusion.shares_prefixes and stock.__module__ == "transformers.generation.utils"):
        return "a model that mixes tokens, or samples them, in its own way"
    if state.sequence_group:
        return "sequence parallelism"
    model, parts = state.model, state.parts
    if library_class(model) is Unknown or _is_hooked(model):
        return described(model)
    if (part := first_unknown(parts.head) or next(filter(has_hooks, parts.backbones), None)) is not None:
        return described(part)
    return why_python_must_run(parts.decoder)


def _is_hooked(model: Any) -> bool:
    home = getattr(model.forward, "__globals__", {}).get("__name__", "")
    return has_registered_hooks(model) or not home.startswith(_WRAPPERS)


def _why_not_call(state: Any, ids: Tensor, config: Any, given: dict[str, Any]) -> str | None:
    if len(ids) < 2 or not ids.shape[1]:
        return "a single row"
    if name := next((name for name in _ASK_FOR_MORE if getattr(config, name, None)), None):
        return name
    caches: Any = [value for value in given.values() if isinstance(value, Cache)]
    if list(map(type, caches)) != [DynamicCache] or caches[0].offloading or hasattr(caches[0], "_is_user_defined"):
        return "the cache"
    others = {name: value for name, value in given.items() if _is_set(value) and value is not caches[0]}
    if name := min(others.keys() - _KNOWN, default=None):
        return f"the argument {name}"
    # A learned prompt, or a model's own way to generate, shows here.
    prepared = state.model.prepare_inputs_for_generation(ids, is_first_iteration=True, **given)
    if not torch.is_tensor(prepared.get("input_ids")) or not torch.equal(prepared["input_ids"], ids):
        return "a model that changes its prompts"
    if any(isinstance(value, Cache) and value.get_seq_length() for value in prepared.values()):
        return "a learned prefix"

    is_real, positions = _mask_and_positions(ids, given)
    is_in_order = (~is_real[:, :-1] | (is_real[:, 1:] & (positions.diff() == 1))).all() & is_real[:, -1].all()
    return why_not_attention(state, others) if is_in_order else "prompts that are not padded on the left"


def _is_set(value: Any) -> bool:
    return any(leaf is not None for leaf in tree_leaves(value))


def _mask_and_positions(ids: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    is_real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device) != 0
    return is_real, (is_real.cumsum(1) - 1 if positions is None else positions.to(ids.device)) * is_real
