"""Counts the bytes that a rank sends, whichever wrapper sends them."""

from typing import Any

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Traffic(TorchDispatchMode):
    """In all-reduces, gathers, scatters and all-to-alls, as a ring would send them. It makes a pass far slower."""

    bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            given = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
            self.bytes += _sent(func.__name__, args[:2], given, dist.ProcessGroup.unbox(given["process_group"]))
        return func(*args, **kwargs or {})


def _sent(name: str, first: Any, given: dict[str, Any], group: Any) -> int:
    """The `first` two arguments are the output and the input, or only tensors that are both."""
    ranks, whole = group.size(), max(sum(getattr(x, "nbytes", 0) for x in tree_leaves(each)) for each in first)
    if "alltoall" in name and (rows := given.get("input_split_sizes")):
        return given["input"].nbytes * (sum(rows) - rows[group.rank()]) // max(1, sum(rows))
    trips = 2 if "allreduce" in name else any(kind in name for kind in ("allgather", "reduce_scatter", "alltoall"))
    return trips * whole * (ranks - 1) // ranks
