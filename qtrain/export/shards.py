"""Copies a checkpoint's weight files, one at a time and under their own names, with some tensors replaced."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.tensors import Tensors

# By the model's name for a tensor: those that take its place, by their names within its module.
Replacements = dict[str, dict[str, Tensor]]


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
            own = pending.pop(rename(name), None)
            tensors |= {name: stored.take(name)} if own is None else _beside(name, own)
        if path is paths[-1]:
            for name, own in pending.items():
                tensors |= _beside(name, own)
        _save_like(path, tensors, destination / path.name)
        homes |= dict.fromkeys(tensors, path.name)
        total += sum(tensor.nbytes for tensor in tensors.values())
    return {"metadata": {"total_size": total}, "weight_map": homes}


def index_name(folder: Folder, paths: Sequence[Path], own_stem: str) -> str | None:
    """Of the index that lists these files, if one does."""
    for stem in ("model", own_stem, "pytorch_model"):
        index = folder.read_json(name := f"{stem}{paths[0].suffix}.index.json") or {}
        if {Path(shard).name for shard in index.get("weight_map", {}).values()} == {path.name for path in paths}:
            return name
    return None


def _beside(name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name[: name.rfind(".") + 1] + key: tensor.contiguous() for key, tensor in tensors.items()}


def _save_like(original: Path, tensors: dict[str, Tensor], path: Path) -> None:
    if original.suffix == ".safetensors":
        save_file(tensors, path, safe_open(original, "pt").metadata() or {"format": "pt"})
    else:
        with path.open("wb") as file:  # given a path, torch would not say why a write failed
            torch.save(tensors, file)
