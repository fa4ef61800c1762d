"""The card and the host that a plan is for."""

from dataclasses import dataclass

from trainer.devices import host
from trainer.devices.backend import GIB
from trainer.devices.cards import Card, named_card, typical_card, usable_bytes
from trainer.devices.device import Device
from trainer.devices.launch import devices_here
from trainer.errors import BadInput
from trainer.preflight.planning.calibration import calibrated
from trainer.recipe.schema import Memory

_SYSTEM_SHARE_OF_RAM = 0.1
_LEAST_SYSTEM_RAM = 1.5


@dataclass(frozen=True)
class Target:
    card: Card
    budget: int
    """Per card."""
    ram: int
    """Per host."""
    local_processes: int = 1
    free_disk: int | None = None
    """None when the run is not for this machine."""
    is_imitated: bool = False
    """Whether another card stands in for this one. That card's context and speed then say nothing of the plan."""


def described_target(memory: Memory, processes: int = 1) -> Target:
    """A named or typical card. With neither a name nor a size, the card that a run here would use."""
    ram = _ram(memory)
    if memory.card == "auto" and memory.vram == "auto":
        return _on_this_card(memory, devices_here()[0], ram, processes)
    card = typical_card(float(memory.vram)) if memory.card == "auto" else named_card(memory.card)
    if memory.vram != "auto":
        return Target(card, usable_bytes(card, memory.vram), ram, processes)
    return Target(card, ram if card.backend.shares_host_memory else int(card.usable * GIB), ram, processes)


def present_target(memory: Memory, device: Device, local_processes: int = 1) -> Target:
    """What is free now, capped by the recipe's `vram` and `ram`."""
    return _on_this_card(memory, device, min(_ram(memory), _ram(Memory())), local_processes)


def _on_this_card(memory: Memory, device: Device, ram: int, local_processes: int) -> Target:
    card, free = calibrated(device.card()), device.free_bytes()
    if memory.vram == "auto":
        return Target(card, ram if free is None else free, ram, local_processes)
    cap = usable_bytes(card, memory.vram)
    return Target(card, cap if free is None else min(free, cap), ram, local_processes)


def _ram(memory: Memory) -> int:
    """As with `vram`, a whole number is the installed size and a fraction is the budget itself."""
    if memory.ram == "auto":
        return host.available_ram() + host.anonymous_memory()
    if memory.ram != int(memory.ram):
        return int(memory.ram * GIB)
    if memory.ram <= _LEAST_SYSTEM_RAM:
        raise BadInput(f"{memory.ram:g} GB of RAM leaves nothing for a run.", "A fraction, such as 1.2, is a budget.")
    return int((memory.ram - max(_LEAST_SYSTEM_RAM, _SYSTEM_SHARE_OF_RAM * memory.ram)) * GIB)
