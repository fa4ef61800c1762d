"""The `preflight` command's work: a recipe that may have neither its weights nor its pictures yet."""

from dataclasses import dataclass, replace

from trainer.data.catalog import missing_sources, read_catalog
from trainer.engine.defaults import with_defaults
from trainer.models.opening import open_model
from trainer.preflight.data_check import data_lines
from trainer.preflight.plan import Plan
from trainer.preflight.planner import make_plan
from trainer.preflight.target import described_target
from trainer.preflight.workload import Workload
from trainer.recipe.schema import Recipe


@dataclass(frozen=True)
class Inquiry:
    work: Workload
    data_lines: list[str]
    notes: list[str]

    @classmethod
    def of(cls, recipe: Recipe, processes: int = 1) -> "Inquiry":
        model = open_model(recipe.model, recipe.base, planning=True)
        recipe = with_defaults(recipe, model.family)
        if absent := missing_sources(recipe):
            note = f"{', '.join(absent)} is not there yet, so this plans for the largest bucket."
            return cls(Workload.of(recipe, model, None, processes), [], [note])
        catalog = read_catalog(recipe, model.family.pixel_multiple, remember=False)
        return cls(Workload.of(recipe, model, catalog, processes), data_lines(catalog, recipe, model), [])

    def plan(self, card: str | None = None, vram: float | None = None, ram: float | None = None) -> Plan:
        """A size without a card stands for a typical one, whatever card the recipe names."""
        given = {"card": card or (vram and "auto"), "vram": vram, "ram": ram}
        work = self.work.with_memory(**{key: value for key, value in given.items() if value})
        target = described_target(work.recipe.memory, work.processes)
        plan = make_plan(work, target)
        no_gpu = ["No GPU was found, so this plans for the CPU. --vram 24 plans for a typical card of that size."]
        fell_back = target.card.is_cpu and work.recipe.memory.card == "auto"
        return replace(plan, notes=self.notes + no_gpu * fell_back + plan.notes)
