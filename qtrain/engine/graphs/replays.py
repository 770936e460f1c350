"""Decides which of a model's passes are replayed, when each is recorded, and when their memory is given back.

A kind of pass runs once as Python, which compiles and calibrates. After that, each size of it is recorded as it comes.
"""

import logging
import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_leaves_with_path, tree_map_only

from qtrain.engine.graphs.capture import NotReplayable, has_graphs, is_watched, why_python_must_run
from qtrain.engine.graphs.fingerprint import Fingerprint
from qtrain.engine.graphs.pools import Pools, scratch_bytes
from qtrain.engine.graphs.recording import Recording
from qtrain.engine.host_embedding import HostEmbedding
from qtrain.errors import first_line
from qtrain.fused.by_document import ByDocument
from qtrain.fused.checks import why_not_attention
from qtrain.fused.experts import Experts
from qtrain.fused.model_pass import Pass
from qtrain.fused.state import Decode, ModelChanged, ModelState, layer_state
from qtrain.fused.unpadded import may_flatten
from qtrain.ops.documents import Documents

logger = logging.getLogger(__name__)

MOST_TOKENS = 16384  # beyond this the GPU is the slower one
_MOST_SETUPS = 8
# A recording takes longer than a pass. So that one is not wasted again and again, replays must pay for it, unless the
# pass would otherwise cost all the others their memory.
_MOST_CREDIT, _PRICE, _EARNED_UNREPLAYED = 256, 8, 1 / 8


@dataclass
class _Setup:
    """One state of the model: its mode, its adapters and its weights. Its passes are told apart by `_kind_of`."""

    fingerprint: Fingerprint  # of the decoder
    around_layers: list[Fingerprint]  # of its other parts, such as the embedding
    seen: set[Any] = field(default_factory=set)  # kinds
    recordings: dict[Any, Recording] = field(default_factory=dict)  # by kind and size
    refusal: str | None = None

    def is_safe(self, state: ModelState) -> bool:
        """To replay before all else is checked: no kernel could fault, on freed memory or on a new token's id."""
        has_parts = [each.root for each in self.around_layers] == _around_layers(state)
        return has_parts and all(map(Fingerprint.matches, self.around_layers)) and self.fingerprint.has_its_tensors()


class Replays:
    def __init__(self) -> None:
        self.pools = Pools()
        self._setups: list[_Setup] = []  # the last that matched is first
        self._streak = 0  # how often it has matched since another did
        self._said: set[str] = set()
        self.restart(is_on=True, most_bytes=math.inf)

    def __deepcopy__(self, memo: object) -> Self:
        (twin := type(self)()).restart(self.is_on, self.pools.most_bytes)
        return twin

    def restart(self, is_on: bool, most_bytes: float) -> None:
        self.is_on, self.pools.most_bytes = is_on, most_bytes
        self._most_tokens, self._credit = MOST_TOKENS, float(_MOST_CREDIT)
        self._patience = 1  # the streak after which a setup is presumed; it grows, so that few replays are wasted
        self.forget()

    @property
    def recordings(self) -> int:
        return sum(len(setup.recordings) for setup in self._setups)

    @property
    def scratch(self) -> Tensor | None:
        return self.pools.scratch

    def why_not(self, state: ModelState) -> str | None:
        """Why no pass of the model, as it is now, will be replayed."""
        decoder = state.parts.decoder
        if not has_graphs(state.model.device):
            return "they need a GPU"
        if not self.is_on:
            return "cuda_graphs is false"
        if state.model.device.type == "cuda" and torch.cuda.get_allocator_backend() != "native":
            return "only torch's own allocator keeps a pool's memory where it is"
        if state.sequence_group:
            return "sequence parallelism communicates inside the pass"
        if reason := why_not_attention(state, {}):
            return f"transformers' own attention runs, because of {reason}"
        if not state.fusion.drops_padding:
            return "this model needs its rows as they are"
        if any(isinstance(leaf, ByDocument) for kind in state.fusion.kinds for leaf in kind.leaves.values()):
            return "some modules take a document at a time"
        if any(isinstance(part, HostEmbedding) for part in decoder.children()):
            return "the embedding is in host memory"
        return why_python_must_run(*decoder.children())

    def most_tokens(self, run: Pass, given: dict[str, Any]) -> int:
        state, run.setup, run.is_presumed = run.state, None, False
        if not (self.is_on and run.is_training and not run.around_layer and may_flatten(run, given)):
            return 0
        device = state.model.device
        if not has_graphs(device) or is_watched(device) or not math.prod(run.shape):
            return 0
        # Checking every module takes several milliseconds, which the GPU can spend on the replay.
        if self._streak >= self._patience and (last := self._setups[0]).recordings and last.is_safe(state):
            run.setup, run.is_presumed = last, True
            return self._most_tokens

        run.setup = setup = next((setup for setup in self._setups if setup.fingerprint.matches()), None)
        self._streak = self._streak + 1 if setup and setup is self._setups[0] else 0
        if setup:
            self._setups.sort(key=lambda each: each is not setup)
        elif reason := self.why_not(state):
            self._say(logging.DEBUG, reason)
            return 0
        return 0 if setup and setup.refusal else self._most_tokens

    def decode(self, decode: Decode, run: Pass, given: dict[str, Any]) -> Any:
        if not run.is_graphed:
            self.make_room(run)
            return decode(run, given)

        setup, inputs = run.setup, _inputs_of(run, given)
        key = (kind := _kind_of(run, given, inputs)), _size_of(run, inputs)
        is_due = setup and kind in setup.seen and key not in setup.recordings
        if setup and is_due and (self._credit >= _PRICE or self.pools.are_in_the_way(run)):
            self._confirm(run)
            self._credit -= _PRICE
            self._record(setup, key, decode, run, given, inputs)
        recording = setup.recordings.get(key) if setup else None
        self._credit = min(_MOST_CREDIT, self._credit + (1 if recording else _EARNED_UNREPLAYED))
        if recording:
            return recording(inputs, partial(self._confirm, run, was_replayed=True))

        self.make_room(run)
        output = decode(run, given)
        seen = (setup or self._add_setup(run.state)).seen  # only now, since a first pass swaps modules' classes
        if output.last_hidden_state.requires_grad:
            output.last_hidden_state.register_hook(lambda _: seen.add(kind))
        else:
            seen.add(kind)
        return output

    def make_room(self, run: Pass) -> None:
        """For a pass that runs as Python, and so cannot use the pools."""
        self._confirm(run)
        if self.pools.are_in_the_way(run):
            self.release()

    def release(self) -> None:
        """Give back the pools. Each pass is recorded again when it next comes."""
        for setup in self._setups:
            setup.recordings.clear()
        self.pools.clear()

    def forget(self) -> None:
        """After a change that no module shows."""
        self.release()
        self._setups, self._streak = [], 0

    def _confirm(self, run: Pass, was_replayed: bool = False) -> None:
        if run.is_presumed and not run.setup.fingerprint.has_its_attributes():  # `is_safe` saw to its tensors
            self._streak, self._patience = 0, self._patience * (2 if was_replayed else 1)
            raise ModelChanged
        run.is_presumed = False

    def _add_setup(self, state: ModelState) -> _Setup:
        if len(self._setups) == _MOST_SETUPS and self._setups.pop().recordings:
            self.release()
        setup = _Setup(Fingerprint(state.parts.decoder), list(map(Fingerprint, _around_layers(state))))
        self._setups.insert(0, setup)
        return setup

    def _record(
        self, setup: _Setup, key: Any, decode: Decode, run: Pass, given: dict[str, Any], inputs: list[Tensor]
    ) -> None:
        state, tokens = run.state, math.prod(run.shape)
        if self.pools.are_outgrown(run):
            self.release()
        was_empty = not self.recordings

        def with_inputs(*inputs: Tensor) -> Any:
            return decode(*_with_inputs(run, given, inputs))

        try:
            setup.recordings[key] = Recording(
                self.pools.take(run), state.parts.decoder, setup.fingerprint, with_inputs, inputs, scratch_bytes(run)
            )
            setup.recordings[key].kept = _constants_of(state)
            if self.pools.room(run) >= 0:
                return
        except torch.OutOfMemoryError:
            pass
        except NotReplayable as reason:
            setup.refusal = self._say(logging.INFO, str(reason))
        except RuntimeError as error:  # this kind of pass has run as Python, so the capture is the cause
            setup.refusal = self._say(logging.WARNING, f"recording failed with {first_line(error)!r}")
        self.release()
        if was_empty and not setup.refusal:
            self._most_tokens = tokens - 1
            self._say(logging.INFO, f"memory is too short for {tokens} tokens or more")

    def _say(self, level: int, reason: str) -> str:
        if reason not in self._said:
            self._said.add(reason)
            logger.log(level, f"Passes run without CUDA graphs: {reason}.")
        return reason


def _around_layers(state: ModelState) -> list[nn.Module]:
    return [part for part in state.parts.decoder.children() if part is not state.parts.layer_list]


def _kind_of(run: Pass, given: dict[str, Any], inputs: list[Tensor]) -> tuple[Any, ...]:
    """All that decides a pass's kernels, but for its size and the model's fingerprint."""
    assert run.documents
    device = run.state.model.device.type
    plan = (layer_state(layer).recomputation for layer in run.state.parts.layers)
    leaves = (leaf for kind in run.state.fusion.kinds for leaf in kind.leaves.values() if type(leaf) is Experts)
    return (
        tuple(leaf.has_many_rows(math.prod(run.shape)) for leaf in leaves),  # and so may need calibrating
        run.documents.cu_seqlens is None and run.shape,  # cuDNN plans for each shape of whole rows
        tuple((x.dtype, x.requires_grad) for x in inputs),
        tuple((path, torch.is_tensor(value) or value) for path, value in tree_leaves_with_path(given)),
        tuple(how and (how.tile, bool(how.offload), how.saves_attention) for how in plan),
        (run.mix, torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        (torch.backends.cuda.matmul.fp32_precision, torch.are_deterministic_algorithms_enabled()),
    )


def _size_of(run: Pass, inputs: list[Tensor]) -> tuple[Any, ...]:
    assert run.documents
    return run.documents.max_seqlen, *(x.shape for x in inputs)


def _inputs_of(run: Pass, given: dict[str, Any]) -> list[Tensor]:
    assert run.documents
    return [value for value in (*tree_leaves(given), run.documents.cu_seqlens) if torch.is_tensor(value)]


def _with_inputs(run: Pass, given: dict[str, Any], inputs: tuple[Tensor, ...]) -> tuple[Pass, dict[str, Any]]:
    assert run.documents
    tensors = iter(inputs)
    given = tree_map_only(Tensor, lambda _: next(tensors), given)
    documents = Documents.bounded(run.shape[0], run.documents.max_seqlen, next(tensors, None))
    return replace(run, documents=documents, around_head=None), given


def _constants_of(state: ModelState) -> list[Any]:
    """What graphs read, but no module holds."""
    layers = list(map(layer_state, state.parts.layers))
    outliers = [known.constants() for layer in layers for known in layer.outliers.values()]
    return [*outliers, *(layer.recomputation for layer in layers)]
