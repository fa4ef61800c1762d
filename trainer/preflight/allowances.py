"""What a trace cannot see. These are estimates on the safe side: none has been measured on a GPU yet."""

from dataclasses import dataclass

from trainer.allocator import HAS_EXPANDABLE_SEGMENTS
from trainer.memory.modulation import WINDOW_BYTES
from trainer.memory.settings import Settings
from trainer.preflight.target import Target
from trainer.preflight.usage import Usage

MIB = 1 << 20

_WORKSPACES = 192 * MIB
_COLLECTIVES = 600 * MIB
_SLACK = 0.02 if HAS_EXPANDABLE_SEGMENTS else 0.08
_AUTOCAST_SHARE_OF_ACTIVATIONS = 0.4
_PROCESS_RAM = {True: 1024 * MIB, False: 2560 * MIB}
"""Python, the libraries and the data in flight, by whether the run is on a CPU."""


@dataclass(frozen=True)
class Need:
    """A phase's traced usage, with the target's allowances."""

    usage: Usage
    allowances: dict[str, int]
    host_bytes: int
    """For all of a host's processes."""

    @property
    def device_bytes(self) -> int:
        return self.usage.tensor_bytes + sum(self.allowances.values())

    def as_json(self) -> dict[str, object]:
        sizes = {
            "tensor_bytes": self.usage.tensor_bytes,
            "device_bytes": self.device_bytes,
            "host_bytes": self.host_bytes,
        }
        return {**sizes, "parts": self.usage.parts, "allowances": self.allowances}

    def fits(self, target: Target) -> bool:
        return self.device_bytes <= target.budget and self.host_bytes <= target.ram


def need_of(usage: Usage, target: Target, settings: Settings, processes: int = 1, autocasts: bool = False) -> Need:
    is_cpu = target.card.is_cpu
    window = 2 * WINDOW_BYTES if settings.precompute_modulation else 0
    host = usage.host_bytes + _PROCESS_RAM[is_cpu] + window + (usage.tensor_bytes if is_cpu else 0)
    if is_cpu:
        return Need(usage, {}, host * target.local_processes)
    allowances = {
        "CUDA context": target.card.context_mib * MIB,
        "workspaces": _WORKSPACES + usage.convolution_bytes,
        "allocator slack": int(_SLACK * usage.tensor_bytes),
    }
    if autocasts:  # on CUDA it runs norms and softmax in fp32
        allowances["autocast"] = int(_AUTOCAST_SHARE_OF_ACTIVATIONS * usage.parts.get("activations", 0))
    if processes > 1:
        allowances["collectives"] = _COLLECTIVES
    return Need(usage, allowances, host * target.local_processes)


def allocator_budget(target: Target, processes: int = 1) -> int:
    """The part of the budget that goes through torch's allocator."""
    return target.budget - target.card.context_mib * MIB - (_COLLECTIVES if processes > 1 else 0)
