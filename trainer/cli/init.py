"""`fitbooth init`."""

from pathlib import Path
from typing import Annotated

import typer

from trainer.cli.options import Prompt, check_sizes, importing, write_new
from trainer.cli.preflight import plan_and_show
from trainer.errors import BadInput
from trainer.recipe.reader import build_recipe, read_recipe
from trainer.recipe.starter import starter_recipe


def init(
    photos: Annotated[Path, typer.Argument(help="A folder of pictures.")],
    prompt: Prompt = None,
    model: Annotated[str, typer.Option(help="A hub id, a folder or a file.")] = "black-forest-labs/FLUX.1-dev",
    out: Annotated[Path, typer.Option(metavar="FILE", help="The recipe to write.")] = Path("recipe.yaml"),
    vram: Annotated[float | None, typer.Option(metavar="GB", help="Show the plan for a card of this size.")] = None,
) -> None:
    """Write a short recipe for a folder of pictures, and show its plan."""
    check_sizes(vram)
    # The folder is named after the subject more often than not, and the recipe shows the guess for editing.
    guess = prompt or f"a photo of sks {photos.resolve().name.replace('_', ' ')}"
    draft = build_recipe({"model": model, "output_dir": "runs", "data": {"sources": [{"images": str(photos)}]}})
    with importing():
        from trainer.data.catalog import read_catalog
        from trainer.engine.defaults import with_defaults
        from trainer.models.opening import open_model

    family = open_model(draft.model, planning=True).family
    draft = with_defaults(draft, family)
    guessed = draft.but(data=draft.data.but(sources=[draft.data.sources[0].but(prompt=guess)]))
    try:
        catalog = read_catalog(guessed if prompt else draft, family.pixel_multiple, remember=False)
    except BadInput:  # if only captions are missing, the guess supplies them
        catalog, prompt = read_catalog(guessed, family.pixel_multiple, remember=False), guess
    summary = catalog.summary
    write_new(
        out, starter_recipe(photos, model, prompt, summary.example_caption, family.native_resolution, summary.pictures)
    )
    plan = plan_and_show(read_recipe(out), [(None, vram)])[0]
    if not plan.fits:
        from trainer.preflight.advice import refusal

        raise refusal(plan)
