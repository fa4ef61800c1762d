"""`fitbooth init`."""

from pathlib import Path
from typing import Annotated

import typer

from trainer.cli.options import Prompt, check_sizes, importing, write_new
from trainer.cli.preflight import plan_and_show
from trainer.recipe.reader import read_recipe


def init(
    photos: Annotated[Path, typer.Argument(help="A folder of pictures.")],
    prompt: Prompt = None,
    model: Annotated[str | None, typer.Option(help="A hub id, a folder or a file. Default: the README's.")] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The recipe to write.")] = Path("recipe.yaml"),
    vram: Annotated[float | None, typer.Option(metavar="GB", help="Show the plan for a card of this size.")] = None,
) -> None:
    """Write a short recipe for a folder of pictures, and show its plan."""
    check_sizes(vram)
    with importing():
        from trainer.preflight.starter import first_recipe

    write_new(out, first_recipe(photos, prompt, model))
    plan = plan_and_show(read_recipe(out), [(None, vram)])[0]
    if not plan.fits:
        from trainer.preflight.advice import refusal

        raise refusal(plan)
