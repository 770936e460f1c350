"""What a rollout's recurrent layers remember of each row: a convolution's last inputs, or the delta rule's state.

A step changes them in place, so that a graph can serve it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qtrain.ops.causal_conv import causal_conv
from qtrain.ops.delta_rule import gated_delta_rule
from qtrain.ops.documents import Documents
from qtrain.ops.key_pool import places_of
from qtrain_kernels.delta_rule.reference import delta_rule_step


class RowStates:
    """A pass's nth recurrence has the nth state. The first pass is the prompts', and each later one a step's."""

    def __init__(self, is_real: Tensor) -> None:
        """`is_real` is the prompts' mask."""
        self._is_real = is_real
        self._states: list[Tensor] = []
        self._depth: int | None = None  # of the step's next recurrence

    def start_pass(self) -> None:
        self._depth = 0

    def keep(self, rows: Tensor) -> None:
        for index, state in enumerate(self._states):
            self._states[index] = state[rows]

    def conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents, activation: str | None
    ) -> Tensor:
        """As `causal_conv`."""
        width = weight.shape[1]
        if (inputs := self._next()) is None:
            self._states.append(F.pad(self._by_row(x, width), (0, 0, width, 0))[:, -width:].clone())
            return causal_conv(x, weight, bias, documents, activation)
        inputs.copy_(torch.cat([inputs[:, 1:], x], dim=1))
        return causal_conv(inputs, weight, bias, Documents.bounded(len(x), width, None), activation)[:, -1:]

    def delta_rule(self, *operands: Tensor, documents: Documents, normalize: bool) -> Tensor:
        """As `gated_delta_rule`."""
        q, k, v, g, beta = operands
        if (state := self._next()) is not None:
            return delta_rule_step(state, q, k, v, g, beta, normalize)
        self._states.append(_final_state([self._by_row(x) for x in operands], normalize))
        return gated_delta_rule(q, k, v, g, beta, documents, normalize)

    def _next(self) -> Tensor | None:
        if self._depth is None:
            return None
        self._depth += 1
        return self._states[self._depth - 1]

    def _by_row(self, x: Tensor, columns: int = 0) -> Tensor:
        """The prompts' whole documents as rows, or their last columns, with zeros for padding."""
        places = places_of(is_real := self._is_real.to(x.device), x)[:, -columns:]
        rows = x.flatten(0, 1)[places]
        rows[~is_real[:, -columns:]] = 0
        return rows


def _final_state(operands: list[Tensor], normalize: bool) -> Tensor:
    """The kernels return none. So more tokens read it: they write nothing, and each queries one of its rows."""
    length, size = operands[0].shape[1], operands[0].shape[3]
    q, k, v, g, beta = (torch.cat([x, x.new_zeros(len(x), size, *x.shape[2:])], dim=1) for x in operands)
    q[:, length:] = torch.eye(size, device=q.device)[:, None]
    read = gated_delta_rule(q, k, v, g, beta, Documents.bounded(len(q), length + size, None), normalize)[:, length:]
    return (read.float() * size**0.5).transpose(1, 2).contiguous()
