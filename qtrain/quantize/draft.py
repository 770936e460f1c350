"""A checkpoint that is being written. It gains a shard for each block, and takes its name only when it is whole."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.tensors import Tensors
from qtrain.durable import PARTIAL, rename_folder, staged_file, write_json
from qtrain.errors import QtrainError, writing

FORMAT_VERSION = 2
_JOB_FILE = "quantizing.json"


def unfinished_job(destination: Path) -> dict[str, Any]:
    """What an earlier run left of its settings, as this version would have written them."""
    folder = _folder_for(destination)
    job = (Folder(folder).read_json(_JOB_FILE) or {}) if any(folder.glob("*.safetensors")) else {}
    if job.get("format_version") == 1:  # when each method had only its own layout
        return job | {"format_version": 2, "layout": job.get("method")}
    return job


def _folder_for(destination: Path) -> Path:
    return destination.resolve().with_name(f"{destination.resolve().name}.unfinished")


class Draft:
    """`job` is all that the shards depend on. A draft that an earlier run of the same job left is taken up."""

    def __init__(self, destination: Path, job: dict[str, Any], shards: int) -> None:
        self._destination, self._shards = destination.resolve(), shards
        self.folder = _folder_for(destination)
        self._job = json.loads(json.dumps({"format_version": FORMAT_VERSION} | job))
        if not self.has_shard(0):
            if any(path.name != _JOB_FILE and path.suffix != PARTIAL for path in self.folder.glob("[!.]*")):
                raise QtrainError(f"{self.folder} is in the way of this run's unfinished work; move or delete it")
            return
        earlier = unfinished_job(destination)
        for name, value in self._job.items():
            if earlier.get(name) != value:
                raise QtrainError(
                    f"{self.folder} holds an unfinished run, in which {name} was {earlier.get(name)} and not {value}; "
                    "repeat that run's command to continue it, or delete that folder"
                )

    def has_shard(self, index: int) -> bool:
        return self._shard(index).exists()

    def read_shard(self, index: int, rename: Callable[[str], str] = str) -> Tensors:
        return Tensors.open([self._shard(index)], rename)

    def tensor_bytes(self, index: int) -> int:
        tensors = self.read_shard(index)
        return sum(tensors.take(name).nbytes for name in tensors.remaining())

    def write_shard(self, index: int, tensors: dict[str, Tensor]) -> None:
        if index == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(self.folder / _JOB_FILE, self._job)
        # Copied, since safetensors refuses tensors that share memory.
        own = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
        with writing(self._shard(index)), staged_file(self._shard(index)) as staging:
            save_file(own, staging, {"format": "pt"})

    def finish(self) -> None:
        """Index the shards, which must all be there, and give the folder its name."""
        shards = range(self._shards)
        homes = {name: self._shard(index).name for index in shards for name in self.read_shard(index).remaining()}
        index = {"metadata": {"total_size": sum(map(self.tensor_bytes, shards))}, "weight_map": homes}
        write_json(self.folder / "model.safetensors.index.json", index)
        rename_folder(self.folder, self._destination)
        (self._destination / _JOB_FILE).unlink()

    def _shard(self, index: int) -> Path:
        return self.folder / f"model-{index + 1:05}-of-{self._shards:05}.safetensors"
