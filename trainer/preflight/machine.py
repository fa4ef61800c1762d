"""What this machine has free right now."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from trainer.errors import BadInput
from trainer.preflight.cards import GIB, Card, card_like

# A control group's limit, its use, its file cache and the part of that which cannot be dropped,
# in version 2 and version 1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "file", "shmem"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache", "total_shmem"),
)


@dataclass(frozen=True)
class Gpu:
    card: Card
    free: int


def read_gpu(index: int) -> Gpu:
    """Through NVML, which creates no CUDA context. The UUID finds the card whatever order CUDA lists them in."""
    import pynvml

    properties = torch.cuda.get_device_properties(index)
    _check_supported(properties.name, properties.major, properties.minor)
    try:
        pynvml.nvmlInit()
        free = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")).free
    except pynvml.NVMLError:  # a MIG slice, or a card that shares the host's memory
        with torch.cuda.device(index):
            free = torch.cuda.mem_get_info(index)[0]
    return Gpu(card_like(properties.name, properties.total_memory / GIB, bf16=properties.major >= 8), free)


def wants_gpu() -> bool:
    """False when there is none or the launch asks for the CPU. A GPU that torch cannot see is an error."""
    asks_for_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
    if asks_for_cpu or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if not torch.cuda.is_available() and _driver_sees_a_gpu():
        raise BadInput(
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it.",
            "Install a CUDA build of torch that suits the driver (https://pytorch.org/get-started). "
            "To use the CPU on purpose, launch with accelerate_configs/cpu.yaml.",
        )
    return torch.cuda.is_available()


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


def free_disk(path: Path) -> int:
    return shutil.disk_usage(
        next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
    ).free


def _check_supported(name: str, major: int, minor: int) -> None:
    built = [
        (kind, int(number.rstrip("af"))) for kind, _, number in (a.partition("_") for a in torch.cuda.get_arch_list())
    ]
    capability = 10 * major + minor
    # Machine code runs on later cards of its generation, and PTX on any later card.
    if not any(number <= capability and (kind == "compute" or number // 10 == major) for kind, number in built):
        raise BadInput(
            f"torch {torch.__version__} has no kernels for the {name} (compute capability {major}.{minor}).",
            "Install a build that has them (https://pytorch.org/get-started): an older CUDA for an older card, "
            "a newer one for a newer card.",
        )


def _driver_sees_a_gpu() -> bool:
    import pynvml

    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetCount() > 0
    except pynvml.NVMLError:
        return False


def _lines(path: Path) -> list[str]:
    return path.read_text().splitlines() if path.is_file() else []
