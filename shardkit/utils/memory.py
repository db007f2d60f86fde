"""Measures the host and GPU memory that is available to a rank."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from pydantic import ByteSize, TypeAdapter, ValidationError

from shardkit.errors import ShardkitError

if TYPE_CHECKING:  # The prefetcher measures the host's memory before torch is imported.
    import torch

# Maps the controller ("" in cgroup v2) to its mount point, limit file, usage file and the
# statistics that count reclaimable page cache.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


@dataclass(frozen=True)
class MemoryInfo:
    """The free bytes of a memory pool. Ranks with the same `key` share the pool."""

    key: str
    label: str
    free_bytes: int


def get_gpu_memory(device: "torch.device") -> MemoryInfo:
    """Return the free memory of `device`, including unused blocks in torch's caching allocator."""
    import torch

    properties = torch.cuda.get_device_properties(device)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
    return MemoryInfo(str(properties.uuid), f"{device} ({properties.name})", free_bytes)


def get_smallest_gpu_capacity() -> int | None:
    """Return the total memory of the smallest visible GPU in bytes, or None if there is none."""
    import torch

    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return min((gpu.total_memory for gpu in gpus), default=None)


def parse_byte_count(parameter: str, size: int | str) -> int:
    """Return `size` in bytes. A string needs a unit, because "80" would be meant as gigabytes."""
    with suppress(ValidationError):
        if isinstance(size, int) or str(size).strip()[-1:].isalpha():
            return int(TypeAdapter(ByteSize).validate_python(str(size).strip()))
    raise ShardkitError(f"{parameter}={size!r} is not a size. Write it as 80GB or 24GiB.")


def get_host_memory(root: Path = Path("/")) -> MemoryInfo:
    """Return the host's available memory, or the remainder of a cgroup's limit if that is less."""
    memory = MemoryInfo(os.uname().nodename, "the host", psutil.virtual_memory().available)
    memberships = []
    with suppress(OSError):
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controller, cgroup in (line.split(":", 2) for line in memberships):
        if controller not in _CGROUP_FILES:
            continue
        mount, limit_file, usage_file, reclaimable_keys = _CGROUP_FILES[controller]
        cgroup_path = Path(cgroup.lstrip("/"))
        for level in [
            cgroup_path,
            *cgroup_path.parents,
        ]:  # The limit of every ancestor also applies.
            directory = root / "sys/fs/cgroup" / mount / level
            # The cgroup is not mounted here, or its limit is "max".
            with suppress(OSError, ValueError):
                stats = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                free_bytes = int((directory / limit_file).read_text()) - int(
                    (directory / usage_file).read_text()
                )
                free_bytes += sum(int(stats.get(name, 0)) for name in reclaimable_keys)
                if free_bytes < memory.free_bytes:
                    memory = MemoryInfo(
                        f"{memory.key}:{level}", "this container", max(free_bytes, 0)
                    )
    return memory
