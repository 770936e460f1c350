"""Runs a stand-in once, and finds from what its modules did which kinds of layer it has, and their leaves."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qtrain.engine.stand_in import StandIn
from qtrain.fused.attention import Attention
from qtrain.fused.by_document import ByDocument
from qtrain.fused.experts import Experts
from qtrain.fused.leaf import Call, Leaf, with_hidden
from qtrain.fused.linears import GatedMlp, Linear
from qtrain.fused.norms import RmsNorm
from qtrain.fused.recurrent import Recurrent
from qtrain.fused.split_rows import is_position_table
from qtrain.fused.state import LayerKind
from qtrain.fused.stock import Snapshot, Unknown, library_class
from qtrain.fused.swap import swap_forward
from qtrain.layers.experts.routers import router_linears
from qtrain.model_parts import ModelParts

Calls = Mapping[nn.Module, Call]


class Recognized(NamedTuple):
    kinds: tuple[LayerKind, ...]
    around_layers: dict[str, Leaf]
    position_tables: tuple[str, ...]
    mixers: list[dict[str, ByDocument]]  # of each kind: the last resort for each child that mixes tokens


def recognize(stand_in: StandIn, inputs: dict[str, Tensor]) -> Recognized:
    """Afterwards only the first layer of each kind does anything."""
    parts = ModelParts.of(stand_in.model)
    calls, alike = _trace(stand_in, parts, inputs)
    kinds, mixers = [], []
    with torch.no_grad():
        for indices in alike:
            first, *others = (parts.layers[index] for index in indices)
            children = {path: part for path, part in first.named_children() if part in calls}
            found = {
                path: ByDocument.recognize(part, calls[part], stand_in.originals[part])
                for path, part in children.items()
            }
            mixers.append({path: mixer for path, mixer in found.items() if mixer})
            kinds.append(LayerKind(tuple(indices), _leaves_of(first, calls, stand_in, mixers[-1]), {}))
            for layer in others:
                layer.like = calls[first].output
                swap_forward(layer, _skipping_forward)
        norms = {path: _norm(part, calls) for path, part in parts.decoder.named_children() if part in calls}
    tables = _position_tables(parts, calls, inputs["input_ids"].shape[1])
    return Recognized(tuple(kinds), {path: norm for path, norm in norms.items() if norm}, tables, mixers)


def _position_tables(parts: ModelParts, calls: Calls, length: int) -> tuple[str, ...]:
    outside = calls.keys() - set(parts.layer_list.modules())
    named = parts.decoder.named_modules()
    return tuple(path for path, part in named if part in outside and is_position_table(part, calls[part], length))


def _structure_of(module: nn.Module, originals: Mapping[nn.Module, nn.Module]) -> Iterator[Any]:
    for path, part in module.named_modules():
        kind, settings = Snapshot.of(originals[part])
        yield path, kind, tuple(settings.items()), tuple(weight.shape for weight in part.parameters(recurse=False))


def _trace(stand_in: StandIn, parts: ModelParts, inputs: dict[str, Tensor]) -> tuple[Calls, list[list[int]]]:
    """Each module's first call, and the layers of each kind."""
    calls: dict[nn.Module, Call] = {}
    kinds: dict[Any, list[int]] = {}

    def note(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        calls.setdefault(module, Call(args, kwargs, output))

    def once_for_its_kind(index: int, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        masks = [x for x in (*args[1:], *kwargs.values()) if torch.is_tensor(x) and x.ndim == 4]
        key = *_structure_of(layer, stand_in.originals), *(tuple(mask.flatten().tolist()) for mask in masks)
        if index not in (alike := kinds.setdefault(key, [])):
            alike.append(index)
        if index == alike[0]:
            return type(layer).forward(layer, *args, **kwargs)
        return with_hidden(args[0] if args else kwargs["hidden_states"], calls[parts.layers[alike[0]]].output)

    with contextlib.ExitStack() as undo, torch.no_grad():
        for module in parts.decoder.modules():
            undo.enter_context(module.register_forward_hook(note, with_kwargs=True))
        for index, layer in enumerate(parts.layers):
            layer.forward = partial(once_for_its_kind, index, layer)
            undo.callback(delattr, layer, "forward")
        parts.model(**inputs, use_cache=False)
    return calls, list(kinds.values())


def _skipping_forward(layer: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
    return with_hidden(args[0] if args else kwargs["hidden_states"], layer.like)


def _leaves_of(layer: nn.Module, calls: Calls, stand_in: StandIn, mixers: Mapping[str, ByDocument]) -> dict[str, Leaf]:
    """Code from outside the libraries might do what no probe shows, so it is never replaced."""
    routers = router_linears(layer)
    called = {path: part for path, part in layer.named_modules() if path and part in calls and path not in routers}
    linears = {path: part for path, part in called.items() if isinstance(part, nn.Linear) and calls[part].args}
    leaves: dict[str, Leaf | None] = dict(Linear.recognize(linears, calls))
    for path, part in called.items():
        if path not in leaves and library_class(part) is not Unknown:
            leaves[path] = (
                Experts.recognize(path, part, calls[part].args, calls[part].kwargs)
                or Attention.recognize(part, calls[part], stand_in.originals[part])
                or _norm(part, calls)
                or GatedMlp.recognize(path, part, calls)
            )
    for path, mixer in mixers.items():
        if not (mixer.reads_mask or leaves.get(path)):
            leaves[path] = Recurrent.recognize(stand_in.originals[called[path]]) or mixer
    return {path: leaf for path in called if (leaf := leaves.get(path))}


def _norm(module: nn.Module, calls: Calls) -> RmsNorm | None:
    return None if library_class(module) is Unknown else RmsNorm.recognize(module, calls[module])
