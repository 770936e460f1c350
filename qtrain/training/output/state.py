"""What a checkpoint holds besides the adapter, so that a resumed run makes the very same updates."""

import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from qtrain.distributed.agreement import from_every_rank
from qtrain.engine.engine import engine_of
from qtrain.errors import QtrainError, allocating
from qtrain.training.output.hashes import digest, files_in
from qtrain.training.output.run_folder import STATE_FILE, last_checkpoint
from qtrain.training.output.settings_file import SETTINGS_FILE
from qtrain.training.output.version import FORMAT_VERSION, check_version
from qtrain.training.strategies.base import MOMENTS, Strategy

_KEYS = {"step", "data", "optimizer", "scaler", "generators", "compute"}
_UNREADABLE = (OSError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile, zlib.error)
_MISSHAPEN = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def capture_state(
    strategy: Strategy, model: nn.Module, step: int, data: str, peak_bytes: int, packs: bool
) -> tuple[dict[str, Tensor], dict]:
    """The trained weights and the rest, as copies. Every rank must call this. The examples' order and the rate follow
    from `step`."""
    accelerator, generators = strategy.accelerator, {"cpu": torch.get_rng_state()}
    if accelerator.device.type == "cuda":
        generators["cuda"] = torch.cuda.get_rng_state(accelerator.device)
    weights, optimizer = strategy.gather()
    return weights, {
        "format_version": FORMAT_VERSION,
        "step": step,
        "data": data,
        "optimizer": optimizer,
        "scaler": accelerator.scaler.state_dict() if accelerator.scaler else None,
        "generators": from_every_rank(generators),
        "compute": _of_every_rank(engine.state_dict()) if (engine := engine_of(model)) else None,
        "peak_bytes": peak_bytes,
        "packs": packs,
    }


def _of_every_rank(own: dict) -> list[dict]:
    """Its hundreds of small tensors travel as arrays, which pickle many times faster."""
    arrays = from_every_rank(recursively_apply(Tensor.numpy, own))
    return recursively_apply(torch.from_numpy, arrays, test_type=lambda leaf: isinstance(leaf, np.ndarray))


def require_finite(weights: dict[str, Tensor], state: dict) -> None:
    """A finite gradient can still overflow a weight or its moments, which only the next loss would show."""
    moments = [each[key] for each in state["optimizer"]["state"].values() for key in MOMENTS]
    extremes = [end for tensor in (*weights.values(), *moments) for end in tensor.aminmax()]  # which keep a NaN
    if not torch.stack(extremes).isfinite().all():  # `isfinite` on them all would be half the time of a save
        raise QtrainError(
            f"step {state['step']}: the adapter or the optimizer has overflowed, so training stopped without saving "
            "them. Start a run with a lower learning_rate"
        )


def write_state(checkpoint: Path, state: dict) -> None:
    """Last, since it holds the other files' hashes. The settings have none: a user may correct a path in them."""
    hashes = {name: digest(path) for name, path in files_in(checkpoint).items() if name != SETTINGS_FILE}
    with (checkpoint / STATE_FILE).open("wb") as file:  # given a path, torch would not say why a write failed
        torch.save(state | {"files": hashes}, file)


def read_state(checkpoint: Path) -> dict:
    """Once all its files are known to be whole. The first checkpoints of version 1 lack `files` and `peak_bytes`."""
    with _blaming(path := checkpoint / STATE_FILE):
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not compare them
            if archive.testzip():
                raise _damaged(path)
        state: dict = {"files": {}, "peak_bytes": 0} | torch.load(path, map_location="cpu", weights_only=True)
        check_version(state.get("format_version"), path)
        if _KEYS - state.keys() or checkpoint.name != f"checkpoint-{state['step']:d}" or state["peak_bytes"] < 0:
            raise _damaged(path)
        present = files_in(checkpoint)
        for name, expected in state["files"].items():
            if name not in present or digest(present[name]) != expected:
                raise _damaged(checkpoint / name, checkpoint)
    return state


def check_state(state: dict, checkpoint: Path, data: str | None, processes: int, trained: list[nn.Parameter]) -> None:
    """`data` is the examples' fingerprint, or None if they may be others."""
    with _blaming(path := checkpoint / STATE_FILE):
        if data and state["data"] != data:
            raise QtrainError(
                f"cannot resume {checkpoint}: the training data is not what it was, or this release of qtrain reads "
                "it differently. To go on with it as `qtrain data` now shows it, pass --allow_other_data"
            )
        if (ranks := len(state["generators"])) != processes:
            raise QtrainError(f"cannot resume {checkpoint} on {processes} processes: it ran on {ranks}")
        if not _moments_fit(state["optimizer"]["state"], trained):
            raise _damaged(path)


def check_teacher(state: dict, checkpoint: Path, fingerprint: str | None) -> None:
    """Of its weights. The first checkpoints of version 1 lack the key, and had none."""
    if (before := state.get("teacher")) != fingerprint:
        had = "another teacher" if before and fingerprint else "a teacher" if before else "no teacher"
        raise QtrainError(f"cannot resume {checkpoint}: the run had {had}")


def could_pack(state: dict) -> bool:
    """Whether its model could when the run began. A state that does not say is from when all fused models could."""
    return bool(state.get("packs", state["compute"] is not None))


def sampled_base_of(adapter: Path) -> str | None:
    """The `sampled_digest` of its base, which is all that a run from before qtrain.json knows of that."""
    path = (last_checkpoint(adapter) or adapter) / STATE_FILE
    with suppress(QtrainError), _blaming(path):  # the adapter works without that file
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True).get("base")
    return None


def restore_state(strategy: Strategy, model: nn.Module, state: dict, checkpoint: Path) -> None:
    accelerator = strategy.accelerator
    with _blaming(checkpoint / STATE_FILE):
        strategy.load_optimizer_state(state["optimizer"])
        if accelerator.scaler and state["scaler"]:
            accelerator.scaler.load_state_dict(state["scaler"])
        if (engine := engine_of(model)) and state["compute"]:
            engine.load_state_dict(state["compute"][accelerator.process_index])
        elif engine:  # it began on the plain path
            engine.set_compute("exact")
        generators: dict[str, Tensor] = state["generators"][accelerator.process_index]
        torch.set_rng_state(generators["cpu"])
        if accelerator.device.type == "cuda" and "cuda" in generators:
            torch.cuda.set_rng_state(generators["cuda"], accelerator.device)


def _moments_fit(moments: dict[int, dict[str, Tensor]], trained: list[nn.Parameter]) -> bool:
    """The fused optimizer would read past the end of one that is too short."""
    fits = [own[key].shape == trained[index].shape for index, own in moments.items() for key in MOMENTS]
    return bool(fits) and all(fits)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        with allocating():
            yield
    except (QtrainError, PermissionError):
        raise
    except (*_UNREADABLE, *_MISSHAPEN) as error:
        raise _damaged(path) from error


def _damaged(path: Path, checkpoint: Path | None = None) -> QtrainError:
    name = (checkpoint or path.parent).name
    return QtrainError(f"{path} is missing or damaged; remove {name} to go back to an earlier one, or the start")
