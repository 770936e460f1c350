"""Replays `generate`'s one-token steps as a CUDA graph. At batch 1, Python takes many times as long as the GPU.

With a static cache, transformers asks the model for a compiled call, and in the phase "generate" it is given this one.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers.cache_utils import Cache, StaticLayer

from qtrain.engine.graphs.capture import capture_step, has_graphs, warn_of_no_graph, why_python_must_run
from qtrain.engine.optimize import learns_a_prompt
from qtrain.engine.placement import hosted_layers
from qtrain.fused import llama
from qtrain.fused.checks import unknown_attention_function
from qtrain.model_parts import cache_argument, decoder_layers, language_model_of


def use_graph_in_generate(model: Any, is_on: bool) -> None:
    vars(model).pop("get_compiled_call", None)
    if is_on:
        model.get_compiled_call = types.MethodType(_step_call, model)


def options_for_graph(adapted: Any, length: int) -> dict[str, Any]:
    """For `generate`, up to that length, if its steps can be replayed. A sliding window is left to the mask."""
    model = language_model_of(adapted)
    if "get_compiled_call" not in vars(model) or _why_not_graphed(adapted):
        return {}
    return options_for_cache(model, Cache(layers=[StaticLayer(length) for _ in model.model.layers]))


def options_for_cache(model: Any, cache: Cache) -> dict[str, Any]:
    """`generate` refuses a cache if the model's own settings name a kind."""
    return {cache_argument(model): cache, "cache_implementation": None}


def _why_not_graphed(adapted: Any) -> str | None:
    model = language_model_of(adapted)
    if learns_a_prompt(adapted):
        return "it learns a prompt"
    if any(type(layer).__name__ not in llama.LAYERS for layer in decoder_layers(model).values()):
        return "only Llama, Mistral, Qwen2 and Qwen3 are replayed"
    if not has_graphs(model.device):
        return "they need a GPU"
    if reason := why_python_must_run(model):
        return reason
    if reason := unknown_attention_function(model):
        return f"a graph would not call {reason}"
    if hosted_layers(model):
        return "the weights are on the host"
    return None


def _step_call(model: Any, compile_config: object = None) -> Callable[..., Any]:
    if reason := _why_not_graphed(model):
        warn_of_no_graph(reason)
        return model
    return _Step(model)


class _Step:
    """It lasts for one call of `generate`, and so does the graph's memory."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._inputs: list[Any] = []
        self._signature: Any = None
        self._output: Any = None
        self._replay: Callable[[], Tensor] | None = None  # or the call itself, if it could not be captured

    def __call__(self, **arguments: Any) -> Any:
        leaves, structure = tree_flatten(arguments)
        if reason := _why_not_this_call(arguments):
            warn_of_no_graph(reason)
            return self._model(**arguments)

        # A graph holds the cache's addresses, and reordering it changes them.
        addresses = [layer.keys.data_ptr() for layer in _cache_in(arguments).layers]
        signature = structure, [leaf.shape if torch.is_tensor(leaf) else leaf for leaf in leaves], addresses
        if signature != self._signature:  # recorded only once it comes again
            self._signature, self._replay = signature, None
            self._output = self._model(**arguments)
            return self._output
        if self._replay is None:
            self._inputs = [leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]
            step = functools.partial(_logits, self._model, tree_unflatten(self._inputs, structure))
            self._replay = capture_step(step, self._model.device) or step
        for kept, leaf in zip(self._inputs, leaves, strict=True):
            if torch.is_tensor(leaf):
                kept.copy_(leaf)
        self._output.logits = self._replay().clone()
        return self._output


def _logits(model: Any, arguments: dict[str, Any]) -> Tensor:
    return model(**arguments).logits


def _cache_in(arguments: dict[str, Any]) -> Any:
    return next(value for value in arguments.values() if isinstance(value, Cache))


def _why_not_this_call(arguments: dict[str, Any]) -> str | None:
    cache = _cache_in(arguments)
    if cache.offloading or any(type(layer) is not StaticLayer for layer in cache.layers):
        return "the cache slides or is offloaded"
    if arguments.get("output_attentions") or arguments.get("output_hidden_states"):
        return "more than the logits is asked for"
    return None if all(layer.is_initialized for layer in cache.layers) else "the prompt comes in chunks"
