"""The one format version of a run's settings, state, metrics and record of what it published."""

from pathlib import Path

from qtrain.errors import QtrainError

FORMAT_VERSION = 1


def check_version(version: object, path: Path) -> None:
    if version is None:
        raise QtrainError(f"{path} has no format_version, so it is damaged or was not written by qtrain")
    if version != FORMAT_VERSION:
        raise QtrainError(f"{path} has format version {version}, but this release of qtrain reads {FORMAT_VERSION}")
