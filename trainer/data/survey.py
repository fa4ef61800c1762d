"""What a first recipe for a folder needs to say, found by looking at the folder."""

from contextlib import suppress

from trainer.data.captions import PLACEHOLDER
from trainer.data.catalog import Catalog, read_catalog
from trainer.data.example import Findings
from trainer.data.sources import list_sources
from trainer.errors import BadInput
from trainer.recipe.schema import Prior, Recipe
from trainer.recipe.starter import guess_prompt

_USUAL_TRIGGER = "sks"


def survey(draft: Recipe, multiple: int) -> tuple[Recipe, Catalog]:
    """Completes a recipe of one folder: a prompt and a trigger where captions need them, and its own class images."""
    (source,) = draft.data.sources
    assert source.images
    entries, trigger = list_sources(draft, [source], Findings()), None
    if any(entry.caption is None and entry.prompt is None for entry in entries):
        source = source.but(prompt=guess_prompt(source.images))
    if any(PLACEHOLDER.search(entry.caption or entry.prompt or "") for entry in entries):
        trigger = _USUAL_TRIGGER
    recipe = draft.but(data=draft.data.but(sources=[source], trigger=trigger))
    catalog = read_catalog(recipe, multiple, remember=False)
    if len(catalog.class_folders) == 1:
        with suppress(BadInput):  # Their class is not known, say. The summary then tells how to use them.
            with_prior = recipe.but(prior=Prior(images=catalog.class_folders[0]))
            return with_prior, read_catalog(with_prior, multiple, remember=False)
    return recipe, catalog
