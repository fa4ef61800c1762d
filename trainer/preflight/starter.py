"""The `init` command's work: a first recipe for a folder of pictures."""

from pathlib import Path

from trainer.data.survey import survey
from trainer.engine.defaults import with_defaults
from trainer.events import say
from trainer.families.base import Family
from trainer.families.registry import DEFAULT_MODEL
from trainer.models.opening import open_model
from trainer.models.training_adapter import adapter_name
from trainer.models.variants import MayBeDistilled
from trainer.recipe.reader import build_recipe
from trainer.recipe.schema import Base
from trainer.recipe.starter import starter_output_dir, starter_recipe


def first_recipe(photos: Path, prompt: str | None, model: str | None) -> str:
    """The recipe's text. Refuses a folder that could not be trained on, and needs no weights."""
    model = model or DEFAULT_MODEL
    source = {"images": photos, "prompt": prompt}
    draft = build_recipe({"model": model, "output_dir": starter_output_dir(photos), "data": {"sources": [source]}})
    try:
        family = open_model(draft.model, planning=True).family
        remarks = _on_distillation(family)
    except MayBeDistilled:  # Either has the same licence and sizes. `train` asks until the recipe says.
        family = open_model(draft.model, Base(distilled=False), planning=True).family
        remarks = [
            "Its files do not tell whether it is step-distilled (Turbo). Say true or false, or `train` will ask:",
            "base: {distilled: true}",
        ]
    if family.licence:
        remarks.insert(0, f"Licence: {family.licence}")
    recipe, catalog = survey(with_defaults(draft, family), family.pixel_multiple)
    if not prompt and (guessed := recipe.data.sources[0].prompt):
        say(f"Pictures without a caption get the prompt `{guessed}`. `fitbooth caption` writes a caption for each.")
    return starter_recipe(recipe, photos, model, catalog.summary.pictures, remarks)


def _on_distillation(family: Family) -> list[str]:
    """Refuses a distilled model that has no training adapter."""
    if adapter := adapter_name(None, family):
        return [f"It is step-distilled, and is trained through the training adapter {adapter}."]
    return []
