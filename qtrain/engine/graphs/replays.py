"""Decides which of a model's passes are replayed, when each is recorded, and when their memory is given back.

A kind of pass runs once as Python, which compiles and calibrates. After that, each size of it is recorded as it comes.

While the model stays as it is, or takes turns as a policy and its reference do, a replay is launched before its
fingerprint is checked, and thrown away if that fails.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from qtrain.distributed.units import is_sharded
from qtrain.engine.graphs.capture import NotReplayable, has_graphs, is_watched, why_python_must_run
from qtrain.engine.graphs.fingerprint import Fingerprint
from qtrain.engine.graphs.layers import Series, why_not_alone
from qtrain.engine.graphs.pools import Pools
from qtrain.engine.graphs.recording import Recording
from qtrain.engine.graphs.signature import inputs_of, kind_of_pass, size_of, with_inputs
from qtrain.engine.host_embedding import HostEmbedding
from qtrain.errors import first_line
from qtrain.fused.by_document import ByDocument
from qtrain.fused.checks import has_router_loss, why_not_attention
from qtrain.fused.model_pass import Pass
from qtrain.fused.outputs import output_of
from qtrain.fused.sharing import is_random
from qtrain.fused.state import Decode, ModelChanged, ModelState
from qtrain.fused.unpadded import may_flatten
from qtrain.ops.attention_memo import LEAST_SPAN

logger = logging.getLogger(__name__)

MOST_TOKENS = 16384  # beyond this the GPU is the slower one
_MOST_SETUPS = 8
# A recording takes longer than a pass. So that one is not wasted again and again, replays must pay for it, unless the
# pass would otherwise cost all the others their memory.
_MOST_CREDIT, _PRICE, _EARNED_UNREPLAYED = 256, 8, 1 / 8


@dataclass(eq=False)
class _Setup:
    """One state of the model: its mode, its adapters and its weights. Its passes are told apart by their kinds."""

    fingerprint: Fingerprint  # of the decoder, or of its last layer
    around_layers: list[Fingerprint]  # of its other parts, such as the embedding
    is_by_layer: bool = False
    draws_nothing: bool = False  # as far as its fingerprint can tell
    seen: set[Any] = field(default_factory=set)  # kinds
    recordings: dict[Any, Recording | Series] = field(default_factory=dict)  # by kind and size
    refusal: str | None = None

    def may_be_presumed(self, state: ModelState) -> bool:
        """And replayed before all else is checked: no kernel could fault, on freed memory or on a new token's id."""
        if self.is_by_layer or not self.recordings:
            return False
        has_parts = [each.root for each in self.around_layers] == _around_layers(state)
        return has_parts and all(map(Fingerprint.matches, self.around_layers)) and self.fingerprint.has_its_tensors()


class Replays:
    def __init__(self) -> None:
        self.pools = Pools()
        self._setups: list[_Setup] = []  # the last that matched is first
        self._place, self._streak = 0, 0  # where among them it was found, and how often in a row before that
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
        if not _is_sharded(state):
            return why_python_must_run(*decoder.children())
        inside = filter(None, map(why_not_alone, state.parts.layers))
        return why_python_must_run(*decoder.children(), may_be_sharded=True) or next(inside, None)

    def most_tokens(self, run: Pass, given: dict[str, Any]) -> int:
        state, run.setup, run.is_presumed = run.state, None, False
        # A reference in `eval()` is not replayed. But it takes its policy's buckets, or it would round otherwise.
        is_of_training = (run.is_training or run.is_reference) and not (run.around_layer or run.rollout)
        if not (self.is_on and is_of_training and may_flatten(run, given)):
            return 0
        device = state.model.device
        if not has_graphs(device) or is_watched(device) or not math.prod(run.shape):
            return 0
        if run.is_training:
            self._find_setup(run)
        if not (setup := run.setup) and (reason := self.why_not(state)):
            self._say(logging.DEBUG, reason)
            return 0
        run.is_by_layer = setup.is_by_layer if setup else _is_sharded(state)
        if (setup and setup.refusal) or (run.is_by_layer and _needs_its_layers_run(run, given)):
            return 0
        return self._most_tokens

    def decode(self, decode: Decode, run: Pass, given: dict[str, Any]) -> Any:
        if not (run.is_graphed and run.is_training):
            self.make_room(run)
            return decode(run, given)

        setup, inputs = run.setup, inputs_of(run, given)
        key = (kind := kind_of_pass(run, given, inputs)), size_of(run, inputs)
        is_due = setup and kind in setup.seen and key not in setup.recordings
        if setup and is_due and (self._credit >= _PRICE or self.pools.are_in_the_way(run)):
            self._confirm(run)
            self._credit -= _PRICE
            self._record(setup, key, decode, run, given, inputs)
        recording = setup.recordings.get(key) if setup else None
        self._credit = min(_MOST_CREDIT, self._credit + (1 if recording else _EARNED_UNREPLAYED))
        if isinstance(recording, Series):
            return self._decode_by_layer(recording, decode, run, given)
        if recording:
            return output_of(*recording(inputs, partial(self._confirm, run, was_replayed=True)))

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

    def _find_setup(self, run: Pass) -> None:
        # Checking every module takes several milliseconds, which the GPU can spend on the replay.
        if self._streak >= self._patience and (due := self._setups[self._place]).may_be_presumed(run.state):
            run.setup, run.is_presumed = due, True
            return
        run.setup = setup = next((setup for setup in self._setups if setup.fingerprint.matches()), None)
        place = self._setups.index(setup) if setup else 0
        self._place, self._streak = place, self._streak + 1 if setup and place == self._place else 0
        if setup:
            self._put_first(setup)

    def _decode_by_layer(self, series: Series, decode: Decode, run: Pass, given: dict[str, Any]) -> Any:
        try:
            return series.decode(decode, run, given)
        finally:
            if series.is_spent and series in run.setup.recordings.values():
                self.forget()

    def _confirm(self, run: Pass, was_replayed: bool = False) -> None:
        if not run.is_presumed:
            return
        if not run.setup.fingerprint.has_its_attributes():  # its tensors have been checked
            self._streak, self._patience = 0, self._patience * (2 if was_replayed else 1)
            raise ModelChanged
        run.is_presumed = False
        self._put_first(run.setup)

    def _put_first(self, setup: _Setup) -> None:
        self._setups.sort(key=lambda each: each is not setup)

    def _add_setup(self, state: ModelState) -> _Setup:
        if len(self._setups) == _MOST_SETUPS and self._setups.pop().recordings:
            self.release()
        if _is_sharded(state):  # each layer is checked as it comes, beside the replay of the one before
            setup = _Setup(Fingerprint(state.parts.layers[-1], is_sharded=True), [], is_by_layer=True)
        else:
            decoder, around = state.parts.decoder, list(map(Fingerprint, _around_layers(state)))
            setup = _Setup(Fingerprint(decoder), around, draws_nothing=not is_random(decoder))
        self._setups.insert(0, setup)
        return setup

    def _record(
        self, setup: _Setup, key: Any, decode: Decode, run: Pass, given: dict[str, Any], inputs: list[Tensor]
    ) -> None:
        if self.pools.are_outgrown(run):
            self.release()
        attempt = partial(self._attempt, setup, math.prod(run.shape), is_first=not self.recordings)
        if setup.is_by_layer:
            setup.recordings[key] = Series(self.pools, attempt)
            return

        def work(*inputs: Tensor) -> Any:
            output = decode(*with_inputs(run, given, inputs))
            if output.keys() - {"last_hidden_state", "router_logits"}:
                raise NotReplayable("the decoder returns more than its last hidden state")
            return type(output), dict(output)

        def record() -> None:
            pool, decoder = self.pools.take(run), run.state.parts.decoder
            setup.recordings[key] = Recording(pool, decoder, setup.fingerprint, run, work, inputs)
            if self.pools.room(run) < 0:
                raise torch.OutOfMemoryError

        attempt(record)

    def _attempt(self, setup: _Setup, tokens: int, record: Callable[[], None], is_first: bool) -> None:
        """If it fails, the pass runs as Python, in the memory that it took.

        So this is no context manager: from Python 3.12, an error that one swallows keeps its frames until a collection.
        """
        try:
            return record()
        except torch.OutOfMemoryError:
            pass
        except NotReplayable as reason:
            setup.refusal = self._say(logging.INFO, str(reason))
        except RuntimeError as error:  # this kind of pass has run as Python, so the capture is the cause
            setup.refusal = self._say(logging.WARNING, f"recording failed with {first_line(error)!r}")
        self.release()
        if is_first and not setup.refusal:
            self._most_tokens = tokens - 1
            self._say(logging.INFO, f"memory is too short for {tokens} tokens or more")

    def _say(self, level: int, reason: str) -> str:
        if reason not in self._said:
            self._said.add(reason)
            logger.log(level, f"Passes run without CUDA graphs: {reason}.")
        return reason


def _around_layers(state: ModelState) -> list[nn.Module]:
    return [part for part in state.parts.decoder.children() if part is not state.parts.layer_list]


def _needs_its_layers_run(run: Pass, given: dict[str, Any]) -> bool:
    """Hooks inside them collect the routers' logits, and a long attention's result may have to leave the GPU."""
    assert run.documents
    return has_router_loss(run.state, given) or run.documents.max_seqlen >= LEAST_SPAN


def _is_sharded(state: ModelState) -> bool:
    """FSDP2 may leave a layer's weights gathered."""
    return any(
        isinstance(layer, FSDPModule) or any(map(is_sharded, layer.parameters())) for layer in state.parts.layers
    )
