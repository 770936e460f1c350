"""Any module that mixes tokens keeps packed documents apart if it is called once for each. That is slow, but right."""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_with_path

from qtrain.fused.leaf import Call, Leaf, Scope, hidden_of, with_hidden
from qtrain.fused.stock import Snapshot
from qtrain.fused.swap import Forward
from qtrain.layers.experts.stacks import is_experts


@dataclass(frozen=True)
class ByDocument(Leaf):
    axes: dict[Any, tuple[int, ...]]  # those of the tokens, in each argument that has any
    reads_mask: bool  # of attention's, by which transformers may keep documents apart itself

    name = "mixes tokens, a document at a time"

    @classmethod
    def recognize(cls, module: nn.Module, call: Call, original: nn.Module) -> Self | None:
        """By whether its first token reaches later ones. No size in the call but its length may equal that."""
        tensors = [x for x in tree_leaves(call[:2]) if torch.is_tensor(x)]
        if not tensors or tensors[0].ndim < 3:
            return None

        def output_with(old: Any = None, new: Any = None) -> Any:
            args, kwargs = tree_map(lambda value: new if value is old else value, call[:2])
            with torch.random.fork_rng([]):
                return hidden_of(module(*args, **kwargs))

        x, usual, axes = tensors[0], output_with(), {}
        if not torch.is_tensor(usual) or usual.shape[:2] != x.shape[:2]:
            return None
        # A token that changes experts changes the sizes of their matmuls, and so how they round.
        noise = 1e-4 * float(usual.abs().max()) if any(map(is_experts, module.modules())) else 1e-8
        if torch.allclose(usual[:, 1:], output_with(x, x.index_fill(1, torch.tensor(0), 1))[:, 1:], atol=noise):
            return None

        def note(path: Any, value: Any) -> None:
            if torch.is_tensor(value) and x.shape[1] in value.shape[1:]:
                axes[path] = tuple(axis for axis, size in enumerate(value.shape) if size == x.shape[1])

        tree_map_with_path(note, call[:2])
        masks = [mask for mask in tensors[1:] if mask.ndim == 4]
        reads_mask = not all(torch.allclose(usual, output_with(mask, mask.flip(0))) for mask in masks)
        return cls(Snapshot.of(original), axes, reads_mask)

    def forward(self, scope: Scope, module: Any, stock_forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if (documents := scope.run.documents) is None or documents.cu_seqlens is None:
            return stock_forward(*args, **kwargs)
        (batch, length), outputs = scope.run.shape, []
        for start, end in itertools.pairwise(itertools.accumulate(documents.sizes(), initial=0)):

            def own(
                path: Any, value: Any, row: int = start // length, span: Any = (start % length, end - start)
            ) -> Any:
                return _part(value, self.axes[path], batch, row, span) if path in self.axes else value

            own_args, own_kwargs = tree_map_with_path(own, (args, kwargs))
            outputs.append(stock_forward(*own_args, **own_kwargs))
        joined = torch.cat([hidden_of(output)[0] for output in outputs]).unflatten(0, (batch, length))
        return with_hidden(joined, outputs[0])


def _part(value: Tensor | None, axes: tuple[int, ...], batch: int, row: int, span: tuple[int, int]) -> Tensor | None:
    """Its first axis is the rows', perhaps joined with the heads', or is one for all."""
    if value is None:
        return None
    value = value if len(value) == 1 else value.chunk(batch)[row]
    for axis in axes:
        value = value.narrow(axis, *span) if value.shape[axis] > 1 else value
    return value
