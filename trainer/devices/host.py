"""The RAM and disk that this machine has free right now."""

import shutil
from pathlib import Path

import psutil

# A control group's limit, its use, its file cache and the part of that which cannot be dropped,
# in version 2 and version 1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "file", "shmem"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache", "total_shmem"),
)
_COUNTS_READS = Path("/proc/self/io").exists()


def available_ram(root: Path = Path("/")) -> int:
    """The least that the system and this process's control groups leave. File cache counts as free."""
    available = psutil.virtual_memory().available
    membership = root / "proc/self/cgroup"
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in _lines(membership)]
    for controller, limit_file, usage_file, cache_key, shared_key in _CGROUP_FILES:
        for group in {parent for own in groups for parent in (own, *own.parents)}:
            folder = root / "sys/fs/cgroup" / controller / group
            limit, usage = _lines(folder / limit_file), _lines(folder / usage_file)
            if limit and usage and limit[0].isdigit():
                statistics = dict(line.split() for line in _lines(folder / "memory.stat"))
                droppable = int(statistics.get(cache_key, 0)) - int(statistics.get(shared_key, 0))
                available = min(available, int(limit[0]) - int(usage[0]) + droppable)
    return available


def anonymous_memory() -> int:
    """This process's memory, without the mapped files that the system can drop."""
    memory = psutil.Process().memory_info()
    return getattr(memory, "private", None) or memory.rss - getattr(memory, "shared", 0)


def bytes_read_from_disk() -> int:
    """By this process so far. Only Linux counts what mapped files take from the disk."""
    return psutil.Process().io_counters().read_bytes if _COUNTS_READS else 0


def free_disk(path: Path) -> int:
    return shutil.disk_usage(
        next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
    ).free


def _lines(path: Path) -> list[str]:
    return path.read_text().splitlines() if path.is_file() else []
