"""Runs a model over a batch of prompts, and then a token at a time over the rows that go on.

The model is called at each step, so whatever wraps its forward still runs. Only its decoder is replayed.

It needs no cache. A model that shares prefixes mixes tokens only in our functions, so it is called as in training, on
one token a row, and `ops/key_pool.py` and `ops/row_states.py` remember the rest.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from qtrain.engine.graphs.capture import capture_step, is_watched
from qtrain.engine.placement import hosted_layers
from qtrain.fused.model_pass import Pass, rolling_out
from qtrain.fused.outputs import output_of
from qtrain.fused.state import Decode, ModelState
from qtrain.ops.key_pool import KeyPool
from qtrain.ops.row_states import RowStates

# Of a leg, which holds slots for them all from its start. Recording one takes as long as many replays.
_STEPS_OF_A_GRAPH, _STEPS = 256, 32
_LEAST_REPLAYS = 8
_ROWS_OF_A_TILE = 16  # fewer take a graph just as long


class Rollout:
    """It lasts for one call of `generate`, and so does its memory."""

    _steps_in_leg: int  # that are left
    _has_run: bool  # in this leg, and so has compiled what a capture needs
    _replay: Callable[[dict[str, Any]], Any] | None

    def __init__(self, state: ModelState, is_real: Tensor, most_steps: float) -> None:
        """`is_real` is the prompts' mask, which has padding only on the left."""
        self._state, self._steps_left, self._is_real = state, most_steps, is_real
        may_replay = not (state.graphs.why_not(state) or is_watched(state.model.device))
        self._is_graphed = may_replay and not hosted_layers(state.model)
        self.keys, self.states = KeyPool(is_real, self._start_leg()), RowStates(is_real)
        self._positions: Tensor | None = None  # of each row's last token
        self.rows = torch.arange(len(is_real), device=is_real.device)  # of the batch, that it still computes

    def prefill(self, ids: Tensor, positions: Tensor) -> Tensor:
        """The logits of each row's next token."""
        logits = self._call(input_ids=ids, attention_mask=self._is_real.long(), position_ids=positions)
        self._positions = positions[..., -1:]
        return logits

    def step(self, tokens: Tensor, is_live: Tensor) -> Tensor:
        """Given a token for each row of the batch, the logits of `rows`. `is_live` is on the CPU, and may be late."""
        assert self._positions is not None
        is_halved = 2 * int(is_live.sum()) <= len(self.rows)
        would_gain = len(self.rows) > _ROWS_OF_A_TILE or not self._is_graphed
        if (is_halved and would_gain) or not self._steps_in_leg:
            kept = is_live.to(self.rows.device)[self.rows].nonzero()[:, 0]
            self.rows, self._positions = self.rows[kept], self._positions[..., kept, :]
            self.keys.start_leg(kept, self._start_leg())
            self.states.keep(kept)
        self._steps_left, self._steps_in_leg = self._steps_left - 1, self._steps_in_leg - 1
        self._positions = self._positions + 1
        self.keys.start_step()
        return self._call(input_ids=tokens[self.rows, None], position_ids=self._positions)

    def decode(self, decode: Decode, run: Pass, given: dict[str, Any]) -> Any:
        if self._positions is None:
            return self._state.graphs.decode(decode, run, given)

        def work(given: dict[str, Any]) -> Any:
            self.keys.start_pass()
            self.states.start_pass()
            return decode(run, given)

        if self._is_graphed and self._has_run and not self._replay and self._steps_in_leg >= _LEAST_REPLAYS:
            self._replay = self._record(work, given)
        self._has_run = True
        return (self._replay or work)(given)

    def _start_leg(self) -> int:
        self._steps_in_leg = int(max(1, min(self._steps_left, _STEPS_OF_A_GRAPH if self._is_graphed else _STEPS)))
        self._replay, self._has_run = None, False
        return self._steps_in_leg

    def _call(self, **given: Any) -> Tensor:
        model = self._state.model
        given |= {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
        with rolling_out(self):
            return model(**given, use_cache=False, return_dict=True).logits[:, -1]

    def _record(self, decode: Callable[[dict[str, Any]], Any], given: dict[str, Any]) -> Any:
        own = tree_map_only(Tensor, Tensor.clone, given)
        if not (replay := capture_step(lambda: decode(own), self._state.model.device)):
            self._is_graphed = False
            return None

        def step(given: dict[str, Any]) -> Any:
            for kept, value in zip(tree_leaves(own), tree_leaves(given), strict=True):
                if torch.is_tensor(kept):
                    kept.copy_(value)
            return output_of(type(output := replay()), output)

        return step
