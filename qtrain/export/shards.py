"""Writes weight files one at a time: new ones, or a checkpoint's own with some tensors replaced."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.tensors import Tensors
from qtrain.durable import write_json

# By the model's name for a tensor: those that take its place, by their names within its module.
Replacements = dict[str, dict[str, Tensor]]


_SHARD_BYTES = 5 * 10**9


def write_shards(groups: Iterable[dict[str, Tensor]], destination: Path) -> None:
    """Under transformers' names, with an index if there are several. Only one file's tensors are held at a time."""
    shards: list[dict[str, int]] = []
    held: dict[str, Tensor] = {}

    def flush() -> None:
        save_file(held, destination / f"{len(shards)}.partial", {"format": "pt"})
        shards.append({name: tensor.nbytes for name, tensor in held.items()})
        held.clear()

    size = 0
    for name, tensor in itertools.chain.from_iterable(map(dict.items, groups)):
        if (size := size + tensor.nbytes) > _SHARD_BYTES and held:
            flush()
            size = tensor.nbytes
        held[name] = tensor.contiguous()
    flush()

    homes: dict[str, str] = {}
    for index, shard in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        (destination / f"{index}.partial").rename(destination / file)
        homes |= dict.fromkeys(shard, file)
    if shards[1:]:
        total = sum(sum(shard.values()) for shard in shards)
        write_json(destination / "model.safetensors.index.json", _index(homes, total))


def copy_shards(
    paths: Sequence[Path], rename: Callable[[str], str], replacements: Replacements, destination: Path
) -> dict[str, Any]:
    """Return the content of an index. A replacement for a tensor that no file holds joins the last."""
    pending, total = dict(replacements), 0
    homes: dict[str, str] = {}
    for path in paths:
        stored = Tensors.open([path])
        tensors: dict[str, Tensor] = {}
        for name in stored.remaining():
            own = pending.pop(renamed := rename(name), None)
            # Granite stores `experts.down_proj` as `output_linear.weight`, and so has no name for the experts.
            place = name if name.rpartition(".")[2] == renamed.rpartition(".")[2] else renamed
            tensors |= {name: stored.take(name)} if own is None else _beside(place, own)
        if path is paths[-1]:
            for name, own in pending.items():
                tensors |= _beside(name, own)
        _save_like(path, tensors, destination / path.name)
        homes |= dict.fromkeys(tensors, path.name)
        total += sum(tensor.nbytes for tensor in tensors.values())
    return _index(homes, total)


def index_name(folder: Folder, paths: Sequence[Path], own_stem: str) -> str | None:
    """Of the index that lists these files, if one does."""
    for stem in ("model", own_stem, "pytorch_model"):
        index = folder.read_json(name := f"{stem}{paths[0].suffix}.index.json") or {}
        if {Path(shard).name for shard in index.get("weight_map", {}).values()} == {path.name for path in paths}:
            return name
    return None


def _index(homes: dict[str, str], total: int) -> dict[str, Any]:
    return {"metadata": {"total_size": total}, "weight_map": homes}


def _beside(name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name[: name.rfind(".") + 1] + key: tensor.contiguous() for key, tensor in tensors.items()}


def _save_like(original: Path, tensors: dict[str, Tensor], path: Path) -> None:
    if original.suffix == ".safetensors":
        save_file(tensors, path, safe_open(original, "pt").metadata() or {"format": "pt"})
    else:
        with path.open("wb") as file:  # given a path, torch would not say why a write failed
            torch.save(tensors, file)
