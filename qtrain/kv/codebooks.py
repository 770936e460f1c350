"""A model's codebooks, and their file. docs/kv-cache.md describes it."""

from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from qtrain.checkpoints.messages import brief_errors
from qtrain.durable import write_file
from qtrain.errors import QtrainError, located
from qtrain.kv.geometry import Geometry
from qtrain.kv.quantizer import by_head
from qtrain.kv.signature import Signature
from qtrain.kv.suitability import require_suitable

FORMAT_VERSION = 1
_KIND = "qtrain-kv-codebooks"
_ROPE = "before, channel i paired with i + head_dim / 2"
_SIGNATURE = "signature."  # begins the names of its tensors


class Codebooks(NamedTuple):
    keys: Tensor  # float16 [layers, G, E, c]
    values: Tensor
    geometry: Geometry
    signature: Signature | None = None  # which the first files of version 1 lack

    def save(self, path: Path) -> None:
        write_file(path, self.to_bytes())

    def to_bytes(self) -> bytes:
        sizes = self.geometry._asdict() | {"entries": self.keys.shape[2], "group_size": self.keys.shape[3]}
        fields = {"kind": _KIND, "format_version": FORMAT_VERSION, "rope": _ROPE} | sizes
        metadata = {name: str(value) for name, value in fields.items()}
        tensors = {"keys": self.keys, "values": self.values}
        if self.signature:
            tensors |= {_SIGNATURE + name: tensor for name, tensor in self.signature._asdict().items()}
        return safetensors.torch.save(tensors, metadata)

    @classmethod
    def read(cls, path: Path) -> Self:
        with located(path), brief_errors():
            if not path.is_file():
                fault = "is a folder" if path.is_dir() else "does not exist"
                raise QtrainError(f"this {fault}; name the file that qtrain calibrate-kv wrote")
            try:
                with safe_open(path, "pt") as file:
                    geometry = _geometry_in(file.metadata() or {})
                    keys, values = (file.get_tensor(name).clone() for name in ("keys", "values"))
                    names = [name for name in file.keys() if name.startswith(_SIGNATURE)]  # noqa: SIM118
                    recorded = {name.removeprefix(_SIGNATURE): file.get_tensor(name).clone() for name in names}
            except SafetensorError as error:
                raise QtrainError(f"this is damaged, or is no safetensors file: {error}") from error

            sizes = (len(keys), keys.shape[1] * keys.shape[3]) if keys.ndim == 4 else None
            if keys.shape != values.shape or sizes != (geometry.layers, geometry.kv_heads * geometry.head_dim):
                shapes = f"{list(keys.shape)} and {list(values.shape)}"
                raise QtrainError(f"this is damaged: codebooks of shapes {shapes} do not suit {geometry}")
            for codebooks in (keys, values):
                by_head(codebooks.flatten(0, 1), geometry.head_dim)
            signature = Signature.from_tensors(recorded, geometry.layers) if recorded else None
        return cls(keys.half(), values.half(), geometry, signature)

    def require_fit(self, model: nn.Module) -> None:
        if self.geometry != (needed := Geometry.of(model)):
            raise QtrainError(
                f"these codebooks were made for {self.geometry}, but this model has {needed}; "
                "make its own with qtrain calibrate-kv"
            )
        require_suitable(model)
        if self.signature and not self.signature.matches(model):
            raise QtrainError(
                "these codebooks were made for another model: this one has the same shape, but other keys and values; "
                "make its own with qtrain calibrate-kv"
            )


def _geometry_in(metadata: dict[str, str]) -> Geometry:
    if metadata.get("kind") != _KIND:
        raise QtrainError("this holds no KV codebooks; qtrain calibrate-kv makes them")
    if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
        raise QtrainError(f"this has format version {version}, but this release of qtrain reads {FORMAT_VERSION}")
    if metadata.get("rope") != _ROPE:
        raise QtrainError(f"its keys' RoPE is {metadata.get('rope')!r}, but qtrain codes them {_ROPE!r}")
    try:
        return Geometry(*(int(metadata[name]) for name in Geometry._fields))
    except (KeyError, ValueError) as error:
        raise QtrainError(f"this is damaged: its metadata lacks one of {', '.join(Geometry._fields)}") from error
