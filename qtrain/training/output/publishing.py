"""Puts a run's results at the top of its folder, and keeps any that a user has edited since the last time."""

import filecmp
import json
import logging
from pathlib import Path

from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.record import Record
from qtrain.durable import keep_a_copy, write_file, write_json
from qtrain.training.output import run_folder
from qtrain.training.output.evaluations import Evaluations
from qtrain.training.output.hashes import digest, files_in
from qtrain.training.output.run_folder import ADAPTER_CONFIG_FILE, CARD_FILE, CODEBOOK_FILE, STATE_FILE, last_checkpoint
from qtrain.training.output.settings_file import SETTINGS_FILE, read_settings_file
from qtrain.training.output.version import FORMAT_VERSION, check_version

logger = logging.getLogger(__name__)

_DIGESTS_FILE = ".published.json"  # the hash of everything that was ever published here
_ADAPTER_FILE = "adapter_model.safetensors"


def publish_adapter(checkpoint: Path, folder: Path) -> None:
    """Its configuration goes last, since PEFT takes a folder that has one for an adapter."""
    files = files_in(checkpoint)
    if (folder / CODEBOOK_FILE).exists() and not _have_one_adapter(checkpoint, folder):
        copy = keep_a_copy(folder / CODEBOOK_FILE, "outdated")
        (folder / CODEBOOK_FILE).unlink()
        logger.warning(f"{CODEBOOK_FILE} was made for the earlier adapter, and is now {copy.name}.")
    names = sorted(files.keys() - {STATE_FILE, SETTINGS_FILE, CARD_FILE}, key=lambda name: name == ADAPTER_CONFIG_FILE)
    publish(folder, {name: files[name] for name in names})


def publish(folder: Path, files: dict[str, bytes | Path]) -> None:
    # Recorded first, or a crash would make these look like a user's.
    known = _note_published(folder, {digest(content) for content in files.values()})
    for name, content in files.items():
        if (path := folder / name).exists() and digest(path) not in known:
            logger.warning(f"{path} had been edited; that version is now {keep_a_copy(path, 'edited').name}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content)


def latest_adapter(source: str) -> str:
    """A finished run that was taken further, and then stopped, still has its earlier adapter at the top."""
    folder = Path(source).expanduser()
    if not (checkpoint := last_checkpoint(folder)) or not (folder / _ADAPTER_FILE).is_file():
        return source
    settings = read_settings_file(path) if (path := folder / SETTINGS_FILE).is_file() else {}
    keeps_best = settings.get("keep_best") or settings.get("patience")
    if keeps_best and (best := run_folder.first_saved(folder, Evaluations.of(folder).best_first)):
        checkpoint = folder / f"checkpoint-{best}"
    if _have_one_adapter(checkpoint, folder) or _is_later(folder, checkpoint):
        return source
    logger.info(f"{source} went on after its adapter was published, so the adapter is that of {checkpoint.name}.")
    return str(checkpoint)


def _is_later(folder: Path, checkpoint: Path) -> bool:
    """The last checkpoint may have been removed, or the adapter replaced by hand."""
    if (record := Record.read(Folder(folder))) and record.step:
        return record.step >= int(checkpoint.name.removeprefix("checkpoint-"))
    return bool(published := _published_digests(folder)) and digest(folder / _ADAPTER_FILE) not in published


def adopt_published(folder: Path) -> None:
    """A folder may have results and no record of them. Those that its last checkpoint also has are not edits."""
    is_unnoted = (folder / ADAPTER_CONFIG_FILE).exists() and not _published_digests(folder)
    if is_unnoted and (checkpoint := last_checkpoint(folder)):
        _note_published(folder, {digest(path) for path in files_in(checkpoint).values()})


def _note_published(folder: Path, digests: set[str]) -> set[str]:
    known = _published_digests(folder) | digests
    write_json(folder / _DIGESTS_FILE, {"format_version": FORMAT_VERSION, "sha256": sorted(known)})
    return known


def _published_digests(folder: Path) -> set[str]:
    if not (path := folder / _DIGESTS_FILE).exists():
        return set()
    try:
        record = json.loads(path.read_bytes())
        version, digests = record["format_version"], set(map(str, record["sha256"]))
    except (ValueError, KeyError, TypeError):
        logger.warning(f"{path} is damaged, so earlier results may be taken for edited ones, and kept.")
        return set()
    check_version(version, path)
    return digests


def _have_one_adapter(first: Path, second: Path) -> bool:
    same, _, _ = filecmp.cmpfiles(first, second, [_ADAPTER_FILE], shallow=False)
    return bool(same)
