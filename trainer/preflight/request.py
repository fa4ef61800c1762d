"""The `preflight` command's work: a recipe that may have neither its weights nor its pictures yet."""

from dataclasses import dataclass, replace

from trainer.data.catalog import missing_sources
from trainer.data.reading import Reading
from trainer.engine.defaults import with_defaults
from trainer.models.editing import ready_to_train_on
from trainer.models.opening import open_model
from trainer.models.training_adapter import with_training_adapter
from trainer.preflight.data_check import check_data, data_lines
from trainer.preflight.planning.plan import Plan
from trainer.preflight.planning.planner import make_plan
from trainer.preflight.planning.target import described_target
from trainer.preflight.workload import ASSUMED_PICTURES, Workload
from trainer.recipe.epochs import counts_epochs
from trainer.recipe.schema import Recipe


@dataclass(frozen=True)
class Request:
    work: Workload
    data_lines: list[str]
    notes: list[str]

    @classmethod
    def of(cls, recipe: Recipe, processes: int = 1, begun: Reading | None = None) -> "Request":
        """`begun` is how the run in the recipe's output_dir read its data, if there is one."""
        model = open_model(recipe.model, recipe.base, planning=True)
        recipe, model = with_training_adapter(with_defaults(recipe, model.family), model, planning=True)
        model = ready_to_train_on(recipe, model)
        if absent := missing_sources(recipe):
            note = f"{', '.join(absent)} is not there yet, so this plans for the largest bucket."
            if counts_epochs(recipe):
                note += f" Epochs are counted as if each source had {ASSUMED_PICTURES} pictures."
            if recipe.samples.prompts is None:  # The pictures will give some.
                recipe = recipe.but(samples=recipe.samples.but(prompts=["a prompt"]))
            if not all(path.exists() for path in recipe.samples.references or ()):
                recipe = recipe.but(samples=recipe.samples.but(references=None))
            return cls(Workload.of(recipe, model, None, processes), [], [note, *model.notes])
        catalog = check_data(recipe, model, remember=False, begun=begun)
        lines = data_lines(catalog, recipe, model)
        return cls(Workload.of(recipe, model, catalog, processes), lines, list(model.notes))

    def plan(self, card: str | None = None, vram: float | None = None, ram: float | None = None) -> Plan:
        """A size without a card stands for a typical one, whatever card the recipe names."""
        given = {"card": card or (vram and "auto"), "vram": vram, "ram": ram}
        work = self.work.with_memory(**{key: value for key, value in given.items() if value})
        target = described_target(work.recipe.memory, work.processes)
        plan = make_plan(work, target)
        notes = list(self.notes)
        if target.card.backend.shares_host_memory and work.recipe.memory.card == "auto":
            notes.append(
                "No GPU was found, so this plans for the CPU. --vram 24 plans for a typical card of that size."
            )
        return replace(plan, notes=notes + plan.notes)
