"""How many bytes this process can take, on the host and on a GPU."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil
import torch

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _Controller(NamedTuple):
    """What one version of cgroups calls things."""

    folder: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # in memory.stat. It counts as used, but the kernel drops it before it kills


_V1 = _Controller(
    "memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_V2 = _Controller("", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


def room_on_host() -> int:
    """This rank's share of what is free, within the limits that Slurm, Docker or Kubernetes may have set."""
    room = min([psutil.virtual_memory().available, *_room_in_cgroups()])
    return max(room, 0) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def room_on_gpu(device: torch.device) -> float:
    """Counting what torch already holds there."""
    unused, total = torch.cuda.mem_get_info(device)
    if is_integrated(device):  # CUDA takes the page cache for used, and a model's own files fill that
        unused = room_on_host()
    share = torch.cuda.get_per_process_memory_fraction(device.index)  # which takes no device without an index
    return min(unused + torch.cuda.memory_reserved(device), total * share)


def is_integrated(device: torch.device) -> bool:
    """Whether it is a GPU that shares one pool of memory with the host, as on a DGX Spark."""
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def _room_in_cgroups() -> Iterator[int]:
    """A limit binds all the groups below it. A container sees its own group as the root, and those above not at all."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            controller, own = _V1 if controllers else _V2, PurePosixPath(path.lstrip("/"))
            for group in (own, *own.parents):
                yield from _room_in(_CGROUP_ROOT / controller.folder / group, controller)


def _room_in(group: Path, controller: _Controller) -> list[int]:
    """Under each of its limits."""
    try:
        limits = [(group / name).read_text().strip() for name in controller.limits]
        usage = int((group / controller.usage).read_text())
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError:  # out of this process's sight, or its memory is not accounted
        return []
    used = usage - sum(int(counts.get(name, 0)) for name in controller.page_cache)
    return [int(limit) - used for limit in limits if limit != "max"]
