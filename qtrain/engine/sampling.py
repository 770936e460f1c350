"""`generate`'s loop for a batch of prompts, over a `Rollout`. It chooses each token as transformers' own loop does.

It enters at `_sample`, on the swapped class, since TRL calls `generate` and nothing else.
"""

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
from qtrain.fused.attention import Attention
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
    return _sample(state, input_ids, logits_processor, stopping_criteria, generation_config, given)


def _sample(
    state: ModelState, ids: Tensor, processors: Any, criteria: Any, config: Any, given: dict[str, Any]
) -> Tensor:
    (is_real, positions), max_length = _mask_and_positions(ids, given), criteria.max_length or math.inf
    most_positions = getattr(state.parts.decoder.config, "max_position_embeddings", None) or math.inf
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)  # or finished rows write on
    rollout = Rollout(state, is_real, max_length - ids.shape[1] - 1)
    logits = rollout.prefill(ids, positions).to(ids.device, torch.float32)
    is_live, was_live = torch.ones_like(is_real[:, 0]), torch.ones(len(ids), dtype=torch.bool)
    while True:
        # Finished rows take part, so that each row draws the same random numbers whenever the others end.
        scores = processors(ids, logits.clone())
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
        tokens = tokens.where(is_live, config._pad_token_tensor.to(ids.device)) if pads else tokens
        ids = torch.cat([ids, tokens[:, None]], dim=1)
        is_live = is_live & ~criteria(ids, None)
        # A step starts before it is known to be needed, so that the GPU never waits; but not past a table of positions.
        fetch = start_fetching(is_live)
        if ids.shape[1] >= max_length or (ids.shape[1] > most_positions and not fetch().any()):
            break
        stepped = rollout.step(tokens, was_live)
        logits.index_copy_(0, rollout.rows, stepped.to(logits))
        if not fetch().any():
            break
        was_live = fetch() if pads else was_live
    if ids.is_cuda:
        torch.cuda.synchronize(ids.device)  # the graph's memory is freed next
    return ids


def _why_not_model(state: ModelState | None, stock: Any) -> str | None:
    if not (state and state.fusion.shares_prefixes and stock.__module__ == "transformers.generation.utils"):
        return "a model that mixes tokens, or samples them, in its own way"
    if getattr(state.parts.decoder.config, "kv_lora_rank", None):
        return "latent attention, whose own cache is many times smaller"
    if state.sequence_group:
        return "sequence parallelism"
    model, parts = state.model, state.parts
    if (
        library_class(model) is Unknown
        or has_registered_hooks(model)
        or not _home_of(model.forward).startswith(_WRAPPERS)
    ):
        return described(model)
    if (part := first_unknown(parts.head) or next(filter(has_hooks, parts.backbones), None)) is not None:
        return described(part)
    return why_python_must_run(parts.decoder)


def _home_of(function: Any) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "")


def _why_not_call(state: Any, ids: Tensor, config: Any, given: dict[str, Any]) -> str | None:
    if len(ids) < 2 or not ids.shape[1]:
        return "a single row"
    if name := next((name for name in _ASK_FOR_MORE if getattr(config, name, None)), None):
        return name
    caches: Any = [value for value in given.values() if isinstance(value, Cache)]
    if list(map(type, caches)) != [DynamicCache] or caches[0].offloading or hasattr(caches[0], "_is_user_defined"):
        return "the cache"
    leaves = [leaf for kind in state.fusion.kinds for leaf in kind.leaves.values() if isinstance(leaf, Attention)]
    if any(caches[0].is_sliding) and not any(leaf.has_window for leaf in leaves):
        return "a window that only the cache has"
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
    if not is_real[:, -1].all() or (is_real[:, :-1] & ~is_real[:, 1:]).any():
        return "prompts that are not padded on the left"
    if (is_real[:, :-1] & (positions.diff() != 1)).any():
        return "positions that skip or restart"
    return why_not_attention(state, others)


def _is_set(value: Any) -> bool:
    return any(leaf is not None for leaf in tree_leaves(value))


def _mask_and_positions(ids: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    is_real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device) != 0
    return is_real, (is_real.cumsum(1) - 1 if positions is None else positions.to(ids.device)) * is_real
