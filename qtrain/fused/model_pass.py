"""One call of an optimized model: its documents, its targets, and how much of it is fused."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import Cache

from qtrain.distributed.sequence import SequenceGroup
from qtrain.errors import QtrainError
from qtrain.fused import arguments
from qtrain.fused.checks import input_besides_text, why_not_attention, why_not_packed_by_masks, why_not_recurrent
from qtrain.fused.head import Targets
from qtrain.fused.mix import EXACT, Mix
from qtrain.fused.state import ModelState, Rollout
from qtrain.model_parts import is_classifier
from qtrain.ops.attention import attend
from qtrain.ops.divergence import Lesson
from qtrain.ops.documents import Documents
from qtrain.ops.recompute import current_memo
from qtrain_kernels.cross_entropy import IGNORED

_rollout: ContextVar[Rollout | None] = ContextVar("rollout", default=None)


@dataclass(eq=False, repr=False)
class Pass:
    """It is no tree of tensors, so wrappers that rebuild a layer's arguments leave it alone."""

    state: ModelState
    mix: Mix  # which a recomputed layer must find as it was
    shape: tuple[int, int] = (0, 0)  # batch and length
    documents: Documents | None = None  # that recurrent modules must keep apart; None with a cache or an odd mask
    knows_attention: bool = False  # whether it computes what was proved
    takes_attention: bool = False  # and so layers get no masks
    padding_mask: Tensor | None = None  # the caller's, where padding may be dropped
    ids: Tensor | None = None  # if they are all that the decoder's input is made from
    has_cache: bool = False
    rollout: Rollout | None = None
    is_reference: bool = False  # of a policy in training, and so rounded like it even in `eval()`
    fuses_loss: bool = False  # and so holds only some of the logits at once
    is_graphed: bool = False  # whether it has a size that graphs are recorded for
    setup: Any = None  # which of the model's states the graphs take it to be in
    is_presumed: bool = False  # whether they have yet to check that
    is_by_layer: bool = False  # whether they hold a layer each, and so leave the rest of the decoder unchecked
    split: SequenceGroup | None = None
    labels: Tensor | None = None  # less each document's first token, which nothing predicts
    targets: Tensor | None = None  # what each position of a whole row must predict
    lesson: Lesson | None = None  # which the positions that have a target then predict in its place
    wants_whole_rows: bool = True  # of the decoder, where they are split
    for_backbone: dict[str, Any] = field(default_factory=dict)  # arguments that the model's own forward must not get
    routings: dict[int, list[Tensor]] = field(default_factory=dict)  # of the layers that must repeat their first one
    around_layer: Callable[..., Any] | None = None  # is given each layer, its call as a function, and its input
    replay_layer: Callable[..., Any] | None = None  # is given the pass, a layer, its work, and that one's arguments
    around_head: Callable[..., Any] | None = None  # is given its call as a function, and its input

    @classmethod
    def start(cls, state: ModelState, given: dict[str, Any], may_split: bool = True) -> Self:
        """`given` is the call's arguments by name, which this changes to what the stock forward is to get."""
        run, documents = cls(state, state.mix, rollout=_rollout.get()), None
        inputs = [given[name] for name in ("input_ids", "inputs_embeds") if given.get(name) is not None]
        is_continued = any(isinstance(value, Cache) for value in given.values())
        run.has_cache = is_continued or bool(given.get("use_cache"))
        given["use_cache"] = given.get("use_cache") if run.has_cache else False
        if len(inputs) == 1 and inputs[0].ndim > 1 and not is_continued:
            run.shape = len(inputs[0]), inputs[0].shape[1]
            documents = _documents(run.shape, given, given.get("attention_mask"))
        if documents and given.get("position_ids") is not None:
            given.update(dict.fromkeys(given.keys() & arguments.REPEAT_POSITIONS))
        run._find_targets(given, documents.starts if documents else None)
        if not (run.generates or run.mix == EXACT or is_classifier(state.model)):
            run._follow_policy()

        unknown = why_not_attention(state, given)
        run.knows_attention = not unknown
        if documents and not (unknown or run.has_cache):
            run._take_attention(documents, given, inputs[0].device, may_split)
        elif run.rollout:
            raise QtrainError(f"the model changed while it was generating, and now has {unknown}")
        elif state.sequence_group and not run.has_cache and (name := input_besides_text(given)):
            raise QtrainError(
                f"sequence parallelism splits only text, but this call has {name}. Leave that out, or turn splitting "
                "off with enable_sequence_parallel(model, 1)"
            )
        else:
            reason = unknown or ("a cache" if run.has_cache else "a mask that is more than padding")
            run._leave_attention(documents, given, reason)
        return run

    @property
    def attend(self) -> Callable[..., Tensor]:
        """From q, k and v as `[B, S, heads, D]`, `scale` and `window`."""
        assert self.documents
        if self.rollout:
            return self.rollout.keys.attention(self.documents)
        attention = partial(attend, documents=self.documents, memo=current_memo())
        if self.split:
            return partial(self.split.attend, attention, self.shape[1], self.is_training)
        return attention

    @property
    def own_targets(self) -> Tensor:
        assert self.targets is not None
        return self.split.part(self.targets, IGNORED) if self.split else self.targets

    def targets_for_head(self) -> Targets:
        if self.lesson and self.split:
            return Targets(self.own_targets, self.lesson._replace(hidden=self.split.part(self.lesson.hidden)))
        return Targets(self.own_targets, self.lesson)

    @property
    def is_training(self) -> bool:
        return bool(self.state.model.training) or torch.is_grad_enabled()

    @property
    def generates(self) -> bool:
        return self.has_cache or self.rollout is not None

    def _follow_policy(self) -> None:
        """A policy's pass leaves a note of how it ran, and a reference's then runs likewise."""
        state = self.state
        if self.is_training or _runs_a_policy(state.model):
            state.is_evaluating = not self.is_training
        elif self.labels is None:  # a loss is an evaluation's
            self.is_reference = not state.is_evaluating

    def _take_attention(
        self, documents: Documents, given: dict[str, Any], device: torch.device, may_split: bool
    ) -> None:
        self.documents, self.takes_attention = documents, True
        if may_split and (split := self.state.sequence_group):
            split.require_same_batch({name: given.get(name) for name in arguments.TENSORS})
            self.split = split
        elif self.state.fusion.drops_padding:
            self.padding_mask = given.get("attention_mask")
        # transformers passes a mask of four axes on as it is, and builds none. Any use of this one fails.
        given["attention_mask"] = torch.empty(self.shape[0], 1, 0, 0, dtype=torch.bool, device=device)

    def _leave_attention(self, documents: Documents | None, given: dict[str, Any], reason: str) -> None:
        """To transformers. Recurrent modules must still know of packed documents."""
        state, mask = self.state, given.get("attention_mask")
        if reason != state.fusion.why_not_attention:  # which `optimize` has said
            warn(state, "runs transformers' own attention, and splits no rows", reason)
        clash = None
        if documents and _is_packed(documents, given):
            clash = why_not_packed_by_masks(state, given)
            self.documents, given["attention_mask"] = documents, None  # only so does transformers read positions
        elif self.shape[1] and (isinstance(mask, dict) or getattr(mask, "ndim", None) == 4):  # the caller's own
            if (by_positions := _documents(self.shape, given, None)) and by_positions.cu_seqlens is not None:
                self.documents, clash = by_positions, why_not_recurrent(state, self.has_cache)
        elif documents and not self.has_cache:
            self.documents = Documents.bounded(*self.shape, None)  # the mask sees to padding
        if clash:
            raise QtrainError(
                f"packed sequences would see each other: {reason} needs transformers' own attention, and then they "
                f"do not stay apart under {clash}. Give each sequence a row of its own"
            )

    def _find_targets(self, given: dict[str, Any], starts: Tensor | None) -> None:
        if (labels := given.get("labels")) is None:
            return
        if (shifted := given.get("shift_labels")) is None:
            if starts is not None and self.state.fusion.shifts_labels:
                ignored = IGNORED if given.get("ignore_index") is None else given["ignore_index"]
                labels = labels.masked_fill(starts.to(labels.device), ignored)
            shifted = F.pad(labels[..., 1:], (0, 1), value=IGNORED)
        self.labels, self.targets = labels, shifted


@contextlib.contextmanager
def rolling_out(rollout: Rollout) -> Iterator[None]:
    token = _rollout.set(rollout)
    try:
        yield
    finally:
        _rollout.reset(token)


def _runs_a_policy(model: Any) -> bool:
    """An adapter, or any trainable weight. TRL's copy for the reference is the adapter "ref"."""
    layer = next((part for part in model.modules() if isinstance(part, BaseTunerLayer)), None)
    if layer is None:
        return any(weight.requires_grad for weight in model.parameters())
    return not layer.disable_adapters and layer.active_adapters != ["ref"]


def is_no_mask(value: Any) -> bool:
    """Whether it is what a pass gives transformers in place of a mask."""
    return isinstance(value, Tensor) and value.shape[1:] == (1, 0, 0)


def is_by_token(value: Any, shape: tuple[int, int]) -> bool:
    return torch.is_tensor(value) and value.shape[:2] == shape and not is_no_mask(value)


def warn(state: ModelState, effect: str, cause: str) -> None:
    if state.model.training and torch.is_grad_enabled():
        warnings.warn(f"This training call {effect}. The cause is {cause}.", stacklevel=2)


def _documents(shape: tuple[int, int], given: dict[str, Any], mask: Any) -> Documents | None:
    positions = given.get("position_ids")
    if positions is not None and positions.ndim == 3:  # an image's three axes, which the text's own may precede
        positions = positions[0] if len(positions) == 4 else None
    return None if isinstance(mask, dict) else Documents.find(*shape, positions, mask)


def _is_packed(documents: Documents, given: dict[str, Any]) -> bool:
    """Whether a document follows another, and not only padding."""
    if documents.starts is None or (mask := given.get("attention_mask")) is None:
        return documents.cu_seqlens is not None
    return bool((documents.starts[:, 1:] & (mask[:, :-1] != 0)).any())
