"""CUDA graphs on a CPU. A stand-in notes torch's operations, and repeats them on the same tensors with no Python."""

import contextlib
import threading
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from qtrain.engine.graphs import capture, outlet, pools, replays
from qtrain.engine.graphs.capture import NotReplayable
from qtrain.engine.graphs.recording import Recording
from qtrain.layers.experts import linear
from qtrain.layers.matmul import grouped

aten = torch.ops.aten
_WAITING = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten.lift_fresh)
_ALLOCATING = (aten.empty, aten.new_empty, aten.empty_like)
_WAITING_REFERENCES = [
    (grouped, "decoding_first"),
    (grouped, "decoding_inside"),
    (grouped, "in_8_bits"),
    (linear, "grouped_matmul"),
    (linear, "grouped_outer"),
    (outlet, "copy_to_address"),
]
_TOLIST = torch.Tensor.tolist


def graphs_on_the_cpu(set_attribute):
    if not torch.cuda.is_available():
        set_attribute(pools, "Capturer", Capturer)
        set_attribute(capture, "Capturer", CapturerOfSteps)
        # The proof's thread has a model on the CPU wherever the real one is.
        set_attribute(replays, "has_graphs", lambda _: threading.current_thread() is threading.main_thread())
        for module, name in _WAITING_REFERENCES:
            set_attribute(module, name, _as_one_operation(getattr(module, name)))
        set_attribute(pools, "_unused_bytes", lambda _, most: min(most, 2**36))


def replaying(sign):
    """For a process of its own, which touches that file when it has replayed a backward pass."""
    graphs_on_the_cpu(setattr)
    backward = Recording._run_backward
    Recording._run_backward = lambda *args: sign.touch() or backward(*args)


def _as_one_operation(function):
    """For a reference that reads values on the host, as its kernel does not."""

    def operation(*args):
        if not isinstance(graph := _get_current_dispatch_mode(), _Graph):
            return function(*args)
        with _disable_current_modes(), mock.patch.object(torch.Tensor, "tolist", _TOLIST):
            out = None if function.__name__ == "copy_to_address" else function(*args)  # which has no address yet
            kept = [x if x is None else _alias(x) for x in tree_leaves(out)]
            graph.calls.append((function, tree_map_only(torch.Tensor, _alias, args), {}, kept, [out is not None]))
        return out

    return operation


def _wait(*_):
    raise NotReplayable("the model's code waits for the GPU")


class _Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.made = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in _WAITING:
            _wait()
        out, kwargs = func(*args, **kwargs or {}), kwargs or {}
        given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        is_new = [torch.is_tensor(x) and x.untyped_storage().data_ptr() not in given for x in tree_leaves(out)]
        is_idle = torch.Tag.inplace_view in func.tags or func.overloadpacket in _ALLOCATING
        if not is_idle and (func._schema.is_mutable or any(is_new)):
            call = tree_map_only(torch.Tensor, _alias, (args, kwargs, tree_leaves(out)))
            self.calls.append((func, *call, is_new))
            self.made += [x for x, new in zip(call[2], is_new, strict=True) if new and x.is_floating_point()]
        return out

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, kept, is_new in self.calls:
                for own, result, new in zip(kept, tree_leaves(func(*args, **kwargs)), is_new, strict=True):
                    if new:
                        own.copy_(result)


class Capturer:
    """As in a pool, a replay overwrites all that graphs have made, but for what was allocated at its capture."""

    def __init__(self, device):
        self.device, self.bytes, self._graphs = device, 0, []

    def unowned(self, x):
        return _alias(x)

    @contextlib.contextmanager
    def capturing(self):
        spared = {id(x) for each in self._graphs for x in each.made if _is_allocated(x)}
        self._graphs.append(graph := _Graph())

        def replay():
            with torch.inference_mode():
                for tensor in (x for each in self._graphs for x in each.made if id(x) not in spared):
                    tensor.fill_(torch.nan)
            graph.replay()

        with torch.random.fork_rng([]), mock.patch.object(torch.Tensor, "tolist", _wait), graph:
            yield replay
        self.bytes = max(self.bytes, sum(x.nbytes for x in graph.made))


class CapturerOfSteps(Capturer):
    """A real capture runs nothing. That shows only where work is not the same if it is done twice."""

    @contextlib.contextmanager
    def capturing(self):
        try:
            with _Writes() as writes, super().capturing() as replay:
                yield replay
        finally:
            for tensor, before in reversed(writes.undoings):
                tensor.copy_(before)
            for tensor in self._graphs[-1].made:
                tensor.fill_(torch.nan)


class _Writes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.undoings = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (aten.copy_, aten.add_, aten.mul_, aten.addcmul_, aten.index_copy_):
            self.undoings.append((args[0].data, args[0].clone()))
        return func(*args, **kwargs or {})


def _alias(x):
    """That does not count as holding it."""
    own = x.untyped_storage()
    own.aliases = getattr(own, "aliases", 0) + 1
    return x.data


def _is_allocated(x):
    own = x.untyped_storage()
    return torch._C._storage_Use_Count(own._cdata) > 1 + own.aliases
