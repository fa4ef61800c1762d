"""What a trace cannot see. The device's backend gives the amounts."""

from dataclasses import dataclass

from trainer.devices.backend import MIB
from trainer.memory.modulation import WINDOW_BYTES
from trainer.memory.settings import Settings
from trainer.preflight.planning.target import Target
from trainer.preflight.trace.usage import Usage

MEASURED_EXCESS = "measured excess"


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
    backend = target.card.backend
    host = usage.host_bytes + backend.process_ram
    if settings.precompute_modulation:
        host += 2 * WINDOW_BYTES
    if backend.shares_host_memory:
        host += usage.tensor_bytes
    under_autocast = usage.parts.get("activations", 0) if autocasts else 0
    inside = backend.inside_allocator(usage.tensor_bytes, usage.convolution_bytes, under_autocast)
    if excess := target.card.calibration.excess_bytes(usage.tensor_bytes + sum(inside.values())):
        inside[MEASURED_EXCESS] = excess
    return Need(usage, outside_allocator(target, processes) | inside, host * target.local_processes)


def outside_allocator(target: Target, processes: int = 1) -> dict[str, int]:
    return target.card.backend.outside_allocator(target.card.context_mib * MIB, processes)


def allocator_budget(target: Target, processes: int = 1) -> int:
    """The part of the budget that goes through torch's allocator."""
    return target.budget - sum(outside_allocator(target, processes).values())
