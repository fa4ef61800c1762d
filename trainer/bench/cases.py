"""Jobs on models with random weights, for the benchmark and the GPU checks."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from trainer.families.base import Size
from trainer.models.model import Model
from trainer.models.synthetic import known_family, pooled_model, random_model
from trainer.preflight.cards import GIB, typical_card, usable_bytes
from trainer.preflight.plan import Plan
from trainer.preflight.planner import make_plan
from trainer.preflight.target import Target
from trainer.preflight.workload import Workload
from trainer.recipe.reader import build_recipe


@dataclass(frozen=True)
class Case:
    name: str
    architecture: str
    vram: float | None = None
    """A card of this size is imitated. None uses all that is free."""
    sections: dict[str, dict[str, Any] | str] = field(default_factory=dict)
    size: Size | None = None
    ram: float | None = None

    def model(self, dtype: torch.dtype) -> Model:
        return pooled_model(known_family(self.architecture, self.size), dtype)

    def plan(self, present: Target, budget: int | None = None, **memory: Any) -> Plan:
        """For the present card's speed and abilities, within the imitated card's memory."""
        values: dict[str, Any] = {"model": self.architecture, "output_dir": "unused", **self.sections}
        text = {"max_text_tokens": 64} if self.size else {}
        values["data"] = {"sources": [{"images": "unused"}], "buckets": False, **text, **values.get("data", {})}
        values["memory"] = {**values.get("memory", {}), **memory}
        family = known_family(self.architecture, self.size)
        work = Workload.of(build_recipe(values), random_model(family, stored_dtype(present)))
        if budget is None and self.vram and not present.card.is_cpu:
            budget = usable_bytes(typical_card(self.vram), self.vram)
        ram = int(self.ram * GIB) if self.ram and not present.card.is_cpu else present.ram
        return make_plan(work, replace(present, budget=min(budget or present.budget, present.budget), ram=ram))


def stored_dtype(present: Target) -> torch.dtype:
    return torch.float32 if present.card.is_cpu else torch.bfloat16
