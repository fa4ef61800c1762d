"""The planner's answer."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from trainer.devices.backend import GIB
from trainer.memory.settings import LOSSLESS, Settings
from trainer.preflight.planning.allowances import Need
from trainer.preflight.planning.basis import basis
from trainer.preflight.planning.target import Target
from trainer.preflight.workload import Workload
from trainer.recipe.schema import Memory

PHASES = ("class_images", "encode_text", "encode_images", "load", "train", "sample", "save")


@dataclass(frozen=True)
class Shortfall:
    phase: str
    resource: str
    nbytes: int

    def __str__(self) -> str:
        return f"the {self.phase} phase needs {size_text(self.nbytes)} more {self.resource}"


def shortfalls(phases: dict[str, Need], target: Target) -> list[Shortfall]:
    """Negative where there is room to spare."""
    device = [Shortfall(name, "device memory", need.device_bytes - target.budget) for name, need in phases.items()]
    return device + [Shortfall(name, "host RAM", need.host_bytes - target.ram) for name, need in phases.items()]


@dataclass(frozen=True)
class Plan:
    work: Workload
    target: Target
    settings: Settings
    phases: dict[str, Need] = field(default_factory=dict)
    blocks: int = 0
    step_seconds: float = 0.0
    total_seconds: float = 0.0
    disk: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    int8_step_seconds: float | None = None
    """What `matmul: int8` would make of an exact plan's step, where it is on offer."""

    @property
    def shortfall(self) -> Shortfall | None:
        real = (each for each in shortfalls(self.phases, self.target) if each.nbytes > 0)
        return max(real, key=lambda each: each.nbytes, default=None)

    @property
    def fits(self) -> bool:
        return self.shortfall is None

    @property
    def lossy(self) -> list[str]:
        unused = "quantize" if self.work.recipe.method == "full" else "master_weights"
        return [key for key, exact in LOSSLESS.items() if key != unused and getattr(self.settings, key) != exact]

    @property
    def memory(self) -> Memory:
        """The recipe's section with no `auto` left. What the user set stands as they wrote it."""
        given, values = self.work.recipe.memory, asdict(self.settings)
        for key in ("checkpointing", "streamed_blocks"):
            values[key] = "all" if values[key] >= self.blocks > 0 else values[key]
        values["checkpointing"] = values["checkpointing"] or "none"
        values |= {"vram": _as_budget(self.target.budget), "ram": _as_budget(self.target.ram)}
        values["card"] = self.target.card.like or self.target.card.name
        kept = {key for key in ("vram", "ram", "checkpointing", "streamed_blocks") if getattr(given, key) != "auto"}
        return Memory(**values | {key: getattr(given, key) for key in kept})

    def as_json(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "card": self.target.card.name,
            "gpus": self.work.processes,
            "budget_bytes": self.target.budget,
            "ram_budget_bytes": self.target.ram,
            "lossy": self.lossy,
            "memory": self.memory.model_dump(),
            "phases": {name: need.as_json() for name, need in self.phases.items()},
            "basis": {
                name: {"value": figure.value, "is_measured": figure.is_measured}
                for name, figure in basis(self.target.card, self.settings).items()
            },
            "disk_bytes": self.disk,
            "step_seconds": self.step_seconds,
            "int8_step_seconds": self.int8_step_seconds,
            "total_seconds": self.total_seconds,
            "shortfall": self.shortfall and asdict(self.shortfall),
            "notes": self.notes,
        }


@dataclass(frozen=True)
class Planned:
    """The event of a run having a plan."""

    plan: Plan


def size_text(nbytes: float) -> str:
    return f"{nbytes / GIB:.2f} GiB" if nbytes >= GIB / 10 else f"{nbytes / 2**20:.1f} MiB"


def _as_budget(nbytes: int) -> float:
    """Rounded up a hair, and never whole, since a whole number would mean a card's size."""
    gib = math.ceil(nbytes / GIB * 1e6) / 1e6
    return gib + 1e-6 if gib == int(gib) else gib
