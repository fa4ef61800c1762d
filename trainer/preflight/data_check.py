"""What will be trained, as lines for people."""

from typing import Any

from trainer.data.catalog import Catalog
from trainer.data.summary import cut_captions
from trainer.engine.defaults import text_options
from trainer.errors import Failure
from trainer.models.model import Model
from trainer.recipe.schema import Recipe


def data_lines(catalog: Catalog, recipe: Recipe, model: Model) -> list[str]:
    family, options = model.family, text_options(recipe.data)
    capacities = {encoder: encoder.capacity(family.configs[encoder.name], options) for encoder in family.encoders}
    captions = (example.caption for example in catalog.subjects + catalog.priors + catalog.held_out)
    longest = max(len(caption.encode()) for caption in captions)
    # A token is at least a byte, and T5 may add one at a word's start. Short captions need no tokenizer.
    at_risk = [encoder for encoder, capacity in capacities.items() if 2 * longest > capacity]
    try:
        counters = {e.name: (_counter(model.tokenizer(e.tokenizer)), capacities[e]) for e in at_risk}
    except Failure:
        return [*catalog.summary.lines(), "Captions' lengths were not checked: the tokenizers are not at hand."]
    return catalog.summary.lines() + cut_captions(catalog, counters)


def _counter(tokenizer: Any) -> Any:
    return lambda texts: [len(ids) for ids in tokenizer(texts, add_special_tokens=False, verbose=False).input_ids]
