"""Drops a batch's padding and repeated prefixes, so that the decoder sees one row, and spreads its outputs back.

For a CUDA graph, filler brings that row up to a bucket: one of few lengths. Filler is one more document, which repeats
the row's first tokens. No token sees it, and it gets no gradient.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from qtrain.fused.checks import option
from qtrain.fused.model_pass import Pass, is_by_token, is_no_mask
from qtrain.fused.sharing import may_share, originals_in
from qtrain.fused.stock import first_unknown
from qtrain.ops.attention import ROUND_LENGTH
from qtrain.ops.documents import Documents
from qtrain.ops.prefixes import is_original, with_copies
from qtrain_kernels.cross_entropy import IGNORED
from qtrain_kernels.sizes import rounded_up

_LEAST_PADDING = 0.1  # of a batch; less might not make up for cuDNN's faster attention, which needs whole rows
_LEAST_STEP = 128  # between buckets: the rows of a matmul's tile


def bucket_of(tokens: int) -> int:
    return rounded_up(tokens, per_doubling=8, least_step=_LEAST_STEP)


def may_flatten(run: Pass, given: dict[str, Any]) -> bool:
    """Whether nothing in the call counts on the rows. A hook might."""
    if not (run.takes_attention and run.state.fusion.drops_padding) or run.split:
        return False
    if option(run.state.parts.decoder, given, "output_hidden_states"):  # families differ in their axes
        return False
    return all(_is_known(run, name, leaf) for name, value in given.items() for leaf in tree_leaves(value))


@dataclass
class Unpadded:
    run: Pass  # of the one row
    given: dict[str, Any]  # the decoder's arguments for it
    _shape: tuple[int, int]
    _tokens: Tensor  # those that are no padding, as indices into the flattened batch

    @classmethod
    def of(cls, run: Pass, given: dict[str, Any], most_graphed: int) -> Self | None:
        """Up to `most_graphed` tokens, the result is a bucket, or else the batch is whole rows of a round length.

        None if there is nothing to gain, or if anything might count on the rows.
        """
        reads_ids = may_share(run)
        may_shrink = reads_ids or run.padding_mask is not None
        if not (most_graphed or (may_shrink and may_flatten(run, given))):
            return None
        assert run.documents
        is_round = run.documents.cu_seqlens is None and run.shape[1] % ROUND_LENGTH == 0
        if is_round and not may_shrink:
            return None
        device = (given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]).device
        if (positions := given.get("position_ids")) is None:
            positions = torch.arange(run.shape[1], device=device)[None]
        positions = positions.expand(*positions.shape[:-2], *run.shape).flatten(-2)

        sizes = run.documents.sizes_among(needed := _needed_tokens(run, positions))
        originals = originals_in(run, positions, needed, sizes) if reads_ids else None
        on_host = needed if originals is None else needed[is_original(originals)]
        is_graphed = bucket_of(len(on_host)) <= most_graphed
        if len(on_host) > (1 - _LEAST_PADDING) * positions.shape[-1] and (is_round or not is_graphed):
            return None
        children = () if most_graphed and not run.is_by_layer else run.state.parts.decoder.children()  # or checked
        if any(first_unknown(part, may_be_sharded=True) is not None for part in children):
            return None

        count = len(on_host)
        length = bucket_of(count) if is_graphed else count
        tokens = on_host[torch.arange(length) % count].to(device)

        def flat(value: Any) -> Any:
            return value.flatten(0, 1)[tokens.to(value.device)][None] if is_by_token(value, run.shape) else value

        row = replace(run, padding_mask=None, ids=None, around_head=None)  # that holds the graph, and the graph this
        row.shape = 1, length
        if is_graphed:
            row.documents = Documents.in_a_bucket(sizes, originals, length, device)
        else:
            row.documents = Documents.in_a_row(sizes, originals, device)
        if run.targets is not None:
            row.targets = F.pad(flat(run.targets)[:, :count], (0, length - count), value=IGNORED)
        row.lesson = run.lesson and run.lesson._replace(hidden=flat(run.lesson.hidden))
        given = tree_map(lambda value: value[:1] if is_no_mask(value) else flat(value), given)
        given["position_ids"] = positions[..., None, tokens]
        return cls(row, given, run.shape, tokens[:count] if originals is None else needed.to(device))

    def padded(self, row: Tensor) -> Tensor:
        """With zeros for what was dropped. A matrix has one axis for all the tokens, as routers' logits do."""
        assert self.run.documents
        kept, prefixes = row if row.ndim == 2 else row[0], self.run.documents.prefixes
        kept = with_copies(kept, prefixes.sources[: len(self._tokens)]) if prefixes else kept[: len(self._tokens)]
        whole = row.new_zeros(self._shape[0] * self._shape[1], *kept.shape[1:])
        whole.index_copy_(0, self._tokens.to(row.device), kept)
        return whole if row.ndim == 2 else whole.unflatten(0, self._shape)


def _needed_tokens(run: Pass, positions: Tensor) -> Tensor:
    """On the CPU."""
    if run.padding_mask is None:
        return torch.arange(positions.shape[-1])
    is_needed = run.padding_mask.flatten().to(positions.device) != 0
    if run.targets is not None:
        is_needed |= run.targets.flatten().to(positions.device) != IGNORED
    # Some kinds of RoPE scale by the last position, so a token that has it stays: if it can, one that is needed.
    is_needed[(2 * positions + is_needed).argmax() % len(is_needed)] = True
    return is_needed.cpu().nonzero()[:, 0]


def _is_known(run: Pass, name: str, value: Any) -> bool:
    if not torch.is_tensor(value) or not value.ndim:
        return True
    return name == "position_ids" or is_no_mask(value) or is_by_token(value, run.shape)
