"""Tells whether a run's files are still what it wrote."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_PIECES, _PIECE_BYTES = 256, 2**14


def digest(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sampled_digest(paths: Iterable[Path]) -> str:
    """Of evenly spaced pieces: a model's files are too large to read at each start, and another's differ throughout."""
    summary = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(size // _PIECES, _PIECE_BYTES)):
                file.seek(offset)
                summary.update(file.read(_PIECE_BYTES))
    return summary.hexdigest()


def files_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
