"""Finds the GGUF file, or the parts of one, that a path or a Hub id stands for."""

import importlib.util
import os
import re
from pathlib import Path

from qtrain.checkpoints.folder import CONFIG_FILES, Folder, at_revision, expand_home, split_revision
from qtrain.checkpoints.hub import pinned_revisions
from qtrain.errors import QtrainError

MAGIC = b"GGUF"

_PART = re.compile(r"-\d{5}-of-(?P<count>\d{5})\.gguf$")


def is_gguf(source: str | os.PathLike[str]) -> bool:
    """Whether `source` is a GGUF file, or a folder or repository that holds some and no config.json."""
    if _names_a_file(source := expand_home(source)):
        return source.lower().endswith(".gguf") or _starts_with_magic(source)
    folder = Folder(source).or_cache()
    return not any(map(folder.find, CONFIG_FILES)) and bool(_models_in(folder))


def require_gguf_package() -> None:
    """Call this before importing a module that needs it. Nothing else in qtrain does."""
    if importlib.util.find_spec("gguf") is None:
        raise QtrainError("GGUF files need the gguf package: pip install gguf")


@pinned_revisions()
def find_gguf(source: str | os.PathLike[str]) -> tuple[str, list[Path]]:
    """Returns a source that names the file itself, at its commit, and the paths of its parts: one, unless split."""
    if not _names_a_file(source := expand_home(source)):
        if len(models := _models_in(Folder(source).or_cache())) > 1:
            raise QtrainError(f"it holds {', '.join(models)}; choose one, as in {_inside(source, models[0])}")
        source = _inside(source, models[0])

    plain, revision = split_revision(source)
    if _is_on_hub(path := Path(plain)) or revision:
        folder, name = Folder(at_revision("/".join(path.parts[:2]), revision)), "/".join(path.parts[2:])
    elif path.is_file():
        folder, name = Folder(path.parent), path.name
    else:
        raise QtrainError("there is no such file")
    return at_revision(source, folder.commit), [_fetch(folder, part) for part in _parts(name)]


def _inside(source: str, name: str) -> str:
    plain, revision = split_revision(source)
    return at_revision(f"{plain.rstrip('/')}/{name}", revision)


def _names_a_file(source: str) -> bool:
    path = Path(split_revision(source)[0])
    could_be_repository = _is_on_hub(path) and len(path.parts) == 2
    return path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir() and not could_be_repository)


def _is_on_hub(path: Path) -> bool:
    return not path.is_absolute() and not path.parent.is_dir()


def _starts_with_magic(source: str) -> bool:
    """Ollama and the Hub's cache name their files by a hash."""
    with Path(source).open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _models_in(folder: Folder) -> list[str]:
    return sorted({_parts(name)[0] for name in folder.names() if name.lower().endswith(".gguf")})


def _parts(name: str) -> list[str]:
    if not (match := _PART.search(name)) or not (count := int(match["count"])):
        return [name]
    return [f"{name[: match.start()]}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _fetch(folder: Folder, name: str) -> Path:
    if path := folder.find(name):
        return path
    if _PART.search(name):
        raise QtrainError(f"the model is split, and its part {name} is missing")
    raise QtrainError(f"there is no such file; the GGUF files there are {', '.join(_models_in(folder)) or 'none'}")
