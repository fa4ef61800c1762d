"""What a run that has begun keeps, whatever the defaults and the rules for data have become since."""

import json
from itertools import chain
from pathlib import Path
from typing import Any

from trainer import run_files
from trainer.data.reading import FIRST_RULES, Reading
from trainer.errors import BadInput
from trainer.recipe.reader import read_recipe
from trainer.recipe.schema import NO_ADAPTER, Recipe

# In a run's identity, for the next launch to read its data by. It is never compared: it follows from the pictures.
READING = "reading"


def as_begun(recipe: Recipe) -> tuple[Recipe, Reading | None]:
    """The recipe to go on with, and how the run in its output_dir read its data, if there is one. Writes nothing.

    Version 0.1.0's shipped recipes and defaults named prompts and a count that today's leave open. A run that it began
    keeps those, and gets no training adapter.
    """
    identity = _stored_identity(recipe.output_dir)
    if identity is None:
        return recipe, None
    reading = _reading_in(identity)
    if reading.rules != FIRST_RULES:
        return recipe, reading
    if any(source.references for source in recipe.data.sources + recipe.validation_sources):
        return recipe, Reading()  # That version had none, so its rules would leave them out.
    if recipe.base.training_adapter is None:
        recipe = recipe.but(base=recipe.base.but(training_adapter=NO_ADAPTER))
    if recipe.prior:
        if not identity.get("prior"):
            return recipe, Reading()  # Not that run, as its identity will show.
        prompt = recipe.prior.prompt or identity["prior.prompt"]
        recipe = recipe.but(prior=recipe.prior.but(prompt=prompt, count=recipe.prior.count or identity["prior.count"]))
    try:
        return _with_prompts_of(read_recipe(recipe.output_dir / run_files.RECIPE), recipe), reading
    except BadInput:
        return recipe, reading


def _reading_in(identity: dict[str, Any]) -> Reading:
    """How the run read its data. The first release did not record that."""
    try:
        return Reading(**identity.get(READING, {"rules": FIRST_RULES}))
    except TypeError:  # A damaged record, which is set aside when it is checked.
        return Reading()


def _with_prompts_of(earlier: Recipe, recipe: Recipe) -> Recipe:
    sources = list(recipe.data.sources)
    if len(sources) == len(earlier.data.sources) == 1 and sources[0].prompt is None:
        sources[0] = sources[0].but(prompt=earlier.data.sources[0].prompt)
    samples = recipe.samples
    if samples.prompts is None and not earlier.samples.prompts:
        samples = samples.but(prompts=[])
    return recipe.but(data=recipe.data.but(sources=sources), samples=samples)


def _stored_identity(folder: Path) -> dict[str, Any] | None:
    """That of the newest checkpoint or, with none left, of the finished outputs."""
    checkpoints = (run_files.checkpoint_folder(folder, step) for step in reversed(run_files.checkpoint_steps(folder)))
    records = (_read_json(checkpoint / run_files.CHECKPOINT_RECORD) for checkpoint in checkpoints)
    for record in chain(records, [_read_json(folder / run_files.RECORD).get("finished") or {}]):
        if isinstance(record.get("identity"), dict):
            return record["identity"]
    return None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
