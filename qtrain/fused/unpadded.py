"""Drops a batch's padding, so that the decoder sees one row of documents, and spreads its outputs back."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from qtrain.fused.checks import option
from qtrain.fused.model_pass import Pass, is_no_mask
from qtrain.fused.stock import first_unknown
from qtrain_kernels.cross_entropy import IGNORED

_LEAST_PADDING = 0.1  # of a batch; less might not make up for cuDNN's faster attention, which needs whole rows


@dataclass
class Unpadded:
    run: Pass  # of the one row
    given: dict[str, Any]  # the decoder's arguments for it
    _shape: tuple[int, int]
    _tokens: Tensor  # their indices in the flattened batch

    @classmethod
    def of(cls, run: Pass, given: dict[str, Any]) -> Self | None:
        """None if there is little to drop, or if anything might count on the rows."""
        if run.padding_mask is None or not run.documents or not all(_is_known(run, *item) for item in given.items()):
            return None
        if option(run.state.parts.decoder, given, "output_hidden_states"):  # families differ in their axes
            return None
        device = (given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]).device
        if (positions := given.get("position_ids")) is None:
            positions = torch.arange(run.shape[1], device=device)[None]
        positions = positions.expand(*positions.shape[:-2], *run.shape).flatten(-2)

        is_needed = run.padding_mask.flatten().to(device) != 0
        if run.targets is not None:
            is_needed |= run.targets.flatten().to(device) != IGNORED
        is_needed[positions.argmax() % len(is_needed)] = True  # some kinds of RoPE scale by the last position
        on_host = is_needed.cpu().nonzero()[:, 0]
        if len(on_host) > (1 - _LEAST_PADDING) * len(is_needed):
            return None
        if any(first_unknown(part, may_be_sharded=True) is not None for part in run.state.parts.decoder.children()):
            return None

        tokens = on_host.to(device)

        def flat(value: Any) -> Any:
            return value.flatten(0, 1)[tokens.to(value.device)][None] if _is_by_token(value, run.shape) else value

        row = replace(run, padding_mask=None, around_head=None)  # which holds the graph, and the graph this pass
        row.shape, row.documents, row.targets = (1, len(tokens)), run.documents.only(on_host, device), flat(run.targets)
        given = {name: flat(value) for name, value in given.items()} | {"position_ids": positions[..., None, tokens]}
        return cls(row, given, run.shape, tokens)

    def padded(self, row: Tensor) -> Tensor:
        """With zeros for what was dropped."""
        whole = row.new_zeros(self._shape[0] * self._shape[1], *row.shape[2:])
        return whole.index_copy_(0, self._tokens.to(row.device), row[0]).unflatten(0, self._shape)


def _is_by_token(value: Any, shape: tuple[int, int]) -> bool:
    return torch.is_tensor(value) and value.shape[:2] == shape and not is_no_mask(value)


def _is_known(run: Pass, name: str, value: Any) -> bool:
    if not torch.is_tensor(value) or not value.ndim:
        return True
    return name == "position_ids" or is_no_mask(value) or _is_by_token(value, run.shape)
