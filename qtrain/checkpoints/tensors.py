"""A checkpoint's tensors by name, read one at a time from a single file or from shards."""

import functools
import json
import pickle
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.holes import Span, refuse_holes
from qtrain.checkpoints.messages import library_errors_as
from qtrain.errors import QtrainError

_SUFFIXES = (".safetensors", ".bin", ".pt")
_NOT_WEIGHTS = ("adapter_", "training_args", "optimizer", "scheduler")
_LARGEST_HEADER = 100_000_000  # bytes; safetensors' own limit
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

Shapes = dict[str, tuple[int, int]]  # each linear layer's `[out, in]`


class Tensors:
    """Each tensor is taken once, so what remains at the end is what the model had no place for."""

    def __init__(self, readers: dict[str, Callable[[], Tensor]]) -> None:
        self._readers = readers

    @classmethod
    def open(cls, files: Iterable[Path], rename: Callable[[str], str] = str) -> Self:
        readers: dict[str, Callable[[], Tensor]] = {}
        for path in files:
            for name, read in _readers(path).items():
                if (first := readers.setdefault(rename(name), read)) is not read and not _are_same(first(), read()):
                    raise QtrainError(f"{name} is stored twice with different values, the second time in {path.name}")
        return cls(readers)

    @classmethod
    def of(cls, tensors: dict[str, Tensor]) -> Self:
        return cls({name: tensor.detach for name, tensor in tensors.items()})

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def holds_packed(self, module: str, *keys: str) -> bool:
        """Whether `module` is quantized, and not left dense. One of a format's tensors is enough to tell."""
        if not (found := [name for key in keys if (name := f"{module}.{key}") in self]):
            return False
        if f"{module}.weight" in self:
            raise QtrainError(f"{found[0]} is in the checkpoint, but so is {module}.weight")
        return True

    def tie(self, names: Sequence[str]) -> None:
        """Let each name be taken on its own, although the checkpoint may hold their one tensor under only one."""
        if stored := [self._readers[name] for name in names if name in self]:
            self._readers = dict.fromkeys(names, stored[0]) | self._readers

    def add(self, name: str, tensor: Tensor) -> None:
        self._readers[name] = tensor.detach

    def combine(self, names: Sequence[str], makers: Mapping[str, Callable[..., Tensor]]) -> None:
        """Replace `names` by tensors that are made from theirs as they are read."""
        readers = list(map(self._reader, names))
        for name in names:
            del self._readers[name]

        def made(make: Callable[..., Tensor]) -> Tensor:
            return make(*(read() for read in readers))

        self._readers |= {name: functools.partial(made, make) for name, make in makers.items()}

    def peek(self, name: str) -> Tensor:
        return self._reader(name)()

    def take(self, name: str) -> Tensor:
        tensor = self.peek(name)
        del self._readers[name]
        return tensor

    def take_optional(self, name: str) -> Tensor | None:
        return self.take(name) if name in self else None

    def drop_spare_bias(self, module: str) -> None:
        """Early AutoGPTQ stored zeros for every layer that has no bias."""
        if (spare := self.take_optional(name := f"{module}.bias")) is not None and spare.any():
            raise QtrainError(f"{name} is not zero, but the model that config.json describes has no bias there")

    def take_exactly(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        if (tensor := self.take_shaped(name, shape)).dtype != dtype:
            raise QtrainError(f"{name} is {tensor.dtype}, not {dtype}")
        return tensor

    def take_shaped(self, name: str, shape: Sequence[int]) -> Tensor:
        if (tensor := self.take(name)).shape != tuple(shape):
            raise QtrainError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor

    def take_any_floats(self, name: str, shape: Sequence[int]) -> Tensor:
        """For a caller that looks for NaN and infinity itself, on a faster device."""
        if (tensor := self.take_shaped(name, shape)).dtype not in _FLOATS:
            raise QtrainError(f"{name} is {tensor.dtype}, a storage that qtrain does not read")
        return tensor

    def take_floats(self, name: str, shape: Sequence[int]) -> Tensor:
        if not is_finite(tensor := self.take_any_floats(name, shape)):
            raise QtrainError(f"{name} holds NaN or infinity; the checkpoint is damaged")
        return tensor

    def take_reals(self, name: str, shape: Sequence[int]) -> Tensor:
        """As float32."""
        return self.take_floats(name, shape).float()

    def remaining(self) -> list[str]:
        return sorted(self._readers)

    def _reader(self, name: str) -> Callable[[], Tensor]:
        if name not in self._readers:
            raise QtrainError(f"the checkpoint has no tensor {name}")
        return self._readers[name]


def is_finite(tensor: Tensor) -> bool:
    """By its extremes, which a NaN takes over. On a CPU that is 20 times as fast as `isfinite`."""
    return not tensor.numel() or all(extreme.isfinite() for extreme in tensor.aminmax())


def weight_files(folder: Folder, own_stem: str | None = None) -> list[Path]:
    """The files of the first usual name that exists, or else the folder's only checkpoint file."""
    stems = dict.fromkeys(["model", own_stem or "model", "pytorch_model"])
    known = folder.or_cache()
    for suffix in _SUFFIXES:
        for stem in stems:
            if path := known.find(stem + suffix):
                return [path]
            if (index := known.read_json(f"{stem}{suffix}.index.json")) is not None:
                return _shards(folder, f"{stem}{suffix}.index.json", index.get("weight_map"))

    names = [name for name in known.names() if name.endswith(_SUFFIXES) and not name.startswith(_NOT_WEIGHTS)]
    if len(names) == 1 and (path := known.find(names[0])):
        return [path]
    if not names:
        raise QtrainError("there is no weights file (model.safetensors, its index, or pytorch_model.bin)")
    raise QtrainError(f"cannot tell which of {', '.join(names)} holds the weights; name it model.safetensors")


def _shards(folder: Folder, index_name: str, weight_map: object) -> list[Path]:
    if not isinstance(weight_map, dict):
        raise QtrainError(f"{index_name} has no weight_map")
    paths = []
    for name in sorted(set(map(str, weight_map.values()))):
        if (path := folder.find(name)) is None:
            raise QtrainError(f"{index_name} names the shard {name}, which is missing")
        paths.append(path)
    return paths


def _readers(path: Path) -> dict[str, Callable[[], Tensor]]:
    if path.suffix != ".safetensors":
        return {name: tensor.detach for name, tensor in _unpickled(path).items()}
    try:
        file = safe_open(path, "pt")  # which checks every size in the header against the file's
    except (SafetensorError, OSError) as error:
        raise QtrainError(f"{path.name} is damaged or incomplete: {_where_it_ends(path) or error}") from error
    _check_for_holes(path.absolute(), path.stat().st_ctime_ns, path.stat().st_size)

    def read(name: str) -> Tensor:
        with library_errors_as(f"{name} cannot be read from {path.name}"):
            return file.get_tensor(name)

    return {name: functools.partial(read, name) for name in file.keys()}  # noqa: SIM118 (not a dict)


def _are_same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _unpickled(path: Path) -> dict[str, Tensor]:
    with library_errors_as(damaged := f"{path.name} is damaged or incomplete"):
        try:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            raise QtrainError(
                f"{path.name} is damaged or holds more than tensors; qtrain runs no pickled code"
            ) from error
        except (OSError, zipfile.BadZipFile) as error:
            raise QtrainError(f"{damaged}: {error}") from error
    if not isinstance(state, dict):
        raise QtrainError(f"{path.name} does not hold named tensors")
    tensors = {str(name): tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}
    for name, tensor in tensors.items():
        # With strides of 0, or no storage, a few bytes can claim any shape.
        if tensor.layout != torch.strided or tensor.is_meta or tensor.nbytes > tensor.untyped_storage().nbytes():
            raise QtrainError(f"{name} has shape {list(tensor.shape)}, but {path.name} does not hold that many values")
    return tensors


@functools.lru_cache(maxsize=256)
def _check_for_holes(path: Path, *version: int) -> None:
    """Cached, since quantizing opens the shards anew for each layer."""
    refuse_holes(path, _spans(path))


def _where_it_ends(path: Path) -> str | None:
    """For a safetensors file that was cut off after its header. The library does not say where."""
    size = path.stat().st_size
    try:
        lost = sorted((span.end, span.name) for span in _spans(path) if span.end > size)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):  # the header itself is damaged
        return None
    return f"it is cut off in the tensor {lost[0][1]}, after {size:,} of {lost[-1][0]:,} bytes" if lost else None


def _spans(path: Path) -> list[Span]:
    """From a safetensors header. The library does not give the offsets."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(length, _LARGEST_HEADER)))
    return [
        Span(name, entry["shape"], *(8 + length + offset for offset in entry["data_offsets"]))
        for name, entry in entries.items()
        if name != "__metadata__"
    ]
