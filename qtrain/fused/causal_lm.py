"""The forwards of the model and its backbones. They start a pass, and run transformers' own forward inside it."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qtrain.attachments import attached
from qtrain.distributed.gradient_order import with_ordered_gradients
from qtrain.fused import arguments
from qtrain.fused.checks import has_router_loss, option, why_not_fused_loss
from qtrain.fused.head import swap_head
from qtrain.fused.leaf import Scope, current_scope
from qtrain.fused.model_pass import Pass, warn
from qtrain.fused.outputs import output_of
from qtrain.fused.split_rows import join_outputs, own_arguments, tables_of_whole_rows
from qtrain.fused.state import LayerState, ModelChanged, ModelState
from qtrain.fused.stock import has_hooks
from qtrain.fused.swap import Forward, by_name, signature_of
from qtrain.fused.unpadded import Unpadded, bucket_of
from qtrain.model_parts import unwrapped
from qtrain_kernels.cross_entropy import IGNORED

# The keyword that brings it to the layers, even when a wrapper calls one again to recompute it. Its value is a function
# that returns the pass: FSDP2 would rebuild a dataclass, and all those in it, to cast their tensors.
PASS = "qtrain_pass"
LESSON = "qtrain_lesson"  # likewise a function; the loss is then the divergence from that teacher


@torch.compiler.disable
def causal_lm_forward(model: Any, stock_forward: Forward, *args: Any, **kwargs: Any) -> Any:
    state, given = _state_of(model), by_name(model, args, kwargs)
    mask, get_lesson = given.get("attention_mask"), given.pop(LESSON, None)
    run = _start(state, given)
    run.lesson = get_lesson() if get_lesson else None
    if has_router_loss(state, given):  # which reads the caller's mask
        run.for_backbone = {"attention_mask": given.get("attention_mask")}
        given["attention_mask"] = mask
    scope = _scope_around_layers(run)
    if given.get("labels") is not None:
        if not (reason := why_not_fused_loss(state, given)):
            return _with_fused_loss(model, stock_forward, scope, given)
        assert not run.lesson, reason
        if reason != state.fusion.why_not_loss:  # which `optimize` has said
            warn(state, "holds all its logits at once", reason)
        given["labels"] = run.labels
    with scope.entered():
        return _call(stock_forward, given)


@torch.compiler.disable
def backbone_forward(backbone: Any, stock_forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """It starts the pass for callers that apply the head themselves, as TRL's trainers do."""
    state, given = _state_of(backbone), by_name(backbone, args, kwargs)
    if not (scope := current_scope()) or scope.run.state is not state:
        scope = _scope_around_layers(_start(state, given))
    if backbone is state.parts.backbones[0] or given.get("input_ids") is not None:  # it may hand on embeddings
        scope.run.ids = given.get("input_ids")
    given |= scope.run.for_backbone
    scope.run.for_backbone = {}  # any backbone inside gets what this one makes of it
    if backbone is state.parts.decoder:
        return _decode(backbone, stock_forward, scope.run, given)
    with scope.entered():
        return _call(stock_forward, given)


def visit_layers(state: ModelState, around_layer: Forward, **given: Any) -> None:
    """Run the decoder on whole rows and with no gradient, but `around_layer` in place of each layer."""
    run = Pass.start(state, given, may_split=False)
    run.around_layer = around_layer
    with torch.no_grad(), _scope_around_layers(run).entered():
        _call(state.parts.decoder.forward, given)


def _with_fused_loss(model: Any, stock_forward: Forward, scope: Scope, given: dict[str, Any]) -> Any:
    run, is_dict, count = scope.run, option(model, given, "return_dict"), given.get("num_items_in_batch")
    state, split, targets, totals = run.state, run.split, run.targets, []
    assert targets is not None
    wants_logits, keep = not torch.is_grad_enabled(), 0 if (kept := given.get("logits_to_keep")) is None else kept
    run.wants_whole_rows = wants_logits or has_hooks(state.parts.decoder, may_be_sharded=True)
    run.fuses_loss, own_targets = not wants_logits, run.targets_for_head()

    def around_head(head: Forward, hidden: Tensor) -> Tensor:
        own = split.part(hidden) if split and run.wants_whole_rows else hidden
        totals.append(head(own, loss_of=(own_targets, state.fusion.logits, state.graphs.scratch)))
        if wants_logits:
            return head(hidden[:, slice(-keep, None) if isinstance(keep, int) else keep])
        return hidden.new_empty(*hidden.shape[:-1], 0)  # for the stock forward to scale or cap

    def mean_loss(*_: Any, **__: Any) -> Tensor:
        (total,) = totals
        divisor = torch.as_tensor((targets != IGNORED).sum() if count is None else count, device=total.device)
        return (split.total(total) if split else total) / divisor.clamp(min=1)

    # Where the stock forward has a term to add, it takes ours for its own loss.
    adds_a_term = has_router_loss(state, given)
    own_loss = _with_loss_function(model, mean_loss) if adds_a_term else contextlib.nullcontext()
    given |= dict.fromkeys(arguments.OF_THE_LOSS) | {"return_dict": True, "labels": targets if adds_a_term else None}
    swap_head(state.parts.head)  # resizing the vocabulary builds a new one
    run.around_head = around_head
    try:
        with scope.entered(), own_loss:
            output = _call(stock_forward, given)
    finally:
        run.around_head = None  # or the graph would hold the pass, and the pass the graph

    loss = output.loss if adds_a_term else mean_loss()
    output = output_of(type(output), {**output, "loss": loss, "logits": output.logits if wants_logits else None})
    return output if is_dict else output.to_tuple()


@contextlib.contextmanager
def _with_loss_function(model: Any, function: Forward) -> Iterator[None]:
    """In place of transformers' own, which the proof found there."""
    before = {name: value for name, value in vars(model).items() if name == "_loss_function"}
    vars(model)["_loss_function"] = function
    try:
        yield
    finally:
        del vars(model)["_loss_function"]
        vars(model).update(before)


def _decode(decoder: Any, stock_forward: Forward, run: Pass, given: dict[str, Any]) -> Any:
    is_dict, given = option(decoder, given, "return_dict"), given | {"return_dict": True}

    def call() -> Any:
        try:
            return _decode_flattened(stock_forward, run, dict(given))
        except ModelChanged:
            return _decode_flattened(stock_forward, run, given)

    output = with_ordered_gradients(decoder, call)
    return output if is_dict else output.to_tuple()


def _decode_flattened(stock_forward: Forward, run: Pass, given: dict[str, Any]) -> Any:
    """Where that pays."""
    if most_graphed := run.state.graphs.most_tokens(run, given):
        given = {name: value for name, value in given.items() if name not in arguments.OF_THE_LOSS}
    if row := Unpadded.of(run, given, most_graphed):
        run, given = row.run, row.given
    run.is_graphed = 0 < bucket_of(math.prod(run.shape)) <= most_graphed
    output = (_decode_part if run.split else _decode_rows)(stock_forward, run, given)
    if row:
        output.last_hidden_state = row.padded(output.last_hidden_state)
        if output.get("router_logits"):
            output["router_logits"] = tuple(map(row.padded, output["router_logits"]))
    return output


def _decode_part(stock_forward: Forward, run: Pass, given: dict[str, Any]) -> Any:
    assert run.split
    with tables_of_whole_rows(run, run.split):
        output = _decode_rows(stock_forward, run, own_arguments(run, run.split, given))
    join_outputs(run, run.split, output)
    return output


def _decode_rows(stock_forward: Forward, run: Pass, given: dict[str, Any]) -> Any:
    state = run.state
    if run.takes_attention:  # or Gemma 4 would keep only the last queries in the layers that share keys
        given.pop("logits_to_keep", None)
    is_training = state.model.training and torch.is_grad_enabled() and not run.has_cache
    if is_training:
        state.plan_pass(run)
    if is_tuned := state.compute == "auto" and run.targets is not None and is_training:
        trial = replace(run, around_head=None, wants_whole_rows=False)
        with _scope_around_layers(trial).entered():
            state.autotune(trial, functools.partial(_call, stock_forward, given))
        run.mix = state.mix

    output = (run.rollout or state.graphs).decode(functools.partial(_call_decoder, stock_forward), run, given)
    if is_tuned:
        state.count_pass()
    return output


def _call_decoder(stock_forward: Forward, run: Pass, given: dict[str, Any]) -> Any:
    takes_any_keyword = signature_of(run.state.parts.decoder.__class__)[1]
    with _scope_around_layers(run).entered():
        return _call(stock_forward, given | {PASS: lambda: run} if takes_any_keyword else given)


def _start(state: ModelState, given: dict[str, Any]) -> Pass:
    """Where the caller keeps the labels, a trial of `auto`'s predicts every token."""
    ids, mask = given.get("input_ids"), given.get("attention_mask")
    if state.compute != "auto" or given.get("labels") is not None or ids is None or not torch.is_grad_enabled():
        return Pass.start(state, given)
    is_unpredicted = ids >= unwrapped(state.parts.head).out_features  # as an image's token may be
    if torch.is_tensor(mask) and mask.shape == ids.shape:
        is_unpredicted |= mask.to(ids.device) == 0
    given["labels"] = ids.masked_fill(is_unpredicted, IGNORED)
    run = Pass.start(state, given)
    given["labels"] = None
    return run


def _scope_around_layers(run: Pass) -> Scope:
    return Scope.of(run, LayerState(run.state.fusion.around_layers), run.state.parts.decoder)


def _state_of(module: Any) -> ModelState:
    state = attached(module, ModelState)  # type: ignore[type-abstract]
    assert state is not None
    return state


def _call(stock_forward: Forward, given: dict[str, Any]) -> Any:
    return stock_forward(**{name: value for name, value in given.items() if value is not None})
