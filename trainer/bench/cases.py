"""Jobs on models with random weights, for the benchmark and the GPU checks."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from trainer.devices.backend import GIB
from trainer.devices.cards import typical_card, usable_bytes
from trainer.families.jobs import Job
from trainer.families.parts.autoencoder import Size
from trainer.models.model import Model
from trainer.models.synthetic import known_family, pooled_model, random_model
from trainer.preflight.planning.plan import Plan
from trainer.preflight.planning.planner import make_plan
from trainer.preflight.planning.target import Target
from trainer.preflight.workload import Workload
from trainer.recipe.reader import build_recipe

_LONG_RUN = 100_000


@dataclass(frozen=True)
class Case(Job):
    """A family's job, at full size or on a smaller model."""

    size: Size | None = None

    @classmethod
    def of(cls, job: Job) -> "Case":
        return cls(**vars(job))

    def but(self, **sections: dict[str, Any]) -> "Case":
        """Each keyword is merged into that section of its recipe."""
        merged = {name: {**self.sections.get(name, {}), **values} for name, values in sections.items()}
        return replace(self, sections={**self.sections, **merged})

    @property
    def matmul(self) -> str:
        kind = self.sections.get("memory", {}).get("matmul", "auto")
        return "exact" if kind == "auto" else kind

    def as_long_run(self) -> "Case":
        """So that `auto` tries all that it would for the most patient user."""
        return self.but(train={"steps": _LONG_RUN, "save_every": _LONG_RUN}, samples={"every": _LONG_RUN})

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
        is_a_card = not present.card.backend.shares_host_memory
        if budget is None and self.vram and is_a_card:
            budget = usable_bytes(typical_card(self.vram), self.vram)
        ram = int(self.ram * GIB) if self.ram and is_a_card else present.ram
        return make_plan(work, replace(present, budget=min(budget or present.budget, present.budget), ram=ram))


def stored_dtype(present: Target) -> torch.dtype:
    return torch.float32 if present.card.backend.is_fastest_in_fp32 else torch.bfloat16
