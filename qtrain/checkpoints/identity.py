"""What tells one base from another, wherever its files lie: its weights, its config and its tokenizer."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, Self

import torch
import xxhash

from qtrain.checkpoints.checkpoint import Checkpoint
from qtrain.checkpoints.config import QUANTIZATION_KEYS, build_config
from qtrain.checkpoints.tensors import Tensors

# People edit these, and saving rewrites them, but no logit depends on them.
_INERT = {"transformers_version", "architectures", "auto_map", "dtype", "torch_dtype", "use_cache"}
_INERT |= {"bos_token_id", "eos_token_id", "pad_token_id", "initializer_range", "meta"}
_READERS = 8  # threads; more would only wait for the disk

# By the files' versions, since a command may load its base several times.
_fingerprints: dict[tuple[tuple[int, ...], ...], str] = {}


@dataclass(frozen=True)
class Identity:
    weights: str
    config: dict[str, Any]
    tokenizer: str | None  # None where the checkpoint has none

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        tokenizer = checkpoint.stored_tokenizer()
        config = _essentials(json.loads(json.dumps(checkpoint.stored_config())))
        return cls(_fingerprint(checkpoint), config, xxhash.xxh3_128_hexdigest(tokenizer) if tokenizer else None)

    def differences(self, now: Self, with_tokenizer: bool) -> Iterator[str]:
        """In words."""
        if self.weights != now.weights:
            yield "its weights are others"
        if self.config != now.config:
            before, after = _spelt_out(self.config), _spelt_out(now.config)
            for name in sorted(before.keys() | after.keys()):
                if before.get(name) != after.get(name):
                    yield f"its config's {name} was {before.get(name)} and is now {after.get(name)}"
        if with_tokenizer and self.tokenizer and self.tokenizer != now.tokenizer:
            yield "its tokenizer is another"


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Of every byte, since a tuned model may differ in one tensor. By tensor, so that the sharding does not count."""
    stats = [path.stat() for path in checkpoint.weight_files()]
    versions = tuple((stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)
    if versions not in _fingerprints:
        tensors = checkpoint.stored_tensors()
        with ThreadPoolExecutor(_READERS) as pool:
            digests = pool.map(lambda name: _digest(tensors, name), tensors.remaining())
            _fingerprints[versions] = xxhash.xxh3_128_hexdigest(b"".join(digests))
    return _fingerprints[versions]


def _digest(tensors: Tensors, name: str) -> bytes:
    digest = xxhash.xxh3_128(name.encode(errors="replace"))
    digest.update(tensors.peek(name).contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _essentials(fields: dict[str, Any]) -> dict[str, Any]:
    """Without the paths of the machine that wrote it, too: an adapter's record gets uploaded."""
    return {
        name: _essentials(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name not in _INERT and not name.startswith("_") and not _is_full_path(value)
    }


def _is_full_path(value: object) -> bool:
    return isinstance(value, str) and (PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute())


def _spelt_out(fields: dict[str, Any]) -> dict[str, Any]:
    """With this release of transformers' defaults and names, so that a config which was only saved again is equal."""
    quantization = {name: fields[name] for name in QUANTIZATION_KEYS if name in fields}
    config = build_config({name: value for name, value in fields.items() if name not in quantization})
    return dict(_flattened(_essentials(json.loads(config.to_json_string(use_diff=False)) | quantization)))


def _flattened(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        yield from _flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]
