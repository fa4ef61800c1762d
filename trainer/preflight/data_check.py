"""What a recipe will train a model on, and that as lines for people."""

from contextlib import suppress
from typing import Any

from trainer.data.catalog import Catalog, read_catalog
from trainer.data.reading import Reading
from trainer.data.summary import cut_captions
from trainer.engine.defaults import training_side
from trainer.errors import Failure
from trainer.families.parts.text_encoder import TextOptions
from trainer.models.identity import model_identity
from trainer.models.model import Model
from trainer.recipe.schema import Recipe
from trainer.seeds import digest


def check_data(recipe: Recipe, model: Model, remember: bool, begun: Reading | None) -> Catalog:
    """The catalog for a recipe with its family's defaults. Downloads no weights.

    Until they are all on this machine, class images drawn before are not recognised, and count as missing.
    """
    drawn_by = None
    if recipe.prior and all(model.stored_dtype(name) for name in model.family.components):
        with suppress(Failure):  # The tokenizers may not be at hand either.
            drawn_by = _class_image_origin(recipe, model)
    return read_catalog(recipe, model.family.pixel_multiple, remember, drawn_by, begun)


def data_lines(catalog: Catalog, recipe: Recipe, model: Model) -> list[str]:
    family, options = model.family, TextOptions.of(recipe.data)
    capacities = {encoder: encoder.capacity(family.configs[encoder.name], options) for encoder in family.encoders}
    captions = (example.caption for example in catalog.subjects + catalog.priors + catalog.held_out)
    longest = max(len(caption.encode()) for caption in captions)
    # A token is at least a byte, and some tokenizers add one at a word's start. Short captions need no tokenizer.
    at_risk = [encoder for encoder, capacity in capacities.items() if 2 * longest > capacity]
    try:
        counters = {e.name: (_counter(list(map(model.tokenizer, e.tokenizers))), capacities[e]) for e in at_risk}
    except Failure:
        return [*catalog.summary.lines(), "Captions' lengths were not checked: the tokenizers are not at hand."]
    return catalog.summary.lines() + cut_captions(catalog, counters)


def _class_image_origin(recipe: Recipe, model: Model) -> str:
    """All that decides what a class image shows, apart from its prompt and seed."""
    assert recipe.prior
    family = model.family
    sampling = training_side(recipe.data, family), recipe.prior.steps, family.sampling_defaults.guidance
    return digest(model_identity(model), family.configs.get("scheduler"), sampling, TextOptions.of(recipe.data))


def _counter(tokenizers: list[Any]) -> Any:
    """For each text, the most tokens that any of them makes of it."""

    def count(texts: list[str]) -> list[int]:
        ids = [tokenizer(texts, add_special_tokens=False, verbose=False).input_ids for tokenizer in tokenizers]
        return [max(map(len, of_one_text)) for of_one_text in zip(*ids, strict=True)]

    return count
