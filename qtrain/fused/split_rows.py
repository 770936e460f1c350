"""The decoder's call where rows are split: it gets this rank's tokens, and its outputs are joined again."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from qtrain.distributed.sequence import SequenceGroup
from qtrain.errors import QtrainError
from qtrain.fused.leaf import Call, current_scope
from qtrain.fused.model_pass import Pass, is_by_token


def is_position_table(module: nn.Module, call: Call, length: int) -> bool:
    """Whether it has no weights, and makes a row for each position that it is given, as for RoPE."""
    positions, tables = list(filter(_is_integers, tree_leaves(call[:2]))), tree_leaves(call.output)
    if len(positions) != 1 or positions[0].shape[-1:] != (length,) or list(module.parameters()):
        return False
    return all(torch.is_tensor(table) and table.shape[-2:-1] == (length,) for table in tables)


def own_arguments(run: Pass, split: SequenceGroup, given: dict[str, Any]) -> dict[str, Any]:
    if (positions := given.get("position_ids")) is None:
        tokens = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
        positions = torch.arange(run.shape[1], device=tokens.device)[None]
    own = tree_map(lambda x: split.part(x) if is_by_token(x, run.shape) else x, given | {"position_ids": None})
    return own | {"position_ids": split.part(positions, axis=-1)}


@contextlib.contextmanager
def tables_of_whole_rows(run: Pass, split: SequenceGroup) -> Iterator[None]:
    """Some kinds of RoPE scale by the last position. So a table is made for all of them, and then cut."""

    def is_split() -> bool:  # another thread may be generating
        return bool((scope := current_scope()) and scope.run.split)

    def whole(positions: Any) -> Any:
        return split.whole(positions, run.shape[1], axis=-1) if _is_integers(positions) else positions

    def before(_: nn.Module, args: Any, kwargs: Any) -> Any:
        return tree_map(whole, (args, kwargs)) if is_split() else None

    def after(_: nn.Module, args: Any, tables: Any) -> Any:
        return tree_map_only(Tensor, lambda table: split.part(table, axis=-2), tables) if is_split() else None

    with contextlib.ExitStack() as hooks:
        for table in map(run.state.parts.decoder.get_submodule, run.state.fusion.position_tables):
            hooks.enter_context(table.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(table.register_forward_hook(after))
        yield


def join_outputs(run: Pass, split: SequenceGroup, output: Any) -> None:
    """With the routers' logits whole, the stock forward computes the whole batch's auxiliary loss."""
    batch, length = run.shape

    def whole(part: Tensor) -> Tensor:
        if part.ndim == 2:  # one axis for all the tokens
            return whole(part.unflatten(0, (batch, -1))).flatten(0, 1)
        own = batch, split.part_length(length)
        axes = [axis for axis in range(1, part.ndim - 1) if part.shape[axis - 1 : axis + 1] == own]
        if len(axes) != 1:
            raise QtrainError(f"cannot tell which axis of a split output of shape {list(part.shape)} is the tokens'")
        return split.whole(part, length, axes[0])

    for name in ("hidden_states", "router_logits", *["last_hidden_state"] * run.wants_whole_rows):
        if output.get(name) is not None:
            output[name] = tree_map_only(Tensor, whole, output[name])


def _is_integers(value: Any) -> bool:
    return torch.is_tensor(value) and not value.is_floating_point()
